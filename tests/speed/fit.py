"""Fit the constants and ranges in data/speed.json, and print the error with whole models left out.

    pip install scipy
    PYTHONPATH=scripts:tests python3 -m speed.fit FOLDER [--write]

FOLDER holds the public runs; public_runs.py reads it.
"""

import argparse
import json
import math
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

from scipy.optimize import least_squares

from instinct_serve.models.speed import timed
from instinct_serve.models.speed_work import Work
from instinct_serve.paths import DATA
from instinct_serve.planning.speed import most_each, work_in
from speed.public_runs import Run, read_runs

# Where the search starts, and where a constant stays if no run bears on it: slow kernels as fast as any other.
START = {
    "shared_read": 1.4,
    "expert_read": 1.4,
    "cache_read": 1.5,
    "layer_ms": 0.05,
    "all_reduce_ms": 0.02,
    "routing_ms": 0.03,
    "quantize_ms": 0.02,
    "latent_attention_ms": 0.02,
    "sparse_attention_ms": 0.02,
    "shared_math": 2,
    "expert_math": 3,
    "attention_math": 3,
    "exchange_ns": 0.02,
    "prompts_met": 0.8,
    "busy_share": 0.97,
    "dense_int4": 1.4,
    "int4_experts": 1.4,
    "compressed_attention": 1,
}
SLOW_KERNELS = ("dense_int4", "int4_experts", "compressed_attention")
PULL_TO_START = 0.2
OUTLIER = 0.15  # a log error beyond this counts less and less
# The share of the errors that each range holds.
HELD = {"usual": 0.9, "doubtful": 0.8, "calibrated": 0.9, "calibrated_elsewhere": 0.9, "calibrated_doubtful": 0.9}


@dataclass(frozen=True, eq=False)
class Point:
    run: Run
    work: Work
    most: int

    @property
    def kind(self):
        return "doubtful" if self.work.doubts else "usual"

    def ratios(self, constants):
        """Measured over predicted: the time of a token, and throughput."""
        tpot_ms, throughput = timed(self.work, self.run.workload, self.most, constants)
        return self.run.tpot_ms / tpot_ms, self.run.output_tokens_per_s / throughput


def point_of(run):
    work = work_in(run.plan, run.checkpoint)
    return Point(run, work, most_each(run.plan, work, run.workload))


def fit(points):
    points = [one for one in points if "old_vllm" not in one.work.doubts]
    # A model with many runs counts for more, but not in proportion.
    weights = {model: (50 / count) ** 0.25 for model, count in Counter(one.run.model for one in points).items()}

    def constants(logs):
        return {name: start * math.exp(log) for (name, start), log in zip(START.items(), logs, strict=True)}

    def residuals(logs):
        tried = constants(logs)
        errors = ((weights[one.run.model], math.log(ratio)) for one in points for ratio in one.ratios(tried))
        softened = [w * math.copysign(OUTLIER * math.sqrt(math.log1p((e / OUTLIER) ** 2)), e) for w, e in errors]
        pulls = (PULL_TO_START / (20 if name in SLOW_KERNELS else 1) for name in START)
        return softened + [pull * log for pull, log in zip(pulls, logs, strict=True)]

    return constants(least_squares(residuals, [0.0] * len(START), ftol=1e-5).x)


def left_out(points):
    """Each point's ratios under constants that no run of its model has touched."""
    fits = {model: fit([p for p in points if p.run.model != model]) for model in {one.run.model for one in points}}
    return {one: one.ratios(fits[one.run.model]) for one in points}


def calibrated(ratios):
    """The ratios that are left after one other run of the same checkpoint and GPU has scaled the prediction."""
    groups, found = defaultdict(list), defaultdict(list)
    for one in ratios:
        groups[one.run.checkpoint.model_id, one.run.plan.placement.hardware].append(one)
    for one, other in ((a, b) for group in groups.values() for a in group for b in group if a is not b):
        kind = "calibrated" if one.run.plan == other.run.plan else "calibrated_elsewhere"
        kind = "calibrated_doubtful" if one.work.doubts else kind
        found[kind].append(tuple(mine / theirs for mine, theirs in zip(ratios[one], ratios[other], strict=True)))
    return found


def range_of(ratios, kind):
    cuts, tail = statistics.quantiles([one[1] for one in ratios], n=200), round(100 * (1 - HELD[kind]))
    return [round(cuts[tail - 1], 2), round(cuts[-tail], 2)]


def uncalibrated_ranges(ratios):
    """A doubt can only widen the usual range."""
    usual, doubtful = (range_of([r for p, r in ratios.items() if p.kind == k], k) for k in ("usual", "doubtful"))
    return {"usual": usual, "doubtful": [min(usual[0], doubtful[0]), max(usual[1], doubtful[1])]}


def held_by_others_range(ratios):
    """For each point, whether a range that was also made without its model holds it."""
    models = {one.run.model for one in ratios}
    ranges = {m: uncalibrated_ranges({p: r for p, r in ratios.items() if p.run.model != m}) for m in models}
    return {one: low <= ratios[one][1] <= high for one in ratios for low, high in [ranges[one.run.model][one.kind]]}


def report(name, ratios, held=()):
    errors = ([abs(1 / one[at] - 1) for one in ratios] for at in (0, 1))
    figures = (f"{statistics.median(one):4.0%} /{statistics.quantiles(one, n=10)[-1]:5.0%}" for one in errors)
    print(f"{name:24}{len(ratios):6}", *figures, f"{statistics.mean(held):.0%}" if held else "", sep="   ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--write", action="store_true", help="put the result in data/speed.json")
    options = parser.parse_args()
    points = [point_of(run) for run in read_runs(options.folder)]
    constants, ratios = fit(points), left_out(points)
    held, kinds = held_by_others_range(ratios), calibrated(ratios)
    groups = defaultdict(list, {"all, model left out": points})
    for one in points:
        groups[one.run.model].append(one)
    groups |= {kind: [one for one in points if one.kind == kind] for kind in ("usual", "doubtful")}
    print("Errors are median / 90th percentile.\n" + " " * 26 + "Runs      Per token    Throughput   In range")
    report("all, in the fit", [one.ratios(constants) for one in points])
    for name, group in groups.items():
        report(name, [ratios[one] for one in group], [held[one] for one in group])
    for kind, found in kinds.items():
        report(kind, found)
    result = {
        "constants": {name: float(f"{value:.3g}") for name, value in constants.items()},
        "ranges": uncalibrated_ranges(ratios) | {kind: range_of(kinds[kind], kind) for kind in sorted(kinds)},
    }
    text = re.sub(r"\[\s+(\S+)\s+(\S+)\s+\]", r"[\1 \2]", json.dumps(result, indent=2)).removeprefix("{\n")
    print(text)
    if options.write:
        path = DATA / "speed.json"
        path.write_text(path.read_text().partition('  "constants": {')[0] + text + "\n")


if __name__ == "__main__":
    main()
