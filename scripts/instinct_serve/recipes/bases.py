"""Tell whose recipe suits a checkpoint that has none: a folder, a fine-tune or a quantized copy."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.recipes.blacklist import objection_by_name
from instinct_serve.recipes.catalog import Catalog
from instinct_serve.recipes.lookup import Match, find_recipe, known_ids, variant_names
from instinct_serve.recipes.resolve import Variant
from instinct_serve.recipes.selection import PRECISION_WORD, Selection, describe, objection
from instinct_serve.recipes.traits import ModelTraits, Sizes

Geometry = tuple[str, int, int, int, int]  # model type, layers, hidden size, heads, experts


def with_base_recipe(
    catalog: Catalog,
    selection: Selection,
    traits: ModelTraits,
    hardware: Hardware,
    nodes: int,
    shape_of: Callable[[str], Sizes | None],
) -> Selection:
    """`shape_of` gives a published model's sizes, if they can be read. A name alone never makes a base."""
    if selection.recipe or traits.shape is None or selection.task != "chat":
        return selection
    for base, evidence in _bases(catalog, selection.model_id, traits, traits.shape, shape_of):
        match = find_recipe(catalog, base)
        if match and (variant := _variant(match, traits.precision, hardware, nodes)):
            told = f"{selection.model_id} has no recipe of its own, so that of {match.recipe_id} is used: {evidence}."
            borrowed = describe(match.recipe_id, match.source, variant, "")
            return replace(
                borrowed,
                model_id=selection.model_id,
                precision=traits.precision,
                precision_reason=selection.precision_reason,
                tp=borrowed.tp if borrowed.precision == traits.precision else None,
                warnings=(*selection.warnings, told),
                exact=False,
                borrowed=True,
            )
    return selection


def _bases(
    catalog: Catalog, model_id: str, traits: ModelTraits, shape: Sizes, shape_of: Callable[[str], Sizes | None]
) -> Iterator[tuple[str, str]]:
    """The likeliest first. Releases of one model often share their sizes, and then only a name tells them apart."""
    listed = bundled("base_models")["models"]
    alike = [name for entry in listed if _is_like(entry, traits, shape) for name in entry["ids"]]
    unlisted = []
    for name in _named(catalog, [str(traits.config.get("_name_or_path") or ""), model_id]):
        if name in alike:
            yield name, "it has that model's name, architecture and sizes"
        elif not any(name in entry["ids"] for entry in listed):
            unlisted.append(name)
    # Reading a config costs requests, so only the best name gets that.
    for name in unlisted[:1]:
        if (published := shape_of(name)) and _geometry(published) == _geometry(shape):
            yield name, "it has that model's name, architecture and sizes"
    for name in alike:
        yield name, "its config has that model's architecture and sizes"


def _named(catalog: Catalog, paths: list[str]) -> list[str]:
    """The recipes whose model's name lies in one of the paths, the longest name first."""
    texts = [f" {' '.join(_words(path[-300:]))} " for path in paths]
    lengths: dict[str, int] = {}
    for recipe_id, model_id, recipe in known_ids(catalog):
        name = " ".join(_words(model_id.rpartition("/")[2]))
        if any(f" {name} " in text for text in texts) and not objection_by_name(recipe_id, recipe):
            lengths[recipe_id] = max(len(name), lengths.get(recipe_id, 0))
    return sorted(lengths, key=lambda recipe_id: (-lengths[recipe_id], recipe_id))


def _words(text: str) -> list[str]:
    words = re.findall(r"(?:[a-z0-9]|(?<=\d)\.(?=\d))+", text.lower())
    return [word for word in words if not PRECISION_WORD.fullmatch(word)]


def _geometry(shape: Sizes) -> Geometry:
    """A copy without the vision tower keeps the type of the language model. A fine-tune may add tokens or context."""
    return shape.model_type.removesuffix("_text"), shape.layers, shape.hidden, shape.heads, shape.experts


def _is_like(entry: Mapping[str, Any], traits: ModelTraits, shape: Sizes) -> bool:
    kind, *sizes = _geometry(shape)
    values = {**traits.config, **shape.values}
    has_keys = all(bool(values.get(key)) == wanted for key, wanted in entry.get("keys", {}).items())
    same_vocabulary = abs(shape.size("vocab_size") - entry["vocabulary"]) <= bundled("base_models")["added_tokens"]
    return kind in entry["types"] and sizes == entry["sizes"] and has_keys and same_vocabulary


def _variant(match: Match, precision: str | None, hardware: Hardware, nodes: int) -> Variant | None:
    """Of those that run on this GPU, the one in the checkpoint's precision, else the default."""
    variants = (Variant(match.recipe, name, hardware) for name in variant_names(match.recipe))
    runnable = [variant for variant in variants if not objection(variant, nodes)]
    return min(runnable, key=lambda variant: variant.entry.get("precision") != precision, default=None)
