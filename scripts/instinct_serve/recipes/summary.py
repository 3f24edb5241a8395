"""A model's size, context and tool calling, as far as its recipe and its name tell."""

import re
from dataclasses import dataclass

from instinct_serve.recipes.profiles import profile_of
from instinct_serve.recipes.selection import Selection, is_same_model

_COUNT = r"(\d{1,4}(?:\.\d{1,2})?)([MBT])"
_BILLIONS = {"M": 0.001, "B": 1, "T": 1000}


@dataclass(frozen=True)
class Summary:
    """None means not stated."""

    parameters_b: float | None
    active_b: float | None  # for each token
    context_length: int | None
    tool_calling: bool | None


def summary_of(selection: Selection) -> Summary:
    model, name = selection.recipe.get("model", {}), selection.model_id.rpartition("/")[2]
    profile = profile_of(selection.model_id) or profile_of(selection.recipe_id)
    # A recipe's figures are those of its main model, and a variant may be another size.
    own = model if is_same_model(model.get("model_id", ""), selection.model_id) else {}
    total = _billions(own.get("parameter_count", ""), "^") or _billions(name, "(?:^|[-_])")
    active = _billions(own.get("active_parameters", ""), "^") or _billions(name, "[-_]A")
    if model.get("architecture") == "dense" and not active:
        active = total
    elif model.get("architecture") == "moe" and active == total:
        active = None
    length = own.get("context_length") or str(profile_of(selection.model_id).get("context_length", ""))
    has_parser = "tool_calling" in selection.recipe.get("features", {}) or "tool_parser" in profile
    has_parser = has_parser or any("--tool-call-parser" in word for word in model.get("base_args", ()))
    return Summary(total, active, (int(length) or None) if length.isdecimal() else None, has_parser or None)


def _billions(text: str, before: str) -> float | None:
    # In Llama-4-Scout-17B-16E, the count is that of the active parameters.
    found = re.search(rf"{before}{_COUNT}(?![A-Z]|-\d+E\b)", text.upper(), re.ASCII)
    return (round(float(found[1]) * _BILLIONS[found[2]], 3) or None) if found else None
