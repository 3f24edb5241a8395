"""vLLM's --lora-modules, whose entries are NAME=SOURCE or JSON."""

import json
from collections.abc import Collection, Mapping, Sequence

from instinct_serve.arguments import Argument, find
from instinct_serve.errors import Refusal
from instinct_serve.models.documents import optional_json

MODULES = "--lora-modules"


def read_entry(entry: str) -> tuple[str, str]:
    """The adapter's name and its source."""
    if "=" in entry and "," not in entry:
        name, _, source = entry.partition("=")
    else:
        fields = optional_json(entry) or {}
        name, source = fields.get("name", ""), fields.get("path", "")
    if not (name and source and isinstance(name, str) and isinstance(source, str)):
        message = f"vLLM cannot take {entry[:80]!r} for {MODULES}."
        raise Refusal("usage", message, fix="Use --lora NAME=ID_OR_FOLDER, once for each adapter.")
    return name, source


def entry_of(name: str, source: str) -> str:
    """vLLM reads an entry with a comma as JSON."""
    return json.dumps({"name": name, "path": source}) if "," in source else f"{name}={source}"


def adapters_in(arguments: Sequence[Argument]) -> dict[str, str]:
    modules = find(arguments, MODULES)
    return dict(map(read_entry, filter(None, modules.values))) if modules else {}


def entries(arguments: Sequence[Argument], added: Mapping[str, str], removed: Collection[str] = ()) -> tuple[str, ...]:
    modules = find(arguments, MODULES)
    kept = (one for one in (modules.values if modules else ()) if one and read_entry(one)[0] not in (*added, *removed))
    return (*kept, *(entry_of(name, source) for name, source in added.items()))
