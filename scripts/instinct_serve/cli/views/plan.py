"""A plan, for people."""

from collections.abc import Mapping
from typing import Any

from instinct_serve.cli import text
from instinct_serve.cli.text import Page
from instinct_serve.cli.views.memory import draw_memory
from instinct_serve.planning.batch import Batch
from instinct_serve.progress import report

_SYMPTOMS = {
    "crash_at_start": "May crash at start",
    "crash_under_load": "May crash under load",
    "wrong_answers": "May answer wrongly",
    "wrong_at_long_context": "May answer long prompts wrongly",
    "hang": "May hang",
    "slow": "May be slow",
}


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "vllm_args" in result:
        _show_plan(page, result)
        _show_commands(page, result)
    if "file" in result:
        page.line(f"\nSaved in {result['file']}")
    page.bullets("Tried", [f"{one['model_id']}: {one['why']}" for one in result.get("tried", ())])
    page.bullets(
        "Also wrong with the host", [f"{e['message']} {e['fix']}" for e in result.get("errors", ())[1:]], "red"
    )


def show_notes(page: Page, result: Mapping[str, Any]) -> None:
    page.bullets("Changes", [f"{change['what']}: {change['why']}" for change in result.get("changes", ())])
    page.bullets("Warnings", result.get("warnings", ()), "bold yellow")
    page.bullets("Known faults", _faults(result), "bold red")


def announce(plan: Mapping[str, Any], in_full: bool) -> None:
    """On stderr, before a launch."""
    if in_full:
        _show_plan(text.page(stderr=True), plan)
        return
    report("Plan: " + "; ".join(f"{name}: {value}" for name, value in _rows(plan) if value is not None))
    for warning in (*plan["warnings"], *_faults(plan)):
        report(f"  - {warning}")


def _faults(plan: Mapping[str, Any]) -> list[str]:
    lines = [
        f"{'Sure to fail' if one['sure'] else _SYMPTOMS.get(one['symptom'], one['symptom'])}: "
        f"{one['what']} {one['fix']} {one['source']}"
        for one in plan.get("known_faults", ())
    ]
    more = plan.get("more_known_faults")
    return [*lines, f"`plan --explain` also shows: {', '.join(more)}."] if more else lines


def _show_plan(page: Page, plan: Mapping[str, Any]) -> None:
    page.pairs("Plan (running already)" if plan.get("already_running") else "Plan", _rows(plan))
    if plan["fit"]:
        draw_memory(page, plan["fit"], plan.get("memory_gb"))
    if plan.get("differences"):
        page.line()
        page.table(
            ("What changes", "From", "To"),
            ([one[key] for key in ("what", "from", "to")] for one in plan["differences"]),
        )
    show_notes(page, plan)
    if "origins" in plan:
        page.line()
        page.table(("Flag or variable", "Comes from"), plan["origins"].items())


def _show_commands(page: Page, plan: Mapping[str, Any]) -> None:
    for rank, node in enumerate([plan, *plan.get("nodes", ())[1:]]):
        if "command" in node:
            page.command(f"Command for rank {rank}" if "nodes" in plan else "Command", node["command"])
    if any("command" not in node for node in plan.get("nodes", ())[1:]):
        page.line("\nThe other ranks are alike; `plan --explain` shows each.")


def _rows(plan: Mapping[str, Any]) -> list[tuple[str, object]]:
    hosts = [(node.get("host") or {}).get("address", "") for node in plan.get("nodes") or [plan]]
    sizes = {"TP": "tensor", "PP": "pipeline", "DP": "data"}
    layout = [f"{short} {plan[key]}" for short, kind in sizes.items() if (key := f"{kind}_parallel_size") in plan]
    nodes = f" on each of {len(hosts)} nodes" if len(hosts) > 1 else ""
    if (batch := plan.get("slurm")) and batch["nodes"] > 1:
        nodes = f" on each of {batch['nodes']} nodes"
    return [
        ("Model", plan["model_id"]),
        ("Task", plan.get("task")),
        ("Adapters", ", ".join(plan.get("adapters", ())) or None),
        ("Precision", f"{plan['precision'] or 'unknown'} ({plan['precision_reason']})"),
        ("Weights", f"{plan['weight_memory_gb']} GiB" if plan["weight_memory_gb"] else "unknown"),
        ("Host", ", ".join(hosts) if all(hosts) else None),
        ("GPUs", f"{len(plan['gpus'])} x {plan['product']} (GPU {','.join(map(str, plan['gpus']))}){nodes}"),
        ("Job", batch and " ".join(Batch(**batch).sbatch_options)),
        ("GPU hours", batch and f"up to {plan['gpu_hours']:g}"),
        ("Expected start", plan.get("expected_start")),
        ("Slice", f"{plan['memory_gb']:g} GiB of each GPU" if plan.get("memory_gb") else None),
        ("Layout", ", ".join(layout)),
        ("Context", f"{plan['max_model_len']:,} tokens" if plan["max_model_len"] else "the model's own"),
        ("Predicted", plan.get("predicted_speed")),
        ("Port", f"{plan['port']} on " + (f"{plan['expose']}, with a key" if "expose" in plan else "loopback")),
        ("Mounts", ", ".join(plan.get("mount", ())) or None),
        (
            "Runtime",
            plan["runtime"] + ", with sudo" * ("sudo" in plan)
            if plan["runtime"] != "docker" or "sudo" in plan
            else None,
        ),
        ("vLLM", plan.get("vllm")),
        ("Image", plan["image"]),
        (
            "Remote code",
            "trusted: the model's own Python may run" if "--trust-remote-code" in plan["vllm_args"] else None,
        ),
        ("Name", plan["name"]),
        ("Replaces", ", ".join(plan.get("replaces", ())) or None),
        ("Downtime", f"about {plan['downtime_s']} s, {plan['downtime_basis']}" if "downtime_s" in plan else None),
    ]
