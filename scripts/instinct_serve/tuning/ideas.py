"""What is worth a trial, the likeliest gain first. The facts: tuning.json."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

from instinct_serve.arguments import layer, parse_arguments
from instinct_serve.files import bundled
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.speed import Workload
from instinct_serve.planning.fault_facts import LaunchFacts, facts_of
from instinct_serve.planning.fault_rules import verdict
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import USER
from instinct_serve.planning.speed import speed_of
from instinct_serve.tuning.edits import Edit, origins
from instinct_serve.tuning.winners import Winner

REMEMBERED = "earlier winner"
# The prediction is rough, so a layout that it puts a little behind may still be ahead.
_WORTH_A_TRIAL = 0.9


@dataclass(frozen=True)
class Idea:
    name: str
    edit: Edit
    gain: float
    why: str
    lossy: str = ""  # what it costs in accuracy


def ideas_for(
    plan: Plan,
    checkpoint: Checkpoint | None,
    workload: Workload,
    winner: Winner | None = None,
    by_latency: bool = False,
) -> list[Idea]:
    found = [*_from_evidence(plan, checkpoint, workload), *_layouts(plan, checkpoint, workload, by_latency)]
    if winner and not winner.edit.holds_in(plan):
        lossy = "It holds a setting that costs accuracy." * winner.lossy
        found.append(Idea(REMEMBERED, winner.edit, math.inf, "It won an earlier tune on this kind of GPU.", lossy))
    firsts: dict[str, Idea] = {}
    for idea in sorted(found, key=lambda idea: -idea.gain):
        firsts.setdefault(idea.name, idea)
    return [*firsts.values()]


def _from_evidence(plan: Plan, checkpoint: Checkpoint | None, workload: Workload) -> Iterator[Idea]:
    known = facts_of(plan.spec, checkpoint, plan.placement.hardware).values
    each = math.ceil(workload.concurrency / plan.spec.dp)
    crowding = each / known["sequences"] if known["sequences"] else None
    more = {"concurrency": workload.concurrency, "input_len": workload.input_len, "crowding": crowding}
    facts = LaunchFacts(plan.spec, {**known, **more, "room": max(256, 2 * each)})
    own = [name for name, origin in origins(plan).items() if origin == USER]
    for entry in bundled("tuning")["ideas"]:
        edit = _edit(entry, facts, own)
        if not edit.holds_in(plan) and verdict(entry.get("when", {}), facts):
            gain = facts(entry["gain"]) if isinstance(entry["gain"], str) else entry["gain"]
            yield Idea(entry["name"], edit, gain, entry["why"], entry.get("lossy", ""))


def _edit(entry: Mapping[str, Any], facts: LaunchFacts, own: Sequence[str]) -> Edit:
    undone = dict.fromkeys(name for name in entry.get("undo", ()) if name in own)
    given = {name: text and Template(text).substitute(facts.values) for name, text in entry.get("set", {}).items()}
    return Edit(undone | given, tuple(entry.get("enable", ())))


def _layouts(plan: Plan, checkpoint: Checkpoint | None, workload: Workload, by_latency: bool) -> Iterator[Idea]:
    """Tensor parallelism against replicas, on the same GPUs."""
    count, now = plan.spec.tp * plan.spec.dp, speed_of(plan, checkpoint, workload)
    if plan.is_group or plan.spec.pp > 1 or not now:
        return
    for tp in (tp for tp in range(1, count + 1) if count % tp == 0 and tp != plan.spec.tp):
        edit = Edit({"--tensor-parallel-size": str(tp), "--data-parallel-size": str(count // tp)})
        arguments = layer(plan.spec.arguments, parse_arguments(edit.request().vllm_args, USER))
        then = speed_of(plan.with_spec(arguments=arguments), checkpoint, workload)
        if then and count // tp <= workload.concurrency:
            gain = now.tpot_ms / then.tpot_ms if by_latency else then.output_tokens_per_s / now.output_tokens_per_s
            why = f"It is predicted to be {gain:.2f} times as fast."
            yield from [Idea(f"TP {tp} x {count // tp} replicas", edit, gain, why)] * (gain >= _WORTH_A_TRIAL)
