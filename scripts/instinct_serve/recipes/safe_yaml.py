"""Read YAML from strangers: plain data only, of bounded size."""

from pathlib import Path
from typing import Any

import yaml

from instinct_serve.recipes.schema import BadRecipe

MAX_BYTES = 512 * 1024
MAX_DEPTH = 32
MAX_NODES = 20_000  # with every alias expanded


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Keeps scalars as they are written, so that `off`, `0.10` and `010` reach vLLM unchanged."""


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: loader.construct_scalar(node))


def read_yaml(path: Path) -> Any:
    """Raises BadRecipe."""
    if path.is_symlink() or not path.is_file():
        raise BadRecipe("it is not a regular file")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadRecipe(f"it cannot be read: {error.strerror}") from None
    return parse_yaml(content)


def parse_yaml(content: bytes, typed: bool = False) -> Any:
    """With `typed`, numbers and booleans are read as such. Raises BadRecipe."""
    if len(content) > MAX_BYTES:
        raise BadRecipe(f"it is larger than {MAX_BYTES // 1024} KiB")
    try:
        _check_size(content)
        return yaml.safe_load(content) if typed else yaml.load(content, _Loader)
    except BadRecipe:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise BadRecipe("it is not plain YAML" + (f" (line {mark.line + 1})" if mark else "")) from None


def _check_size(content: bytes) -> None:
    """Walk the events before anything is built: deep nesting crashes the parser, and aliases multiply."""
    nodes = characters = 0
    anchored: dict[str | None, tuple[int, int]] = {}
    open_collections: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise BadRecipe("an alias refers to itself or to nothing")
            nodes += anchored[event.anchor][0]
            characters += anchored[event.anchor][1]
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1, len(event.value)
            nodes += 1
            characters += len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, nodes, characters))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = open_collections.pop()
            anchored[anchor] = nodes - nodes_before, characters - characters_before
        if len(open_collections) > MAX_DEPTH:
            raise BadRecipe(f"it nests deeper than {MAX_DEPTH} levels")
        if nodes > MAX_NODES or characters > MAX_BYTES:
            raise BadRecipe(f"with its aliases it exceeds {MAX_NODES} values or {MAX_BYTES // 1024} KiB")
