"""Let go of a launch whose host is gone for good."""

import contextlib
from collections.abc import Sequence
from typing import Any

from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target
from instinct_serve.planning.request import check_name
from instinct_serve.serving.lookup import recorded_launch
from instinct_serve.serving.ranks import observe, on_each


def forget(name: str, targets: Sequence[Target], connections: Connections) -> dict[str, Any] | None:
    """None if all its hosts answer: it is then stopped as usual."""
    launch = recorded_launch(check_name(name.strip()), targets)
    try:
        if launch is None or not any(seen.engine_down for seen in observe(launch, connections, log=(1, 1))):
            return None
        why = "Its container engine does not answer."
    except Refusal as refusal:
        why = refusal.message
    assert launch
    for one in (launch, *records.earlier(launch, launch.plan.name)):
        with contextlib.suppress(Refusal):
            on_each(one, connections, lambda runtime, job: runtime.remove(job, name, gently=True))
        records.delete(one)
    warning = f"{why} If that host comes back, so may the endpoint: `stop {name}` with --host ends it."
    hosts = [target.label for target in launch.targets]
    return {"name": launch.plan.name, "state": "stopped", "forgotten": True, "hosts": hosts, "warnings": [warning]}
