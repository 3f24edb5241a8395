"""The search, as pure functions: `next_step` says what to do, and the others take in what came of it.

It climbs: each trial is the best settings so far with one change. Trial 0 is the original.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import geometric_mean, median
from typing import Any, Literal

from instinct_serve.tuning.edits import Edit
from instinct_serve.tuning.noise import LEAST_GAIN, beats, gain

RUNS = 3  # of the original, and at most of a trial
_TRIES_TO_RETURN = 2
ORIGINAL, FASTER = "original", "faster"
# A trial with one of these verdicts must not go on serving while the next is prepared.
BROKEN = ("failed_verify", "failed_under_load")


@dataclass(frozen=True)
class Sample:
    output_tokens_per_s: float
    tpot_ms: float
    seconds: float = 0
    others: int = 0  # requests of other clients meanwhile


@dataclass(frozen=True)
class Trial:
    idea: str
    edit: Edit = field(default_factory=Edit)  # from the original
    settings: Mapping[str, Any] = field(default_factory=dict)  # what that comes to; None for a setting that goes
    lossy: bool = False
    samples: tuple[Sample, ...] = ()
    verified: bool = False
    verdict: str = ""  # empty while it is open
    detail: str = ""
    failures: int = 0  # while it was the best

    @property
    def output_tokens_per_s(self) -> float | None:
        return geometric_mean(one.output_tokens_per_s for one in self.samples) if self.samples else None

    @property
    def tpot_ms(self) -> float | None:
        return median(one.tpot_ms for one in self.samples) if self.samples else None


@dataclass(frozen=True)
class Search:
    seconds: float  # the budget
    most_trials: int
    max_tpot_ms: float | None = None
    despite_traffic: bool = False
    trials: tuple[Trial, ...] = (Trial(ORIGINAL),)
    serving: int = 0
    is_down: bool = False  # what should be serving does not answer
    moving_to: int | None = None  # saved before a change begins, so that a later process knows whose it is
    spent: float = 0
    start_seconds: float = 0  # the longest that a change and a `verify` have taken
    verify_seconds: float = 0
    ended_by: str = ""  # why no further trial is made

    @property
    def best(self) -> int:
        return max((at for at, trial in enumerate(self.trials) if trial.verdict == FASTER), default=0)


@dataclass(frozen=True)
class Step:
    """`stuck`: not even the original starts again."""

    do: Literal["propose", "launch", "measure", "verify", "finish", "stuck"]
    trial: int = 0


def next_step(search: Search) -> Step:
    at, best = len(search.trials) - 1, search.best
    trial = search.trials[at]
    if search.moving_to is not None:
        return Step("launch", search.moving_to)
    if not (trial.verdict or search.ended_by or search.is_down):
        if search.serving != at:
            return Step("launch", at)
        # The original is verified first, as no trial could pass where it does not. A trial is, once it is faster.
        wants_proof = not trial.verified if at == 0 else _is_faster(search, trial)
        return Step("verify" if wants_proof else "measure", at)
    if not (search.ended_by or search.is_down) and search.trials[search.serving].verdict not in BROKEN:
        return Step("propose", best)
    if search.serving == best and not search.is_down:
        return Step("finish", best)
    return Step("stuck" if search.trials[best].failures >= _TRIES_TO_RETURN else "launch", best)


def limit_reached(search: Search) -> str:
    """The first trial is always made: without it, measuring the original would have been for nothing."""
    if len(search.trials) > search.most_trials:
        return "trials"
    run = max((one.seconds for one in search.trials[search.best].samples), default=0)
    needed = 2 * search.start_seconds + 2 * run + search.verify_seconds  # with the way back
    return "time" if len(search.trials) > 1 and search.spent + needed > search.seconds else ""


def proposed(search: Search, trial: Trial | None) -> Search:
    if why := "ideas" if trial is None else limit_reached(search):
        return ended(search, why)
    assert trial
    return replace(search, trials=(*search.trials, trial))


def ended(search: Search, why: str) -> Search:
    """No further trial is made. One that is open has not won."""
    last = len(search.trials) - 1
    if not search.trials[last].verdict:
        search = _with(search, last, verdict="unfinished" if last else ORIGINAL)
    return replace(search, ended_by=search.ended_by or why)


def launched(search: Search, at: int, failure: str | None = None, seconds: float = 0) -> Search:
    """After a failure, the safe update brings back what served before."""
    search = replace(search, moving_to=None)
    if failure is None:
        return replace(search, serving=at, is_down=False, start_seconds=max(search.start_seconds, seconds))
    if at == search.best:
        return _best_failed(search, "did_not_start", failure)
    return _with(search, at, verdict="did_not_start", detail=failure)


def went_down(search: Search, detail: str) -> Search:
    search, at = replace(search, is_down=True), search.serving
    if at == search.best:
        return _best_failed(search, "failed_under_load", detail)
    return search if search.trials[at].verdict else _with(search, at, verdict="failed_under_load", detail=detail)


def _best_failed(search: Search, verdict: str, detail: str) -> Search:
    """The search ends. A winner that fails twice gives way to the one before it."""
    at = search.best
    failures = search.trials[at].failures + 1
    search = ended(_with(search, at, failures=failures, detail=detail), "failure")
    return _with(search, at, verdict=verdict) if at and failures >= _TRIES_TO_RETURN else search


def measured(search: Search, sample: Sample) -> Search:
    at = search.serving
    if sample.others and not search.despite_traffic:
        return ended(search, "traffic")
    search = _with(search, at, samples=(*search.trials[at].samples, sample))
    trial = search.trials[at]
    if at == 0:
        return _with(search, 0, verdict=ORIGINAL) if len(trial.samples) >= RUNS else search
    return search if _is_faster(search, trial) else _with(search, at, verdict=_loss(search, trial))


def not_measured(search: Search, detail: str, too_slow: bool = False) -> Search:
    if search.serving == 0:
        return ended(_with(search, 0, detail=detail), "bench_failed")
    return _with(search, search.serving, verdict="slower" if too_slow else "failed_under_load", detail=detail)


def verified(search: Search, failure: str | None, seconds: float = 0) -> Search:
    search, at = replace(search, verify_seconds=max(search.verify_seconds, seconds)), search.serving
    if failure is None:
        return _with(search, at, verified=True, verdict=FASTER if at else "")
    if at == 0:
        return ended(_with(search, 0, detail=failure), "check_failed")
    return _with(search, at, verdict="failed_verify", detail=failure)


def resumed(search: Search, serving: int) -> Search:
    """A new command may find the GPUs in a better state, and the user may have rolled back."""
    search = _with(search, 0, failures=0)
    return search if serving == search.moving_to else replace(search, serving=serving)


def is_within_limit(search: Search, trial: Trial) -> bool:
    return search.max_tpot_ms is None or (trial.tpot_ms or 0) <= search.max_tpot_ms


def _scores(search: Search, trial: Trial) -> list[float]:
    """Throughput; but while the best misses the limit for each token, the speed of one stream."""
    by_throughput = is_within_limit(search, search.trials[search.best])
    return [one.output_tokens_per_s if by_throughput else 1 / max(one.tpot_ms, 0.01) for one in trial.samples]


def _is_acceptable(search: Search, trial: Trial) -> bool:
    """One that misses the limit must come nearer to it than the best, and at no cost in throughput."""
    best = search.trials[search.best]
    keeps_up = (trial.output_tokens_per_s or 0) * LEAST_GAIN >= (best.output_tokens_per_s or 0)
    return is_within_limit(search, trial) or (not is_within_limit(search, best) and keeps_up)


def _is_faster(search: Search, trial: Trial) -> bool:
    best = search.trials[search.best]
    others = (_scores(search, one) for one in search.trials if one is not trial and one is not best)
    return _is_acceptable(search, trial) and beats(_scores(search, trial), _scores(search, best), others)


def _loss(search: Search, trial: Trial) -> str:
    """Empty while another run could still make it win."""
    new, old = _scores(search, trial), _scores(search, search.trials[search.best])
    if gain(new, old) < 1 / LEAST_GAIN:
        return "slower"
    if not _is_acceptable(search, trial):
        return "over_limit"
    is_hopeless = min(new) <= max(old) or gain([min(new)], old) < LEAST_GAIN
    return "noise" if is_hopeless or len(new) >= RUNS else ""


def _with(search: Search, at: int, **fields: Any) -> Search:
    trials = (*search.trials[:at], replace(search.trials[at], **fields), *search.trials[at + 1 :])
    return replace(search, trials=trials)
