"""What `size` prints."""

from typing import Any

from instinct_serve.planning.sizing import Choice, Sizing

_MOST_SHOWN = 8


def sizing_to_json(sizing: Sizing) -> dict[str, Any]:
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
