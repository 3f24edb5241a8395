"""Find what runs of a stack, from the hosts' labels and this machine's records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from instinct_serve import background
from instinct_serve.formats import records
from instinct_serve.gather import inspect_hosts
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.facts import Access, Host
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.planning.facts import HostFacts
from instinct_serve.planning.reservations import Reservation, own_reservations
from instinct_serve.planning.stack.declared import Stack
from instinct_serve.planning.stack.steps import Instance
from instinct_serve.runtimes.gateway import Table
from instinct_serve.serving.lookup import launch_of, working_hosts


@dataclass(frozen=True)
class Found:
    instance: Instance
    newest: Launch
    serving: Launch  # during a change, the older one
    on_the_host: "Found | None" = None  # less a change of which only the record is left


@dataclass(frozen=True)
class Survey:
    hosts: Mapping[Target, Host]
    found: tuple[Found, ...]
    elsewhere: tuple[Launch, ...]  # recorded on hosts that the file no longer names
    table: Table | None = None  # of the gateway, where the file has it

    def of(self, instance: Instance) -> Found:
        return next(one for one in self.found if one.instance.identities == instance.identities)


def survey(stack: Stack, connections: Connections) -> Survey:
    hosts = background.each(lambda target: _host(target, stack.access_to(target), connections), stack.targets)
    prefix = stack.label("")
    recorded = [one for one in records.named() if one.plan.placement.service.startswith(prefix)]
    found = [found for one in hosts for found in _on_host(one, hosts, prefix, recorded)]
    here = {target.host: target for target in stack.targets}
    seen = {(one.instance.name, one.instance.targets[0].host) for one in found}
    jobs, elsewhere = {name for one in found for name in one.instance.identities}, []
    for launch in recorded:
        place = launch.plan.name, launch.targets[0].host
        if place in seen or launch.jobs[0].id in jobs:
            continue
        seen.add(place)
        if place[1] in here:  # it failed before it had a container
            launch = launch.with_targets([here.get(target.host, target) for target in launch.targets])
            found.append(Found(_instance(launch, launch, [], prefix), launch, launch))
        else:
            elsewhere.append(launch)
    return Survey({one.target: one.host for one in hosts}, tuple(found), tuple(elsewhere))


def _host(target: Target, access: Access, connections: Connections) -> HostFacts:
    if access == Access():
        return working_hosts([target], connections)[0]
    (one,) = inspect_hosts([target], connections, access=access)
    if one.host.engine.state != "running":
        raise one.host.engine.findings[-1].refusal()
    return one


def _on_host(one: HostFacts, hosts: Sequence[HostFacts], prefix: str, recorded: Sequence[Launch]) -> Iterator[Found]:
    own = [held for held in own_reservations(one.host) if held.service.startswith(prefix) and held.rank == 0]
    for name in dict.fromkeys(held.name for held in own):
        same = sorted((held for held in own if held.name == name), key=lambda held: held.created_at)
        among = hosts if same[0].node_count > 1 else [one]
        newest = launch_of(same[-1], among)
        serving = launch_of(same[0], among) if len(same) > 1 else newest
        found = Found(_instance(newest, serving, same, prefix), newest, serving)
        # A change that was rolled back with nobody waiting has left only its record.
        latest = next((launch for launch in recorded if launch.plan.name == name), None)
        if latest and latest.state == "starting" and latest.previous and latest.previous.jobs == newest.jobs:
            latest = latest.with_targets(newest.targets)
            found = Found(_instance(latest, serving, same, prefix), latest, serving, found)
        yield found


def _instance(newest: Launch, serving: Launch, held: Sequence[Reservation], prefix: str) -> Instance:
    plan = serving.plan
    pending = (bool(newest.id) and newest.state == "starting") or any(one.container_id is None for one in held)
    return Instance(
        service=(held[0].service if held else plan.placement.service).removeprefix(prefix),
        name=plan.name,
        targets=tuple(serving.targets),
        identities=frozenset([*(one.identity for one in held), *(job.id for job in (*newest.jobs, *serving.jobs))]),
        declared=newest.plan.placement.declared,
        model=newest.plan.spec.model,
        gpus=plan.nodes[0].gpus,
        port=plan.placement.port or None,
        memory_gb=plan.spec.memory_gb,
        live=any(one.live or one.parked for one in held),
        pending=pending,
        is_changing=pending and newest.jobs != serving.jobs,
        created_at=held[0].created_at if held else 0,
    )
