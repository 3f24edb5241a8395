"""See whether a plan that was made earlier still holds."""

import math
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.hosts.checks import refuse_without_gpus
from instinct_serve.planning.companions import checkpoint_of
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.fit import fitted_again
from instinct_serve.planning.host_files import with_files
from instinct_serve.planning.placement import already_running, identities, placed_again, to_replace
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.reservations import own_reservations


def resume(plan: Plan, facts: Facts, saved_at: float | None = None, replacing: bool = False) -> Plan:
    """On the hosts that it was made for, a saved plan keeps its GPUs, port and name, or is refused as stale."""
    hosts, pinned = [one.host for one in facts.hosts], plan.placement.pinned
    refuse_without_gpus(*hosts)
    plan = _still_fitting(with_files(plan, facts), facts)
    if plan.placement.offline:
        plan = plan.with_spec(env={"HF_HUB_OFFLINE": "1", **plan.spec.env})
    wanted = plan.placement
    # A host may go by another name now. The launch that is to be replaced tells that it is the same.
    is_same_place = [node.target and node.target.label for node in plan.nodes] == [o.target.label for o in facts.hosts]
    if not (is_same_place or {*wanted.replaces_ids} & {*identities(hosts, wanted.replaces)}):
        nodes = tuple(replace(node, target=None) for node in plan.nodes)
        plan = plan.with_placement(replaces=(), replaces_ids=(), nodes=nodes)
    elif saved_at is not None:
        plan = plan.with_placement(pinned=frozenset({"gpus", "port", "name"}))
    names = plan.placement.replaces
    if names and not plan.placement.replaces_ids:
        # The plan does not say which launch it meant, so it is one that is older than the file.
        older = (held for host in hosts for held in own_reservations(host) if held.created_at <= (saved_at or math.inf))
        plan = plan.with_placement(replaces_ids=(*(held.identity for held in older if held.name in names), "none"))
    running = already_running(plan.with_placement(replaces=()), facts.hosts)
    if running and running.placement.already_running not in plan.placement.replaces_ids and (names or not replacing):
        return running.with_placement(pinned=pinned)
    if replacing and not names:
        names = to_replace(hosts, plan.name, None, None)
        plan = plan.with_placement(replaces=names, replaces_ids=identities(hosts, names))
    try:
        return placed_again(plan, facts.hosts).with_placement(pinned=pinned)
    except Refusal as refusal:
        raise (stale(refusal.code, refusal.message) if saved_at is not None else refusal) from None


def stale(code: str, problem: str) -> Refusal:
    return Refusal(code, f"The saved plan no longer holds. {problem}", "Make a new plan with `plan MODEL --out FILE`.")


def _still_fitting(plan: Plan, facts: Facts) -> Plan:
    plan, check = fitted_again(plan, checkpoint_of(plan.spec, facts), may_cap=False)
    code, problem = check.code, f"{check.problem[:1].upper()}{check.problem[1:]}."
    if check.fit and check.too_long:
        code = "max_len_exceeds_model"
        problem = f"The model's context is {check.fit.native_max_model_len} tokens, not {check.fit.max_model_len}."
    if code and not plan.placement.force:
        raise stale(code, problem)
    return plan.noting(f"--force: {problem}" if code else None)
