"""Take out of a base model's recipe what holds only for the publisher's own checkpoint."""

import re

from instinct_serve.files import bundled
from instinct_serve.recipes.draft import Draft
from instinct_serve.recipes.traits import ModelTraits


def drop_publishers_own(draft: Draft, traits: ModelTraits, precision: str | None, enabled: set[str]) -> None:
    """`precision` is that of the recipe's variant, and `enabled` holds the features that the user asked for."""
    rules = bundled("base_models")
    asked_for = {f"recipe: feature {name}" for name in enabled}
    differs = precision != traits.precision
    other_precision = f"Dropped: the recipe has it for {precision} weights, and these are {traits.precision}."
    for argument in (one for one in draft.arguments if one.origin not in asked_for):
        flag = argument.key.partition(".")[0]
        if why := rules["not_inherited"].get(flag) or rules["not_inherited"].get(f"{flag} {argument.value}"):
            draft.drop(argument.key, f"Dropped: {why}.")
        elif flag == "--chat-template" and traits.chat_template:
            draft.drop(argument.key, "Dropped: this checkpoint brings its own template.")
        elif differs and re.search(rules["bound_to_precision"], flag):
            draft.drop(argument.key, other_precision)
    for name in [name for name in draft.env if differs and re.search(rules["bound_to_precision"], name)]:
        draft.drop_env(name, other_precision)
