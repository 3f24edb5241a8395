"""What a new plan says of its speed."""

from dataclasses import replace

from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.speed import Speed, Workload, timed
from instinct_serve.models.speed_calibration import Calibration
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.proven import accuracy_trades
from instinct_serve.planning.speed import speed_of, work_in

_MANY, _TOKENS = 32, 1024
_WIDENED = 16 / 4.25  # 16 bits for each 4 and their scale
# Less than this is within the prediction's error.
_CLEARLY_FASTER = 1.5


def with_speed(plan: Plan, checkpoint: Checkpoint, calibration: Calibration) -> Plan:
    if plan.spec.task != "chat" or not plan.explanation.fit:
        return plan
    plan = plan.noting(_trades(plan, checkpoint) if plan.explanation.goal else None)
    tokens = max(1, min(_TOKENS, (plan.explanation.max_model_len or 0) // 2))
    alone = Workload(1, tokens, tokens)
    # On a slice, the neighbours take a share of the GPU that nobody knows.
    if plan.spec.memory_gb or not (one := speed_of(plan, checkpoint, alone, calibration)):
        return plan
    count = min(_MANY * plan.spec.dp, one.most_requests or 1)
    many = speed_of(plan, checkpoint, replace(alone, concurrency=count), calibration) if count > 1 else None
    line = f"{_range(one)} tokens/s for one user" + (f", {_range(many)} for {count}" if many else "")
    line += f" ({tokens:,} in and out{', calibrated' * one.calibrated})"
    return plan.with_explanation(predicted_speed=line).noting(_slower_precision(plan, checkpoint, alone, one))


def _range(speed: Speed) -> str:
    return "-".join(f"{float(f'{end:.2g}'):,.10g}" for end in speed.output_tokens_per_s_range)


def _slower_precision(plan: Plan, checkpoint: Checkpoint, workload: Workload, speed: Speed) -> str | None:
    work = work_in(plan, checkpoint)
    if not (work and work.slow_kernel in ("dense_int4", "int4_experts")):
        return None
    if work.expert_layers:
        fit = plan.explanation.fit or {}
        # The largest of these are published in 4 bits alone, and no wider copy would fit.
        if fit["weights_per_gpu_gb"] * (_WIDENED - 1) > fit["remaining_for_kv_gb"]:
            return None
        wide = replace(work, slow_kernel=None, expert_read_ms=work.expert_read_ms * _WIDENED)
    else:
        wide = replace(work, slow_kernel=None, shared_read_ms=work.shared_read_ms * _WIDENED)
    if (gain := speed.tpot_ms / timed(wide, workload)[0]) < _CLEARLY_FASTER:
        return None
    return (
        f"INT4 saves memory but runs on a slow kernel: by public runs, 16-bit weights would be about {gain:.0f} times "
        "as fast for one user. If they or FP8 fit, take those."
    )


def _trades(plan: Plan, checkpoint: Checkpoint) -> str | None:
    flags = " and ".join(f"`{one}`" for one in accuracy_trades(plan.spec, checkpoint, plan.placement.hardware))
    return f"Left off, as they trade accuracy for speed: {flags}." if flags else None
