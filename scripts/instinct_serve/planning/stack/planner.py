"""Plan a stack's services together, each on the hosts as the steps before it leave them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from instinct_serve.arguments import Argument, find, layer
from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import ENGINES
from instinct_serve.hosts.target import Target
from instinct_serve.planning.change import Running, as_change
from instinct_serve.planning.decide import decide
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.placement import place
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.pool import free_gpus
from instinct_serve.planning.request import Request
from instinct_serve.planning.stack.declared import Service, Stack
from instinct_serve.planning.stack.outlook import Hold, Outlook, holds_of
from instinct_serve.planning.stack.sizes import ROOM, slice_for
from instinct_serve.planning.stack.steps import Instance, Step, needs_plan, settled_step, spare_name, surplus

Value = TypeVar("Value")
_NO_ROOM = ("gpu_memory_in_use", "not_enough_gpus")
_SMALL_SHARE = 0.5
_NAMES = "--served-model-name"


class Ask(Protocol):
    """Gives a decision the facts of one service, gathering what it turns out to need."""

    def __call__(self, service: Service, decision: Callable[[Request, Facts], Value]) -> Value: ...


@dataclass(frozen=True)
class _Entry:
    """A service that needs a plan."""

    service: Service
    step: Step
    memory_gb: float | None = None  # a slice of our choosing


def plan_steps(stack: Stack, instances: Sequence[Instance], ask: Ask, holds: Sequence[Hold] = ()) -> list[Step]:
    """In the order in which they are to be taken. `holds` are places that something else will have."""
    settled = [settled_step(service, instances) for service in stack.services]
    pairs = list(zip(stack.services, settled, strict=True))
    entries = [_Entry(service, step) for service, step in pairs if needs_plan(step, service)]
    known = [step for service, step in pairs if not needs_plan(step, service)]
    for entry in [one for one in entries if _runs_as_declared(stack, one, ask)]:
        entries.remove(entry)
        known.append(replace(entry.step, action="keep"))
    extra, first_refusal = surplus(settled, instances), None
    for sized in _sizings(entries, known, ask):
        try:
            steps = [*known, *_planned(stack, sized, extra, ask, Outlook(holds=tuple(holds)))]
            return [*steps, *(Step(one.service, "stop", one.targets, one) for one in extra)]
        except Refusal as refusal:
            if refusal.code not in _NO_ROOM:
                raise
            first_refusal = first_refusal or refusal
    assert first_refusal
    raise first_refusal


def with_alias(plan: Plan, name: str) -> Plan:
    """The server itself answers to the service's name, so the gateway never rewrites a request."""
    names = find(plan.spec.arguments, _NAMES) or Argument(_NAMES, (plan.spec.model,), "launch")
    names = replace(names, values=tuple(dict.fromkeys([*names.values, name])))
    return plan.with_spec(arguments=layer(plan.spec.arguments, [names]))


def _runs_as_declared(stack: Stack, entry: _Entry, ask: Ask) -> bool:
    """Its entry is written otherwise than before. With the memory that it has now, it may ask for the same."""
    if not ((now := entry.step.current) and now.running):
        return False
    try:
        step = ask(entry.service, _Decision(stack, replace(entry, memory_gb=now.memory_gb), (), Outlook(), ()))
    except Refusal:
        return False
    return step.action == "keep"


def _sizings(entries: Sequence[_Entry], known: Sequence[Step], ask: Ask) -> Iterator[list[_Entry]]:
    """First only small services get slices. While the GPUs are too few, all that can do, and ever smaller ones."""

    def slices(room: int) -> list[tuple[int, float] | None]:
        return [ask(one.service, partial(_slice, one, room)) for one in entries]

    roomy = slices(ROOM[0])
    small = [size[0] if size and size[1] <= _SMALL_SHARE else None for size in roomy]
    sharers = [one.service.targets for one, size in zip(entries, small, strict=True) if size]
    sharers += [step.targets for step in known if step.subject and step.subject.memory_gb]
    sharers += [one.service.targets for one in entries if one.service.request.memory]
    # A chat model that has nobody to share with makes good use of the whole GPU.
    yield [
        replace(one, memory_gb=size if _is_pooling(one) or sharers.count(one.service.targets) > 1 else None)
        for one, size in zip(entries, small, strict=True)
    ]
    for room in ROOM:
        sizes = roomy if room == ROOM[0] else slices(room)
        yield [replace(one, memory_gb=size[0] if size else None) for one, size in zip(entries, sizes, strict=True)]


def _slice(entry: _Entry, room: int, request: Request, facts: Facts) -> tuple[int, float] | None:
    return slice_for(_as_run(request, entry.step), facts, room)


def _is_pooling(entry: _Entry) -> bool:
    return entry.service.request.task not in (None, "chat")


def _planned(
    stack: Stack, entries: Sequence[_Entry], extra: Sequence[Instance], ask: Ask, outlook: Outlook
) -> Iterator[Step]:
    # What an interrupted change left beside a service goes before anything else.
    outlook = outlook.without(name for one in extra if is_leftover(one, stack) for name in one.identities)
    removed = [one for one in extra if not is_leftover(one, stack)]
    waiting = sorted(entries, key=_order)
    while waiting:
        entry = waiting.pop(0)
        ahead = outlook.holding(hold for later in waiting for hold in _pinned(later))
        step = ask(entry.service, _Decision(stack, entry, removed, ahead, tuple(waiting)))
        yield step
        if plan := step.plan:
            leaving = [one for one in removed if one.name in plan.placement.replaces]
            removed = [one for one in removed if one not in leaving]
            leaving += [step.current] if step.current else []
            outlook = outlook.without(name for one in leaving for name in one.identities).holding(holds_of(plan))


def is_leftover(instance: Instance, stack: Stack) -> bool:
    """A second launch of a service, on that service's own hosts."""
    return any((one.name, one.targets) == (instance.service, instance.targets) for one in stack.services)


def _order(entry: _Entry) -> tuple[object, ...]:
    """Changes come first, as they are made first. Then the largest, which leaves the least room unused."""
    request = entry.service.request
    return entry.step.action != "update", not request.gpus, -(request.memory or entry.memory_gb or 2**20)


def _pinned(entry: _Entry) -> list[Hold]:
    """Keep what a later service has named free for it, unless it holds that already."""
    service, request, now = entry.service, entry.service.request, entry.step.current
    has = now.gpus if now and now.live else ()
    gpus, memory = [index for index in request.gpus or () if index not in has], request.memory or entry.memory_gb
    return [
        Hold(target.label, f"{service.container} (planned)", gpus, None if rank else request.port, memory)
        for rank, target in enumerate(service.targets)
    ]


def _gpus_needed(entries: Sequence[_Entry], target: Target, vram_gb: float) -> int:
    """At least, by the starts among these that have named no GPUs."""
    needed = 0.0
    for entry in entries:
        request, memory = entry.service.request, entry.service.request.memory or entry.memory_gb
        if entry.step.action == "start" and target in entry.service.targets and not request.gpus:
            needed += (request.tp or 1) / len(entry.service.targets) * (memory or vram_gb) / vram_gb
    return math.ceil(needed)


def _as_run(request: Request, step: Step) -> Request:
    """A newer release of the image is no reason to change a service, nor a side effect of a change."""
    was = step.current.running.plan.spec if step.current and step.current.running else None
    is_same_model = was and was.image and request.runtime != "process" and was.model.lower() == request.model.lower()
    return replace(request, image=was.image) if was and is_same_model and not request.image else request


@dataclass(frozen=True)
class _Decision:
    stack: Stack
    entry: _Entry
    removed: Sequence[Instance]
    outlook: Outlook
    later: Sequence[_Entry]

    def __call__(self, request: Request, facts: Facts) -> Step:
        step, now = self.entry.step, self.entry.step.current
        request = replace(_as_run(request, step), memory=request.memory or self.entry.memory_gb)
        in_place = self.outlook.without(now.identities if now else ())
        cleared = in_place.without(name for one in self.removed for name in one.identities)
        plan = self._on_its_place(self._draft(request, cleared.of(facts)))
        running = now.running if now and now.live else None
        if now and running and not now.pending and _is_as_it_runs(plan, running):
            return replace(step, action="keep")
        if now and running and (beside := self._beside(plan, now, facts)):
            found = _differences(plan, running)
            return replace(step, plan=beside.with_explanation(differences=found, downtime_s=0), beside=True)
        leaving = [now] if now and (now.live or now.pending) else []
        if not (placed := _placed(plan, in_place.of(facts))):
            placed = place(plan, cleared.of(facts).hosts)
            leaving += [one for one in self.removed if one.live and _is_in_the_way(one, placed)]
        placed = placed.with_placement(
            replaces=tuple(one.name for one in leaving),
            replaces_ids=tuple(sorted(name for one in leaving for name in one.identities)),
        )
        return replace(step, plan=as_change(placed, running, Request()) if running else placed)

    def _draft(self, request: Request, facts: Facts) -> Plan:
        service, plan = self.entry.service, decide(request, facts)
        if len(plan.nodes[0].gpus) > 1 and not (request.tp or request.gpus or plan.is_group or plan.nodes[0].batch):
            plan = self._leaving_room(plan, request, facts)
        plan = with_alias(plan, service.name)
        # A port of our own choosing is no departure from anything.
        changes = [change for change in plan.explanation.changes if change.what != "--port"]
        if self.entry.memory_gb:
            changes.append(Change("--memory", f"{self.entry.memory_gb:g} GiB, so that it can share a GPU."))
        plan = plan.with_explanation(changes=tuple(changes))
        return plan.with_placement(service=self.stack.label(service.name), declared=service.digest)

    def _leaving_room(self, plan: Plan, request: Request, facts: Facts) -> Plan:
        """A recipe or a goal may spread a model over GPUs that the later services need."""
        target, host = facts.hosts[0].target, facts.hosts[0].host
        free = [gpu.index for gpu in free_gpus(host, None, (), False)]
        kept = free[max(1, len(free) - _gpus_needed(self.later, target, plan.placement.hardware.vram_gb)) :]
        if len(plan.nodes[0].gpus) <= len(free) - len(kept):
            return plan
        try:
            smaller = decide(request, Outlook(holds=(Hold(target.label, "later services", kept),)).of(facts))
        except Refusal:
            return plan
        return smaller if smaller.spec.model == plan.spec.model else plan

    def _on_its_place(self, plan: Plan) -> Plan:
        """Clients that call a service directly find it where it was."""
        now, pinned = self.entry.step.current, plan.placement.pinned
        if not now:
            return plan
        if "gpus" not in pinned and len(now.gpus) == len(plan.nodes[0].gpus) and now.live and not plan.is_group:
            plan = plan.with_placement(nodes=(replace(plan.nodes[0], gpus=now.gpus),))
        return plan.with_placement(port=plan.placement.port if "port" in pinned else now.port or plan.placement.port)

    def _beside(self, plan: Plan, now: Instance, facts: Facts) -> Plan | None:
        """Only behind a gateway, and only if nobody was told to call the service's own port."""
        asked = self.entry.service.request
        if not self.stack.gateway or asked.port or now.pending or plan.runtime not in ENGINES:
            return None
        return _placed(plan.with_placement(name=spare_name(self.entry.service, now)), self.outlook.of(facts))


def _placed(plan: Plan, facts: Facts) -> Plan | None:
    """On GPUs that are free for it, whatever --force allows."""
    try:
        placed = place(plan.with_placement(force=False), facts.hosts)
    except Refusal:
        return None
    return replace(placed.with_placement(force=plan.placement.force), explanation=plan.explanation)


def _is_in_the_way(instance: Instance, plan: Plan) -> bool:
    hosts = {node.target for node in plan.nodes}
    shares = {*instance.gpus} & {*plan.nodes[0].gpus} or instance.port == plan.placement.port
    return bool(hosts & {*instance.targets}) and bool(shares or instance.name == plan.name)


def _is_as_it_runs(plan: Plan, running: Running) -> bool:
    return bool(running.plan.spec.image) and not _differences(plan, running)


def _differences(plan: Plan, running: Running) -> tuple[Mapping[str, Any], ...]:
    return as_change(plan.with_placement(name=running.plan.name), running, Request()).explanation.differences
