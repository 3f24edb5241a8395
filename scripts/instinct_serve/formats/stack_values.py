"""Each planning flag's value in a stack file, in the ways that people write it."""

import json
import re
import shlex
from collections.abc import Callable
from typing import Any, get_type_hints

from yaml import MappingNode, Node, ScalarNode

from instinct_serve.formats.yaml_nodes import Mistake, is_empty, items_of, pairs_of, plain, shown, text_of
from instinct_serve.planning.request import Request
from instinct_serve.quantities import context_length, gibibytes, gpu_numbers

Reader = Callable[[Node, str], Any]
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"[^"]*")|(?<!\S)#.*""")
_FROM_THE_SHELL = re.compile(r"\$(?:\{(\w+)(?::?[-?][^}]*)?\}|(\w+))")


def word(node: Node, key: str) -> str:
    if not (text := text_of(node, key).strip()) or not text.isprintable():
        raise Mistake(node, f"{key} is empty or holds a character that cannot be printed", "Type it again.")
    return text


def words(node: Node, key: str) -> tuple[str, ...]:
    return tuple(word(item, key) for item in items_of(node))


def separated(node: Node, key: str) -> tuple[str, ...]:
    return tuple(part for text in words(node, key) for part in re.split(r"\s*,\s*", text) if part)


def number(node: Node, key: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text := word(node, key)):
        raise Mistake(node, f"{key} is not a whole number of 1 or more", "Correct it.")
    return int(text)


def switch(node: Node, key: str) -> bool:
    if (text := word(node, key).lower()) not in _SWITCH:
        raise Mistake(node, f"{key} is neither true nor false", "Give one of the two.")
    return _SWITCH[text]


def address_or_switch(node: Node, key: str) -> str | bool:
    return _SWITCH.get((text := word(node, key)).lower(), text)


def _restart(node: Node, key: str) -> str:
    given = address_or_switch(node, key)
    return given.lower() if isinstance(given, str) else "unless-stopped" if given else "no"


def _quantity(read: Callable[[str], Any], separator: str = "") -> Reader:
    def reader(node: Node, key: str) -> Any:
        try:
            return read(separator.join(words(node, key)) if separator else word(node, key))
        except ValueError as error:
            raise Mistake(node, f"in {key}, {error}", "Correct it.") from None

    return reader


def _assignments(node: Node, key: str) -> dict[str, tuple[Node, str | None]]:
    """From `NAME: value` lines, or a list of `NAME=value`."""
    found: dict[str, tuple[Node, str | None]] = {}
    for item in items_of(node):
        if isinstance(item, MappingNode):
            pairs = pairs_of(item, key).items()
            new = {name: (at, None if is_empty(at) else text_of(at, shown(name))) for name, (_, at) in pairs}
        else:
            name, equals, value = text_of(item, key).partition("=")
            new = {name.strip(): (item, value if equals else None)}
        if repeated := next((name for name in new if name in found), None):
            raise Mistake(item, f"{key} has {shown(repeated)} twice", "Keep one of the two.")
        found |= new
    return found


def _env(node: Node, key: str) -> dict[str, str | None]:
    env: dict[str, str | None] = {}
    for name, (at, value) in _assignments(node, key).items():
        asked = _FROM_THE_SHELL.fullmatch(value or "")
        if asked and (value not in (f"${name}", f"${{{name}}}")):
            fix = f"Give its value, or leave the value out to pass on {shown(name)} from your shell."
            raise Mistake(at, "variables are not expanded in a stack file", fix)
        env[name] = None if asked else value
    return env


def _adapters(node: Node, key: str) -> dict[str, str]:
    found = _assignments(node, key)
    if bare := next((at for at, source in found.values() if not source), None):
        raise Mistake(bare, "an adapter needs a name and a Hub id or folder", "For example: lora: {tickets: /data/t}")
    return {name: (source or "").strip() for name, (_, source) in found.items()}


def _arguments(node: Node, key: str) -> tuple[str, ...]:
    """A command line as one string, a list of its words, or `flag: value` lines."""
    if isinstance(node, ScalarNode):
        return _split(node, key)
    if isinstance(node, MappingNode):
        return _flags(node, key)
    found: list[str] = []
    for item in node.value:
        if isinstance(item, MappingNode) and any(name.startswith("--") for name in pairs_of(item, key)):
            found += _flags(item, key)
        elif isinstance(item, ScalarNode) and re.fullmatch(r"(?s)--[\w.-]+\s+[^{\[\s].*", item.value.strip()):
            found += _split(item, key)
        else:
            found.append(_value(item, key))
    return tuple(found)


def _split(node: Node, key: str) -> tuple[str, ...]:
    # YAML folds a pasted command's line breaks into spaces, and leaves its backslashes.
    text = text_of(node, key)
    line = _QUOTED_OR_COMMENT.sub(lambda found: found[1] or "", text)
    if line != text and isinstance(node, ScalarNode) and node.style != "|":
        raise Mistake(node, f"it is unclear where the comment in {key} ends", f"Remove it, or write `{key}: |`.")
    line = re.sub(r"\\\n|(?<=\s)\\(?=\s|$)", " ", line)
    if re.search(r"(?<![\w'\"])\s*\{\s*\"", re.sub(r"'[^']*'", "''", line)):
        raise Mistake(node, f"JSON in {key} would lose its quotes", "Put the JSON in single quotes, as in a shell.")
    try:
        return tuple(shlex.split(line))
    except ValueError:
        raise Mistake(node, f"{key} has a quote that is not closed", "Close it, or give a list of words.") from None


def _flags(node: Node, key: str) -> tuple[str, ...]:
    found = []
    for name, (_, value) in pairs_of(node, key).items():
        flag = name if name.startswith("-") else f"--{name}"
        given = None if is_empty(value) else plain(value, key)
        given = _SWITCH[given] if given in ("yes", "no") else given
        if given is None or isinstance(given, bool):
            found.append(f"--no-{flag.lstrip('-')}" if given is False else flag)
        else:
            found += [flag, *(_value(item, key) for item in items_of(value))]
    return tuple(found)


def _value(node: Node, key: str) -> str:
    return text_of(node, key) if isinstance(node, ScalarNode) else json.dumps(plain(node, key))


def _lower(node: Node, key: str) -> str:
    return word(node, key).lower()


def _by_type(hint: object) -> Reader:
    spelled = str(hint)
    return words if "Sequence" in spelled else switch if hint is bool else number if hint == int | None else word


_OWN_WAYS: dict[str, Reader] = {
    "gpus": _quantity(gpu_numbers, ","),
    "max_model_len": _quantity(context_length),
    "memory": _quantity(gibibytes),
    "env": _env,
    "lora": _adapters,
    "args": _arguments,
    "expose": address_or_switch,
    "restart": _restart,
    **dict.fromkeys(("enable", "disable"), separated),
    **dict.fromkeys(("task", "goal", "runtime"), _lower),
}
_FIELDS = {"args" if name == "vllm_args" else name: hint for name, hint in get_type_hints(Request).items()}
PLANNING = {name: _OWN_WAYS.get(name) or _by_type(hint) for name, hint in _FIELDS.items() if name != "replace"}
