"""Choose the recipe, the variant and so the checkpoint that a model id stands for on this GPU."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from instinct_serve.arguments import value_of
from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.hardware import Hardware
from instinct_serve.recipes.blacklist import objection_by_name
from instinct_serve.recipes.catalog import Catalog
from instinct_serve.recipes.gates import objection_to_precision, overrule, precision_support
from instinct_serve.recipes.lookup import Match, checkpoint_of, find_recipe, variant_names
from instinct_serve.recipes.profiles import profile_recipes
from instinct_serve.recipes.resolve import DEFAULT_STRATEGY, Variant
from instinct_serve.recipes.tokens import read_tokens

GPUS_IN_A_NODE = 8
PRECISION_WORD = re.compile(r"(bf|(nv|mx)?fp|int)\d+|w\d+a\d+|awq|gptq|dynamic|block|quantized|qat|ct")
_SUGGESTIONS = 5


@dataclass(frozen=True)
class Selection:
    model_id: str  # the checkpoint to serve
    recipe_id: str | None = None
    source: str = "none"  # recipe, profile or none
    variant: str | None = None
    precision: str | None = None
    precision_reason: str = "as the checkpoint is stored"
    tp: int | None = None  # only where the recipe states one
    default_tp: int | None = None  # for a checkpoint that cannot be read
    vram_minimum_gb: float | None = None
    changes: tuple[Change, ...] = ()
    warnings: tuple[str, ...] = ()
    pipeline_parallel: bool = True  # false where the recipe spreads over nodes only by tensor parallelism
    exact: bool = True  # false where the recipe is that of another release of the model
    borrowed: bool = False  # the recipe is that of the model which this checkpoint seems to be made from
    task: str = "chat"
    recipe: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def on(self, hardware: Hardware) -> Variant:
        return Variant(self.recipe, self.variant, hardware)


def select(
    catalog: Catalog,
    model_id: str,
    hardware: Hardware,
    *,
    variant: str | None = None,
    force: bool = False,
    nodes: int = 1,
    task: str = "chat",
) -> Selection:
    """Without `variant`, the checkpoint that was named is the one served, even where the recipe prefers another."""
    match = None if model_id.startswith(("/", "~", ".")) else find_recipe(catalog, model_id)
    warnings = overrule(objection_by_name(model_id, match.recipe if match else {}, task), force)
    if match is None:
        if variant is not None and variant.strip().lower() != "default":
            fix = "Leave out --variant, and name the checkpoint that you want."
            raise Refusal("usage", f"{model_id} has no recipe, so it has no variant {variant!r}.", fix)
        nvfp4 = "nvfp4" if "nvfp4" in _words(model_id) else None
        warnings += overrule(objection_to_precision(model_id, nvfp4, hardware), force)
        return Selection(model_id, warnings=warnings, task=task)
    return replace(_from_recipe(match, model_id, hardware, variant, force, nodes, warnings), task=task)


def _from_recipe(
    match: Match, asked: str, hardware: Hardware, variant: str | None, force: bool, nodes: int, forced: tuple[str, ...]
) -> Selection:
    names = variant_names(match.recipe)
    objections = {name: objection(Variant(match.recipe, name, hardware), nodes) for name in names}
    runnable = [name for name in names if not objections[name]]
    named = [name for name in match.variants if name in runnable] or list(match.variants) or names
    name, why = named[0], "the recipe's default"
    if variant is not None:
        name, why = _variant_called(variant, match), "asked for with --variant"
    elif match.variants and not objections[name]:
        why = "as the checkpoint is stored"
    elif (refused := objections[name]) and not force and asked.lower() == match.recipe_id.lower():
        # The recipe's own name stands for the model, not for one precision of it.
        same = [other for other in runnable if is_same_model(asked, checkpoint_of(match.recipe, other))]
        if same:
            name = min(same, key=lambda other: _rank(Variant(match.recipe, other, hardware)))
            why = f"chosen because {refused.message.rstrip('.')}"
    if (refused := objections[name]) and runnable:
        refused.fix = f"Use --variant {' or '.join(runnable)}. --force tries it anyway."
    warnings = forced + overrule(refused, force)
    selection = describe(match.recipe_id, match.source, Variant(match.recipe, name, hardware), why)
    if not match.exact and (variant is None or name in match.variants):
        warning = f"{asked} has no recipe of its own, so that of {selection.model_id} is used."
        return replace(selection, model_id=asked, exact=False, warnings=(*warnings, warning))
    changes = _substitution(asked, selection, why)
    return replace(selection, changes=changes, warnings=warnings)


def alternatives(catalog: Catalog, selection: Selection, hardware: Hardware) -> tuple[Selection, ...]:
    """The same model in fewer bits: native precisions first, and among those the least reduced."""
    recipe_id = selection.recipe_id or ""
    if recipe_id not in catalog.recipes or selection.borrowed:
        return ()
    recipe = catalog.recipes[recipe_id]
    smaller = [
        variant
        for variant in (Variant(recipe, name, hardware) for name in recipe["variants"])
        if 0 < _bits(variant.entry.get("precision")) < _bits(selection.precision)
        and is_same_model(selection.model_id, checkpoint_of(recipe, variant.name or ""))
        and not objection(variant)
    ]
    why = f"chosen because the {selection.precision} checkpoint does not fit"
    found = [describe(recipe_id, selection.source, variant, why) for variant in sorted(smaller, key=_rank)]
    return tuple(
        replace(one, task=selection.task, changes=_substitution(selection.model_id, one, why)) for one in found
    )


def suggest(catalog: Catalog, text: str) -> tuple[str, ...]:
    """Known chat models whose ids are close to `text`, the closest first."""
    import difflib

    wanted = _letters(text.strip().rstrip("/").rpartition("/")[2][:200])
    words = _words(text[:200])
    scores = {}
    for recipe_id, recipe in {**profile_recipes(), **catalog.recipes}.items():
        for model_id in {recipe_id, *(checkpoint_of(recipe, name) for name in recipe["variants"])}:
            name = _letters(model_id.rpartition("/")[2])
            contains = len(wanted) > 2 and (wanted in name or words <= _words(model_id))
            score = difflib.SequenceMatcher(None, wanted, name).ratio() + contains
            if score >= 0.75 and not objection_by_name(model_id, recipe):
                scores[model_id] = score
    return tuple(sorted(scores, key=lambda model_id: (-scores[model_id], model_id))[:_SUGGESTIONS])


def objection(variant: Variant, nodes: int = 1) -> Refusal | None:
    """Why the recipe rules this variant out on this GPU, if it does."""
    model_id, product = checkpoint_of(variant.recipe, variant.name or ""), variant.hardware.product
    fix = "Choose a model that the `models` command lists for this GPU. --force tries it anyway."
    if variant.status() == "unsupported":
        return Refusal("unsupported_hardware", f"The recipe marks {model_id} as unsupported on the {product}.", fix)
    if refusal := objection_to_precision(model_id, variant.entry.get("precision"), variant.hardware):
        return refusal
    if set(variant.entry.get("precision_hardware", {}).values()) - {"amd"}:
        return Refusal("unsupported_precision", f"{model_id} does not run on AMD GPUs, by its recipe.", fix)
    if not variant.is_listed_for_gpu():
        listed = ", ".join(variant.entry["supported_hardware"][:12])
        return Refusal("unsupported_hardware", f"{model_id} is for {listed} only, by its recipe.", fix)
    layouts = [strategy for strategy in (DEFAULT_STRATEGY, "single_node_tep") if variant.offers(strategy)]
    if nodes == 1 and not any(variant.min_gpus(strategy) <= GPUS_IN_A_NODE for strategy in layouts):
        fix = "Give --host once for each of several nodes. --force tries one anyway."
        return Refusal("unsupported_hardware", f"The recipe has no layout of {model_id} for one {product} node.", fix)
    return None


def describe(recipe_id: str, source: str, variant: Variant, why: str) -> Selection:
    precision, needed = variant.entry.get("precision"), variant.entry.get("vram_minimum_gb")
    support = f"; {precision_support(precision, variant.hardware)} on {variant.hardware.gfx}" if precision else ""
    tp = _stated_tp(variant)
    by_size = (1 if needed <= round(variant.hardware.vram_gb) else GPUS_IN_A_NODE) if needed else None
    floor = GPUS_IN_A_NODE if variant.min_gpus(DEFAULT_STRATEGY) > 1 else None
    return Selection(
        model_id=checkpoint_of(variant.recipe, variant.name or ""),
        recipe_id=recipe_id,
        source=source,
        variant=variant.name,
        precision=precision,
        precision_reason=why + support,
        tp=tp,
        default_tp=tp or floor or by_size,
        vram_minimum_gb=needed,
        pipeline_parallel=variant.offers("multi_node_tp_pp")
        or not (variant.offers("multi_node_tp") or variant.offers("multi_node_tep")),
        recipe=variant.recipe,
    )


def _stated_tp(variant: Variant) -> int | None:
    """Upstream sets its own TP flag where the strategy's layers begin, so only a flag after that counts."""
    layers = variant.layers(DEFAULT_STRATEGY)
    late = layers[[layer.section for layer in layers].index(DEFAULT_STRATEGY) :]
    arguments = [argument for layer in late for argument in read_tokens(layer.tokens, "")[0]]
    flagged = value_of(arguments, "--tensor-parallel-size") or ""
    tp = int(flagged) if re.fullmatch(r"[1-9][0-9]{0,3}", flagged) else variant.declared_tp()
    return min(tp, GPUS_IN_A_NODE) if tp else None


def _variant_called(text: str, match: Match) -> str:
    wanted = text.strip().lower().replace("-", "_")
    variants = match.recipe["variants"]
    by_name = [name for name in variants if name.lower().replace("-", "_") == wanted]
    by_precision = [name for name, entry in variants.items() if entry.get("precision") == wanted]
    named = [name for name in by_precision if name in match.variants]
    if found := by_name or named or (by_precision if len(by_precision) == 1 else []):
        return str(found[0])
    offered = ", ".join(f"{name} ({entry.get('precision', 'as stored')})" for name, entry in variants.items())
    raise Refusal("usage", f"{match.recipe_id} has no variant {text!r}.", fix=f"Give --variant one of: {offered}.")


def _substitution(asked: str, selection: Selection, why: str) -> tuple[Change, ...]:
    if asked.lower() == selection.model_id.lower():
        return ()
    return (Change("model_id", f"{selection.model_id} in place of {asked}: variant {selection.variant}, {why}."),)


def _rank(variant: Variant) -> tuple[bool, int]:
    precision = variant.entry.get("precision", "")
    return precision_support(precision, variant.hardware) != "native", -_bits(precision)


def _bits(precision: str | None) -> int:
    """0 where the name does not say."""
    match = re.fullmatch(r"[a-z]+(\d+)", precision or "")
    return int(match[1]) if match else 0


def is_same_model(model_id: str, other_id: str) -> bool:
    """Recipes also use variants for other sizes and releases, which are no stand-ins for the model."""
    name, other = (_words(one.rpartition("/")[2]) for one in (model_id, other_id))
    return {word for word in name if not PRECISION_WORD.fullmatch(word)} <= other


def _words(text: str) -> set[str]:
    return set(re.findall(r"(?:[a-z0-9]|(?<=\d)\.(?=\d))+", text.lower()))


def _letters(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())
