"""The plans that `size` compares: one replica of each precision, at each tensor-parallel size that works."""

from collections.abc import Iterator
from dataclasses import replace

from instinct_serve.arguments import find, value_of
from instinct_serve.errors import Refusal
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.names import is_folder, quantized_ids
from instinct_serve.models.parallel import split_problem
from instinct_serve.models.settings import settings_from
from instinct_serve.models.speed import Workload
from instinct_serve.planning.decide import decide
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.fixes import LENGTH
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.pool import Pool
from instinct_serve.planning.request import Request
from instinct_serve.recipes.selection import alternatives, select
from instinct_serve.versions import image_version

BOARD = 8
_USUAL_TP = (1, 2, 4, BOARD)
_NO_RUNS = "Speed is predicted for a replica within one node, with no pipeline stages."


def plans_for(request: Request, workload: Workload, facts: Facts, pool: Pool) -> list[tuple[Request, Plan]]:
    """Each plan with the request that gives it. If there is none, raises why `request` itself has none."""
    if (request.pp or 1) > 1 or (request.tp or 1) > BOARD:
        raise Refusal("usage", _NO_RUNS, fix=f"Leave out --pp, and keep --tp at {BOARD} or less.")
    request = replace(
        request,
        gpu_count=request.gpu_count or (pool.free if request.gpu and not request.gpus else None),
        nodes=None,
        dp=request.dp or (1 if request.goal == "throughput" else None),  # or the goal would add replicas
        replace=False,
    )
    # With no --tp, the plan's own choice comes last: it may be an unusual size, and its refusal says the most.
    sizes = [request.tp] if request.tp else [*(tp for tp in _USUAL_TP if tp <= pool.free), None]
    found: dict[object, tuple[Request, Plan]] = {}
    refusals = []
    for asked in (request, *_other_precisions(request, facts, pool)):
        for tp in sizes:
            try:
                one, plan = _planned(replace(asked, tp=tp), workload, facts)
            except Refusal as refusal:
                refusals += [refusal] * (asked is request)
            else:
                key = plan.spec.model, value_of(plan.spec.arguments, "--quantization"), plan.spec.tp
                found.setdefault(key, (one, plan))
        if not found and refusals[-1].code != "does_not_fit":
            break
    if not found:
        last = refusals[-1]
        is_group = last.code == "does_not_fit" and pool.nodes > 1
        raise Refusal(last.code, last.message, f"{last.fix} {_NO_RUNS}", **last.known) if is_group else last
    # --force gives a plan for every size. Those that should fail are shown only where there is no other.
    working = [pair for pair in found.values() if _works(pair[1], facts.checkpoint(pair[1].spec.model))]
    return working or [max(found.values(), key=lambda pair: pair[1].spec.tp)]


def _other_precisions(request: Request, facts: Facts, pool: Pool) -> Iterator[Request]:
    """The recipe's smaller variants, then the publisher's and AMD's copies. One that the user pinned stays alone."""
    if request.variant or request.revision or is_folder(request.model):
        return
    selection = select(facts.catalog, request.model, pool.hardware, force=request.force)
    facts.need(selection.model_id)
    if not isinstance(facts.checkpoints[selection.model_id], Checkpoint):
        return
    variants = alternatives(facts.catalog, selection, pool.hardware)
    copies = [one for one in quantized_ids(selection.model_id) if all(one != other.model_id for other in variants)]
    facts.need(*(one.model_id for one in variants), *copies)
    readable = {model for model, found in facts.checkpoints.items() if isinstance(found, Checkpoint)}
    yield from (replace(request, variant=one.variant, force=False) for one in variants if one.model_id in readable)
    yield from (replace(request, model=one, force=False) for one in copies if one in readable)


def _planned(request: Request, workload: Workload, facts: Facts) -> tuple[Request, Plan]:
    """With a context that holds one request of the workload."""
    plan = decide(request, facts)
    facts.checkpoint(plan.spec.model)  # a plan can do without it, and a prediction cannot
    if (length := plan.explanation.max_model_len or workload.length) < workload.length:
        native = (plan.explanation.fit or {}).get("native_max_model_len", workload.length)
        is_users = find(request.arguments, LENGTH) is not None
        if is_users or native < workload.length:
            tokens = f"{workload.input_len} + {workload.output_len} tokens"
            message = f"{tokens} exceed the context of {length if is_users else native}."
            fix = "Lower --input-len or --output-len" + f", or raise {LENGTH}" * is_users + "."
            raise Refusal("usage" if is_users else "max_len_exceeds_model", message, fix)
        request = replace(request, max_model_len=workload.length)
        plan = decide(request, facts)
    is_another = not request.variant and any(change.what == "model_id" for change in plan.explanation.changes)
    return replace(request, tp=plan.spec.tp, model=plan.spec.model if is_another else request.model), plan


def _works(plan: Plan, checkpoint: Checkpoint) -> bool:
    engine = settings_from(plan.spec.arguments, image_version(plan.spec.image))
    return (plan.explanation.fit or {}).get("verdict") != "no" and not split_problem(checkpoint, engine)
