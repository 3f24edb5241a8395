"""Gather what `size` needs, and give its answer as JSON."""

import math
from collections.abc import Sequence
from typing import Any

from instinct_serve.errors import Refusal
from instinct_serve.formats.measurements import calibration_for
from instinct_serve.gather import Gatherer, completed
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target
from instinct_serve.models.speed import Workload
from instinct_serve.planning.request import Request
from instinct_serve.planning.sizing import Choice, Sizing, rank

_MOST_SHOWN = 8


def size(
    request: Request, workload: Workload, max_tpot_ms: float | None, targets: Sequence[Target], connections: Connections
) -> Sizing:
    """`targets` is empty for hardware that is not at hand."""
    if max_tpot_ms is not None and not (type(max_tpot_ms) in (int, float) and 0 < max_tpot_ms < math.inf):
        raise Refusal("usage", f"--max-tpot-ms is {max_tpot_ms!r:.40}.", fix="Give a number above 0, such as 33.")
    request = completed(request, targets)
    gatherer = Gatherer(request, targets, connections)
    return gatherer.answer(lambda facts: rank(request, workload, max_tpot_ms, facts, calibration_for))


def sizing_to_json(sizing: Sizing) -> dict[str, Any]:
    """What `size` prints, less `next`."""
    workload, left_out = sizing.workload, len(sizing.choices[_MOST_SHOWN:])
    return {
        "product": sizing.choices[0].plan.placement.hardware.product,
        "concurrency": workload.concurrency,
        "input_len": workload.input_len,
        "output_len": workload.output_len,
        "max_tpot_ms": sizing.max_tpot_ms,
        "layouts": [_choice_to_json(one) for one in sizing.choices[:_MOST_SHOWN]],
        **({"more_layouts": left_out} if left_out else {}),
        "warnings": list(sizing.warnings),
    }


def _choice_to_json(choice: Choice) -> dict[str, Any]:
    plan, speed, if_slow = choice.plan, choice.speed, choice.copies_if_slow
    return {
        "model_id": plan.spec.model,
        **({"variant": choice.request.variant} if choice.request.variant else {}),
        "precision": plan.explanation.precision,
        "tensor_parallel_size": plan.spec.tp,
        "replicas": choice.replicas,
        "gpus": choice.gpus,
        "tpot_ms": speed.tpot_ms,
        "tpot_ms_range": list(speed.tpot_ms_range),
        "output_tokens_per_s": speed.output_tokens_per_s,
        "output_tokens_per_s_range": list(speed.output_tokens_per_s_range),
        "most_requests": speed.most_requests,
        "meets_target": choice.meets_target,
        "gpus_if_slow": if_slow and choice.gpus // choice.copies * if_slow,
        **({"calibrated": True} if speed.calibrated else {}),
    }
