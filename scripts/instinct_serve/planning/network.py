"""How the nodes of a group reach each other."""

import ipaddress
from collections.abc import Iterator, Sequence
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import Host, Interface
from instinct_serve.planning.plan import Node, Plan


def join_nodes(nodes: Sequence[Node], hosts: Sequence[Host], interface: str | None) -> tuple[Node, ...]:
    links = _links(hosts, interface)
    has_rdma = all(host.rdma_devices for host in hosts)
    return tuple(
        replace(node, address=link.address, interface=link.name, rdma_devices=host.rdma_devices if has_rdma else ())
        for node, host, link in zip(nodes, hosts, links, strict=True)
    )


def group_warnings(plan: Plan) -> Iterator[str]:
    head = plan.nodes[0]
    if plan.is_group:
        yield (
            f"Host networking opens vLLM's internal ports, which have no authentication. They are bound to "
            f"{head.interface} ({head.address}), except PyTorch's port {plan.placement.master_port}, which "
            "listens on every interface: keep the hosts on a trusted network."
        )
    if plan.is_group and not head.rdma_devices:
        yield "Not every host has RDMA devices, so the nodes talk over TCP, which is much slower."


def _links(hosts: Sequence[Host], name: str | None) -> Sequence[Interface]:
    """One interface on each host, all in one subnet; a private subnet if there is one."""
    firsts = [link for link in hosts[0].interfaces if name in (None, link.name)]
    for first in sorted(firsts, key=lambda link: not _subnet(link).is_private):
        links = [next((link for link in host.interfaces if _subnet(link) == _subnet(first)), None) for host in hosts]
        if len({link.address for link in links if link}) == len(hosts):
            return [link for link in links if link]
    # Routed fabrics give each host a subnet of its own.
    named = [link for host in hosts for link in host.interfaces if link.name == name]
    if len({link.address for link in named}) == len(named) == len(hosts):
        return named
    seen = "; ".join(
        f"{host.label}: "
        + (", ".join(f"{i.name} {i.address}/{i.prefix_length}" for i in host.interfaces[:4]) or "none")
        for host in hosts[:4]
    )
    raise Refusal(
        "no_common_network",
        f"The hosts have no distinct addresses {f'on {name}' if name else 'in one subnet'} ({seen}).",
        fix="Give each host once, and name the interface by which they reach each other with --interface.",
    )


def _subnet(link: Interface) -> ipaddress.IPv4Network:
    return ipaddress.IPv4Interface(f"{link.address}/{link.prefix_length}").network
