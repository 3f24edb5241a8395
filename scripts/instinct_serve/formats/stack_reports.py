"""A stack's plan, as `apply` shows it before the yes."""

from collections.abc import Iterator
from typing import Any

from instinct_serve.planning.stack.steps import StackPlan, Step

_OF_A_PLAN = ("precision", "image", "tensor_parallel_size", "max_model_len", "changes", "warnings", "known_faults")


def planned(plan: StackPlan) -> dict[str, Any]:
    order = {service.name: at for at, service in enumerate(plan.stack.services)}
    steps = sorted(plan.steps, key=lambda step: (step.action == "stop", order.get(step.service, 0)))
    gateways = [{"action": one.action, "host": one.target.host, "port": one.port} for one in plan.gateways]
    return {
        "name": plan.stack.name,
        "services": [_row(step) for step in steps],
        "gateway": next(iter(gateways), None),
        "gpus": _gpus(plan),
        "warnings": [*plan.warnings, *_gateway_warnings(plan)],
    }


def _row(step: Step) -> dict[str, Any]:
    row: dict[str, Any] = {"service": step.service, "action": step.action, "host": step.targets[0].host}
    if one := step.subject:
        place = {"gpus": [*one.gpus], "port": one.port, "memory_gb": one.memory_gb}
        return row | {"name": one.name, "model_id": one.model, **place}
    assert step.plan
    shown, plan = step.plan.to_dict(), step.plan
    row |= {"name": plan.name, "model_id": plan.spec.model, "gpus": [*plan.nodes[0].gpus]}
    row |= {"port": plan.placement.port, "memory_gb": plan.spec.memory_gb}
    row |= {key: shown[key] for key in (*_OF_A_PLAN, "gpu_hours", "expected_start") if shown.get(key)}
    row |= {"expose": plan.spec.expose} if plan.spec.expose else {}
    if step.action == "update":
        row |= {"differences": [*plan.explanation.differences], "downtime_s": plan.explanation.downtime_s}
    return row | ({"replaces": [*plan.placement.replaces]} if plan.placement.replaces else {})


def _gpus(plan: StackPlan) -> list[dict[str, Any]]:
    """The GiB that each service will hold of each GPU."""
    held: dict[tuple[str, int], dict[str, float]] = {}
    for step in plan.steps:
        if step.action != "stop":
            for rank, target in enumerate(step.targets):
                one = step.subject
                gpus = step.plan.nodes[rank].gpus if step.plan else one.gpus if one else ()
                memory = step.plan.spec.memory_gb if step.plan else one.memory_gb if one else None
                for index in gpus if target.label in plan.vram_gb else ():
                    whole = plan.vram_gb[target.label]
                    held.setdefault((target.label, index), {})[step.service] = round(memory or whole, 1)
    return [
        {"host": label, "gpu": index, "vram_gb": round(plan.vram_gb[label], 1), "services": services}
        for (label, index), services in sorted(held.items())
    ]


def _gateway_warnings(plan: StackPlan) -> Iterator[str]:
    for one in plan.gateways:
        if one.action == "update":
            yield "The gateway starts anew: it finishes its requests, for up to a minute, and takes none meanwhile."
        if one.action == "stop":
            yield f"The gateway on {one.target.label}, port {one.port}, is stopped."
        if one.new_origins is not None:
            yield f"Web pages that may call the gateway from now on: {', '.join(one.new_origins) or 'none'}."
        if one.action in ("start", "update") and plan.stack.gateway and plan.stack.gateway.expose:
            yield f"The gateway listens on {plan.stack.gateway.expose}, with a key and no TLS."
        if one.new_key:
            yield "The gateway gets a new key, and its clients need it at once."
