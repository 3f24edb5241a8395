"""What a model cannot run without, by the kinds in data/model_needs.json."""

import re
from collections.abc import Mapping
from typing import Any

from instinct_serve.diagnosis.edits import Edit
from instinct_serve.diagnosis.entries import fits
from instinct_serve.diagnosis.setup import Setup
from instinct_serve.files import bundled


def kinds_of(setup: Setup) -> dict[str, Mapping[str, Any]]:
    """Any sign counts: a kind that is taken wrongly costs one cure, and one that is missed breaks the model."""
    names = [setup.architecture, setup.model, setup.recipe]
    settings = [" ".join((argument.key, *argument.values)) for argument in setup.arguments or ()]
    settings += [f"gpu {setup.gfx}", f"precision {setup.precision}"]
    kinds = bundled("model_needs")["kinds"]
    found = {
        name
        for name, kind in kinds.items()
        if name in setup.shown
        or any(fits(kind.get("names", ()), text) for text in names)
        or any(fits(kind.get("settings", ()), text) for text in settings)
    }
    found |= {wider for name in found for wider in kinds[name].get("is_also", ())}
    return {name: kind for name, kind in kinds.items() if name in found and found.isdisjoint(kind.get("but_not", ()))}


def is_ruled_out(edit: Edit, kinds: Mapping[str, Mapping[str, Any]]) -> bool:
    return any(_does(edit, kind.get("never", ())) for kind in kinds.values())


def heavy_cost(edit: Edit, kinds: Mapping[str, Mapping[str, Any]]) -> str:
    """Why this model would run far slower with the edit, if it would."""
    return next((kind["cost"] for kind in kinds.values() if _does(edit, kind.get("costly", ()))), "")


def exception_to(edit: Edit, setup: Setup) -> str:
    """Where the model is not known, the models for which the edit would be wrong."""
    kinds = () if setup.names_its_model else bundled("model_needs")["kinds"].values()
    return next((kind["such_as"] for kind in kinds if "such_as" in kind and _does(edit, kind["never"])), "")


def _does(edit: Edit, effects: list[str]) -> bool:
    done = [f"{name}={'' if value is None else value or 'on'}" for name, value in edit.settings.items()]
    return any(re.fullmatch(effect, one) for effect in effects for one in done)
