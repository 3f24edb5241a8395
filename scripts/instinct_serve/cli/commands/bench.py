"""Measure a running endpoint."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from instinct_serve.cli.options import (
    add_name_arguments,
    client_for,
)
from instinct_serve.cli.output import is_stdout, save_output
from instinct_serve.cli.parser import one_line, positive_int
from instinct_serve.cli.text import Page
from instinct_serve.cli.views.chart import show_chart
from instinct_serve.errors import Refusal
from instinct_serve.formats.charts import points_of_levels, svg
from instinct_serve.formats.prompts import read_prompts

EXAMPLES = (
    "bench vllm-qwen3-32b",
    "bench vllm-qwen3-32b --concurrency 1,16,128 --input-len 4096",
    "bench vllm-qwen3-32b --prompts requests.jsonl --chart speed.svg",
    "bench vllm-qwen3-32b --report report.md",
)
_MOST_LEVELS = 12
_WIDTH = 40
_COLUMNS = {
    "At once": "concurrency",
    "First token, ms": "time_to_first_token_ms",
    "p99": "time_to_first_token_p99_ms",
    "Per token, ms": "time_per_token_ms",
    "Tokens/s": "output_tokens_per_s",
    "Failed": "failed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser)
    add = parser.add_argument
    add("--concurrency", type=_levels, default=(1, 8, 32), metavar="1,8,32", help="requests at once, for each run")
    add("--input-len", type=positive_int, default=512, metavar="N", help="tokens in each prompt (default: 512)")
    add("--output-len", type=positive_int, default=128, metavar="N", help="tokens in each answer (default: 128)")
    add("--rounds", type=positive_int, default=4, metavar="N", help="requests for each stream (default: 4)")
    add("--prompts", type=one_line, metavar="FILE", help="replay the prompts of this JSONL file, not random ones")
    add("--chart", type=one_line, metavar="FILE", help="write the chart to this SVG file")
    add(
        "--report",
        type=one_line,
        metavar="FILE",
        help="compare memory and speed with our predictions, in a masked report",
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    prompts = read_prompts(options.prompts) if options.prompts else None  # a bad file needs no host
    if prompts and options.report:
        raise Refusal(
            "usage", "The predictions are for random prompts, so --report cannot go with --prompts.", "Give one."
        )
    load = options.concurrency, options.input_len, options.output_len, options.rounds, prompts
    with client_for(options) as client:
        result = client.get(options.name).bench(*load, report=bool(options.report))
    if options.report and is_stdout(options.report):
        result["content"] = result.pop("report")
    elif options.report:
        try:
            result["report_file"] = save_output(options.report, result["report"])
        except Refusal as refusal:
            result["warnings"].append(refusal.message)
    if options.chart:
        try:
            result["chart"] = save_output(options.chart, svg(result["name"], points_of_levels(result)))
        except Refusal as refusal:  # the measurements must not be lost to this
            result["warnings"].append(refusal.message)
    return result


def _levels(text: str) -> list[int]:
    levels = sorted({positive_int(word) for word in text.replace(",", " ").split()})
    if not 0 < len(levels) <= _MOST_LEVELS:
        raise argparse.ArgumentTypeError(f"give 1 to {_MOST_LEVELS} numbers, such as 1,8,32")
    return levels


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "levels" not in result:
        page.bullets("Evidence", result.get("evidence", ()))
        return
    _show_levels(page, result)
    fallbacks = [
        f"{one['name']}: {one['evidence'].rstrip('.')}. {one['fix']}" for one in result.get("slow_fallbacks", ())
    ]
    page.bullets("Slow fallbacks", fallbacks, "bold yellow")
    page.bullets("Warnings", result.get("warnings", ()), "bold yellow")
    if "chart" in result:
        page.line(f"\nChart: {result['chart']}")
    if "report" in result:
        page.line(f"\n{result['report']}")
    if "report_file" in result:
        page.text(f"The report is in {result['report_file']}. Nothing was sent.", "bold")


def _show_levels(page: Page, result: Mapping[str, Any]) -> None:
    levels = result["levels"]
    page.line(f"{result['name']}: {result['input_tokens']} tokens in, {result['output_tokens']} out; medians\n", "bold")
    page.table(list(_COLUMNS), ([level[key] for key in _COLUMNS.values()] for level in levels))
    _chart(
        page,
        "Output tokens a second",
        [(f"{one['concurrency']} at once", one["output_tokens_per_s"]) for one in levels],
    )
    judged = [one for one in levels if one.get("verdict")]
    line = "{concurrency} at once: {verdict} the predicted {predicted_range[0]:,g} to {predicted_range[1]:,g}"
    page.bullets("Against the prediction", [line.format(**one) for one in judged])
    show_chart(page, points_of_levels(result))
    speed, limit = result["single_stream_tokens_per_s"], result["bandwidth_limit_tokens_per_s"]
    if speed and limit:
        _chart(page, "One stream against memory bandwidth, tokens a second", [("measured", speed), ("limit", limit)])


def _chart(page: Page, title: str, bars: Sequence[tuple[str, float]]) -> None:
    longest = max(value for _, value in bars) or 1
    page.line(f"\n{title}", "bold")
    for label, value in bars:
        page.line(f"  {label:>12} {'#' * max(1, round(_WIDTH * value / longest))} {value:,.1f}")
