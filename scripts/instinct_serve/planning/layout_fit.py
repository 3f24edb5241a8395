"""One checkpoint on one layout: its arguments, its fit and the verdict."""

from dataclasses import dataclass, field, replace

from instinct_serve.arguments import Argument, Arguments, find, layer, without
from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.hardware import Hardware
from instinct_serve.models.checkpoint import Checkpoint, Unreadable
from instinct_serve.models.fit import Fit, settings_from
from instinct_serve.planning.cures import cured
from instinct_serve.planning.fit import FitCheck, check_fit, length_is_users
from instinct_serve.planning.fixes import LENGTH, Fix, with_remembered
from instinct_serve.planning.plan import ServerSpec
from instinct_serve.planning.proven import with_proven
from instinct_serve.planning.request import USER, Request
from instinct_serve.planning.slices import CACHE_BYTES, slice_arguments
from instinct_serve.recipes.images import ImageChoice
from instinct_serve.recipes.layering import Settings, layer_settings
from instinct_serve.recipes.selection import Selection
from instinct_serve.recipes.traits import ModelTraits


@dataclass(frozen=True)
class Layout:
    tp: int
    pp: int = 1
    dp: int = 1

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "DP": self.dp}
        return " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1 or name == "TP")


@dataclass(frozen=True)
class Candidate:
    """A checkpoint that may be served. `checkpoint` is None when it cannot be read."""

    selection: Selection
    checkpoint: Checkpoint | None
    image: ImageChoice
    warnings: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()
    for_adapters: Arguments = ()

    @property
    def precision(self) -> str | None:
        return (self.checkpoint.precision if self.checkpoint else None) or self.selection.precision


@dataclass(frozen=True)
class LayoutFit:
    candidate: Candidate
    layout: Layout
    settings: Settings
    check: FitCheck = field(default_factory=FitCheck)

    @property
    def fit(self) -> Fit | None:
        return self.check.fit

    @property
    def works(self) -> bool:
        return self.check.code is None

    @property
    def remaining_gb(self) -> float:
        return self.fit.remaining_for_kv_gb if self.fit else 0

    @property
    def holds_weights(self) -> bool:
        """It runs with some context, if not with the one that was asked for."""
        return self.check.code != "tp_not_divisible" and self.fit is not None and self.fit.verdict != "no"

    @property
    def comfortable(self) -> bool:
        return self.works and self.fit is not None and self.fit.verdict == "go"


def traits_of(checkpoint: Checkpoint | None) -> ModelTraits | None:
    if checkpoint is None:
        return None
    return ModelTraits(**{name: getattr(checkpoint, name) for name in ModelTraits.__dataclass_fields__})


def try_layout(candidate: Candidate, request: Request, hardware: Hardware, nodes: int, layout: Layout) -> LayoutFit:
    checkpoint = candidate.checkpoint
    settings = layer_settings(
        candidate.selection,
        hardware,
        candidate.image,
        traits_of(checkpoint),
        tp=layout.tp,
        pp=layout.pp,
        dp=layout.dp,
        nodes=nodes,
        goal=request.goal,
        enable=request.enable,
        disable=request.disable,
        user_arguments=(
            *request.arguments,
            *slice_arguments(request.memory, hardware, layout.tp * layout.pp * layout.dp),
        ),
        user_env=request.variables,
    )
    if request.memory and find(settings.arguments, CACHE_BYTES):
        dropped = Change(CACHE_BYTES, "Dropped: the recipe's size is for a whole GPU.")
        arguments = without(settings.arguments, CACHE_BYTES)
        settings = replace(settings, arguments=arguments, changes=(*settings.changes, dropped))
    settings = replace(settings, arguments=layer(settings.arguments, candidate.for_adapters))
    settings = _without_recipes_bad_values(settings)
    if request.goal and candidate.selection.task == "chat":
        proven = with_proven(_spec(settings, candidate, request), request.goal, checkpoint, hardware)
        settings = _changed(settings, *proven)
    settings = with_remembered(settings, candidate.fixes, layout.tp)
    settings = _changed(settings, *cured(_spec(settings, candidate, request), checkpoint, hardware, candidate.fixes))
    engine = settings_from(settings.arguments, candidate.image.version, settings.env)
    if checkpoint is None:
        return LayoutFit(candidate, layout, settings)
    if engine.expert_parallel and checkpoint.is_dense and not request.force:
        message = f"vLLM does not start with expert parallelism, since {checkpoint.model_id} has no experts."
        raise Refusal("usage", message, fix="Leave out --enable-expert-parallel.")
    is_users = length_is_users(settings.arguments)
    try:
        check = check_fit(checkpoint, hardware, engine, is_users)
    except Unreadable as unreadable:
        return LayoutFit(candidate, layout, _unsized(settings, request, unreadable))
    if check.fit and check.too_long and not is_users:
        native = check.fit.native_max_model_len
        why = f"The recipe's {check.fit.max_model_len} is beyond the checkpoint's own context of {native}."
        arguments = layer(settings.arguments, [Argument(LENGTH, (str(native),), "fit")])
        settings = replace(settings, arguments=arguments, changes=(*settings.changes, Change(LENGTH, why)))
        check = check_fit(checkpoint, hardware, replace(engine, max_model_len=native), is_users)
    return LayoutFit(candidate, layout, settings, check)


def _spec(settings: Settings, candidate: Candidate, request: Request) -> ServerSpec:
    model, image = candidate.selection.model_id, candidate.image.image
    return ServerSpec(model, image, settings.arguments, settings.env, settings.env_origins, request.passed_env)


def _changed(settings: Settings, spec: ServerSpec, changes: tuple[Change, ...]) -> Settings:
    # The reason for a value that was replaced no longer holds.
    earlier = (change for change in settings.changes if all(change.what != new.what for new in changes))
    return replace(
        settings, arguments=spec.arguments, env=spec.env, env_origins=spec.env_origins, changes=(*earlier, *changes)
    )


def _without_recipes_bad_values(settings: Settings) -> Settings:
    """The user can correct a value of their own, but not the recipe."""
    if not _complaint(*settings.arguments):
        return settings
    bad = {one: why for one in settings.arguments if one.origin != USER and (why := _complaint(one))}
    return replace(
        settings,
        arguments=without(settings.arguments, *(argument.key for argument in bad)),
        changes=(*settings.changes, *(Change(argument.flag, f"Dropped: {why}") for argument, why in bad.items())),
    )


def _complaint(*arguments: Argument) -> str | None:
    try:
        settings_from(arguments, None)
    except Refusal as refusal:
        return refusal.message
    return None


def _unsized(settings: Settings, request: Request, unreadable: Unreadable) -> Settings:
    """The config was sized when it was read, so --hf-overrides is what broke it."""
    cause = f"With --hf-overrides: {unreadable.message}"
    if not request.force and any(argument.key.startswith("--hf-overrides") for argument in request.arguments):
        raise Refusal("usage", cause, fix="Correct --hf-overrides. --force tries it anyway.")
    return replace(settings, warnings=(*settings.warnings, f"The fit is not checked. {cause}"))
