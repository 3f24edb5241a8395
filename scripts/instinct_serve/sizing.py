"""Gather what `size` needs."""

import math
from collections.abc import Sequence

from instinct_serve.errors import Refusal
from instinct_serve.formats.measurements import calibration_for
from instinct_serve.gather import Gatherer, completed
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target
from instinct_serve.models.speed import Workload
from instinct_serve.planning.request import Request
from instinct_serve.planning.sizing import Sizing, rank


def size(
    request: Request, workload: Workload, max_tpot_ms: float | None, targets: Sequence[Target], connections: Connections
) -> Sizing:
    """`targets` is empty for hardware that is not at hand."""
    if max_tpot_ms is not None and not (type(max_tpot_ms) in (int, float) and 0 < max_tpot_ms < math.inf):
        raise Refusal("usage", f"--max-tpot-ms is {max_tpot_ms!r:.40}.", fix="Give a number above 0, such as 33.")
    request = completed(request, targets)
    if request.task not in (None, "chat"):
        message = f"Only the speed of chat is predicted, not that of {request.task}."
        raise Refusal("wrong_task", message, fix="`plan` with the same flags shows the memory that it needs.")
    gatherer = Gatherer(request, targets, connections)
    return gatherer.answer(lambda facts: rank(request, workload, max_tpot_ms, facts, calibration_for))
