"""Work out each rank's job from the plan and the facts."""

import os
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.hardware import GIB
from instinct_serve.hosts.facts import ENGINES
from instinct_serve.launch import Launch
from instinct_serve.models.names import is_folder
from instinct_serve.planning.companions import absent_companions, checkpoint_of, companions_of
from instinct_serve.planning.container import INNER_PORT, inner_origin, on_hosts_network, restart_policy, url_host
from instinct_serve.planning.facts import Facts, HostFacts
from instinct_serve.planning.fit import fitted_again
from instinct_serve.planning.placement import already_running, placed_again
from instinct_serve.planning.plan import LOOPBACK, Node, Plan
from instinct_serve.planning.reservations import PREFIX, Reservation, occupancy, own_reservations, ports_of
from instinct_serve.runtimes.seam import Download, Job, Link, Preparation
from instinct_serve.serving.retry import try_key

_RELEASE_SECONDS = 60


def new_jobs(plan: Plan, facts: Facts) -> tuple[Job, ...]:
    checkpoint = facts.checkpoint_if_readable(plan.spec.model)
    absent = (
        (one.missing_files(checkpoint), *absent_companions(plan.spec, facts, one).values()) for one in facts.hosts
    )
    sizes = (sum(size for files in lists for _, size in files) for lists in absent)
    return tuple(Job(f"instinct-{os.urandom(6).hex()}", download_bytes=size) for size in sizes)


def refitted(plan: Plan, facts: Facts) -> Plan:
    return fitted_again(plan, checkpoint_of(plan.spec, facts), may_cap=True)[0]


def next_plan(launch: Launch, facts: Facts, releasing: bool) -> Plan:
    """After a failed try, or after another launch came first. That one may be of this very plan."""
    plan, hosts = launch.plan, facts.hosts
    if releasing:
        hosts = tuple(map(_releasing, hosts, plan.nodes))
    if not launch.tried:
        return already_running(plan, hosts) or placed_again(plan, hosts)
    plan = placed_again(refitted(plan, facts), hosts)
    if try_key(plan) in launch.tried:
        raise Refusal("gpu_memory_in_use", "the same GPUs look free now, so the next try would be no different.", "")
    return plan


def preparation(launch: Launch, rank: int, facts: Facts, seen: frozenset[str]) -> Preparation:
    plan, place, one = launch.plan, launch.plan.placement, facts.hosts[rank]
    own = own_reservations(one.host)
    ended = [held for held in own if held.name == plan.name and not (held.live or held.parked)]
    leaving = [held for held in own if held.name in place.replaces or held in ended]
    live = [held for held in leaving if held.live and held.container_id]
    in_use = {index for held in live for index in held.gpus}
    # sysfs counts the memory of a whole card, which says nothing of one partition.
    whole = [gpu for gpu in one.host.gpus if gpu.index in plan.nodes[rank].gpus and gpu.partition in (None, "SPX")]
    is_shared = place.force and "gpus" in place.pinned
    may_try_gpus = not (place.force or plan.spec.memory_gb or in_use & {*plan.nodes[rank].gpus})
    needs_ports = "port" in place.pinned if plan.nodes[0].batch else on_hosts_network(plan)
    return Preparation(
        host=one.host,
        seen=seen,
        model=plan.spec.model,
        revision=plan.spec.revision or "main",
        files=tuple(name for name, _ in one.missing_files(facts.checkpoint_if_readable(plan.spec.model))),
        companions=_companions(plan, facts, one),
        leaving={held.container_id: _inner_address(held) for held in leaving if held.container_id},
        idle=() if is_shared else tuple(gpu.render_node for gpu in whole if gpu.render_node),
        release_seconds=_RELEASE_SECONDS if leaving or launch.tried else 0,
        ports=(place.port, *[place.master_port] * plan.is_group) if needs_ports and rank == 0 else (),
        hardware=None if place.force else place.hardware,
        others_bytes=round((place.hardware.vram_gb - plan.spec.memory_gb + 1) * GIB) if plan.spec.memory_gb else 0,
        has_barrier=plan.is_group,
        address="" if rank else inner_origin(plan).removeprefix("http://"),
        restart=restart_policy(plan),
        preflight=() if place.force and not live else ("config", *["kernel"] * may_try_gpus),
        link=_link(launch, rank, facts) if plan.is_group and launch.previous else None,
        also_held={
            "also-gpus": ",".join(str(index) for held in live for index in held.gpus),
            "also-ports": ",".join(str(port) for held in live for port in ports_of(held)),
        }
        if live or launch.previous
        else {},
    )


def own_labels(launch: Launch) -> dict[str, str]:
    """Beyond those of the plan's `command`."""
    plan = launch.plan
    labels = {"asked": launch.asked_digest, "request": plan.explanation.request, "restart": plan.spec.restart}
    labels |= {"service": plan.placement.service, "declared": plan.placement.declared}
    return {PREFIX + key: value for key, value in labels.items() if value}


def _companions(plan: Plan, facts: Facts, host: HostFacts) -> tuple[Download, ...]:
    absent = absent_companions(plan.spec, facts, host)
    return tuple(
        Download(one.model, one.revision or "main", tuple(name for name, _ in absent.get(one, ())))
        for one in companions_of(plan.spec)
        if not is_folder(one.model)
    )


def _inner_address(held: Reservation) -> str:
    if held.node_count == 1 and held.runtime in ("", *ENGINES):
        return f"{LOOPBACK}:{INNER_PORT}"
    address = {"0.0.0.0": LOOPBACK, "::": "::1", None: LOOPBACK}.get(held.expose, held.expose)
    return f"{url_host(address or LOOPBACK)}:{held.port}" if held.port else ""


def _link(launch: Launch, rank: int, facts: Facts) -> Link:
    place = launch.plan.placement
    taken = {*occupancy(facts.hosts[0].host).ports, place.port}
    port = next(port for port in range(place.master_port + 100, 2**16) if port not in taken)
    return Link(place.nodes[0].address, port, launch.jobs[0].id, 0 if rank else len(place.nodes) - 1)


def _releasing(one: HostFacts, node: Node) -> HostFacts:
    """A dead try's memory takes a while to come back. The next job waits for that, and gives up if it does not."""
    gpus = tuple(replace(gpu, busy=False) if gpu.index in node.gpus else gpu for gpu in one.host.gpus)
    return replace(one, host=replace(one.host, gpus=gpus))
