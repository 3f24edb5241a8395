"""A slice: part of a GPU's memory, so that several of one user's servers can share the GPU."""

import math
from collections.abc import Collection, Sequence

from instinct_serve.arguments import Argument, Arguments, find
from instinct_serve.errors import Refusal
from instinct_serve.hardware import Hardware
from instinct_serve.hosts.facts import Host
from instinct_serve.models.overhead import figure
from instinct_serve.planning.request import USER, Request
from instinct_serve.planning.reservations import OWNER, occupancy, reservations

SHARE, CACHE_BYTES = "--gpu-memory-utilization", "--kv-cache-memory-bytes"
# More than this beyond the slices is taken for someone else's work.
_UNEXPLAINED_GB = 4


def slice_arguments(memory_gb: float | None, hardware: Hardware, gpus: int) -> Arguments:
    """vLLM's share is of the whole GPU, and leaves out what the runtime took before vLLM first looked."""
    if memory_gb is None:
        return ()
    if memory_gb > hardware.vram_gb:
        message = f"--memory {memory_gb:g} is more than the {hardware.vram_gb:.0f} GiB of one {hardware.product}."
        raise Refusal("does_not_fit", message, fix="--memory is for each GPU. Lower it, or leave it out.")
    taken = figure("in_use_at_start_parallel" if gpus > 1 else "in_use_at_start")
    share = math.floor((memory_gb - taken) / hardware.vram_gb * 10_000) / 10_000
    return (Argument(SHARE, (f"{max(share, 0.0001):g}",), USER),)


def room_beside_slices(host: Host, leaving: Collection[str] = ()) -> dict[int, float]:
    """The GiB that are left on each GPU which only this user's slices hold."""
    live = {held.identity or held.name: held for held in reversed(reservations(host)) if held.live}.values()
    given = {node for one in host.containers if one.running and OWNER not in one.labels for node in one.render_nodes}
    room = {}
    for gpu in host.gpus:
        holders = [held for held in live if gpu.index in (*held.gpus, *held.also_gpus)]
        staying = [held for held in holders if not (held.owner == host.user and held.name in leaving)]
        # A change under way may yet need more than its own slice back.
        is_shared = all(held.owner == host.user and held.memory_gb and not held.also_gpus for held in staying)
        whole = gpu.hardware.vram_gb
        used = 0 if gpu.free_gb is None else whole - gpu.free_gb
        is_explained = used <= sum(held.memory_gb or whole for held in holders) + _UNEXPLAINED_GB
        if staying and is_shared and is_explained and gpu.allowed and gpu.render_node not in given:
            room[gpu.index] = whole - sum(held.memory_gb or 0 for held in staying)
    return room


def forced_slice(request: Request, hosts: Sequence[Host], leaving: Collection[str]) -> float | None:
    """What is left of a GPU in use, which --force with --gpus shares. Planned as a whole one, it would not start."""
    is_sized = request.memory or any(find(request.arguments, flag) for flag in (SHARE, CACHE_BYTES))
    if is_sized or len(hosts) > 1 or not (request.force and request.gpus):
        return None
    taken, room = occupancy(hosts[0], leaving).gpus, room_beside_slices(hosts[0], leaving)
    shared = [gpu for gpu in hosts[0].gpus if gpu.index in request.gpus and gpu.index in taken]
    left = [(room.get(gpu.index, gpu.free_gb), gpu.hardware.vram_gb) for gpu in shared]
    known = [max(2, math.floor(free)) for free, whole in left if free is not None and free < whole - _UNEXPLAINED_GB]
    return min(known, default=None)
