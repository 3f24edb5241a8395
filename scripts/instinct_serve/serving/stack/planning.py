"""Gather what a stack's plan needs, and make it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from instinct_serve import invocation
from instinct_serve.errors import Refusal
from instinct_serve.gather import Gatherer, completed, configured
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import host_flags
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import Request, checked
from instinct_serve.planning.stack.declared import Service, Stack
from instinct_serve.planning.stack.outlook import Hold
from instinct_serve.planning.stack.planner import plan_steps
from instinct_serve.planning.stack.routes import address_of, within_reach
from instinct_serve.planning.stack.steps import GatewayStep, Instance, StackPlan, Step, is_of
from instinct_serve.runtimes.docker.gateway import CONFIG, config_digest, gateways_on, port_of, refuse_if_unfit
from instinct_serve.runtimes.gateway import Table
from instinct_serve.serving.beginning import running_of
from instinct_serve.serving.secrets import secrets_for
from instinct_serve.serving.stack.routing import engine_on
from instinct_serve.serving.stack.survey import Found, Survey, survey

Value = TypeVar("Value")
Check = Callable[[Plan, Facts], Plan]


class Gatherers:
    """One for each service that is asked about."""

    def __init__(self, connections: Connections) -> None:
        self._connections, self._made = connections, dict[str, tuple[Request, Gatherer]]()

    def __call__(self, service: Service, decision: Callable[[Request, Facts], Value]) -> Value:
        try:
            if service.name not in self._made:
                targets = () if service.request.describes_hardware else service.targets
                request = completed(service.request, targets, self._connections)
                self._made[service.name] = request, Gatherer(request, targets, self._connections)
            request, gatherer = self._made[service.name]
            return gatherer.answer(lambda facts: decision(request, facts))
        except Refusal as refusal:
            raise _about(service, refusal) from None


def plan_stack(stack: Stack, connections: Connections, check: Check, new_key: bool) -> tuple[StackPlan, Survey]:
    """`check` refuses a plan that its hosts are not ready for."""
    if described := next((one for one in stack.services if one.request.describes_hardware), None):
        message = f"{described.name} names a `gpu`, which describes hardware that is not at hand."
        raise Refusal("usage", message, fix="Leave it out to use the host's own. It is for `export`.")
    if stack.gateway and any(one.request.runtime == "slurm" for one in stack.services):
        message = "A gateway cannot follow Slurm jobs, and would be a server on the login node."
        raise Refusal("usage", message, fix="Leave it out: each service has its own URL and key.")
    if new_key and not stack.gateway:
        raise Refusal("usage", f"{stack.name} has no gateway, so it has no key.", "Use `update NAME --rotate-key`.")
    seen = survey(stack, connections)
    stack = replace(stack, services=tuple(_with_config(one, connections) for one in stack.services))
    stack = within_reach(stack, seen.hosts)
    wanted = {(one.name, one.digest) for one in stack.services}
    found = (
        one if (one.instance.service, one.instance.declared) in wanted else one.on_the_host or one for one in seen.found
    )
    seen = replace(seen, found=tuple(found), table=_table(stack, seen, connections))
    gateways, ask = tuple(_gateway_steps(stack, seen, new_key)), Gatherers(connections)
    holds = [Hold(one.target.label, stack.gateway_name, port=one.port) for one in gateways if one.action != "stop"]
    steps = plan_steps(stack, [_with_running(one, stack, connections) for one in seen.found], ask, holds)
    steps = [_checked(step, stack, seen, ask, check) for step in steps]
    sizes = {target.label: host.gpus[0].hardware.vram_gb for target, host in seen.hosts.items() if host.gpus}
    return StackPlan(stack, tuple(steps), gateways, sizes, tuple(left_elsewhere(seen))), seen


def left_elsewhere(seen: Survey) -> Iterator[str]:
    for launch in seen.elsewhere:
        stop = invocation.command("stop", launch.plan.name, *host_flags(launch.targets))
        yield f"{launch.plan.name} is on {launch.targets[0].label}, which the file does not name. To end it: {stop}"


def _table(stack: Stack, seen: Survey, connections: Connections) -> Table | None:
    if not (stack.gateway and (found := gateways_on(seen.hosts[stack.gateway.target], stack.name))):
        return None
    return engine_on(stack.gateway.target, seen, connections).read(found[0])


def _with_config(service: Service, connections: Connections) -> Service:
    """So that an edit of vLLM's --config file is a change too."""
    try:
        return replace(service, request=checked(configured(service.request, service.targets, connections)))
    except Refusal as refusal:
        raise _about(service, refusal) from None


def _with_running(found: Found, stack: Stack, connections: Connections) -> Instance:
    one = found.instance
    differs = any(is_of(one, service) and service.digest != one.declared for service in stack.services)
    return replace(one, running=running_of(found.serving, connections)) if differs and one.live else one


def _checked(step: Step, stack: Stack, seen: Survey, ask: Gatherers, check: Check) -> Step:
    """Whatever can be refused is refused before anything changes."""
    if not (plan := step.plan):
        return step
    service = next(one for one in stack.services if one.name == step.service)

    def checked_plan(_: Request, facts: Facts) -> Plan:
        secrets_for(plan, {} if step.beside else dict.fromkeys(plan.placement.kept_secrets, "kept"))
        if stack.gateway:
            address_of(plan, service, seen.hosts[stack.gateway.target], seen.hosts[service.targets[0]])
        return check(plan, facts)

    return replace(step, plan=ask(service, checked_plan))


def _gateway_steps(stack: Stack, seen: Survey, new_key: bool) -> Iterator[GatewayStep]:
    wanted, own = stack.gateway, set[str]()
    if wanted:
        host = seen.hosts[wanted.target]
        current = next(iter(gateways_on(host, stack.name)), None)
        own = {one.id for one in gateways_on(host, stack.name)}
        if current and current.status == "running" and current.labels.get(CONFIG) == config_digest(wanted):
            action = "keep"
        else:
            action = "update" if current and current.running else "start"
            refuse_if_unfit(wanted, stack.gateway_name, host, current, _is_offline(stack.services))
        origins = seen.table.origins if seen.table else ()
        yield GatewayStep(
            action, wanted.target, wanted.port, new_key, None if origins == wanted.origins else wanted.origins
        )
    for target, host in seen.hosts.items():
        for other in [one for one in gateways_on(host, stack.name) if one.id not in own]:
            own.add(other.id)
            yield GatewayStep("stop", target, port_of(other))


def _is_offline(services: Sequence[Service]) -> bool:
    return all(one.request.offline for one in services)


def _about(service: Service, refusal: Refusal) -> Refusal:
    known = {key: refusal.known[key] for key in ("errors", "known_faults", "evidence") if key in refusal.known}
    fix = refusal.fix
    if refusal.code in ("name_in_use", "port_in_use", "gpu_memory_in_use"):
        fix = "Change its entry in the file, or `stop` what is in the way if that is yours."
    return Refusal(refusal.code, f"{service.name}: {refusal.message}", fix, service=service.name, **known)
