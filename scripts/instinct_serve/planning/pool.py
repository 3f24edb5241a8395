"""The GPUs that a plan may take."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from instinct_serve.errors import Refusal
from instinct_serve.hardware import Hardware
from instinct_serve.hosts.checks import gpu_refusal
from instinct_serve.hosts.facts import Gpu, Host
from instinct_serve.planning.reservations import describe_taken, occupancy
from instinct_serve.planning.slices import room_beside_slices


@dataclass(frozen=True)
class Pool:
    """Counts are for each node: the smallest among them."""

    hardware: Hardware
    free: int
    total: int
    nodes: int = 1
    taken: str = ""  # who holds the others
    at_hand: bool = False  # false for hardware that is only described


def pool_of(
    hosts: Sequence[Host],
    named: Sequence[int] | None,
    leaving: Collection[str],
    force: bool,
    memory_gb: float | None = None,
) -> Pool:
    free = [free_gpus(host, named, leaving, force, memory_gb) for host in hosts]
    hardware = min((gpu.hardware for gpus in free for gpu in gpus), key=lambda one: one.vram_gb)
    if not all(same_kind(gpus[0].hardware, hardware) for gpus in free):
        kinds = ", ".join(
            f"{host.label} has {describe(gpus[0].hardware)}" for host, gpus in zip(hosts, free, strict=True)
        )
        raise Refusal("unsupported_hardware", f"The hosts' GPUs differ: {kinds}.", fix="Use hosts with the same GPU.")
    total = min(sum(same_kind(gpu.hardware, hardware) for gpu in host.gpus) for host in hosts)
    fullest, fewest = min(zip(hosts, free, strict=True), key=lambda pair: len(pair[1]))
    taken = describe_taken(occupancy(fullest, leaving).gpus)
    where = f"on {fullest.label}, {taken}" if taken else ""
    return Pool(hardware, len(fewest), total, len(hosts), where, at_hand=True)


def free_gpus(
    host: Host, named: Sequence[int] | None, leaving: Collection[str], force: bool, memory_gb: float | None = None
) -> tuple[Gpu, ...]:
    """The named GPUs, or the largest set of free ones of one kind. Only named GPUs can be forced."""
    if host.node_kinds is not None and (refusal := gpu_refusal(host)):
        raise refusal
    taken = taken_gpus(host, leaving, memory_gb)
    if named is not None:
        return _named_gpus(host, named, {} if force else {i: taken[i] for i in named if i in taken})
    free = [gpu for gpu in host.gpus if gpu.index not in taken]
    if not free:
        raise Refusal(
            "gpu_memory_in_use",
            f"No GPU is free on {host.label}. {describe_taken(taken)}.",
            fix="Wait for one, or free your own with `stop NAME` or `--replace --name NAME`.",
        )
    kinds = [tuple(other for other in free if same_kind(other.hardware, gpu.hardware)) for gpu in free]
    return max(kinds, key=lambda gpus: sum(gpu.hardware.vram_gb for gpu in gpus))


def taken_gpus(host: Host, leaving: Collection[str], memory_gb: float | None) -> dict[int, str]:
    """For a slice, a GPU is free while the user's other slices leave room on it."""
    taken, room = occupancy(host, leaving).gpus, room_beside_slices(host, leaving)
    return {
        index: f"{holder}, {room[index]:.0f} GiB left for slices" if index in room else holder
        for index, holder in taken.items()
        if not (memory_gb and memory_gb <= room.get(index, 0))
    }


def _named_gpus(host: Host, named: Sequence[int], taken: dict[int, str]) -> tuple[Gpu, ...]:
    by_index = {gpu.index: gpu for gpu in host.gpus}
    if missing := [index for index in named if index not in by_index]:
        raise Refusal(
            "not_enough_gpus",
            f"{host.label} has no Instinct GPU {missing[0]}; it has {','.join(map(str, by_index))}.",
            fix="Give --gpus the numbers that `detect` shows, or leave it out.",
        )
    if taken:
        raise Refusal(
            "gpu_memory_in_use",
            f"Not free on {host.label}: {describe_taken(taken)}.",
            fix="Choose other GPUs, or leave out --gpus to take free ones. --replace frees a launch of your own.",
        )
    gpus = tuple(by_index[index] for index in named)
    if not all(same_kind(gpu.hardware, gpus[0].hardware) for gpu in gpus):
        kinds = ", ".join(f"{gpu.index} is {describe(gpu.hardware)}" for gpu in gpus)
        raise Refusal("unsupported_hardware", f"The GPUs differ: {kinds}.", fix="Name GPUs of one kind.")
    return gpus


def same_kind(one: Hardware, other: Hardware) -> bool:
    """A virtual function reports a little less memory than the bare card."""
    return one.product == other.product and abs(one.vram_gb - other.vram_gb) < 1


def describe(hardware: Hardware) -> str:
    return f"{hardware.product} ({hardware.vram_gb:.0f} GiB)"
