"""A departure from the recipe or from what was asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from instinct_serve.arguments import Arguments


@dataclass(frozen=True)
class Change:
    """`what` is a flag, a variable's name, `image` or `model_id`."""

    what: str
    why: str


@dataclass(frozen=True)
class Remedy:
    """`what` is the flag or variable; `why` gives the cause and the cost. `drop_keys` are Argument keys."""

    what: str
    why: str
    set_arguments: Arguments = ()
    drop_keys: tuple[str, ...] = ()
    set_env: Mapping[str, str] = field(default_factory=dict)
    needs_consent: bool = False
    drop_env: tuple[str, ...] = ()
