"""See whether a plan that was made earlier still holds."""

from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.hosts.checks import refuse_without_gpus
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.fit import fitted_again
from instinct_serve.planning.placement import already_running, placed_again, to_replace
from instinct_serve.planning.plan import Plan


def resume(plan: Plan, facts: Facts, is_saved: bool, replacing: bool = False) -> Plan:
    """On the hosts that it was made for, a saved plan keeps its GPUs, port and name, or is refused as stale."""
    hosts, pinned = [one.host for one in facts.hosts], plan.placement.pinned
    refuse_without_gpus(*hosts)
    plan = _still_fitting(plan, facts)
    if plan.placement.offline:
        plan = plan.with_spec(env={"HF_HUB_OFFLINE": "1", **plan.spec.env})
    if [node.target and node.target.label for node in plan.nodes] != [one.target.label for one in facts.hosts]:
        plan = plan.with_placement(replaces=(), nodes=tuple(replace(node, target=None) for node in plan.nodes))
    elif is_saved:
        plan = plan.with_placement(pinned=frozenset({"gpus", "port", "name"}))
    if replacing:
        plan = plan.with_placement(replaces=(*plan.placement.replaces, *to_replace(hosts, plan.name, None, None)))
    elif running := already_running(plan.with_placement(replaces=()) if is_saved else plan, facts.hosts):
        return running.with_placement(pinned=pinned)
    try:
        return placed_again(plan, facts.hosts).with_placement(pinned=pinned)
    except Refusal as refusal:
        raise (stale(refusal.code, refusal.message) if is_saved else refusal) from None


def stale(code: str, problem: str) -> Refusal:
    return Refusal(code, f"The saved plan no longer holds. {problem}", "Make a new plan with `plan MODEL --out FILE`.")


def _still_fitting(plan: Plan, facts: Facts) -> Plan:
    plan, check = fitted_again(plan, facts.checkpoint_if_readable(plan.spec.model), may_cap=False)
    code, problem = check.code, f"{check.problem[:1].upper()}{check.problem[1:]}."
    if check.fit and check.too_long:
        code = "max_len_exceeds_model"
        problem = f"The model's context is {check.fit.native_max_model_len} tokens, not {check.fit.max_model_len}."
    if code and not plan.placement.force:
        raise stale(code, problem)
    return plan.noting(f"--force: {problem}" if code else None)
