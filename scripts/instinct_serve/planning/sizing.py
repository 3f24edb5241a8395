"""Rank the layouts and precisions of a model by the GPUs that they need for a workload."""

import bisect
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from instinct_serve.arguments import find
from instinct_serve.errors import Refusal
from instinct_serve.hardware import named_hardware
from instinct_serve.hosts.checks import refuse_without_gpus
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.speed import Speed, Workload
from instinct_serve.models.speed_calibration import Calibration
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.pool import Pool, pool_of
from instinct_serve.planning.request import Request
from instinct_serve.planning.speed import speed_of
from instinct_serve.planning.speed_layouts import BOARD, plans_for

# Where neither a host nor --gpu-count limits them.
_MOST_NODES = 128


@dataclass(frozen=True)
class Choice:
    """`copies` endpoints of `plan`, which share the requests evenly. `speed` is that of all together."""

    request: Request  # gives `plan`
    plan: Plan
    copies: int
    speed: Speed
    holds_all: bool  # no request waits for room
    meets_target: bool  # it holds all, within the latency target
    copies_if_slow: int | None  # that meet it at the slow end of the range; None if no number at hand does
    has_experts: bool

    @property
    def replicas(self) -> int:
        return self.copies * self.plan.spec.dp

    @property
    def gpus(self) -> int:
        return self.replicas * self.plan.spec.tp


@dataclass(frozen=True)
class Sizing:
    workload: Workload
    max_tpot_ms: float | None
    gpus_in_a_node: int
    choices: tuple[Choice, ...]  # the best first; never empty
    warnings: tuple[str, ...] = ()

    @property
    def is_one_endpoint(self) -> bool:
        """vLLM's own data parallelism gives the best choice. It would tie a MoE model's replicas together."""
        best = self.choices[0]
        return best.copies == 1 or (not best.has_experts and best.gpus <= self.gpus_in_a_node)

    def to_dict(self) -> dict[str, Any]:
        """What `size` prints, less `next`."""
        from instinct_serve.formats.sizings import sizing_to_json

        return sizing_to_json(self)


def rank(
    request: Request,
    workload: Workload,
    max_tpot_ms: float | None,
    facts: Facts,
    calibration_for: Callable[[Plan], Calibration],
) -> Sizing:
    """Raises Missing, as `decide` does. A host's GPUs count whether or not they are in use."""
    facts = _idle(facts)
    pool = _pool(request, facts)
    found = plans_for(request, workload, replace(facts, hosts=facts.hosts[:1]), pool)
    choices = []
    for asked, plan in found:
        checkpoint = facts.checkpoint(plan.spec.model)
        predict = functools.partial(speed_of, plan, checkpoint, calibration=calibration_for(plan))
        if choice := _choice(asked, plan, checkpoint, predict, workload, max_tpot_ms, pool, fixed=bool(request.dp)):
            choices.append(choice)
    if not choices:
        raise Refusal(
            "cannot_predict",
            f"The speed of {request.model} on {pool.hardware.product} cannot be predicted: "
            "the GPU's peak rates are not known, or the config does not say which weights a token reads.",
            fix="Launch it with `up`, and measure it with `bench`.",
        )
    choices.sort(key=lambda one: _order(one, request))
    sizing = Sizing(workload, max_tpot_ms, pool.free, tuple(choices))
    return replace(sizing, warnings=tuple(_warnings(sizing, request)))


def _idle(facts: Facts) -> Facts:
    hosts = []
    for one in facts.hosts:
        gpus = tuple(replace(gpu, busy=False) for gpu in one.host.gpus)
        idle = replace(one.host, gpus=gpus, containers=(), claims=(), listening_ports=frozenset())
        hosts.append(replace(one, host=idle))
    return replace(facts, hosts=tuple(hosts))


def _pool(request: Request, facts: Facts) -> Pool:
    if request.gpu is None:
        hosts = [one.host for one in facts.hosts]
        refuse_without_gpus(*hosts)
        return pool_of(hosts, request.gpus, (), request.force)
    count = len(request.gpus or ()) or request.gpu_count
    nodes = request.nodes or (1 if count else _MOST_NODES)
    return Pool(named_hardware(request.gpu), count or BOARD, count or BOARD, nodes)


def _choice(
    request: Request,
    plan: Plan,
    checkpoint: Checkpoint,
    predict: Callable[[Workload], Speed | None],
    workload: Workload,
    max_tpot_ms: float | None,
    pool: Pool,
    fixed: bool,
) -> Choice | None:
    """The fewest copies that meet the target. If none do, a node full of them, or as many as hold the requests."""
    if predict(workload) is None:
        return None
    requests, in_a_node = workload.concurrency, max(1, pool.free // (plan.spec.tp * plan.spec.dp))
    counts = range(1, 1 + (1 if fixed else min(in_a_node * pool.nodes, requests)))

    @functools.cache
    def speed(concurrency: int) -> Speed:
        found = predict(replace(workload, concurrency=concurrency))
        assert found
        return found

    def meets(copies: int, tpot_of: Callable[[Speed], float]) -> bool:
        busiest = speed(each := -(-requests // copies))
        return each <= (busiest.most_requests or each) and (not max_tpot_ms or tpot_of(busiest) <= max_tpot_ms)

    def fewest(tpot_of: Callable[[Speed], float]) -> int | None:
        at = bisect.bisect_left(counts, True, key=lambda copies: meets(copies, tpot_of))
        return counts[at] if at < len(counts) else None

    enough, holding = fewest(lambda one: one.tpot_ms), fewest(lambda one: 0)
    copies = enough or min(counts[-1], max(in_a_node, holding or counts[-1]))
    share, fuller = divmod(requests, copies)
    total = _together([speed(share + 1)] * fuller + [speed(share)] * (copies - fuller))
    if_slow = fewest(lambda one: one.tpot_ms_range[1])
    return Choice(request, plan, copies, total, bool(holding), bool(enough), if_slow, checkpoint.is_moe)


def _together(speeds: list[Speed]) -> Speed:
    """Of copies side by side, the busiest first."""
    low, high = (round(sum(one.output_tokens_per_s_range[end] for one in speeds), 2) for end in (0, 1))
    return replace(
        speeds[0],
        output_tokens_per_s=round(sum(one.output_tokens_per_s for one in speeds), 2),
        output_tokens_per_s_range=(low, high),
        most_requests=speeds[0].most_requests and speeds[0].most_requests * len(speeds),
    )


def _order(choice: Choice, request: Request) -> tuple[float, ...]:
    """On as many GPUs, the checkpoint that was asked for wins, and then the one that is least quantized."""
    speed, about = choice.speed, choice.plan.explanation
    if not choice.meets_target:
        return (1, speed.tpot_ms) if choice.holds_all else (2, -speed.output_tokens_per_s)
    precision = (not _is_as_asked(choice, request), -(about.weight_memory_gb or 0))
    if request.goal == "latency":
        return 0, speed.tpot_ms, choice.gpus, *precision
    return 0, choice.gpus, *precision, -speed.output_tokens_per_s


def _is_as_asked(choice: Choice, request: Request) -> bool:
    return (choice.request.model.lower(), choice.request.variant) == (request.model.lower(), request.variant)


def _warnings(sizing: Sizing, request: Request) -> Iterator[str]:
    best, requests = sizing.choices[0], sizing.workload.concurrency
    plan, speed = best.plan, best.speed
    if not best.holds_all:
        stated = find(plan.spec.arguments, "--max-num-seqs")
        limit = f", or a --max-num-seqs above {stated.value}" if stated else ""
        yield (
            f"No layout runs {requests} such requests at once. The best runs {speed.most_requests}, and the others "
            f"wait. More GPUs may help, or `-- --kv-cache-dtype fp8`{limit}."
        )
    elif not best.meets_target:
        yield f"No layout reaches {sizing.max_tpot_ms:g} ms a token here. The closest takes {speed.tpot_ms:g} ms."
    elif best.copies_if_slow != best.copies:
        more = best.copies_if_slow and best.gpus // best.copies * best.copies_if_slow
        then = f"needs {more} GPUs" if more else "misses the target"
        yield f"At the slow end of its range the best layout {then}. Measure one replica with `bench` first."
    if not _is_as_asked(best, request):
        name = f"{plan.spec.model} ({plan.explanation.variant if best.request.variant else plan.explanation.precision})"
        yield f"The best layout uses another precision: {name}. Check its answers on your task."
    if not sizing.is_one_endpoint:
        yield f"Run the best layout's {best.copies} replicas as separate endpoints, behind a load balancer."
    yield from speed.doubts
    yield from (warning for warning in plan.explanation.warnings if warning.startswith("--force"))
