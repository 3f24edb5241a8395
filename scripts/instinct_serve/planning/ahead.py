"""Plan for a fetch ahead of a launch, when the GPUs, the port and the name may all be in use."""

from dataclasses import replace

from instinct_serve.planning.decide import decide
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import Request


def decide_ahead(request: Request, facts: Facts) -> Plan:
    """As if the hosts were idle. Nothing is held, so nothing can clash."""
    hosts = []
    for one in facts.hosts:
        gpus = tuple(replace(gpu, busy=False) for gpu in one.host.gpus)
        idle = replace(one.host, gpus=gpus, containers=(), claims=(), listening_ports=frozenset())
        hosts.append(replace(one, host=idle))
    return decide(replace(request, replace=False), replace(facts, hosts=tuple(hosts)))
