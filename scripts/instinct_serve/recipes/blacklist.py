"""Tell what cannot be a chat endpoint, by data/blacklist.json."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled

_CHAT_TASKS = {"text", "multimodal"}


def objection_by_name(model_id: str, recipe: Mapping[str, Any], task: str = "chat") -> Refusal | None:
    """Judge by the id and by the recipe, which is empty where there is none."""
    kind, tasks = kind_by_name(model_id, recipe), set(recipe.get("meta", {}).get("tasks", ()))
    # Names tell embedders from rerankers too poorly to refuse one as the other.
    if kind and (task == "chat" or "task" not in kind):
        return _refusal("not_a_chat_model", model_id, kind)
    if tasks and not tasks & _CHAT_TASKS and not kind:
        message = f"{model_id} is no chat model: its recipe is for {', '.join(sorted(tasks))}."
        return Refusal("not_a_chat_model", message, fix="Choose a model that the `models` command lists.")
    for packing in bundled("blacklist")["not_loadable"]:
        if not recipe and _has_word(model_id, packing["names"]):
            return _refusal("blacklisted", model_id, packing)
    return None


def kind_by_name(model_id: str, recipe: Mapping[str, Any]) -> Mapping[str, Any] | None:
    meta = recipe.get("meta", {})
    tasks = set(meta.get("tasks", ()))
    base_args = " ".join(recipe.get("model", {}).get("base_args", ()))
    kinds: Sequence[Mapping[str, Any]] = bundled("blacklist")["not_chat"]
    for kind in kinds:
        listed = model_id.lower() in map(str.lower, kind.get("models", ()))
        listed = listed or model_id.lower().partition("/")[0] in kind.get("publishers", ())
        described = "text" not in tasks and _search(kind.get("description"), meta.get("description", ""))
        by_recipe = tasks.intersection(kind.get("tasks", ())) or _search(kind.get("base_args"), base_args)
        if listed or described or by_recipe or _has_word(model_id, kind.get("names")):
            return kind
    return None


def objection_by_architecture(model_id: str, architectures: Sequence[str]) -> Refusal | None:
    kind = kind_by_architecture(architectures)
    return _refusal("not_a_chat_model", f"{model_id} ({architectures[0]})", kind) if kind else None


def kind_by_architecture(architectures: Sequence[str]) -> Mapping[str, Any] | None:
    """None unless every architecture that the config names is known not to chat."""
    kinds = [
        next((kind for kind in bundled("blacklist")["not_chat"] if _search(kind.get("architectures"), name)), None)
        for name in architectures
    ]
    return kinds[0] if kinds and all(kinds) else None


def first_stable_release(model_id: str) -> str | None:
    """For a model listed as needing a nightly build: the release that has it, or "nightly" if none is known."""
    for name, entry in bundled("blacklist")["needs_nightly"].items():
        if model_id.lower() == name.lower():
            return str(entry["stable_since"] or "nightly")
    return None


def _has_word(model_id: str, words: str | None) -> bool:
    name = model_id.rstrip("/").rpartition("/")[2]
    return words is not None and _search(rf"(?<![a-z0-9])({words})(?![a-z0-9])", name)


def _search(pattern: str | None, text: str) -> bool:
    return bool(pattern and text and re.search(pattern, text, re.IGNORECASE))


def _refusal(code: str, subject: str, kind: Mapping[str, Any]) -> Refusal:
    return Refusal(code, f"{subject} is {kind['what']}.", fix=f"{kind['alternative']} --force tries it anyway.")
