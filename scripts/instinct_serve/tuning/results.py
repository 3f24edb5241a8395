"""What `tune` prints: before the yes, along the way, and at the end."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from instinct_serve.diagnosis.logtext import shown
from instinct_serve.errors import Refusal
from instinct_serve.files import write_whole
from instinct_serve.formats.charts import points_of_trials, svg
from instinct_serve.tuning.ideas import Idea
from instinct_serve.tuning.noise import gain
from instinct_serve.tuning.search import Search, is_within_limit
from instinct_serve.tuning.state import Tuning
from instinct_serve.tuning.trials import Candidate, changes, settings_of

_SKIPPED_SHOWN = 3
_DETAIL_LENGTH = 160
_NO_BASELINE = {
    "check_failed": "No trial could pass where the original does not. `verify` says what to do.",
    "bench_failed": "Try `bench` with the same flags, which shows more.",
    "failure": "Find the cause with `diagnose`.",
    "traffic": "Tune it when it is idle, or tune a second launch. --force goes ahead anyway.",
}


def proposal(tuning: Tuning, ahead: Sequence[Candidate], downtime_s: int | None) -> dict[str, Any]:
    search, best = tuning.search, tuning.plans[tuning.search.best]
    offered = [one.idea for one in ahead if one.plan and one.idea.lossy and not tuning.method.lossy]
    planned = [
        {"idea": one.idea.name, "differences": changes(best, one.plan)}
        for one in ahead
        if one.plan and one.idea not in offered
    ]
    skipped = [{"idea": one.idea.name, "why": shown(one.objection, _DETAIL_LENGTH)} for one in ahead if not one.plan]
    each = f", about {downtime_s} s each time" if downtime_s else ""
    warning = f"{best.name} is down between trials{each}. While a trial runs, clients get its unproven answers."
    return _heading(tuning) | {
        "minutes": round(search.seconds / 60, 1),
        "trials_made": len(search.trials) - 1,
        "planned": planned[: max(0, search.most_trials + 1 - len(search.trials))],
        "skipped": skipped[:_SKIPPED_SHOWN],
        "offers": _offers(tuning, offered),
        "downtime_s": downtime_s,
        "warnings": [warning],
    }


def progress(tuning: Tuning) -> dict[str, Any]:
    search = tuning.search
    return _heading(tuning) | {
        "trials": [_row(search, at) for at in range(len(search.trials))],
        "best": _best(search),
        "minutes_spent": round(search.spent / 60, 1),
        "warnings": [whereabouts(search)],
    }


def outcome(tuning: Tuning, offers: Sequence[Idea], chart: Path) -> dict[str, Any]:
    search = tuning.search
    result = progress(tuning) | {
        "state": "ready",
        "differences": changes(tuning.plans[0], tuning.plans[search.best]),
        "ended_by": search.ended_by,
        "offers": _offers(tuning, offers),
        "warnings": [*_warnings(tuning)],
    }
    if len(search.trials) == 1 and search.ended_by in _NO_BASELINE:
        code = {"traffic": "in_use", "failure": "tune_failed"}.get(search.ended_by, search.ended_by)
        message = f"No trial was made. {search.trials[0].detail or 'Other clients are using the endpoint.'}"
        return result | {"offers": [], "warnings": []} | Refusal(code, message, _NO_BASELINE[search.ended_by]).to_json()
    try:
        write_whole(chart, svg(tuning.plans[0].name, points_of_trials(result)))
    except OSError:
        return result | {"chart": None}
    return result | {"chart": str(chart)}


def whereabouts(search: Search) -> str:
    def named(at: int) -> str:
        is_best = at == search.best
        return f"trial {at}, {'the best so far' if is_best else 'which has not won'}" if at else "its original settings"

    if search.moving_to is not None:
        return f"The endpoint is changing to {named(search.moving_to)}."
    return "The endpoint is down." if search.is_down else f"The endpoint runs {named(search.serving)}."


def _heading(tuning: Tuning) -> dict[str, Any]:
    method, limit, plan = tuning.method, tuning.search.max_tpot_ms, tuning.plans[0]
    workload = asdict(method.workload) | ({"max_tpot_ms": limit} if limit else {})
    workload |= {"input_len": None, "prompts": method.prompts} if method.prompts else {}
    return {"name": plan.name, "model_id": plan.spec.model, "workload": workload}


def _row(search: Search, at: int) -> dict[str, Any]:
    trial = search.trials[at]
    return {
        "idea": trial.idea,
        "settings": dict(trial.settings),
        "output_tokens_per_s": trial.output_tokens_per_s and round(trial.output_tokens_per_s, 1),
        "tpot_ms": trial.tpot_ms and round(trial.tpot_ms, 2),
        "verified": trial.verified,
        "verdict": trial.verdict or "open",
        "runs": len(trial.samples),
        **({"detail": shown(trial.detail, _DETAIL_LENGTH)} if trial.detail else {}),
    }


def _best(search: Search) -> dict[str, Any]:
    best, original = ([one.output_tokens_per_s for one in search.trials[at].samples] for at in (search.best, 0))
    return {"trial": search.best, **_row(search, search.best), "gain": round(gain(best, original), 2) if best else None}


def _offers(tuning: Tuning, ideas: Sequence[Idea]) -> list[dict[str, str]]:
    best = tuning.plans[tuning.search.best]
    return [{"idea": idea.name, "flags": idea.edit.words(best), "cost": idea.lossy} for idea in ideas]


def _warnings(tuning: Tuning) -> Iterator[str]:
    search, plans = tuning.search, tuning.plans
    best = search.trials[search.best]
    if search.ended_by == "traffic":
        yield "Other clients began to use the endpoint, so no more trials were made."
    if any(one.others for trial in search.trials for one in trial.samples):
        yield "Other clients' requests ran during the measurements, which may therefore mislead."
    if not is_within_limit(search, best):
        yield f"No setting keeps a token within {search.max_tpot_ms:g} ms. `size` tells how many GPUs that takes."
    if best.lossy:
        yield "The winner costs accuracy that `verify` cannot see. Check it on your own evaluation."
    if not tuning.method.prompts and any("specul" in what for what in settings_of(plans[0], plans[search.best])):
        yield "Speculative decoding won on random prompts. Its gain on real text differs: check with `bench --prompts`."
    if search.best and plans[0].placement.service:
        yield "A stack file made this endpoint. Put these settings into it, or the next `apply` undoes them."
