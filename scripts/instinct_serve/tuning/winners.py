"""The settings that won, kept for each model, image, GPU and workload."""

import contextlib
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from instinct_serve import shapes
from instinct_serve.errors import Refusal
from instinct_serve.files import write_whole
from instinct_serve.models.speed import Workload
from instinct_serve.paths import state_home
from instinct_serve.planning.fixes import subject_of
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import checked
from instinct_serve.tuning.edits import Edit

WINNERS_FORMAT = 1


@dataclass(frozen=True)
class Winner:
    workload: Workload
    edit: Edit
    output_tokens_per_s: float
    lossy: bool = False


def winners_for(plan: Plan) -> list[Winner]:
    """The newest last. A file that cannot be read costs only a head start, so it counts as empty."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError, Refusal):
        stored = json.loads(_path(plan).read_bytes())
        found = [shapes.read(Winner, one) for one in stored["winners"] if stored["format"] == WINNERS_FORMAT]
        return [one for one in found if checked(one.edit.request()) and min(astuple(one.workload)) > 0]
    return []


def nearest(winners: Sequence[Winner], workload: Workload) -> Winner | None:
    def distance(one: Winner) -> float:
        return sum(abs(math.log(a / b)) for a, b in zip(astuple(one.workload), astuple(workload), strict=True))

    return min(winners, key=distance, default=None)


def remember_winner(plan: Plan, workload: Workload, winner: Winner | None) -> None:
    """None forgets the one for this workload."""
    winners = [*(one for one in winners_for(plan) if one.workload != workload), *filter(None, [winner])]
    stored = {"format": WINNERS_FORMAT, "for": _subject(plan), "winners": [*map(asdict, winners)]}
    with contextlib.suppress(OSError):
        write_whole(_path(plan), json.dumps(stored, indent=1))


def winner_note(plan: Plan) -> str | None:
    """For a new plan that lacks what won here. It is named and not applied, as the workload may be another."""
    winner = next(reversed(winners_for(plan)), None)
    if winner is None or winner.edit.holds_in(plan) or plan.placement.already_running:
        return None
    work, unset = winner.workload, winner.edit.unset(plan)
    given = Edit({name: value for name, value in winner.edit.settings.items() if value is not None}, winner.edit.enable)
    parts = [f"without {', '.join(unset)}"] * bool(unset) + [f"with `{given.words(plan)}`"] * (not given.holds_in(plan))
    return (
        f"`tune` measured its best here {' and '.join(parts)}{', at some cost in accuracy' * winner.lossy}: "
        f"{winner.output_tokens_per_s:,.0f} tokens/s for {work.concurrency} at once, "
        f"{work.input_len} in and {work.output_len} out."
    )


def _subject(plan: Plan) -> list[object]:
    count = sum(len(node.gpus) for node in plan.nodes)
    return [*subject_of(plan.spec.model, plan.spec.image, plan.placement.hardware), count]


def _path(plan: Plan) -> Path:
    return state_home() / "winners" / f"{hashlib.sha256(json.dumps(_subject(plan)).encode()).hexdigest()[:16]}.json"
