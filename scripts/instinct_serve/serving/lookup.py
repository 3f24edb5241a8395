"""Find one of this user's launches by name: in the records, or failing that from the labels on its hosts."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from instinct_serve import background, invocation
from instinct_serve.arguments import Argument
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.gather import inspect_hosts
from instinct_serve.hardware import Hardware, named_hardware
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.facts import ENGINES, Access, Engine, Host
from instinct_serve.hosts.target import Target, host_flags
from instinct_serve.launch import Launch
from instinct_serve.planning.facts import HostFacts
from instinct_serve.planning.plan import Node, Placement, Plan, ServerSpec
from instinct_serve.planning.reservations import Reservation, own_reservations, reservations
from instinct_serve.runtimes.seam import Job
from instinct_serve.serving.ranks import observe


def find_launch(name: str, targets: Sequence[Target], connections: Connections) -> Launch:
    """With no host named, a record says where the launch is."""
    recorded = recorded_launch(name, targets)
    if recorded and _still_there(recorded, connections):
        return recorded
    try:
        hosts = working_hosts(recorded.targets if recorded else targets, connections)
        if found := launch_named(name, hosts) or recorded:
            return found
        raise _not_found(name, hosts[0].host)
    except Refusal as refusal:
        if damage := records.damage(name):
            refusal.fix = f"{damage[0]} Give --host if it runs on another machine. {refusal.fix}"
        raise


def working_hosts(targets: Sequence[Target], connections: Connections) -> tuple[HostFacts, ...]:
    hosts = tuple(background.each(lambda target: _by_any_runtime(target, connections), targets))
    for host in (one.host for one in hosts if one.host.engine.state != "running"):
        message = f"{host.engine.kind.capitalize()} is {host.engine.state} on {host.label}. {host.engine.detail}"
        code = "slurm_unavailable" if host.engine.kind == "slurm" else "docker_unavailable"
        raise Refusal(code, message.strip(), fix="Run `validate` for the remedy.")
    return hosts


def _by_any_runtime(target: Target, connections: Connections) -> HostFacts:
    """Where the usual engine is no use, the user's launches tell what is, or else what the host has."""
    first = inspect_hosts([target], connections)[0]
    host = first.host
    if host.engine.state == "running" or connections.access != Access():
        return first
    used = [one.plan.access for one in records.named() if target.host in (each.host for each in one.targets)]
    used += [Access(held.runtime, held.sudo) for held in own_reservations(host)]
    used += [Access(name) for name in host.runtimes if name not in ENGINES and host.engine.state != "stopped"]
    for access in dict.fromkeys(used):
        if access.sudo or access.runtime not in (None, host.engine.kind):
            with contextlib.suppress(Refusal):
                if (other := inspect_hosts([target], connections, access=access)[0]).host.engine.state == "running":
                    return other
    return first


def launch_named(name: str, hosts: Sequence[HostFacts]) -> Launch | None:
    own = [held for one in hosts for held in own_reservations(one.host)]
    named = sorted((held for held in own if held.name == name), key=lambda held: not held.live)
    return next((launch_of(held, hosts) for held in named), None)


def launch_of(held: Reservation, hosts: Sequence[HostFacts]) -> Launch:
    """The record of this reservation's launch, or a stand-in for it made from the labels."""
    for launch in records.named(held.name):
        if held.job and any(job.id == held.job for job in launch.jobs):
            return _reached_through(launch, hosts)
    ranks = [
        (rank, one) for one in hosts for rank in [r for r in own_reservations(one.host) if _is_rank_of(r, held)][:1]
    ]
    ranks.sort(key=lambda pair: pair[0].rank)
    head, host = ranks[0][0], ranks[0][1].host
    hardware = next((gpu.hardware for gpu in host.gpus if gpu.index in head.gpus), Hardware("unknown", "unknown", 0))
    hardware = named_hardware(head.batch.product) if head.batch else hardware
    spec = ServerSpec(
        head.model_id,
        "",
        (Argument("--tensor-parallel-size", (str(head.tp or 1),)),),
        expose=head.expose,
        memory_gb=head.memory_gb,
    )
    plan = Plan(spec, Placement(head.name, hardware, tuple(_node(*pair) for pair in ranks), head.port or 0))
    plan = plan.with_placement(service=head.service, declared=head.declared)
    is_usual = plan.runtime == host.engine.kind and plan.runtime in ENGINES
    plan = plan.with_placement(runtime=None if is_usual else plan.runtime)
    jobs = tuple(Job(r.job or "", claimed=True, container="" if r.job else r.container_id or "") for r, _ in ranks)
    return Launch(plan, jobs=jobs, retry=False, hosts_not_named=head.node_count - len(ranks))


def recorded_launch(name: str, targets: Sequence[Target]) -> Launch | None:
    """The newest record of this name on these hosts; with no host named, on any."""
    launches = records.named(name)
    here = [launch for launch in launches if targets[0].host in (target.host for target in launch.targets)]
    if here:
        return _reached_as(here[0], {target.host: target for target in targets})
    # A change may have been made under another spelling of the same host.
    replaced = {identity for launch in launches for identity in launch.plan.placement.replaces_ids}
    hosts = {launch.targets[0].label for launch in launches if launch.jobs[0].id not in replaced}
    if targets[0].host is None and len(hosts) > 1:
        raise Refusal("usage", f"{name} runs on {' and '.join(sorted(hosts))}.", fix="Say which with --host.")
    return launches[0] if targets[0].host is None and launches else None


def previous_of(launch: Launch) -> Launch | None:
    """What a change that has not been ready replaces, as its own record has it now."""
    if launch.state == "ready" or not (was := launch.previous):
        return None
    return records.refreshed(was) or was


def is_there(launch: Launch, connections: Connections) -> bool:
    return not all(seen.vanished for seen in observe(launch, connections, log=(1, 1)))


def _still_there(launch: Launch, connections: Connections) -> bool:
    try:
        was = previous_of(launch)
        return is_there(launch, connections) or (was is not None and is_there(was, connections))
    except Refusal as refusal:
        # The other ranks of a group must stay within reach of `stop`.
        if launch.plan.is_group:
            return True
        forget = invocation.command("stop", launch.plan.name, *host_flags(launch.targets), "--forget")
        refusal.fix += f" If the host is gone for good, run: {forget}"
        refusal.known |= {"name": launch.plan.name, "health": "unreachable"}
        raise


def _reached_as(launch: Launch, given: dict[str | None, Target]) -> Launch:
    """SSH flags on this command line win over the recorded ones."""
    targets = []
    for old in launch.targets:
        new = given.get(old.host, old)
        targets.append(Target(old.host, new.ssh_config or old.ssh_config, new.backend or old.backend))
    return replace(launch.with_targets(targets), previous=launch.previous and _reached_as(launch.previous, given))


def _reached_through(launch: Launch, hosts: Sequence[HostFacts]) -> Launch:
    """The same host may go by another name now."""
    holders = {held.job: one.target for one in hosts for held in own_reservations(one.host)}
    return launch.with_targets([holders.get(j.id, t) for j, t in zip(launch.jobs, launch.targets, strict=True)])


def _is_rank_of(rank: Reservation, held: Reservation) -> bool:
    return (rank.name, rank.digests) == (held.name, held.digests) if held.node_count > 1 else rank == held


def _node(held: Reservation, one: HostFacts) -> Node:
    host, engine = one.host, one.host.engine
    if held.runtime and (held.runtime, held.sudo) != (engine.kind, engine.sudo):
        engine = Engine(held.runtime, held.runtime, rootless=held.runtime == "process", sudo=held.sudo)
    node = Node(held.gpus, one.target, host.user, engine, hub_cache=host.hub_cache, state_folder=host.state_folder)
    return replace(node, batch=held.batch)


def _not_found(name: str, host: Host) -> Refusal:
    owner = next((f"{held.owner}'s" for held in reservations(host) if held.name == name), None)
    if owner or any(container.name == name for container in host.containers):
        message = f"{name} on {host.label} is {owner or 'not a launch of this tool'}, so it is left alone."
        return Refusal("not_yours", message, fix="Ask its owner. `status` lists your own endpoints.")
    yours = ", ".join(dict.fromkeys(held.name for held in own_reservations(host)))
    fix = f"Yours there: {yours}." if yours else "If it runs on another host, add --host."
    return Refusal("not_found", f"You have no endpoint named {name} on {host.label}.", fix=fix)
