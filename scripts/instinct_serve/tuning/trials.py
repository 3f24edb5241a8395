"""From an idea to the plan of a trial, or to the reason why it gets none."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from instinct_serve.arguments import Argument
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.planning.change import differences
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import checked
from instinct_serve.planning.update import decide_update
from instinct_serve.tuning.edits import origins
from instinct_serve.tuning.ideas import Idea

# These are there because something failed without them, which a short trial might not show.
_NEEDED = ("workaround", "known fault", "recovery")
_NOT_SETTINGS = ("model_id", "image", "name", "port", "gpus", "--memory")


@dataclass(frozen=True)
class Candidate:
    idea: Idea
    plan: Plan | None
    objection: str = ""


def candidate(idea: Idea, best: Plan, keep: Collection[str], facts: Facts) -> Candidate | None:
    """Planned as `update` would plan it. None if it changes nothing, or is a feature that the recipe lacks."""
    try:
        plan = decide_update(best, checked(idea.edit.request(best.placement.offline)), idea.edit.unset(best), facts)
    except Refusal as refusal:
        return None if idea.edit.enable and refusal.code == "usage" else Candidate(idea, None, refusal.message)
    objection = _objection(best, plan, keep)
    return Candidate(idea, None if objection else plan, objection) if plan.digest != best.digest else None


def changes(before: Plan, after: Plan) -> list[dict[str, Any]]:
    """Whether the Hub may be asked at start-up is no setting of the server."""
    return [one for one in differences(before, after) if one["what"] != "HF_HUB_OFFLINE"]


def settings_of(before: Plan, after: Plan) -> dict[str, Any]:
    return {one["what"]: one["to"] for one in changes(before, after)}


def root(name: str) -> str:
    """A variable, or the flag that this spelling or field belongs to. Its dashes may be left out, as for --unset."""
    if name.isupper():
        return name
    flag = ("" if name.startswith("-") else "--") + name.replace("_", "-")
    return Argument(flag[1:] if flag in ("--tp", "--dp") else flag).key.partition(".")[0]


def check_kept(keep: Collection[str], plan: Plan) -> None:
    """A slip of the pen would protect nothing."""
    named = (name for idea in bundled("tuning")["ideas"] for name in (*idea.get("set", ()), *idea.get("undo", ())))
    known = {
        *map(root, (*named, *origins(plan), *plan.spec.passed_env)),
        "--data-parallel-size",
        "--speculative-config",
    }
    if unknown := sorted({*keep} - known):
        close = difflib.get_close_matches(unknown[0], known, 1)
        fix = f"Did you mean {close[0]}?" if close else "Leave it out."
        raise Refusal("usage", f"{plan.name} has no {unknown[0][:80]} to keep, and no trial would set it.", fix)


def _objection(best: Plan, plan: Plan, keep: Collection[str]) -> str:
    for what in settings_of(best, plan):
        if what in _NOT_SETTINGS:
            return f"It would change {what}."
        if root(what) in keep or what in best.spec.passed_env:
            return f"{what} is to be kept."
        if origins(best).get(what, "").startswith(_NEEDED):
            return f"{what} is there to avoid a fault."
    if (plan.explanation.max_model_len or 0) < (best.explanation.max_model_len or 0):
        return f"The context would shrink to {plan.explanation.max_model_len} tokens."
    met = {fault.id for fault in best.explanation.known_faults}
    new = (fault for fault in plan.explanation.known_faults if fault.id not in met and fault.symptom != "slow")
    return next((f"It meets a known fault: {fault.what}" for fault in new), "")
