"""Gather what a stack's export needs, and make it."""

from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.hosts.connect import Connections
from instinct_serve.planning.stack.declared import Stack
from instinct_serve.planning.stack.exported import plans_for_a_scheduler, plans_for_one_host
from instinct_serve.runtimes.exports import export
from instinct_serve.runtimes.stack_exports import StackExport, stack_export
from instinct_serve.serving.stack.planning import Gatherers
from instinct_serve.serving.stack.survey import survey


def export_stack(stack: Stack, tool: str, connections: Connections) -> StackExport:
    if tool not in ("compose", "kubernetes"):
        raise Refusal("usage", f"A stack has no export for {tool!r}.", fix="Use compose or kubernetes.")
    ask, is_described = Gatherers(connections), any(one.request.gpu for one in stack.services)
    running = [] if is_described or tool != "compose" else [one.instance for one in survey(stack, connections).found]
    plans = plans_for_one_host(stack, running, ask) if tool == "compose" else plans_for_a_scheduler(stack, ask)
    made = stack_export(stack, {name: export(plan, tool, has_weights=False) for name, plan in plans.items()}, tool)
    in_the_way = [f"{stack.name} is running now: take it down first."] * any(one.live for one in running)
    return replace(made, warnings=(*made.warnings, *in_the_way))
