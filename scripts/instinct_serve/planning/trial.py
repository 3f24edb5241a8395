"""One checkpoint on one layout: its arguments, its fit and the verdict."""

from dataclasses import dataclass, replace

from instinct_serve.arguments import Argument, find, without
from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.hardware import Hardware
from instinct_serve.models.checkpoint import Checkpoint, Unreadable
from instinct_serve.models.fit import EngineSettings, Fit, estimate_fit, settings_from
from instinct_serve.models.overhead import budget_gb
from instinct_serve.models.parallel import split_problem
from instinct_serve.planning.layouts import Layout
from instinct_serve.planning.request import USER, Request
from instinct_serve.recipes.images import ImageChoice
from instinct_serve.recipes.layering import Settings, layer_settings
from instinct_serve.recipes.selection import Selection
from instinct_serve.recipes.traits import ModelTraits


@dataclass(frozen=True)
class Candidate:
    """A checkpoint that may be served. `checkpoint` is None when it cannot be read."""

    selection: Selection
    checkpoint: Checkpoint | None
    image: ImageChoice
    warnings: tuple[str, ...] = ()

    @property
    def precision(self) -> str | None:
        return (self.checkpoint.precision if self.checkpoint else None) or self.selection.precision


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    layout: Layout
    settings: Settings
    fit: Fit | None = None
    code: str | None = None  # why it cannot work, as an error code and in words
    problem: str = ""

    @property
    def works(self) -> bool:
        return self.code is None

    @property
    def remaining_gb(self) -> float:
        return self.fit.remaining_for_kv_gb if self.fit else 0

    @property
    def holds_weights(self) -> bool:
        """It runs with some context, if not with the one that was asked for."""
        return self.code != "tp_not_divisible" and self.fit is not None and self.fit.verdict != "no"

    @property
    def comfortable(self) -> bool:
        return self.works and self.fit is not None and self.fit.verdict == "go"


def traits_of(checkpoint: Checkpoint | None) -> ModelTraits | None:
    if checkpoint is None:
        return None
    return ModelTraits(
        config=checkpoint.config,
        architectures=checkpoint.architectures,
        precision=checkpoint.precision,
        is_moe=checkpoint.is_moe,
        is_dense=checkpoint.is_dense,
        needs_remote_code=checkpoint.needs_remote_code,
        special_tokens=checkpoint.special_tokens,
        chat_template=checkpoint.chat_template,
    )


def try_layout(candidate: Candidate, request: Request, hardware: Hardware, nodes: int, layout: Layout) -> Trial:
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
        user_arguments=request.arguments,
        user_env=request.env,
    )
    try:
        engine = settings_from(settings.arguments, candidate.image.version, settings.env)
    except Refusal:
        settings = _without_recipes_bad_values(settings)
        engine = settings_from(settings.arguments, candidate.image.version, settings.env)
    if checkpoint is None:
        return Trial(candidate, layout, settings)
    if engine.expert_parallel and checkpoint.is_dense and not request.force:
        message = f"vLLM does not start with expert parallelism, since {checkpoint.model_id} has no experts."
        raise Refusal("usage", message, fix="Leave out --enable-expert-parallel.")
    try:
        fit = estimate_fit(checkpoint, hardware.vram_gb, engine, hardware.gfx)
    except Unreadable as unreadable:
        return Trial(candidate, layout, _unsized(settings, request, unreadable))
    if problem := split_problem(checkpoint, engine):
        return Trial(candidate, layout, settings, fit, "tp_not_divisible", problem.rstrip("."))
    if problem := _shortfall(fit, engine, length_is_users(settings)):
        return Trial(candidate, layout, settings, fit, "does_not_fit", problem)
    return Trial(candidate, layout, settings, fit)


def _without_recipes_bad_values(settings: Settings) -> Settings:
    """The user can correct a value of their own, but not the recipe."""
    bad = {one: why for one in settings.arguments if one.origin != USER and (why := _complaint(one))}
    return replace(
        settings,
        arguments=without(settings.arguments, *(argument.key for argument in bad)),
        changes=(*settings.changes, *(Change(argument.flag, f"Dropped: {why}") for argument, why in bad.items())),
    )


def _complaint(argument: Argument) -> str | None:
    try:
        settings_from((argument,), None)
    except Refusal as refusal:
        return refusal.message
    return None


def _unsized(settings: Settings, request: Request, unreadable: Unreadable) -> Settings:
    """The config was sized when it was read, so --hf-overrides is what broke it."""
    cause = f"With --hf-overrides: {unreadable.message}"
    if not request.force and any(argument.key.startswith("--hf-overrides") for argument in request.arguments):
        raise Refusal("usage", cause, fix="Correct --hf-overrides. --force tries it anyway.")
    return replace(settings, warnings=(*settings.warnings, f"The fit is not checked. {cause}"))


def length_is_users(settings: Settings) -> bool:
    length = find(settings.arguments, "--max-model-len")
    return length is not None and length.origin == USER and not is_automatic(length.value)


def is_automatic(length: str | None) -> bool:
    """vLLM then takes the longest context that fits."""
    return length in ("auto", "-1")


def _shortfall(fit: Fit, engine: EngineSettings, length_is_fixed: bool) -> str | None:
    if fit.verdict == "no":
        share = f" at --gpu-memory-utilization {engine.gpu_memory_utilization}" * bool(engine.gpu_memory_utilization)
        left = f", which leaves only {fit.remaining_for_kv_gb:.1f} for the cache" * (fit.remaining_for_kv_gb > 0)
        return (
            f"each GPU needs {fit.weights_per_gpu_gb:.1f} GiB for weights and {fit.overhead_gb:.1f} for overhead, "
            f"and vLLM may use {budget_gb(fit.vram_gb, engine):.1f} of its {fit.vram_gb:.0f}{share}{left}"
        )
    if length_is_fixed and fit.recommended_max_model_len < fit.max_model_len:
        return f"the cache holds {fit.recommended_max_model_len} tokens, not the {fit.max_model_len} asked for"
    return None
