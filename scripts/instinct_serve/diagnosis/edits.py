"""One step of a cure, as settings by name: worded for a person, or turned into a Remedy for a retry."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instinct_serve.arguments import Argument, Arguments, find
from instinct_serve.changes import Remedy

ORIGIN = "recovery"


@dataclass(frozen=True)
class Edit:
    """`settings` maps a flag, a `--flag.field` or a variable to its value: "" for a bare flag, None to remove it."""

    settings: Mapping[str, str | None]
    why: str
    needs_consent: bool = False


def is_flag(name: str) -> bool:
    return name.startswith("-")


def flag_value(arguments: Arguments, name: str) -> str | None:
    """None where it is not set. A field may be given by itself or inside its flag's JSON."""
    key = Argument(name).key
    if argument := find(arguments, key):
        return " ".join(argument.values) if argument.flag.startswith("--no-") == name.startswith("--no-") else None
    flag, *path = key.split(".")
    value: Any = _object(find(arguments, flag)) if path else None
    for part in path:
        value = value.get(part) if isinstance(value, dict) else None
    return value if value is None or isinstance(value, str) else json.dumps(value)


def worded(edit: Edit) -> str:
    """As it is typed after `up`."""
    given = {name: value for name, value in edit.settings.items() if value is not None}
    words = [word for name, value in given.items() if not is_flag(name) for word in ("--env", f"{name}={value}")]
    flags = [word for name, value in given.items() if is_flag(name) for word in (name, value) if word]
    typed = shlex.join([*words, *(["--", *flags] if flags else [])])
    removed = " and ".join(f"`{name}`" for name in edit.settings if name not in given)
    return " ".join([*([f"`{typed}`"] if typed else []), *([f"without {removed}"] if removed else [])])


def as_remedy(edit: Edit, arguments: Arguments) -> Remedy:
    flags = {name: value for name, value in edit.settings.items() if is_flag(name)}
    variables = {name: value for name, value in edit.settings.items() if not is_flag(name)}
    added: list[Argument] = []
    dropped: list[str] = []
    fields: dict[str, dict[str, str | None]] = {}
    for name, value in flags.items():
        flag, dot, path = name.partition(".")
        if dot and not (value is None and find(arguments, name)):
            fields.setdefault(flag, {})[path] = value
        elif value is None:
            dropped.append(Argument(name).key)
        else:
            added.append(Argument(name, (value,) if value else (), ORIGIN))
    # Given a flag both whole and field by field, vLLM silently discards the whole. So all goes into one object.
    for flag, changed in fields.items():
        parts = [one for one in arguments if one.key.startswith(f"{flag}.") and one.key not in dropped]
        whole = _object(find(arguments, flag))
        for path, value in ({one.key.partition(".")[2]: " ".join(one.values) for one in parts} | changed).items():
            _put(whole, path, value)
        dropped += [one.key for one in parts]
        added.append(Argument(flag, (json.dumps(whole, separators=(",", ":")),), ORIGIN))
    first = next(iter(edit.settings))
    return Remedy(
        first if first in dropped else first.partition(".")[0],
        edit.why,
        tuple(added),
        tuple(dropped),
        {name: value for name, value in variables.items() if value is not None},
        edit.needs_consent,
        tuple(name for name, value in variables.items() if value is None),
    )


def _object(argument: Argument | None) -> dict[str, Any]:
    value = _json_or_text(argument.value or "") if argument else None
    return value if isinstance(value, dict) else {}


def _put(target: dict[str, Any], path: str, text: str | None) -> None:
    *outer, last = path.split(".")
    for name in outer:
        if not isinstance(target.get(name), dict):
            target[name] = {}
        target = target[name]
    if text is None:
        target.pop(last, None)
    else:
        target[last.removesuffix("+")] = text.split(",") if last.endswith("+") else _json_or_text(text)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
