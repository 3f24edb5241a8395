"""Give a plan its place on real hosts: GPUs, ports and a name that nobody else holds."""

import itertools
from collections.abc import Sequence

from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import Engine, Gpu, Host
from instinct_serve.hosts.images import has_image
from instinct_serve.hosts.visibility import ROCR
from instinct_serve.planning.batch_place import login_node, loses_its_place, refuse_other_job, with_own_port
from instinct_serve.planning.container import INNER_COMPILE_CACHE, INNER_HUB_CACHE
from instinct_serve.planning.facts import HostFacts
from instinct_serve.planning.network import group_warnings, join_nodes
from instinct_serve.planning.plan import Node, Placement, Plan
from instinct_serve.planning.pool import describe, free_gpus, same_kind, taken_gpus
from instinct_serve.planning.reservations import Occupancy, Reservation, describe_taken, occupancy, own_reservations
from instinct_serve.planning.runtime_rules import refuse_other_runtime
from instinct_serve.planning.slices import room_beside_slices


def place(plan: Plan, hosts: Sequence[HostFacts], interface: str | None = None) -> Plan:
    """Keep what the plan has where that is free, move what the user did not choose, and refuse the rest."""
    wanted, head = plan.placement, hosts[0].host
    _refuse_if_overtaken(wanted, hosts)
    taken = [occupancy(one.host, wanted.replaces) for one in hosts]
    if head.node_kinds is not None:
        name, renamed = _name(plan, taken)
        job = plan.with_placement(nodes=(login_node(plan, hosts[0]),), name=name, already_running="")
        refuse_other_job(job, hosts[0])
        return with_own_port(job).noting(_wider_mount(job, job.nodes[0]), renamed, loses_its_place(job, hosts[0]))
    nodes = tuple(_node(plan, one, _gpus(plan, node, one.host)) for node, one in zip(plan.nodes, hosts, strict=True))
    if plan.is_group:
        nodes = join_nodes(nodes, [one.host for one in hosts], interface or plan.nodes[0].interface or None)
    if plan.spec.expose and not wanted.force:
        _refuse_foreign_address(plan.spec.expose, head)
    (port, moved), (name, renamed) = _port(plan, taken[0], head), _name(plan, taken)
    master_port = _first_free(wanted.master_port, {*taken[0].ports, port}) if plan.is_group else wanted.master_port
    placed = plan.with_placement(nodes=nodes, port=port, master_port=master_port, name=name, already_running="")
    refuse_other_runtime(placed, [one.host for one in hosts])
    wider = (_wider_mount(plan, node) for node in nodes)
    forced = [_forced(placed, *each) for each in zip(nodes, hosts, taken, strict=True)]
    return placed.noting(*forced, *wider, *group_warnings(placed), moved, renamed)


def placed_again(plan: Plan, hosts: Sequence[HostFacts]) -> Plan:
    moved = place(plan, hosts)
    if plan.nodes[0].target is None or [node.gpus for node in moved.nodes] == [node.gpus for node in plan.nodes]:
        return moved
    now = " and ".join(",".join(map(str, node.gpus)) for node in moved.nodes)
    return moved.noting(Change("--gpus", f"Someone else took a planned GPU, so GPU {now} is used."))


def already_running(plan: Plan, hosts: Sequence[HostFacts]) -> Plan | None:
    """The plan in the place of this user's live launch of it, if that is where the user asked for it."""
    head = hosts[0].host
    twin = next((held for held in own_reservations(head) if _is_launch_of(held, plan, head)), None)
    if twin is None:
        return None
    nodes = []
    for one in hosts:
        gpus = next((held.gpus for held in own_reservations(one.host) if held.name == twin.name), twin.gpus)
        own = [gpu for gpu in one.host.gpus if gpu.index in gpus]
        nodes.append(login_node(plan, one) if twin.batch else _node(plan, one, own))
    port = twin.port or plan.placement.port
    return plan.with_placement(nodes=tuple(nodes), name=twin.name, port=port, already_running=twin.identity)


def _is_launch_of(held: Reservation, plan: Plan, host: Host) -> bool:
    wanted, spec = plan.placement, plan.spec
    same = {"gpus": {*held.gpus} == {*plan.nodes[0].gpus}, "port": held.port == wanted.port}
    same["name"] = held.name == wanted.name
    # The digest leaves the caches out.
    other_cache = spec.hf_cache and held.mounts.get(INNER_HUB_CACHE, host.hub_cache) != host.hub_cache
    if other_cache or (not spec.compile_cache and INNER_COMPILE_CACHE in held.mounts):
        return False
    is_there = held.live and held.rank == 0 and held.name not in wanted.replaces
    is_there &= wanted.runtime is None or held.runtime in ("", host.engine.kind)
    is_same_request = held.request == plan.explanation.request != "" and held.node_count == len(plan.nodes)
    return is_there and (is_same_request or plan.digest in held.digests) and all(same[what] for what in wanted.pinned)


def to_replace(
    hosts: Sequence[Host], name: str, port: int | None, gpus: Sequence[int] | None, is_slice: bool = False
) -> tuple[str, ...]:
    """What --replace frees: this user's own launches that hold the name, or the port or GPUs that were named."""

    def is_in_the_way(held: Reservation) -> bool:
        return bool({*held.gpus} & {*(gpus or ())}) and not (is_slice and held.memory_gb)

    found = {
        held.name: held
        for host in hosts
        for held in own_reservations(host)
        if held.live and (held.name == name or (port and held.port == port) or is_in_the_way(held))
    }
    for held in found.values():
        if held.node_count > sum(any(own.name == held.name for own in own_reservations(host)) for host in hosts):
            message = f"{held.name} also runs on other hosts, so it cannot be replaced from these alone."
            raise Refusal("name_in_use", message, fix=f"Run `stop {held.name}` first.")
    return tuple(found)


def identities(hosts: Sequence[Host], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({held.identity for host in hosts for held in own_reservations(host) if held.name in names}))


def _refuse_if_overtaken(wanted: Placement, hosts: Sequence[HostFacts]) -> None:
    """A plan replaces the launches that it was made for, never a later one of the same name."""
    for one in hosts if wanted.replaces_ids else ():
        for held in own_reservations(one.host):
            if held.live and held.name in wanted.replaces and held.identity not in wanted.replaces_ids:
                message = f"{held.name} on {one.host.label} is no longer the launch that this plan was to replace."
                raise Refusal("name_in_use", message, fix="Run the command again, to see what would change now.")


def _gpus(plan: Plan, node: Node, host: Host) -> Sequence[Gpu]:
    count, wanted = len(node.gpus), plan.placement
    free = free_gpus(
        host, node.gpus if "gpus" in wanted.pinned else None, wanted.replaces, wanted.force, plan.spec.memory_gb
    )
    if not same_kind(free[0].hardware, wanted.hardware):
        message = f"The plan is for {describe(wanted.hardware)}, but {host.label} offers {describe(free[0].hardware)}."
        raise Refusal("unsupported_hardware", message, fix="Make a new plan for this host.")
    if len(free) < count:
        message = f"The plan needs {count} GPUs on {host.label}, and {len(free)} are free now."
        raise Refusal("not_enough_gpus", message, fix="Run the command again to plan for what is free, or wait.")
    if "gpus" in wanted.pinned:
        return free
    held = [gpu for gpu in free if gpu.index in node.gpus]
    if node.target and len(held) == count:
        return held
    if plan.spec.memory_gb:
        # The fullest first, which leaves whole GPUs for others.
        room = room_beside_slices(host, wanted.replaces)
        fullest = sorted(free, key=lambda gpu: room.get(gpu.index, gpu.hardware.vram_gb))
        return sorted(fullest[:count], key=lambda gpu: gpu.index)
    # An aligned block tends to share a NUMA node, and leaves whole blocks for others.
    blocks = ([gpu for gpu in free if gpu.index // count == start] for start in range(len(host.gpus)))
    return next((block for block in blocks if len(block) == count), free[:count])


def _forced(plan: Plan, node: Node, one: HostFacts, taken: Occupancy) -> str | None:
    """Only --force with --gpus puts a plan on GPUs that are in use."""
    in_use = taken_gpus(one.host, plan.placement.replaces, plan.spec.memory_gb)
    shared = {index: in_use[index] for index in node.gpus if index in in_use}
    if theirs := {index: holder for index, holder in shared.items() if index in taken.off_limits}:
        message = f"Not even --force takes what is someone else's: {describe_taken(theirs)}."
        raise Refusal("gpu_memory_in_use", message, fix="Choose other GPUs, or leave out --gpus to take free ones.")
    if shared:
        return f"--force shares GPUs that are in use ({describe_taken(shared)}). Either job may run out of memory."
    return None


def _wider_mount(plan: Plan, node: Node) -> str | None:
    if node.model_mount not in (None, plan.spec.model) and node.engine.kind != "process":
        return f"The model's files are links, so the container can read all of {node.model_mount}."
    return None


def _node(plan: Plan, facts: HostFacts, gpus: Sequence[Gpu]) -> Node:
    host, folder = facts.host, facts.checkpoints.get(plan.spec.model)
    render_nodes = tuple(gpu.render_node for gpu in gpus if gpu.render_node)
    hip_indices = tuple(gpu.hip_index for gpu in gpus if gpu.hip_index is not None)
    if is_process := host.engine.kind == "process":
        hip_indices = tuple(at for gpu in gpus if (at := gpu.process_index) is not None)
        if len(hip_indices) < len(gpus) < len(host.gpus):
            message = (
                f"HIP's numbers for the GPUs on {host.label} cannot be read, so a process could take the wrong ones."
            )
            raise Refusal("device_permission", message, fix="Make /sys/class/kfd readable, or take all the GPUs.")
    elif len(gpus) not in (len(render_nodes), len(hip_indices), len(host.gpus)):
        _refuse_if_shared(plan, host)
        hip_indices = tuple(gpu.index for gpu in gpus)
    return Node(
        gpus=tuple(gpu.index for gpu in gpus),
        target=facts.target,
        owner=host.user,
        engine=Engine(host.engine.command, host.engine.kind, rootless=host.engine.rootless, sudo=host.engine.sudo),
        lacks_image=not has_image(host, plan.spec.image),
        render_nodes=render_nodes if len(render_nodes) == len(gpus) else (),
        hip_indices=hip_indices if len(hip_indices) == len(gpus) else (),
        rocr_devices=host.visibility.get(ROCR, "") * is_process,
        groups=host.device_groups,
        hub_cache=host.hub_cache,
        state_folder=host.state_folder,
        model_mount=(folder.mount_root or folder.model_id) if folder and folder.source == "folder" else None,
    )


def _refuse_if_shared(plan: Plan, host: Host) -> None:
    """amd-smi's numbers are not HIP's, so with no way to translate them a guess could hit a colleague's GPU."""
    if occupancy(host, plan.placement.replaces).gpus:
        raise Refusal(
            "device_permission",
            f"Some GPUs on {host.label} are in use, and the free ones' render nodes cannot be read.",
            fix="Make /sys/class/kfd readable, or install amd-smi 6.4 or later, which lists them.",
        )


def _refuse_foreign_address(address: str, host: Host) -> None:
    """A cloud's public address is often not on the host itself. Container bridges and IPv6 are not in the facts."""
    own = [link.address for link in host.interfaces]
    if own and address not in (*own, "0.0.0.0") and not address.startswith(("127.", "172.")) and ":" not in address:
        message = f"{host.label} has no address {address}; it has {', '.join(own[:4])}."
        raise Refusal("usage", message, fix="Give --expose one of those, or no address.")


def _port(plan: Plan, taken: Occupancy, host: Host) -> tuple[int, Change | None]:
    port = plan.placement.port
    if port not in taken.ports:
        return port, None
    held, free = f"Port {port} is held by {taken.ports[port]}", _first_free(port, set(taken.ports))
    if "port" in plan.placement.pinned:
        yours = " --replace frees it." if taken.ports[port].startswith("your ") else ""
        raise Refusal("port_in_use", f"{held} on {host.label}.", fix=f"Use --port {free}, which is free.{yours}")
    return free, Change("--port", f"{held}, so {free} is used.")


def _name(plan: Plan, taken: Sequence[Occupancy]) -> tuple[str, Change | None]:
    names = {name: holder for one in taken for name, holder in one.names.items()}
    if plan.name not in names:
        return plan.name, None
    yours = names[plan.name].startswith("your ")
    held = f"The name {plan.name} belongs to " + ("another launch of yours" if yours else names[plan.name])
    if "name" in plan.placement.pinned:
        fix = "Add --replace to take its place, or choose another --name." if yours else "Choose another --name."
        raise Refusal("name_in_use", f"{held}.", fix=fix)
    free = next(name for number in itertools.count(2) if (name := f"{plan.name}-{number}") not in names)
    otherwise = "; --replace would take its place" if yours else ""
    return free, Change("--name", f"{held}, which stays. This one is {free}{otherwise}.")


def _first_free(start: int, taken: set[int]) -> int:
    return next(port for port in itertools.chain(range(start, 2**16), range(1024, start)) if port not in taken)
