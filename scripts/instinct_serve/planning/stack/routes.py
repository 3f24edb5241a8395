"""Where the gateway sends a request: by its `model`, to one service."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from instinct_serve.arguments import find
from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.target import Target
from instinct_serve.planning.container import url_host
from instinct_serve.planning.network import join_nodes
from instinct_serve.planning.plan import LOOPBACK, Node, Plan
from instinct_serve.planning.stack.declared import Service, Stack

_LOOPBACK_OF = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True)
class Route:
    address: str  # HOST:PORT, as the gateway's host reaches it
    names: tuple[str, ...]  # to which the service answers
    max_model_len: int | None = None
    key: str | None = field(default=None, repr=False)


def names_of(plan: Plan, service: str) -> tuple[str, ...]:
    served = find(plan.spec.arguments, "--served-model-name")
    return tuple(dict.fromkeys([service, *(served.values if served else [plan.spec.model]), *plan.spec.adapters]))


def models_of(routes: Mapping[str, Route]) -> dict[str, str]:
    """Each name's service. A model that several serve goes to the first of them."""
    models = {service: service for service in routes}
    for service, route in routes.items():
        models |= {name: service for name in route.names if name not in models}
    return models


def within_reach(stack: Stack, hosts: Mapping[Target, Host]) -> Stack:
    """A service on another host than the gateway's listens, with a key, on the network that the two share."""
    if not (gateway := stack.gateway):
        return stack

    def reachable(service: Service) -> Service:
        here, there = hosts[gateway.target], hosts[service.targets[0]]
        if _is_same(here, there) or service.request.address:
            return service
        return replace(service, request=replace(service.request, expose=_address_from(here, there, service)))

    return replace(stack, services=tuple(map(reachable, stack.services)))


def address_of(plan: Plan, service: Service, gateway_host: Host, own_host: Host) -> str:
    address = plan.spec.address
    if _is_same(gateway_host, own_host):
        address = _LOOPBACK_OF.get(address, address)
    elif address in _LOOPBACK_OF:
        address = _address_from(gateway_host, own_host, service)
    elif address.startswith("127.") or address == "::1":
        message = f"{service.name} listens only on the loopback of {own_host.label}, which the gateway cannot reach."
        raise Refusal("no_common_network", message, fix="Leave out its `expose`, or give an address of that host.")
    return f"{url_host(address)}:{plan.placement.port}"


def _is_same(one: Host, other: Host) -> bool:
    return (one.hostname, one.interfaces) == (other.hostname, other.interfaces)


def _address_from(here: Host, there: Host, service: Service) -> str:
    try:
        return join_nodes([Node(()), Node(())], [here, there], service.request.interface)[1].address
    except Refusal as refusal:
        fix = f"Give {service.name} `expose: ADDRESS`, with an address at which {here.label} reaches it."
        raise Refusal(refusal.code, f"The gateway cannot reach {service.name}. {refusal.message}", fix) from None
