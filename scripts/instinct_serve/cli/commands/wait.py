"""Carry on waiting for a launch, from any process."""

import argparse
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from instinct_serve import invocation
from instinct_serve.cli.options import (
    add_name_arguments,
    client_for,
)
from instinct_serve.cli.parser import seconds
from instinct_serve.cli.text import Page
from instinct_serve.cli.views import plan
from instinct_serve.cli.views.checks import show_checks
from instinct_serve.errors import Refusal

if TYPE_CHECKING:
    from instinct_serve import Endpoint, Status

EXAMPLES = ("wait vllm-qwen3-32b", "wait vllm-qwen3-32b --host me@gpu-box --timeout 100")
_TITLES = {"ready": "Ready", "starting": "Still starting", "failed": "Failed"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser)
    add_wait_arguments(parser)


def add_wait_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=seconds, metavar="S", help="return 75 after S seconds; the launch goes on")
    parser.add_argument("--no-retry", action="store_true", help="do not mend and retry a failed start")


def run(options: argparse.Namespace) -> dict[str, Any]:
    began = time.monotonic()
    with client_for(options) as client:
        return awaited(client.get(options.name), options, began)


def awaited(endpoint: "Endpoint", options: argparse.Namespace, began: float) -> dict[str, Any]:
    """--timeout counts from `began`, so that the whole command ends within it."""
    flags = ["--timeout", f"{options.timeout:g}"] if options.timeout else []
    known = {"name": endpoint.name, "next": endpoint.command("wait", *flags)}
    try:
        left = None if options.timeout is None else options.timeout - (time.monotonic() - began)
        return with_next(endpoint.wait(left, not options.no_retry), endpoint, *flags)
    except KeyboardInterrupt:
        fix = f"To end it, run: {endpoint.command('stop')}"
        raise Refusal("interrupted", "Interrupted. The launch goes on.", fix, **known) from None
    except Refusal as refusal:
        refusal.known |= known if refusal.code == "host_unreachable" else {}
        raise


def with_next(status: "Status", endpoint: "Endpoint", *wait_flags: str) -> dict[str, Any]:
    if status.state == "starting" or status.needs_wait:
        return status.to_dict() | {"next": endpoint.command("wait", *wait_flags)}
    offered = status.launch.failure.get("next_plan")
    return status.to_dict() | ({"next": invocation.command("up", "--plan", offered)} if offered else {})


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "state" not in result:
        plan.show(page, result)
        page.bullets("Evidence", result.get("evidence", ()))
        return
    state = result["state"]
    rows = [("Name", result["name"]), ("Model", result["model_id"]), ("Host", result["host"])]
    if result.get("job_id"):
        left = result["time_left_s"] is not None and f", {result['time_left_s'] // 60} min left"
        rows.append(("Job", f"{result['job_id']}{f' on {node}' if (node := result['node']) else ''}{left or ''}"))
    if state == "starting":
        rows.append(("Phase", f"{result['phase']} {result['progress']}"))
    rows += [("Log", result.get("log"))] if state == "failed" else _connection(result)
    rows += _vitals(result)
    if "rolled_back" in result:
        rows.append(("Rolled back", "yes: the old server answers again" if result["rolled_back"] else "no"))
    page.pairs(f"\n{_TITLES[state]}{' (it was running already)' if result.get('reused') else ''}", rows)
    show_checks(page, result)
    plan.show_notes(page, result)
    page.bullets("Evidence", result.get("evidence", ()))
    if result.get("report"):
        page.line(f"\nFor an upstream issue:\n\n{result['report']}")
    page.bullets("With a new yes, the next command tries this", [result["offer"]] if result.get("offer") else [])
    for title, key in (("To reach the base URL from this machine, keep this open", "tunnel"), ("Try it", "curl")):
        if result.get(key):
            page.command(title, result[key])


def _connection(result: Mapping[str, Any]) -> list[tuple[str, Any]]:
    length, tool_call = result["max_model_len"], result.get("tool_call_parsed")
    return [
        ("Served name", result["served_model_name"]),
        ("Task", result.get("task")),
        ("Adapters", ", ".join(result.get("adapters", ())) or None),
        ("Base URL", result["base_url"]),
        ("API key", result["api_key"] or "none needed"),
        ("Port", result["port"]),
        ("GPUs", f"{len(result['gpus'])} x {result['product']} (GPU {','.join(map(str, result['gpus']))})"),
        ("Nodes", ", ".join(node["host"] for node in result.get("nodes", ())) or None),
        ("TP", result["tensor_parallel_size"]),
        ("Context", f"{length:,} tokens" if length else None),
        ("KV cache", _cache(result["kv_cache"]) if any(result.get("kv_cache", {}).values()) else None),
        ("Test answer", "{verdict}: {text}".format(**result["answer"]) if "answer" in result else None),
        ("Tool call", None if tool_call is None else "parsed" if tool_call else "not parsed"),
    ]


def _cache(cache: Mapping[str, Any]) -> str:
    def figures(kind: str) -> str:
        gb, tokens = cache[f"{kind}_gb"], cache[f"{kind}_tokens"]
        known = [*([f"{gb:.1f} GiB"] if gb else []), *([f"{tokens:,} tokens"] if tokens else [])]
        return f"{kind} {', '.join(known) or 'unknown'}"

    return f"{figures('predicted')}; {figures('logged')}"


def _vitals(result: Mapping[str, Any]) -> list[tuple[str, Any]]:
    load, crash = result.get("metrics"), result.get("last_crash")
    rows = [
        ("Health", None if "rolled_back" in result else result["health"]),
        ("Restarts", crash and f"{result['restarts']}, last for {crash['cause']}. {crash['message']}"),
    ]
    if load:
        first = f", first token in {load['time_to_first_token_ms']:.0f} ms" if load["time_to_first_token_ms"] else ""
        cache = f"cache {load['kv_cache_usage'] or 0:.0%} full, {load['preemptions']} preemptions"
        rows.append(("Load", f"{load['running']} running, {load['waiting']} waiting, {cache}"))
        rows.append(("Speed", f"{load['output_tokens_per_s']:g} tokens/s{first}"))
    return [*rows, ("Advice", result.get("advice"))]
