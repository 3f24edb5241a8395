"""Correct a prediction by what `bench` measured for the same model on the same kind of GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from instinct_serve.models.speed import Workload

# Of the distance between two workloads, in natural logarithms: a run of the very workload outweighs all others.
_NEAR = 0.05


@dataclass(frozen=True)
class Measurement:
    """One run of `bench`."""

    image: str
    arguments: tuple[str, ...]  # those that the prediction reads, as words
    vram_gb: float
    cache_gb: float | None
    workload: Workload
    tpot_ms: float
    output_tokens_per_s: float


Calibration = tuple[Measurement, ...]  # of one model on one product


def correction(
    measurements: Sequence[Measurement], predicted: Callable[[Measurement], tuple[float, float]], workload: Workload
) -> tuple[float, float]:
    """Factors for the time of a token and for throughput. The runs that are most like `workload` count most."""
    weights = [(_NEAR + _distance(one.workload, workload)) ** -2 for one in measurements]
    tpot = throughput = 0.0
    for one, weight in zip(measurements, weights, strict=True):
        tpot_ms, output_tokens_per_s = predicted(one)
        tpot += weight / sum(weights) * math.log(one.tpot_ms / tpot_ms)
        throughput += weight / sum(weights) * math.log(one.output_tokens_per_s / output_tokens_per_s)
    return math.exp(tpot), math.exp(throughput)


def _distance(one: Workload, other: Workload) -> float:
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return math.hypot(*(math.log(mine / theirs) for mine, theirs in pairs))
