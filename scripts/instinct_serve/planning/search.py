"""The fit ladder for one checkpoint: which layout it gets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.models.parallel import pp_problem
from instinct_serve.planning.fit import FitCheck
from instinct_serve.planning.layout_fit import Candidate, Layout, LayoutFit, try_layout
from instinct_serve.planning.pool import Pool
from instinct_serve.planning.request import Request

# Tensor parallelism beyond one board's eight GPUs, as with partitions, costs more in traffic than it gains.
_MOST_FOR_LATENCY = 8
# A recipe's vram_minimum_gb counts weights and a margin, but vLLM keeps a share of each GPU for itself.
_USABLE_SHARE = 0.92


def smallest_first(candidate: Candidate, request: Request, pool: Pool) -> Iterator[LayoutFit]:
    checkpoint = candidate.checkpoint
    pipeline = candidate.selection.pipeline_parallel and not (checkpoint and pp_problem(checkpoint, pool.nodes))
    options = _layouts(request, pool, pipeline)
    return (try_layout(candidate, request, pool.hardware, pool.nodes, layout) for layout in options)


def climb(candidate: Candidate, request: Request, pool: Pool) -> LayoutFit:
    """The best layout. If none works, the one that came closest."""
    wants_fewest = pool.nodes == 1 and not (request.goal or request.gpus or candidate.selection.tp)
    tried = []
    for one in smallest_first(candidate, request, pool):
        tried.append(one)
        if wants_fewest and one.comfortable:
            break
    if tried[0].fit is None:
        chosen = _by_recipe(tried, request, pool)
    elif working := [one for one in tried if one.works]:
        chosen = _by_fit(working, request, pool)
    else:
        return max(tried, key=lambda one: (one.check.code == "does_not_fit", one.remaining_gb))
    return _with_replicas(chosen, request, pool)


def _by_fit(working: Sequence[LayoutFit], request: Request, pool: Pool) -> LayoutFit:
    stated = working[0].candidate.selection.tp
    roomy = [one for one in working if one.comfortable]
    preferred: list[Sequence[LayoutFit]] = []
    if pool.nodes > 1:
        preferred.append(working[::-1])
    if request.goal == "latency":
        preferred.append([one for one in working[::-1] if one.layout.tp <= _MOST_FOR_LATENCY])
    if request.gpus and request.goal != "throughput":
        preferred.append([one for one in working if one.layout.gpus == len(request.gpus)])
    preferred.append([one for one in working if one.layout.tp == stated])
    if request.goal == "throughput":
        preferred.append([one for one in roomy if one.fit and not one.fit.context_limited])
    preferred += [roomy, [max(working, key=lambda one: one.remaining_gb)]]
    return next(options[0] for options in preferred if options)


def _by_recipe(tried: Sequence[LayoutFit], request: Request, pool: Pool) -> LayoutFit:
    """With no checkpoint to measure, go by the recipe's own figures. Powers of two divide nearly every model."""
    selection = tried[0].candidate.selection
    needed, vram = selection.vram_minimum_gb or 0, pool.hardware.vram_gb
    if request.tp:
        return tried[0]
    usual = [t for t in tried if t.layout.tp.bit_count() == 1 or t.layout.tp == selection.tp] or list(tried)
    largest = usual[-1]
    if needed > largest.layout.tp * largest.layout.pp * round(vram):
        problem = f"its recipe asks for {needed:.0f} GB of GPU memory"
        return replace(largest, check=FitCheck(None, "does_not_fit", problem))
    if pool.nodes > 1 or (request.gpus and request.goal != "throughput"):
        return largest
    if request.goal == "latency":
        return [one for one in usual if one.layout.tp <= _MOST_FOR_LATENCY][-1]
    if stated := next((one for one in usual if one.layout.tp == selection.tp), None):
        return stated
    roomy = (one for one in usual if one.layout.tp * one.layout.pp * vram * _USABLE_SHARE >= needed)
    return next((one for one in roomy if one.layout.tp >= (selection.default_tp or 1)), largest)


def _with_replicas(chosen: LayoutFit, request: Request, pool: Pool) -> LayoutFit:
    """As many as vLLM accepts: it cuts a MoE model's experts over the replicas too."""
    if request.goal != "throughput" or request.dp or pool.nodes > 1 or not chosen.works:
        return chosen
    counts: Sequence[int] = range(pool.free // chosen.layout.gpus, 1, -1)
    if chosen.fit is None and chosen.candidate.selection.on(pool.hardware).stated("architecture") != "dense":
        counts = [count for count in counts if count.bit_count() == 1]
    spread = (try_layout(chosen.candidate, request, pool.hardware, 1, replace(chosen.layout, dp=dp)) for dp in counts)
    return next((one for one in spread if one.works), chosen)


def _layouts(request: Request, pool: Pool, pipeline: bool) -> tuple[Layout, ...]:
    """Every layout that the request and the pool allow, smallest first.

    Across nodes each node is one pipeline stage, unless the user says otherwise or the model cannot `pipeline`.
    """
    dp, room = request.dp or 1, pool.free * pool.nodes
    if request.pp or pool.nodes == 1:
        pp = request.pp or 1
    elif not pipeline or dp % pool.nodes == 0:
        pp = 1
    else:
        pp = 1 if request.tp and request.tp > pool.free else pool.nodes
    sizes = [request.tp] if request.tp else range(1, room + 1)
    even = [layout for tp in sizes if (layout := Layout(tp, pp, dp)).gpus % pool.nodes == 0]
    if not even and request.tp:
        raise Refusal(
            "usage",
            f"{Layout(request.tp, pp, dp)} cannot be shared evenly among {pool.nodes} hosts.",
            fix="Make --tp times --pp a multiple of the number of hosts.",
        )
    allowed = tuple(layout for layout in even if layout.gpus <= room)
    if not allowed:
        raise _too_few(even[0] if even else Layout(1, pp, dp), request, pool)
    return allowed


def _too_few(layout: Layout, request: Request, pool: Pool) -> Refusal:
    room, total, needs = pool.free * pool.nodes, pool.total * pool.nodes, f"{layout} needs {layout.gpus} GPUs"
    asked = {"--tp": request.tp, "--pp": request.pp, "--data-parallel-size": request.dp}
    lower = "Lower " + " or ".join(flag for flag, size in asked.items() if size)
    if request.gpus is not None:
        return Refusal("not_enough_gpus", f"{needs}; --gpus gives {room}.", fix=f"{lower}, or name more GPUs.")
    if layout.gpus <= total:
        message = f"{needs}; {room} {'is' if room == 1 else 'are'} free ({pool.taken})."
        return Refusal("not_enough_gpus", message, fix=f"{lower}, or wait for the busy GPUs.")
    more = "give --host once more for each further node" if pool.at_hand else "raise --gpu-count or --nodes"
    message = f"{needs}; there {'is' if total == 1 else 'are'} {total}."
    return Refusal("not_enough_gpus", message, fix=f"{lower}, or {more}.")
