"""The predicted speed of a plan."""

from dataclasses import replace

from instinct_serve.arguments import Arguments, parse_arguments, render, value_of
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.settings import EngineSettings, settings_from
from instinct_serve.models.speed import Speed, Workload, requests_held, timed
from instinct_serve.models.speed_calibration import Calibration, Measurement, correction
from instinct_serve.models.speed_work import Work, work_of
from instinct_serve.planning.plan import Plan
from instinct_serve.versions import image_version

_SEQUENCES = "--max-num-seqs"
_READ_FOR_SPEED = (
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size", "--enable-expert-parallel"),
    *("--kv-cache-dtype", "--quantization", "--enforce-eager", "--speculative-config", _SEQUENCES),
)


def speed_of(
    plan: Plan, checkpoint: Checkpoint | None, workload: Workload, calibration: Calibration | None = None
) -> Speed | None:
    """None for a group, for pipeline stages, and where the model's active weights or the GPU's rates are unknown.

    `checkpoint` is as it was read. Speculative decoding and eager mode count only through `calibration`.
    """
    spec, hardware = plan.spec, plan.placement.hardware
    if checkpoint is None or (work := work_in(plan, checkpoint)) is None:
        return None
    most = most_each(plan, work, workload)
    tpot_ms, throughput = timed(work, workload, most)
    doubts = (*work.doubts, *_unmodelled(work.engine))
    kind = "doubtful" if doubts else "usual"
    runs = {one: ran for one in calibration or () if (ran := _work_of_run(one, checkpoint, hardware, work.engine))}
    if runs:
        alike = [one for one, ran in runs.items() if one.image == spec.image and _layout(ran) == _layout(work)]
        factors = correction(alike or list(runs), lambda one: _as_predicted(one, runs[one]), workload)
        tpot_ms, throughput = tpot_ms * factors[0], throughput * factors[1]
        # A run in another layout answers every doubt but those about this layout.
        doubts = () if alike else tuple(one for one in work.doubts if all(one not in r.doubts for r in runs.values()))
        settled = "calibrated_doubtful" if kind == "doubtful" else "calibrated" if alike else "calibrated_elsewhere"
        kind = "doubtful" if doubts else settled
    low, high = bundled("speed")["ranges"][kind]
    return Speed(
        tpot_ms=_rounded(tpot_ms),
        output_tokens_per_s=_rounded(throughput),
        output_tokens_per_s_range=(_rounded(throughput * low), _rounded(throughput * high)),
        tpot_ms_range=(_rounded(tpot_ms / high), _rounded(tpot_ms / low)),
        most_requests=most * work.engine.dp,
        calibrated=bool(runs),
        doubts=tuple(bundled("speed")["doubts"][name] for name in doubts),
    )


def measurement_of(plan: Plan, workload: Workload, tpot_ms: float, output_tokens_per_s: float) -> Measurement:
    words = render(one for one in plan.spec.arguments if one.key.partition(".")[0] in _READ_FOR_SPEED)
    room = plan.placement.hardware.vram_gb, _cache_gb(plan)
    return Measurement(plan.spec.image, tuple(words), *room, workload, tpot_ms, output_tokens_per_s)


def work_in(plan: Plan, checkpoint: Checkpoint) -> Work | None:
    if plan.is_group or ((batch := plan.nodes[0].batch) and batch.nodes > 1):
        return None
    return _work(checkpoint, plan.placement.hardware, plan.spec.arguments, plan.spec.image)


def most_each(plan: Plan, work: Work, workload: Workload) -> int:
    return _most_each(work, workload, plan.spec.arguments, _cache_gb(plan), plan.placement.hardware.vram_gb)


def _work(checkpoint: Checkpoint, hardware: Hardware, arguments: Arguments, image: str) -> Work | None:
    engine = settings_from(arguments, image_version(image))
    if checkpoint.quantization.has_fp8_cache and engine.kv_cache_dtype == "auto":
        engine = replace(engine, kv_cache_dtype="fp8")
    return work_of(checkpoint, hardware, engine)


def _work_of_run(run: Measurement, checkpoint: Checkpoint, hardware: Hardware, engine: EngineSettings) -> Work | None:
    """None if the run says nothing of `engine`: an eager one, for instance, of a server with graphs."""
    try:
        work = _work(checkpoint, replace(hardware, vram_gb=run.vram_gb), _arguments(run), run.image)
    except Refusal:
        return None
    return work if work and _unmodelled(work.engine) == _unmodelled(engine) else None


def _as_predicted(run: Measurement, work: Work) -> tuple[float, float]:
    return timed(work, run.workload, _most_each(work, run.workload, _arguments(run), run.cache_gb, run.vram_gb))


def _arguments(run: Measurement) -> Arguments:
    return parse_arguments(run.arguments, "bench")


def _layout(work: Work) -> tuple[object, ...]:
    return work.engine.tp, work.engine.dp, work.engine.expert_parallel, round(work.bytes_per_ms, -8)


def _unmodelled(engine: EngineSettings) -> tuple[str, ...]:
    return ("eager",) * engine.enforce_eager + ("speculation",) * bool(engine.speculative_config)


def _cache_gb(plan: Plan) -> float | None:
    cache_gb = (plan.explanation.fit or {}).get("remaining_for_kv_gb")
    return cache_gb if isinstance(cache_gb, int | float) and cache_gb > 0 else None


def _most_each(work: Work, workload: Workload, arguments: Arguments, cache_gb: float | None, vram_gb: float) -> int:
    """The requests that one replica runs at once. A server that runs at all runs one."""
    stated = value_of(arguments, _SEQUENCES) or ""
    most = int(stated) if stated.isdecimal() and len(stated) < 10 else work.engine.default_sequences(vram_gb)
    return max(1, min(most, requests_held(work, workload, cache_gb, vram_gb) if cache_gb else most))


def _rounded(figure: float) -> float:
    return float(f"{figure:.3g}")
