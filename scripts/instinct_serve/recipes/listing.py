"""List the known chat models that fit some GPUs, by their recipes' own memory figures."""

import re
from dataclasses import dataclass

from instinct_serve.errors import Refusal
from instinct_serve.hardware import Hardware
from instinct_serve.recipes.catalog import Catalog
from instinct_serve.recipes.gates import precision_support
from instinct_serve.recipes.images import choose_image
from instinct_serve.recipes.lookup import checkpoint_of, variant_names
from instinct_serve.recipes.profiles import profile_recipes
from instinct_serve.recipes.selection import GPUS_IN_A_NODE, Selection, alternatives, is_same_model, select
from instinct_serve.recipes.summary import Summary, summary_of


@dataclass(frozen=True)
class Offer:
    model_id: str
    variant: str | None  # set where the id alone would choose another
    precision: str | None
    gpus: int | None  # None where the recipe gives no size
    verified: bool  # by upstream, on this very product
    emulated: bool
    needs_nightly: bool
    summary: Summary


@dataclass(frozen=True)
class Listing:
    offers: tuple[Offer, ...]
    too_large: tuple[str, ...]


def list_models(catalog: Catalog, hardware: Hardware, gpu_count: int, text: str = "") -> Listing:
    """One offer for each model: as named if that fits, else its first smaller variant that does."""
    offers: dict[str, Offer] = {}
    too_large = []
    for own, model_id in _entries(catalog, text):
        try:
            named = select(own, model_id, hardware)
        except Refusal:
            continue
        fitting = (one for one in (named, *alternatives(own, named, hardware)) if _fits(one, hardware, gpu_count))
        if selection := next(fitting, None):
            offers.setdefault(selection.model_id.lower(), _offer(own, selection, hardware, gpu_count))
        else:
            too_large.append(model_id)
    ordered = sorted(offers.values(), key=lambda offer: (not offer.verified, offer.model_id.lower()))
    return Listing(tuple(ordered), tuple(too_large))


def _entries(catalog: Catalog, text: str) -> list[tuple[Catalog, str]]:
    """Each matching id with a catalog of its recipe alone, so that the work grows linearly.

    Variants count where they are other models, or where only they match the text.
    """
    words = [_plain(word) for word in text.replace("/", " ").split()]

    def matches(model_id: str) -> bool:
        return all(word in _plain(model_id) for word in words)

    entries = []
    for name, recipe in catalog.recipes.items():
        listed: list[str] = []
        for model_id in filter(matches, (name, *(checkpoint_of(recipe, one) for one in variant_names(recipe)))):
            if not any(is_same_model(earlier, model_id) for earlier in listed):
                listed.append(model_id)
        entries += [(Catalog(catalog.docker_image, {name: recipe}), model_id) for model_id in listed]
    with_recipe = {name.lower() for name in catalog.recipes}
    profiles = [name for name in filter(matches, profile_recipes()) if name.lower() not in with_recipe]
    return entries + [(Catalog(catalog.docker_image), name) for name in profiles]


def _fewest_gpus(selection: Selection, hardware: Hardware) -> int | None:
    """More than a node has, where a node is too small."""
    needed = selection.vram_minimum_gb
    if not needed:
        return None
    return next((count for count in (1, 2, 4, 8) if count * round(hardware.vram_gb) >= needed), GPUS_IN_A_NODE + 1)


def _fits(selection: Selection, hardware: Hardware, gpu_count: int) -> bool:
    return (_fewest_gpus(selection, hardware) or 1) <= min(gpu_count, GPUS_IN_A_NODE)


def _offer(catalog: Catalog, selection: Selection, hardware: Hardware, gpu_count: int) -> Offer:
    fewest = _fewest_gpus(selection, hardware)
    stated = selection.tp if selection.tp and (fewest or 1) <= selection.tp <= gpu_count else None
    try:
        choose_image(catalog, selection, hardware)
        needs_nightly = False
    except Refusal:
        needs_nightly = True
    by_id_alone = select(catalog, selection.model_id, hardware, force=True).variant
    return Offer(
        model_id=selection.model_id,
        variant=None if by_id_alone == selection.variant else selection.variant,
        precision=selection.precision,
        gpus=stated or fewest,
        verified=selection.recipe.get("meta", {}).get("hardware", {}).get(hardware.product.lower()) == "verified",
        emulated=precision_support(selection.precision or "bf16", hardware) == "emulated",
        needs_nightly=needs_nightly,
        summary=summary_of(selection),
    )


def _plain(text: str) -> str:
    return re.sub(r"[\s_-]", "", text.lower())
