"""Take a stack's steps. Each is safe to leave half-done: the next `apply` finds where it stood."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from instinct_serve import background
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.formats.stack_status import GatewayStatus, Outcome, StackStatus
from instinct_serve.formats.status import Status
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.planning.plan import API_KEY
from instinct_serve.planning.stack.planner import is_leftover
from instinct_serve.planning.stack.routes import models_of
from instinct_serve.planning.stack.steps import Instance, StackPlan, Step
from instinct_serve.progress import report
from instinct_serve.runtimes.docker.gateway import gateways_on
from instinct_serve.runtimes.docker.services import healthy_jobs, rename
from instinct_serve.serving.endpoint import Endpoint
from instinct_serve.serving.ranks import observe
from instinct_serve.serving.stack.routing import Router, engine_on
from instinct_serve.serving.stack.survey import Found, Survey

if TYPE_CHECKING:
    from instinct_serve.api import Client

ClientFor = Callable[[Sequence[Target]], "Client"]


def stop_all_of(found: Found, client_for: ClientFor, connections: Connections) -> dict[str, Any]:
    """Ending a change brings back the server from before it, so that is stopped next."""
    client = client_for(found.instance.targets)
    stopped = Endpoint(found.newest, client, connections).stop()
    return stopped if found.serving.jobs == found.newest.jobs else Endpoint(found.serving, client, connections).stop()


class Applier:
    def __init__(
        self, plan: StackPlan, seen: Survey, client_for: ClientFor, connections: Connections, end: float, retry: bool
    ) -> None:
        self._plan, self._seen, self._client_for, self._connections = plan, seen, client_for, connections
        self._end, self._retry = end, retry
        self._services = {one.name: one for one in plan.stack.services}
        self._outcomes = [Outcome(step) for step in plan.steps]
        self._router: Router | None = None

    def run(self) -> StackStatus:
        """Changes go one at a time. Nothing that the file has dropped is stopped until all the rest is well."""
        stack, stops = self._plan.stack, self._steps("stop")
        leftovers = [step for step in stops if step.current and is_leftover(step.current, stack)]
        if stack.gateway:
            self._router = Router(stack, self._plan.gateways[0], self._seen, self._connections)
            live = {one.instance.service for one in self._seen.found if one.instance.live}
            for name in {*self._router.table.routes} - live:
                self._router.withdraw(name)
        self._look_at(self._steps("keep"))
        for step in self._steps("keep"):
            self._keep(step)
        for step in self._steps("update"):
            is_routed = self._router and step.service in self._router.table.routes
            if not is_routed or any(one.service == step.service for one in leftovers):
                self._route_back(step)
        for step in leftovers:
            self._stop(step)
        # A start that takes a dropped service's place is a change too. One that is under way comes first.
        changes = [*self._steps("update"), *(one for one in self._steps("start") if self._replaces(one))]
        if all(self._take([step]) for step in sorted(changes, key=lambda one: bool(one.plan))):
            self._take([step for step in self._steps("start") if step not in changes])
        if all(one.is_well for one in self._outcomes if one.step.action != "stop"):
            for step in stops:
                if step not in leftovers:
                    self._stop(step)
            self._stop_other_gateways()
        return self._status()

    def _take(self, steps: Sequence[Step]) -> bool:
        """Launch them all, and then follow each. False if the time ran out."""
        launched = []
        for step in steps:
            with self._noting(step):
                launched.append((step, self._launch(step)))
                self._note(step, has_begun=True)
        for step, endpoint in launched:
            with self._noting(step):
                report(f"Waiting for {step.service}.")
                status = endpoint.wait(self._left(), self._retry)
                self._note(step, status=status)
                if status.state == "ready":
                    self._serve(step, status)
                elif status.error and step.beside and step.current:
                    self._note(step, old_serves=self._endpoint(step.current, serving=True).status().is_well)
        is_out_of_time = time.monotonic() > self._end
        return not any(self._outcome(step).state == "starting" for step in steps) and not is_out_of_time

    def _launch(self, step: Step) -> Endpoint:
        if step.plan is None:
            assert step.subject
            return self._endpoint(step.subject)
        report(f"{'Changing' if step.action == 'update' else 'Starting'} {step.service}.")
        return self._client_for(step.targets).up(step.plan, self._retry, self._left())

    def _serve(self, step: Step, status: Status) -> None:
        """Move the traffic to a server that is proved, and let the old one go."""
        if self._router:
            self._router.route(self._services[step.service], status)
            for name in self._replaced_services(step):
                self._router.withdraw(name)
        if step.beside and (old := step.current):
            if self._router and old.port and not self._router.drained(old.port, self._end):
                self._note(step, is_draining=True)
                return
            self._endpoint(old).stop()
        self._note(step, status=self._under_its_own_name(step, status))

    def _look_at(self, steps: Sequence[Step]) -> None:
        """A server that was proved from here, and passes its container's health check, is not asked again."""
        hosts, targets = self._seen.hosts, {step.targets[0] for step in steps}
        healthy = set[str]().union(
            *background.each(lambda at: healthy_jobs(hosts[at], self._connections.to(at)), targets)
        )

        def look(step: Step) -> None:
            assert step.current
            launch = self._seen.of(step.current).newest
            with self._noting(step):
                if launch.state == "ready" and launch.jobs[0].id in healthy and not launch.plan.is_group:
                    self._note(step, status=Status(launch, records.api_key(launch), health="ok"))
                else:
                    self._note(step, status=self._endpoint(step.current).status())

        background.each(look, steps)

    def _keep(self, step: Step) -> None:
        status = self._outcome(step).status
        if status and (status.state == "starting" or status.needs_wait) and status.health != "crash_looping":
            self._take([step])
        elif status and status.state == "ready":
            with self._noting(step):
                self._serve(step, status)

    def _stop(self, step: Step) -> None:
        assert step.current
        with self._noting(step):
            if self._router and step.service not in self._services:
                self._router.withdraw(step.service)
            port = step.current.port if step.current.live else None
            if self._router and port and not self._router.drained(port, self._end):
                return
            report(f"Stopping {step.current.name}.")
            stop_all_of(self._seen.of(step.current), self._client_for, self._connections)
            self._note(step, is_stopped=True)

    def _route_back(self, step: Step) -> None:
        """A new gateway has no route yet, and a change that was cut off may have moved the traffic away."""
        if self._router and step.current:
            with contextlib.suppress(Refusal):
                status = self._endpoint(step.current, serving=True).status()
                if status.state == "ready":
                    self._router.route(self._services[step.service], status)

    def _replaces(self, step: Step) -> tuple[str, ...]:
        plan = step.plan or (self._seen.of(step.subject).newest.plan if step.subject else None)
        return plan.placement.replaces if plan else ()

    def _replaced_services(self, step: Step) -> Iterator[str]:
        replaced = self._replaces(step) if step.action != "keep" else ()
        for other in self._steps("stop"):
            if other.current and other.current.name in replaced and other.service not in self._services:
                self._note(other, is_stopped=True)
                yield other.service

    def _under_its_own_name(self, step: Step, status: Status) -> Status:
        launch, name = status.launch, self._services[step.service].container
        staying = [one.step.current for one in self._outcomes if one.step.action == "stop" and not one.is_stopped]
        if launch.plan.name == name or any(one and (one.name, one.targets) == (name, step.targets) for one in staying):
            return status
        for node, seen in zip(launch.plan.nodes, observe(launch, self._connections, log=(1, 1)), strict=True):
            rename(node, self._connections.to(node.target), seen.container, name)
        with records.locked(launch):
            recorded = records.refreshed(launch) or launch
            renamed = replace(recorded, plan=recorded.plan.with_placement(name=name))
            if step.beside and step.current:  # so that `rollback` works as after any change
                was = self._seen.of(step.current).serving
                port = renamed.plan.placement.port
                renamed = replace(renamed, before=was.plan.with_placement(name=name, port=port) if was.id else None)
            records.save(renamed, recorded)
        return replace(status, launch=replace(launch, plan=launch.plan.with_placement(name=name)))

    def _stop_other_gateways(self) -> None:
        for step in self._plan.gateways:
            for container in gateways_on(self._seen.hosts[step.target], self._plan.stack.name):
                if step.action == "stop":
                    engine_on(step.target, self._seen, self._connections).remove(container)

    def _status(self) -> StackStatus:
        router, warnings, gateway = self._router, [*self._plan.warnings], None
        if router:
            models = tuple(models_of(router.table.routes))
            gateway = GatewayStatus(router.gateway, self._plan.gateways[0].action, router.table.key, models)
            unused = f"The gateway keeps its key. To take this shell's {API_KEY}, add --rotate-key."
            warnings += [unused] * router.keeps_other_key
        order = {name: at for at, name in enumerate(self._services)}
        outcomes = sorted(self._outcomes, key=lambda one: (one.step.action == "stop", order.get(one.step.service, 0)))
        return StackStatus(self._plan.stack.name, tuple(outcomes), gateway, tuple(warnings))

    def _endpoint(self, instance: Instance, serving: bool = False) -> Endpoint:
        found = self._seen.of(instance)
        launch: Launch = found.serving if serving else found.newest
        return Endpoint(launch, self._client_for(instance.targets), self._connections)

    def _left(self) -> float | None:
        return None if self._end == math.inf else max(0, self._end - time.monotonic())

    def _steps(self, action: str) -> list[Step]:
        return [step for step in self._plan.steps if step.action == action]

    def _outcome(self, step: Step) -> Outcome:
        return next(one for one in self._outcomes if one.step is step)

    def _note(self, step: Step, **fields: object) -> None:
        at = next(at for at, one in enumerate(self._outcomes) if one.step is step)
        self._outcomes[at] = replace(self._outcomes[at], **fields)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _noting(self, step: Step) -> Iterator[None]:
        """One service's failure does not keep the others from their steps."""
        try:
            yield
        except Refusal as refusal:
            self._note(step, refusal=refusal)
