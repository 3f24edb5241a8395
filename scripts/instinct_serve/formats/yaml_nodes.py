"""YAML as text values that remember their lines, so that a message can point at one."""

import difflib
import re
from collections.abc import Collection
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from instinct_serve.recipes.safe_yaml import parse_yaml
from instinct_serve.recipes.schema import BadRecipe
from instinct_serve.user_text import fault_in

_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"
_PLAIN_KEY = re.compile(r"[\w.-]{1,30}")


class Mistake(Exception):
    def __init__(self, node: Node | None, message: str, fix: str) -> None:
        self.line = node.start_mark.line + 1 if node else None
        self.message, self.fix = message, fix


def root_of(content: bytes) -> Node | None:
    try:
        parse_yaml(content)  # for its limits
        root: Node | None = yaml.compose(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (BadRecipe, TypeError, LookupError, AttributeError) as problem:
        why = str(problem) if isinstance(problem, BadRecipe) else "it is not plain YAML"
        fix = "Save one YAML document as UTF-8, indent with plain spaces and no tab, and quote a value that holds `: `."
        raise Mistake(None, why, fix if "plain" in why else "Make it smaller.") from None
    return root


def is_empty(node: Node) -> bool:
    return node.tag == _NULL


def text_of(node: Node, what: str) -> str:
    if not isinstance(node, ScalarNode):
        raise Mistake(node, f"{what} takes one value", "Put it on the same line, without brackets or a dash.")
    if fault := fault_in(node.value):
        raise Mistake(node, f"{what} {fault[0]}", fault[1])
    return str(node.value)


def items_of(node: Node) -> list[Node]:
    """One value stands for a list of it."""
    return list(node.value) if isinstance(node, SequenceNode) else [node]


def pairs_of(node: Node, what: str) -> dict[str, tuple[Node, Node]]:
    """Each key's own node and its value's, with what `<<` merges in."""
    if not isinstance(node, MappingNode):
        raise Mistake(node, f"{what} takes `key: value` lines", "Indent them under it, with a space after each colon.")
    merged, own = dict[str, tuple[Node, Node]](), dict[str, tuple[Node, Node]]()
    for key, value in node.value:
        if key.tag == _MERGE:
            for other in reversed(items_of(value)):
                merged |= pairs_of(other, "<<")
        elif (name := text_of(key, "a key").strip()) in own:
            raise twice(key, name, own[name][0])
        else:
            own[name] = key, value
    return merged | own


def settings_of(
    node: Node, what: str, known: Collection[str], synonyms: dict[str, str], may_be_empty: Collection[str] = ()
) -> dict[str, Node]:
    """The values under `known` names. A key may be written as its flag; an empty value is as if left out."""
    found: dict[str, tuple[Node, Node]] = {}
    for written, (key, value) in pairs_of(node, what).items():
        name = written.lower().lstrip("-").replace("-", "_")
        name = synonyms.get(name, name)
        if written.startswith("x-"):  # room for anchors, as in Compose
            continue
        if name not in known:
            raise _unknown(key, written, what, known)
        if name in found:
            raise twice(key, name, found[name][0])
        found[name] = key, value
    return {name: value for name, (_, value) in found.items() if name in may_be_empty or not is_empty(value)}


def plain(node: Node, what: str) -> Any:
    """As JSON would hold it."""
    if isinstance(node, MappingNode):
        return {name: plain(value, what) for name, (_, value) in pairs_of(node, what).items()}
    if isinstance(node, SequenceNode):
        return [plain(item, what) for item in node.value]
    text = text_of(node, what)
    is_bare = isinstance(node, ScalarNode) and not node.style
    if is_bare and re.fullmatch(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?", text):
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text) if is_bare else text


def shown(key: str) -> str:
    """A line that has lost its shape can put anything in a key's place, also a secret."""
    return key if _PLAIN_KEY.fullmatch(key) else "this key"


def twice(key: Node, name: str, first: Node) -> Mistake:
    return Mistake(key, f"{shown(name)} is also on line {first.start_mark.line + 1}", "Keep one of the two.")


def _unknown(key: Node, written: str, what: str, known: Collection[str]) -> Mistake:
    name = written.lower().replace("-", "_").strip("_")
    if re.search(r"(^|_)(token|key|secret|password)$", name):
        fix = "The file holds no secret: set HF_TOKEN or VLLM_API_KEY in your shell."
    elif near := difflib.get_close_matches(name, list(known), 1, 0.7):
        fix = f"Did you mean {near[0]}?"
    else:
        raw = "vLLM's own flags go under args. " if "args" in known else ""
        fix = f"{raw}The keys are: {', '.join(sorted(known))}."
    return Mistake(key, f"{shown(written)} is not a key of {what}", fix)
