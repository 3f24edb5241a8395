"""Keep a stack's gateway, and its table, in step with the services."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.formats.status import Status
from instinct_serve.gather import inspect_hosts
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.facts import ENGINES
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.planning.container import host_origin
from instinct_serve.planning.plan import API_KEY
from instinct_serve.planning.reservations import own_reservations
from instinct_serve.planning.stack.declared import Gateway, Service, Stack
from instinct_serve.planning.stack.routes import Route, address_of, names_of
from instinct_serve.planning.stack.steps import GatewayStep
from instinct_serve.progress import report
from instinct_serve.runtimes.docker.gateway import DockerGateway, gateways_on
from instinct_serve.runtimes.gateway import Table
from instinct_serve.serving.beginning import running_of
from instinct_serve.serving.secrets import new_key
from instinct_serve.serving.stack.survey import Survey

_DRAIN_SECONDS = 600


class Router:
    """Opening it starts the gateway, or changes it. Each route is then written as soon as it is known."""

    def __init__(self, stack: Stack, step: GatewayStep, seen: Survey, connections: Connections) -> None:
        assert stack.gateway
        self._stack, self._seen, self._connections = stack, seen, connections
        self.gateway: Gateway = stack.gateway
        self._engine = engine_on(step.target, seen, connections)
        found = gateways_on(seen.hosts[step.target], stack.name)
        old = next(iter(found), None)
        self.table = was = seen.table or self._moved_table()
        given = os.environ.get(API_KEY, "").strip()
        key = new_key("" if given == was.key else given) if step.new_key or not was.key else was.key
        table = replace(was, origins=self.gateway.origins, key=key)
        self.keeps_other_key = bool(given) and given != key
        for other in found[1:]:  # left by a change that was cut off
            self._engine.remove(other)
        if step.action == "keep":
            assert old
            self._name = old.name
            self._change(lambda now: replace(now, origins=table.origins, key=now.key if key == was.key else key))
        else:
            report(f"Starting the gateway on port {step.port}.")
            self._engine.start(stack.name, stack.gateway_name, self.gateway, table, old)
            self._name, self.table = stack.gateway_name, table

    def route(self, service: Service, status: Status) -> None:
        launch, hosts = status.launch, self._seen.hosts
        plan = launch.plan if launch.id else running_of(launch, self._connections).plan
        address = address_of(plan, service, hosts[self.gateway.target], hosts[service.targets[0]])
        length = launch.checks.get("max_model_len") or plan.explanation.max_model_len
        route = Route(address, names_of(plan, service.name), length, status.api_key)
        self._change(lambda table: self._with_routes(table, {**table.routes, service.name: route}))

    def withdraw(self, service: str) -> None:
        self._change(lambda table: _without(table, service))

    def drained(self, port: int, end: float) -> bool:
        """Wait for the requests that were sent to a port before its route went. False if `end` comes first."""
        limit = time.monotonic() + _DRAIN_SECONDS
        if any(route.address.endswith(f":{port}") for route in self.table.routes.values()):
            limit = time.monotonic() + _DRAIN_SECONDS / 10  # another host's service has that port too
        while (count := self._engine.requests_to(self._name, port)) and time.monotonic() < limit:
            if time.monotonic() > end:
                return False
            report(f"{count} requests are still on the old server.", task="draining")
            time.sleep(0.5)
        return True

    def _moved_table(self) -> Table:
        """A gateway that moves to another host keeps its key."""
        for target, host in self._seen.hosts.items():
            for other in gateways_on(host, self._stack.name):
                if table := engine_on(target, self._seen, self._connections).read(other):
                    return Table(key=table.key)
        return Table()

    def _with_routes(self, table: Table, routes: Mapping[str, Route]) -> Table:
        """In the file's order, and those that it has dropped last."""
        names = [*(one.name for one in self._stack.services if one.name in routes), *routes]
        return replace(table, routes={name: routes[name] for name in names})

    def _change(self, change: Callable[[Table], Table]) -> None:
        """On the table as it is now: while this command waited, another may have changed the key."""
        if change(self.table).to_text() != self.table.to_text():
            self.table = change(self._engine.table_of(self._name))
            self._engine.write(self._name, self.table)


def _without(table: Table, service: str) -> Table:
    return replace(table, routes={name: route for name, route in table.routes.items() if name != service})


def engine_on(target: Target, seen: Survey, connections: Connections) -> DockerGateway:
    return DockerGateway(seen.hosts[target], connections.to(target))


def withdraw_route(launch: Launch, connections: Connections) -> None:
    """Of a service that is stopped by hand. Whoever takes its port next must not get the stack's prompts."""
    stack, _, service = launch.plan.placement.service.partition("/")
    access = launch.plan.access if launch.plan.runtime in ENGINES else None
    with contextlib.suppress(Refusal):
        (one,) = inspect_hosts(launch.targets[:1], connections, access=access)
        engine = DockerGateway(one.host, connections.to(one.target))
        others = (held for held in own_reservations(one.host) if held.identity != launch.jobs[0].id)
        place = launch.plan.placement
        if any(
            (held.live or held.parked) and (held.service, held.port) == (place.service, place.port) for held in others
        ):
            return
        for container in gateways_on(one.host, stack):
            table = engine.read(container) or Table()
            route = table.routes.get(service)
            if route and f"http://{route.address}" == host_origin(launch.plan):
                engine.write(container.id, _without(table, service))
