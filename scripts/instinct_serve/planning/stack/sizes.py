"""The slice that a stack gives a service whose entry names none."""

import bisect
import math
from dataclasses import replace

from instinct_serve.arguments import find
from instinct_serve.errors import Refusal
from instinct_serve.planning.decide import decide
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import Request
from instinct_serve.planning.slices import CACHE_BYTES, SHARE
from instinct_serve.planning.stack.outlook import idle

# How many full-length requests a chat model's slice holds: as a rule, and then while the GPUs are too few.
ROOM = (8, 4, 2, 1)
_POOLING_ROOM = 2  # its requests end after one pass
_LEAST_GB = 2


def slice_for(request: Request, facts: Facts, room: int) -> tuple[int, float] | None:
    """The fewest GiB with the context that a whole GPU would give, and their share of the GPU.

    None for a service that has said what it takes, or needs a GPU or more.
    """
    is_sized = request.memory or request.goal or any(find(request.arguments, flag) for flag in (SHARE, CACHE_BYTES))
    if is_sized or request.runtime == "slurm" or len(facts.hosts) > 1 or len(request.gpus or ()) > 1:
        return None
    facts = idle(facts)
    whole = _plan(request, facts)
    if not (whole and whole.explanation.fit and len(whole.nodes[0].gpus) == 1):
        return None
    wanted = min(room if whole.spec.task == "chat" else min(room, _POOLING_ROOM), _requests(whole))

    def is_enough(memory: int) -> bool:
        # With force, what does not fit is told as such, and no smaller checkpoint is looked for.
        plan = _plan(replace(request, memory=memory, force=True), facts)
        return (
            plan is not None
            and (plan.spec.model, plan.explanation.max_model_len) == (whole.spec.model, whole.explanation.max_model_len)
            and (plan.explanation.fit or {}).get("verdict") == "go"
            and _requests(plan) >= wanted
        )

    vram = whole.placement.hardware.vram_gb
    sizes = range(_LEAST_GB, math.floor(vram))
    at = bisect.bisect_left(sizes, True, key=is_enough)
    return (sizes[at], sizes[at] / vram) if at < len(sizes) else None


def _requests(plan: Plan) -> int:
    return int((plan.explanation.fit or {}).get("full_length_requests") or 0)


def _plan(request: Request, facts: Facts) -> Plan | None:
    try:
        return decide(request, facts)
    except Refusal:
        return None
