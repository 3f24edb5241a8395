"""Embeddings and rerank: whether a checkpoint suits its task, and what vLLM must be told for it."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from instinct_serve.arguments import Argument, Arguments, value_of
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.recipes.blacklist import kind_by_architecture, kind_by_name, objection_by_architecture
from instinct_serve.recipes.draft import Draft
from instinct_serve.recipes.json_flags import field_of, json_object, with_object
from instinct_serve.recipes.traits import ModelTraits

if TYPE_CHECKING:
    from instinct_serve.recipes.selection import Selection

_OVERRIDES = "--hf-overrides"
_ANYWAY = "--force tries it anyway."


def objection_to_task(selection: "Selection", traits: ModelTraits | None, arguments: Arguments) -> Refusal | None:
    """`arguments` are the user's, which may turn a language model into a scorer."""
    model, runner, convert = selection.model_id, value_of(arguments, "--runner"), value_of(arguments, "--convert")
    if selection.task != "chat":
        if runner not in (None, "auto", "pooling"):
            return Refusal("usage", f"--task {selection.task} contradicts --runner {runner}.", "Leave out one of them.")
        is_converted = convert in ("embed", "classify") or field_of(arguments, _OVERRIDES, "architectures")
        return None if is_converted else _unsuited(selection, traits)
    if refusal := objection_by_architecture(model, traits.architectures if traits else ()):
        return refusal
    if runner == "pooling" or convert in ("embed", "classify"):
        message = f"With these arguments {model} returns vectors or scores, not text."
        return Refusal("not_a_chat_model", message, f"Add --task embed or --task rerank. {_ANYWAY}")
    if traits and traits.has_pooling_module and runner != "generate":
        message = f"{model} is an embedding model: its files name a pooling layer."
        return Refusal("not_a_chat_model", message, f"Add --task embed to serve it as one. {_ANYWAY}")
    return None


def _unsuited(selection: "Selection", traits: ModelTraits | None) -> Refusal | None:
    def refusal(what: str, fix: str) -> Refusal:
        return Refusal("wrong_task", f"{selection.model_id} is {what}.", f"{fix} {_ANYWAY}")

    reranker = refusal("a reranker, which gives no embeddings", "Use --task rerank.")
    named = kind_by_name(selection.model_id, selection.recipe)
    if not traits:  # an embedder's name may also be a reranker's, as BGE's is
        return reranker if selection.task == "embed" and named and named.get("task") == "rerank" else None
    built = kind_by_architecture(traits.architectures)
    if built and "task" not in built and built["kind"] != "other":
        return refusal(built["what"], built["alternative"])
    if built and built["kind"] == "classification" and not _has_one_score(traits):
        return refusal("a classifier or reward model that gives no single score for a pair", "Choose another model.")
    # The architecture decides. A language model's shows nothing, so there the files and the name do.
    suits = (built or {}).get("task") or ("embed" if traits.has_pooling_module else (named or {}).get("task"))
    suits = suits or (built and "embed")
    if selection.task == "embed":
        if suits == "rerank":
            return reranker
        plain = "a chat or base model, whose vectors were not trained for search"
        return None if suits else refusal(plain, "Serve an embedder, such as Qwen/Qwen3-Embedding-8B.")
    if suits == "embed":
        return refusal("an embedding model, not a reranker", "Use --task embed, or serve BAAI/bge-reranker-v2-m3.")
    if built or _known_reranker(selection, traits):
        return None
    fix = f"Give the {_OVERRIDES} and --chat-template that its publisher names for vLLM, after `--`."
    return refusal("a language model, and it is not known which of its tokens and which prompt give a score", fix)


def _has_one_score(traits: ModelTraits) -> bool:
    labels = traits.config.get("id2label")
    count = len(labels) if isinstance(labels, Mapping) else traits.config.get("num_labels", 1)
    return count == 1 and "SequenceClassification" in traits.architectures[0]


def _known_reranker(selection: "Selection", traits: ModelTraits | None) -> Mapping[str, Any] | None:
    names = f"{selection.model_id} {traits.config.get('_name_or_path', '') if traits else ''}"
    return next((one for one in bundled("rerankers")["models"] if re.search(one["names"], names, re.IGNORECASE)), None)


def add_task(draft: Draft, selection: "Selection", traits: ModelTraits | None) -> None:
    """Call after the user's layer: it adds only what that lacks."""
    origin = f"--task {selection.task}"
    if value_of(draft.arguments, "--runner") in (None, "auto"):
        draft.put(Argument("--runner", ("pooling",), origin))
    known = _known_reranker(selection, traits) if selection.task == "rerank" else None
    if not known:
        return
    if known["converts"] in traits.architectures if traits else "seq-cls" not in selection.model_id:
        given = draft.get(_OVERRIDES)
        own = json_object(given) or {}
        if not given or not known["overrides"].keys() <= own.keys():
            joined = with_object(Argument(_OVERRIDES), known["overrides"] | own, given.origin if given else origin)
            tokens = " and ".join(map(json.dumps, known["overrides"]["classifier_from_token"]))
            draft.put(joined, f"It is a language model, which vLLM scores by its tokens {tokens}.")
    if draft.get("--chat-template") is None:
        why = "The prompt that it was trained on. Send the bare query and documents."
        draft.put(Argument("--chat-template", (known["template"],), origin), why)
