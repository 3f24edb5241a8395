"""A stack's services as plans for another tool, which starts them all afresh."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from instinct_serve.errors import Refusal
from instinct_serve.hardware import named_hardware
from instinct_serve.hosts.facts import Gpu, Host
from instinct_serve.planning.decide import decide
from instinct_serve.planning.facts import Facts, HostFacts
from instinct_serve.planning.plan import Node, Plan
from instinct_serve.planning.request import Request
from instinct_serve.planning.stack.declared import Service, Stack
from instinct_serve.planning.stack.outlook import Hold, Outlook, idle
from instinct_serve.planning.stack.planner import Ask, Value, plan_steps, with_alias
from instinct_serve.planning.stack.steps import Instance


def plans_for_one_host(stack: Stack, running: Sequence[Instance], ask: Ask) -> dict[str, Plan]:
    """Placed together, as if the stack's own launches were gone."""
    places = {(one.targets, one.request.gpu, one.request.gpu_count, one.request.nodes) for one in stack.services}
    targets, gpu, _, nodes = next(iter(places))
    hosts = {*targets, stack.gateway.target if stack.gateway else targets[0]}
    if len(places) > 1 or len(hosts) > 1 or (nodes or 1) > 1:
        raise Refusal("usage", "Compose runs one host, and this stack has several.", fix="Use `apply`, or Kubernetes.")
    outlook = Outlook().without(name for one in running for name in one.identities)
    holds = [Hold(targets[0].label, stack.gateway_name, port=stack.gateway.port)] if stack.gateway else []

    def on_the_host(service: Service, decision: Callable[[Request, Facts], Value]) -> Value:
        return ask(service, lambda request, facts: decision(*_at_hand(service, request, outlook.of(facts))))

    plans = {step.service: step.plan for step in plan_steps(stack, [], on_the_host, holds) if step.plan}
    return {one.name: _unplaced(plans[one.name]) if gpu else plans[one.name] for one in stack.services}


def plans_for_a_scheduler(stack: Stack, ask: Ask) -> dict[str, Plan]:
    """Each by itself, on whole GPUs."""
    return {one.name: ask(one, partial(_alone, one.name)) for one in stack.services}


def _alone(name: str, request: Request, facts: Facts) -> Plan:
    return with_alias(decide(request, idle(facts)), name)


def _at_hand(service: Service, request: Request, facts: Facts) -> tuple[Request, Facts]:
    """Hardware that is only described becomes an idle host, so that the services can be packed onto it."""
    if request.gpu is None:
        return request, facts
    hardware = named_hardware(request.gpu)
    gpus = tuple(Gpu(index, hardware, hip_index=index) for index in range(request.gpu_count or 1))
    host = HostFacts(service.targets[0], Host(f"a host of {len(gpus)} x {hardware.product}", "", "", gpus))
    return replace(request, gpu=None, gpu_count=None, nodes=None), replace(facts, hosts=(host,))


def _unplaced(plan: Plan) -> Plan:
    return plan.with_placement(nodes=(Node(plan.nodes[0].gpus),))
