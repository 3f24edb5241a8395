"""A plan's place on a host is never somebody else's."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instinct_serve.errors import Refusal
from instinct_serve.hardware import named_hardware
from instinct_serve.hosts.facts import Container, Gpu, Host, Interface
from instinct_serve.hosts.target import Target
from instinct_serve.planning.container import container_of
from instinct_serve.planning.facts import HostFacts
from instinct_serve.planning.placement import place, to_replace
from instinct_serve.planning.plan import Node, Placement, Plan, ServerSpec

MI300X = named_hardware("mi300x")
INDICES = st.frozensets(st.integers(0, 7), max_size=4)
PORTS = st.frozensets(st.integers(8000, 8004))


def host_with(busy=(), hidden=(), **facts):
    gpus = tuple(
        Gpu(n, MI300X, busy=n in busy, allowed=n not in hidden, render_node=f"/dev/dri/renderD{128 + n}")
        for n in range(8)
    )
    return Host("box", "me", "/home/me", **{"gpus": gpus, **facts})


def launch_of(owner, gpus, name="vllm-m", port=8000):
    labels = {"owner": owner, "plan": "0", "gpus": ",".join(map(str, gpus)), "port": str(port)}
    return Container(name, name, True, {f"instinct-serve.{key}": value for key, value in labels.items()})


def placed(*hosts, count=1, interface=None, force=False, **fields):
    nodes = (Node(tuple(range(count))),) * len(hosts)
    plan = Plan(ServerSpec("acme/m", "image"), Placement("vllm-m", MI300X, nodes, force=force, **fields))
    return place(plan, [HostFacts(Target(f"host{n}"), host) for n, host in enumerate(hosts)], interface)


@given(busy=INDICES, hidden=INDICES, claimed=INDICES, ports=PORTS, count=st.integers(1, 8), force=st.booleans())
def test_it_takes_only_what_is_free_and_refuses_only_when_too_little_is(busy, hidden, claimed, ports, count, force):
    host = host_with(busy, hidden, containers=(launch_of("ada", claimed),), listening_ports=ports)
    free = set(range(8)) - busy - hidden - claimed
    replaces = to_replace([host], "vllm-m", 8000, range(8))
    if len(free) < count:
        with pytest.raises(Refusal):
            placed(host, count=count, force=force, replaces=replaces)
        return
    plan = placed(host, count=count, force=force, replaces=replaces)
    assert len(free & set(plan.nodes[0].gpus)) == count
    assert (plan.placement.port in ports | {8000}, plan.name, replaces) == (False, "vllm-m-2", ())


def test_an_aligned_block_is_preferred():
    assert placed(host_with(busy=[0]), count=4).nodes[0].gpus == (4, 5, 6, 7)


def test_a_claim_holds_its_gpus_before_there_is_a_container():
    claim = launch_of("ada", [0, 1]).labels | {"instinct-serve.name": "hers"}
    plan = placed(host_with(claims=(claim,)))
    assert (plan.nodes[0].gpus, plan.placement.port) == ((2,), 8001)


def test_without_render_nodes_hips_own_numbers_choose_the_gpus():
    gpus = tuple(Gpu(n, MI300X, busy=n == 0, hip_index=3 - n) for n in range(4))
    assert container_of(placed(host_with(gpus=gpus)), 0).env["HIP_VISIBLE_DEVICES"] == "2"
    with pytest.raises(Refusal, match="render nodes cannot be read"):
        placed(host_with(gpus=tuple(replace(gpu, hip_index=None) for gpu in gpus)))


def networked(number):
    links = [("eth0", f"8.8.4.{number}", 24), ("ib0", f"10.1.0.{number}", 16), ("rail", f"10.{9 + number}.0.1", 31)]
    return host_with(interfaces=tuple(Interface(*link) for link in links))


@pytest.mark.parametrize(
    ("interface", "addresses"),
    [(None, ["10.1.0.1", "10.1.0.2"]), ("eth0", ["8.8.4.1", "8.8.4.2"]), ("rail", ["10.10.0.1", "10.11.0.1"])],
)
def test_a_group_meets_on_a_private_subnet_unless_an_interface_is_named(interface, addresses):
    assert [node.address for node in placed(networked(1), networked(2), interface=interface).nodes] == addresses


def test_one_host_under_two_names_is_no_group():
    with pytest.raises(Refusal, match="no distinct addresses"):
        placed(networked(1), networked(1))
