"""Who holds what on a host, and so what is free. Labels are the state that all users share."""

import contextlib
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from instinct_serve import shapes
from instinct_serve.hosts.facts import Container, Gpu, Host
from instinct_serve.planning.batch import Batch

LABEL_FORMAT = 1
PREFIX = "instinct-serve."
OWNER = f"{PREFIX}owner"
PLAN = f"{PREFIX}plan"
JOB = f"{PREFIX}job"
RUNTIME = f"{PREFIX}runtime"  # added when labels are read: the runtime that holds the launch, after "sudo " if so
# The ends of the names of containers that a change has put aside.
REPLACED = re.compile(r"\.replaced\.[a-z-]+\.instinct-[0-9a-f]+$")
FAILED = re.compile(r"\.failed\.instinct-[0-9a-f]+$")
MOUNT = f"{PREFIX}mount."  # on a claim, followed by the target


@dataclass(frozen=True)
class Reservation:
    """A launch of this tool by any user: its container, or until there is one, its claim."""

    name: str
    owner: str
    digests: tuple[str, ...]  # the plan that runs, then the plan first asked for if a retry changed it
    model_id: str
    gpus: tuple[int, ...]
    port: int | None
    master_port: int | None
    tp: int | None
    expose: str | None
    rank: int
    node_count: int
    live: bool
    container_id: str | None = None
    job: str | None = None
    mounts: Mapping[str, str] = field(default_factory=dict)  # each target's source
    request: str = ""  # a digest of what was asked for
    also_gpus: tuple[int, ...] = ()  # of a claim: what the launch that it replaces may need back
    also_ports: tuple[int, ...] = ()
    memory_gb: float | None = None  # its slice of each GPU; None for the whole
    service: str = ""  # STACK/SERVICE
    declared: str = ""  # a digest of the service's entry in the stack file
    created_at: float = 0
    parked: bool = False  # stopped by a change that is under way, which may bring it back
    runtime: str = ""
    sudo: bool = False
    batch: Batch | None = None

    @property
    def identity(self) -> str:
        """Tells it from a later launch of the same name."""
        return self.job or (self.container_id or "")[:12]


def reservations(host: Host) -> tuple[Reservation, ...]:
    """Claims come first: during a replacement the claim is the newer holder of the name."""
    claims = (_reservation(labels.get(f"{PREFIX}name", ""), labels, True) for labels in host.claims)
    jobs = tuple(f".{labels.get(JOB)}" for labels in host.claims)
    containers = (
        replace(
            _reservation(REPLACED.sub("", container.name), container.labels, container.running, container),
            parked=container.name.endswith(jobs),
        )
        for container in host.containers
        if OWNER in container.labels and PLAN in container.labels and not FAILED.search(container.name)
    )
    return (*claims, *containers)


def own_reservations(host: Host) -> tuple[Reservation, ...]:
    return tuple(held for held in reservations(host) if held.owner == host.user)


def _reservation(name: str, labels: Mapping[str, str], live: bool, container: Container | None = None) -> Reservation:
    def numbers(key: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"[0-9]{1,9}", labels.get(PREFIX + key, ""))))

    def number(key: str) -> int | None:
        return next(iter(numbers(key)), None)

    return Reservation(
        name=name,
        owner=labels.get(OWNER, ""),
        digests=tuple(labels[key] for key in (PLAN, f"{PREFIX}asked") if key in labels),
        model_id=labels.get(f"{PREFIX}model", ""),
        gpus=numbers("gpus"),
        port=number("port"),
        master_port=number("master-port"),
        tp=number("tp"),
        expose=labels.get(f"{PREFIX}expose"),
        rank=number("rank") or 0,
        node_count=number("nodes") or 1,
        live=live,
        container_id=container.id if container else None,
        job=labels.get(JOB),
        runtime=labels.get(RUNTIME, "").removeprefix("sudo "),
        sudo=labels.get(RUNTIME, "").startswith("sudo "),
        batch=_batch(labels.get(f"{PREFIX}slurm", "")),
        request=labels.get(f"{PREFIX}request", ""),
        also_gpus=numbers("also-gpus"),
        also_ports=numbers("also-ports"),
        memory_gb=(mib / 1024 if (mib := number("memory-mib")) else None),
        service=labels.get(f"{PREFIX}service", ""),
        declared=labels.get(f"{PREFIX}declared", ""),
        created_at=container.created_at if container else math.inf,
        mounts=container.mounts if container else {key[len(MOUNT) :]: labels[key] for key in labels if MOUNT in key},
    )


def _batch(label: str) -> Batch | None:
    with contextlib.suppress(ValueError, RecursionError):
        return shapes.read(Batch, json.loads(label))
    return None


@dataclass(frozen=True)
class Occupancy:
    """Each taken GPU, port and name, with words for its holder."""

    gpus: Mapping[int, str]
    ports: Mapping[int, str]
    names: Mapping[str, str]
    off_limits: frozenset[int]  # GPUs that belong to someone else, which not even --force takes


def occupancy(host: Host, leaving: Collection[str] = ()) -> Occupancy:
    """`leaving` names this user's own launches whose places count as free."""
    everyone = reservations(host)
    going = [t for t in everyone if t.owner == host.user and (t.name in leaving or not (t.live or t.parked))]
    gone = {held.container_id for held in going}
    freed_gpus = {index for held in going if held.live for index in held.gpus}
    freed_ports = {port for held in going if held.live for port in ports_of(held)}

    gpus = {gpu.index: _use_of(gpu) for gpu in host.gpus if gpu.busy and gpu.index not in freed_gpus}
    ports = dict.fromkeys(host.listening_ports - freed_ports, "another program")
    names, off_limits = {}, {gpu.index for gpu in host.gpus if not gpu.allowed}
    for container in host.containers:
        if container.id not in gone:
            holder = names[container.name] = f"the container {container.name}"
            if container.running:
                ports |= dict.fromkeys(container.ports, holder)
            if container.running and OWNER not in container.labels:
                gpus |= {gpu.index: holder for gpu in host.gpus if gpu.render_node in container.render_nodes}
    for held in everyone:
        if held not in going:
            holder = f"your {held.name}" if held.owner == host.user else f"{held.owner}'s {held.name}"
            names[held.name] = holder
            if held.live:
                gpus |= dict.fromkeys((*held.gpus, *held.also_gpus), holder)
                ports |= dict.fromkeys((*ports_of(held), *held.also_ports), holder)
                off_limits.update((*held.gpus, *held.also_gpus) if held.owner != host.user else ())
    gpus |= {gpu.index: "outside this session's *_VISIBLE_DEVICES" for gpu in host.gpus if not gpu.allowed}
    return Occupancy(gpus, ports, names, frozenset(off_limits))


def given_gpus(host: Host) -> dict[int, str]:
    """The container or launch that each GPU was given to. It may not hold any memory yet."""
    given = {gpu.index: one.name for one in host.containers for gpu in host.gpus if gpu.render_node in one.render_nodes}
    return given | {index: held.name for held in reservations(host) if held.live for index in held.gpus}


def describe_taken(taken: Mapping[int, str]) -> str:
    """For example "GPU 0,1: alice's vllm-qwen; GPU 4: in use"."""
    by_holder: dict[str, list[str]] = {}
    for index, holder in sorted(taken.items()):
        by_holder.setdefault(holder, []).append(str(index))
    return "; ".join(f"GPU {','.join(indices)}: {holder}" for holder, indices in by_holder.items())


def ports_of(held: Reservation) -> list[int]:
    return [port for port in (held.port, held.master_port if held.rank == 0 else None) if port]


def _use_of(gpu: Gpu) -> str:
    return "in use" if gpu.free_gb is None else f"in use, {gpu.free_gb:.0f} GiB free"
