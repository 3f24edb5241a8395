"""Find a model's recipe by its id."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from instinct_serve.recipes.catalog import Catalog
from instinct_serve.recipes.profiles import profile_recipes

_DATE = re.compile(r"-(\d\d-20\d\d|20\d\d-\d\d(-\d\d)?|20\d{4}(\d\d)?|(0[1-9]|1[0-2])[0-3]\d|[23]\d(0[1-9]|1[0-2]))$")
# A version is a suffix only after a size or a number: the V3 of DeepSeek-V3 is the name itself.
_VERSION = re.compile(r"(/.*\d.*)-v\d+(\.\d+)*$")


@dataclass(frozen=True)
class Match:
    """`variants` are those whose checkpoint was named, the default first. `exact` is false for another release."""

    recipe_id: str
    source: str
    variants: tuple[str, ...]
    exact: bool
    recipe: Mapping[str, Any] = field(repr=False)


def checkpoint_of(recipe: Mapping[str, Any], variant: str) -> str:
    return str(recipe["variants"][variant].get("model_id") or recipe["model"]["model_id"])


def variant_names(recipe: Mapping[str, Any]) -> list[str]:
    return sorted(recipe["variants"], key=lambda name: name != "default")


def find_recipe(catalog: Catalog, model_id: str) -> Match | None:
    """By exact id in any letter case, then without a date or version suffix, then among our profiles."""
    wanted = model_id.lower()
    for source, recipes in (("recipe", catalog.recipes), ("profile", profile_recipes())):
        ids = list(_ids(recipes))
        named = [(recipe_id, name) for recipe_id, name in ids if name == wanted]
        if not named:
            related = [(recipe_id, name) for recipe_id, name in ids if _undated(name) == _undated(wanted)]
            # The plain name if there is one, else the latest release.
            best = max((name for _, name in related), key=lambda name: (name == _undated(name), name), default=None)
            named = [(recipe_id, name) for recipe_id, name in related if name == best]
        if named:
            recipe_id, name = min(named, key=lambda pair: pair[0].lower() != pair[1])
            recipe = recipes[recipe_id]
            variants = tuple(key for key in variant_names(recipe) if checkpoint_of(recipe, key).lower() == name)
            return Match(recipe_id, source, variants, name == wanted, recipe)
    return None


def known_ids(catalog: Catalog) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Each recipe's or profile's id, with each id that leads to it, and the recipe."""
    recipes = {**profile_recipes(), **catalog.recipes}
    return ((recipe_id, model_id, recipes[recipe_id]) for recipe_id, model_id in _ids(recipes))


def _ids(recipes: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    for recipe_id, recipe in recipes.items():
        yield recipe_id, recipe_id.lower()
        for variant in recipe["variants"]:
            yield recipe_id, checkpoint_of(recipe, variant).lower()


def _undated(model_id: str) -> str:
    return _VERSION.sub(r"\1", _DATE.sub("", model_id))
