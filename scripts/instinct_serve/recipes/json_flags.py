"""Flags whose value is a JSON object, which vLLM also takes field by field: `--flag.field value`."""

import json
from typing import Any

from instinct_serve.arguments import Argument, Arguments, find, value_of
from instinct_serve.recipes.draft import Draft


def json_object(argument: Argument | None) -> dict[str, Any] | None:
    value = _json(argument.value or "") if argument else None
    return value if isinstance(value, dict) else None


def field_of(arguments: Arguments, key: str, name: str) -> Any:
    """A field in either form."""
    return value_of(arguments, f"{key}.{name}") or (json_object(find(arguments, key)) or {}).get(name)


def with_object(argument: Argument, fields: dict[str, Any], origin: str) -> Argument:
    return Argument(argument.flag, (json.dumps(fields, separators=(",", ":")),), origin)


def join_fields(draft: Draft) -> None:
    """Given both forms of one flag, vLLM silently discards the object. Join them; the later one wins a field."""
    order = {argument.key: place for place, argument in enumerate(draft.arguments)}
    for part in draft.arguments:
        key, *path = part.key.split(".")
        whole = draft.get(key) if path else None
        fields = json_object(whole)
        if whole is None or fields is None or part.value is None:
            continue
        part_is_later = order[part.key] > order[key]
        target = fields
        for name in path[:-1]:
            if not isinstance(target.get(name), dict):
                target[name] = {}
            target = target[name]
        last = path[-1].removesuffix("+")
        if part_is_later or last not in target:
            target[last] = part.value.split(",") if last != path[-1] else _json(part.value)
        origin = "user" if part.origin == "user" else whole.origin
        draft.drop(part.key, f"Moved into {whole.flag}: vLLM would keep only one of the two.")
        draft.put(with_object(whole, fields, origin), "Joined with the fields that were given one by one.")


def _json(text: str) -> Any:
    """Text that is no JSON stays text, as it does for vLLM."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
