"""Apply a remedy, now or because it worked before."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from instinct_serve.arguments import Arguments, find, layer, render, without
from instinct_serve.changes import Change, Remedy
from instinct_serve.hardware import Hardware
from instinct_serve.models.settings import EngineSettings, settings_from
from instinct_serve.planning.plan import ServerSpec
from instinct_serve.planning.request import USER
from instinct_serve.recipes.layering import Settings

ORIGIN = "recovery"
LENGTH = "--max-model-len"
Subject = tuple[str, str, str]  # the model, image and GPU that a fix is for
Layered = TypeVar("Layered", ServerSpec, Settings)


@dataclass(frozen=True)
class Fix:
    """A remedy that got a launch started, at this tensor-parallel size and with these choices about memory."""

    remedy: Remedy
    tp: int
    memory_flags: tuple[str, ...] = ()


def subject_of(model: str, image: str, hardware: Hardware) -> Subject:
    return model, image, f"{hardware.product} {hardware.vram_gb:.0f} GiB"


def memory_flags(arguments: Arguments) -> tuple[str, ...]:
    """What the user, a goal or the layout has set that changes the room for the cache."""
    chosen = [one for one in arguments if one.origin.startswith((USER, "goal", "layout", "--lora"))]
    others = without(chosen, LENGTH, "--tensor-parallel-size")
    return tuple(sorted(" ".join(one.tokens()) for one in others if settings_from((one,), None) != EngineSettings()))


def overrides_user(settings: Layered, remedy: Remedy) -> bool:
    keys = {*remedy.drop_keys, *(argument.key for argument in remedy.set_arguments)}
    return any(argument.origin == USER and argument.key in keys for argument in settings.arguments) or any(
        settings.env_origins.get(name) == USER for name in (*remedy.set_env, *remedy.drop_env)
    )


def with_remedy(settings: Layered, remedy: Remedy) -> Layered:
    added = [replace(argument, origin=ORIGIN) for argument in remedy.set_arguments]
    return replace(
        settings,
        arguments=layer(without(settings.arguments, *remedy.drop_keys), added),
        env={name: value for name, value in {**settings.env, **remedy.set_env}.items() if name not in remedy.drop_env},
        env_origins={**settings.env_origins, **dict.fromkeys(remedy.set_env, ORIGIN)},
    )


def with_remembered(settings: Settings, fixes: Sequence[Fix], tp: int) -> Settings:
    for fix in fixes:
        fixed = with_remedy(settings, fix.remedy)
        same = sorted(render(fixed.arguments)) == sorted(render(settings.arguments)) and fixed.env == settings.env
        if not same and _still_holds(fix, settings, tp) and not overrides_user(settings, fix.remedy):
            why = f"Remembered from an earlier launch: {fix.remedy.why}"
            settings = replace(fixed, changes=(*settings.changes, Change(fix.remedy.what, why)))
    return settings


def _still_holds(fix: Fix, settings: Settings, tp: int) -> bool:
    """A remedy that sets a flag is about memory, which changes with the layout. A cap is about the very same room."""
    if fix.remedy.set_arguments and fix.tp != tp:
        return False
    if not find(fix.remedy.set_arguments, LENGTH):
        return True
    cap, length = (settings_from(one, None).max_model_len for one in (fix.remedy.set_arguments, settings.arguments))
    return (cap or 0) <= (length or 2**63) and fix.memory_flags == memory_flags(settings.arguments)
