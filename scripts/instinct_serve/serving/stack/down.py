"""Take a stack down."""

from typing import Any

from instinct_serve.hosts.connect import Connections
from instinct_serve.planning.stack.declared import Stack
from instinct_serve.progress import report
from instinct_serve.runtimes.docker.gateway import gateways_on, port_of
from instinct_serve.serving.stack.applying import ClientFor, stop_all_of
from instinct_serve.serving.stack.planning import left_elsewhere
from instinct_serve.serving.stack.routing import engine_on
from instinct_serve.serving.stack.survey import survey


def take_down(stack: Stack, client_for: ClientFor, connections: Connections) -> dict[str, Any]:
    """The gateway goes first, which lets its requests finish."""
    seen, gateway, services = survey(stack, connections), None, []
    gateways = {one.id: (target, one) for target, host in seen.hosts.items() for one in gateways_on(host, stack.name)}
    for target, container in gateways.values():
        engine_on(target, seen, connections).remove(container)
        gateway = {"action": "stop", "host": target.host, "port": port_of(container)}
    # A launch that is under way may bring back another service as it ends.
    for found in sorted(
        {one.instance.identities: one for one in seen.found}.values(), key=lambda one: not one.instance.pending
    ):
        report(f"Stopping {found.instance.name}.")
        stopped = stop_all_of(found, client_for, connections)
        services.append({"service": found.instance.service, "action": "stop", **stopped})
    warnings = [*left_elsewhere(seen)]
    return {"name": stack.name, "state": "stopped", "services": services, "gateway": gateway, "warnings": warnings}
