"""The one verdict on whether settings fit. New plans, saved plans, retries and `estimate-vram` all take it."""

from dataclasses import dataclass

from instinct_serve.arguments import Argument, Arguments, find, layer
from instinct_serve.changes import Change
from instinct_serve.hardware import GIB, Hardware
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.fit import EngineSettings, Fit, estimate_fit, settings_from
from instinct_serve.models.overhead import budget_gb
from instinct_serve.models.parallel import split_problem
from instinct_serve.planning.fixes import LENGTH
from instinct_serve.planning.known_faults import judged
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import USER
from instinct_serve.planning.widening import as_loaded
from instinct_serve.versions import image_version


@dataclass(frozen=True)
class FitCheck:
    fit: Fit | None = None  # None where the checkpoint cannot be read
    code: str | None = None  # why it cannot work on these GPUs, as an error code and in words
    problem: str = ""
    too_long: bool = False  # the length is beyond the model's own, on any GPUs


def check_fit(checkpoint: Checkpoint, hardware: Hardware, engine: EngineSettings, length_is_fixed: bool) -> FitCheck:
    fit = estimate_fit(checkpoint, hardware.vram_gb, engine, hardware.gfx)
    too_long = 0 < fit.native_max_model_len < fit.max_model_len and not engine.allow_long
    if problem := split_problem(checkpoint, engine):
        return FitCheck(fit, "tp_not_divisible", problem.rstrip("."), too_long)
    problem = _shortfall(fit, engine, length_is_fixed)
    return FitCheck(fit, "does_not_fit" if problem else None, problem or "", too_long)


def length_is_users(arguments: Arguments) -> bool:
    length = find(arguments, LENGTH)
    return length is not None and length.origin == USER and length.value not in ("auto", "-1")


def with_fit(plan: Plan, fit: Fit, may_cap: bool) -> Plan:
    """The plan with this fit. With `may_cap`, a context that is not the user's own is cut to what the cache holds."""
    arguments, length = plan.spec.arguments, fit.recommended_max_model_len
    speed = plan.explanation.predicted_speed if fit.to_json() == plan.explanation.fit else ""
    plan = plan.with_explanation(fit=fit.to_json(), max_model_len=fit.max_model_len, predicted_speed=speed)
    if length_is_users(arguments) or not 0 < length < fit.max_model_len:
        return plan
    if not settings_from(arguments, None).auto_length:
        if not may_cap:
            return plan
        whose = "model" if fit.max_model_len == fit.native_max_model_len else "recipe"
        why = f"Capped at {length} of the {whose}'s {fit.max_model_len} tokens: the cache holds no more."
        capped = layer(arguments, [Argument(LENGTH, (str(length),), "fit")])
        plan = plan.with_spec(arguments=capped).noting(Change(LENGTH, why))
    return plan.with_explanation(max_model_len=length)


def fitted_again(plan: Plan, checkpoint: Checkpoint | None, may_cap: bool) -> tuple[Plan, FitCheck]:
    """An earlier fit is not trusted, nor are its faults: the arguments may have changed, or the checkpoint."""
    plan, spec = judged(plan, checkpoint), plan.spec
    engine = settings_from(spec.arguments, image_version(spec.image), spec.env)
    if checkpoint is None:
        unchecked = plan.explanation.fit and f"The fit is not checked again: {spec.model} cannot be read now."
        length = engine.max_model_len or plan.explanation.max_model_len
        return plan.with_explanation(fit=None, max_model_len=length).noting(unchecked or None), FitCheck()
    checkpoint, _ = as_loaded(checkpoint, plan.placement.hardware, image_version(spec.image), spec.env)
    is_fixed = length_is_users(spec.arguments) or not (may_cap or engine.auto_length)
    check = check_fit(checkpoint, plan.placement.hardware, engine, is_fixed)
    assert check.fit
    plan = plan.with_explanation(weight_memory_gb=round(checkpoint.weight_bytes / GIB, 2))
    return with_fit(plan, check.fit, may_cap), check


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
