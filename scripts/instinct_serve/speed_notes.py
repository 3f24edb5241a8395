"""Add to a new plan what is predicted of its speed, and what was measured before."""

from instinct_serve.formats.measurements import calibration_for
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.speed_notes import with_speed
from instinct_serve.tuning.winners import winner_note


def with_speed_notes(plan: Plan, facts: Facts) -> Plan:
    if isinstance(checkpoint := facts.checkpoints.get(plan.spec.model), Checkpoint):
        plan = with_speed(plan, checkpoint, calibration_for(plan))
    return plan.noting(winner_note(plan))
