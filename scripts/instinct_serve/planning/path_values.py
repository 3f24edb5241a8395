"""Find the paths among vLLM's arguments, also inside JSON. The facts: data/paths.json."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from instinct_serve.arguments import Argument
from instinct_serve.files import bundled
from instinct_serve.models.documents import optional_json
from instinct_serve.models.names import is_folder, is_hub_id
from instinct_serve.planning.lora_modules import MODULES, entry_of, read_entry

_PLAINLY_A_PATH = re.compile(r"(/|\.\.?/|~[\w.-]*/)[^\n]*")


@dataclass(frozen=True)
class PathValue:
    setting: str  # the flag, and the field inside its JSON
    path: str
    is_written: bool = False


def as_folder(model: str) -> str | None:
    """For a value that is a Hub id or a folder."""
    if is_folder(model):
        return model
    return None if is_hub_id(model) or "://" in model or _is("no_folder", model) else f"./{model}"


def with_paths(argument: Argument, place: Callable[[PathValue], str]) -> Argument:
    """The argument with each path replaced by what `place` gives for it. All else stays as it was written."""

    def walked(setting: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: walked(f"{setting}.{key}", item) for key, item in value.items()}
        if isinstance(value, list):
            return [walked(setting, item) for item in value]
        is_path = isinstance(value, str) and _is_path(setting, value)
        return place(PathValue(setting, value, _is("written", setting))) if is_path else value

    def changed(text: str) -> str:
        if (fields := optional_json(text)) is not None:
            placed = walked(argument.key, fields)
            return text if placed == fields else json.dumps(placed, separators=(",", ":"), ensure_ascii=False)
        if argument.key == MODULES and text:
            name, source = read_entry(text)
            return entry_of(name, walked(MODULES, source))
        return str(walked(argument.key, text))

    return replace(argument, values=tuple(map(changed, argument.values)))


def paths_in(argument: Argument) -> list[PathValue]:
    found: list[PathValue] = []

    def noted(value: PathValue) -> str:
        found.append(value)
        return value.path

    with_paths(argument, noted)
    return found


def _is_path(setting: str, value: str) -> bool:
    if not value or _is("never", setting) or re.fullmatch(bundled("paths")["keywords"].get(setting, ""), value):
        return False
    if _is("path_or_id", setting):
        return as_folder(value) is not None
    return _is("path", setting) or _PLAINLY_A_PATH.fullmatch(value) is not None


def _is(kind: str, setting: str) -> bool:
    return any(re.fullmatch(pattern, setting) for pattern in bundled("paths")[kind])
