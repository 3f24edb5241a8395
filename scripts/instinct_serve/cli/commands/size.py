"""Rank layouts and precisions for a workload, by predicted speed."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from instinct_serve import invocation
from instinct_serve.cli.options import add_plan_arguments, client_for, request_of, without
from instinct_serve.cli.text import Page
from instinct_serve.cli.workload import add_workload_arguments

if TYPE_CHECKING:
    from instinct_serve.planning.sizing import Sizing

EXAMPLES = (
    "size Qwen/Qwen3-32B --gpu mi300x --concurrency 200 --max-tpot-ms 33",
    "size openai/gpt-oss-120b --host me@gpu-box --concurrency 64 --input-len 8K --output-len 500",
)
_DECIDED = ("--concurrency", "--input-len", "--output-len", "--max-tpot-ms", "--tp", "--variant", "--nodes", "--host")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    add_plan_arguments(parser, hardware=True)
    for action in parser._actions:
        if action.dest == "gpu_count":
            action.help = "with --gpu: GPUs in each node (default: as many nodes of 8 as it takes)"


def run(options: argparse.Namespace) -> dict[str, Any]:
    workload = options.concurrency, options.input_len, options.output_len, options.max_tpot_ms
    with client_for(options) as client:
        sizing = client.size(request_of(options), *workload)
    return sizing.to_dict() | {"next": invocation.command("plan", *_plan_words(sizing, options))}


def _plan_words(sizing: "Sizing", options: argparse.Namespace) -> list[str]:
    """The user's own flags, with the best layout's. Where that takes several endpoints, one of them."""
    best, words = sizing.choices[0], without(options.argv, (), _DECIDED)
    at = words.index("--") if "--" in words else len(words)
    ours, vllms = words[:at], words[at + 1 :]
    if options.model in ours:
        places = [at for at, word in enumerate(ours) if word == options.model]
        # The same word may also be a flag's value.
        del ours[next((at for at in places if not (at and ours[at - 1] in ("--name", "--hf-cache"))), places[0])]
    request, asked = best.request, request_of(options)
    replicas = best.replicas if sizing.is_one_endpoint else best.plan.spec.dp
    has_count = options.gpu is None or options.gpu_count or options.gpus
    decided = {
        "--variant": request.variant,
        "--tp": request.tp,
        "--max-model-len": None if asked.max_model_len else request.max_model_len,
        "--gpu-count": None if has_count else replicas * best.plan.spec.tp,
        "--host": options.host and options.host[0],
    }
    ours += [word for flag, value in decided.items() if value for word in (flag, str(value))]
    is_stated = any(word.partition("=")[0].replace("_", "-") in ("-dp", "--data-parallel-size") for word in vllms)
    if (replicas > 1 or request.goal == "throughput") and not is_stated:
        vllms += ["--data-parallel-size", str(replicas)]
    return [request.model, *ours, *(["--", *vllms] if vllms else [])]


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "layouts" not in result:
        page.bullets("Tried", [f"{one['model_id']}: {one['why']}" for one in result.get("tried", ())])
        return
    layouts, target = result["layouts"], result["max_tpot_ms"]
    lengths = f"{result['input_len']:,} tokens in, {result['output_len']:,} out"
    within = f", within {target:g} ms a token" if target else ""
    page.line(f"{result['product']}: {result['concurrency']:,} at once, {lengths}{within}\n", "bold")
    labels = _labels(layouts)
    page.table(
        ("GPUs", "Layout", "Weights", "ms a token", "Tokens/s", "Range", "Enough"),
        (_row(one, labels[_weights(one)], result["concurrency"]) for one in layouts),
    )
    page.line()
    for (model, _), label in labels.items():
        page.line(f"{label}: {model}")
    is_calibrated = any(one.get("calibrated") for one in layouts)
    page.line("Predicted from public runs." + " * is calibrated by your own `bench`." * is_calibrated)
    page.bullets("Warnings", result["warnings"], "bold yellow")


def _weights(layout: Mapping[str, Any]) -> tuple[str, str]:
    return layout["model_id"], layout.get("variant") or layout["precision"]


def _labels(layouts: list[Mapping[str, Any]]) -> dict[tuple[str, str], str]:
    """A short name for each checkpoint. Two may have one precision."""
    labels: dict[tuple[str, str], str] = {}
    for model, precision in dict.fromkeys(map(_weights, layouts)):
        earlier = sum(precision == other for _, other in labels)
        labels[model, precision] = f"{precision} ({earlier + 1})" if earlier else precision
    return labels


def _row(layout: Mapping[str, Any], weights: str, concurrency: int) -> list[object]:
    if layout["meets_target"]:
        enough = "yes" if layout["gpus_if_slow"] == layout["gpus"] else "likely"
    else:
        enough = "too slow" if layout["most_requests"] >= concurrency else f"holds {layout['most_requests']:,}"
    low, high = layout["output_tokens_per_s_range"]
    return [
        layout["gpus"],
        f"{layout['replicas']} x TP {layout['tensor_parallel_size']}",
        weights,
        f"{layout['tpot_ms']:g}",
        f"{layout['output_tokens_per_s']:,.0f}" + "*" * layout.get("calibrated", False),
        f"{low:,.0f}-{high:,.0f}",
        enough,
    ]
