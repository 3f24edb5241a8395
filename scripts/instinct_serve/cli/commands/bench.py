"""Measure a running endpoint."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from instinct_serve.cli.options import (
    add_name_arguments,
    client_for,
)
from instinct_serve.cli.parser import positive_int
from instinct_serve.cli.text import Page

EXAMPLES = ("bench vllm-qwen3-32b", "bench vllm-qwen3-32b --concurrency 1,16,128 --input-len 4096")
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


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options) as client:
        return client.get(options.name).bench(
            options.concurrency, options.input_len, options.output_len, options.rounds
        )


def _levels(text: str) -> list[int]:
    levels = sorted({positive_int(word) for word in text.replace(",", " ").split()})
    if not 0 < len(levels) <= _MOST_LEVELS:
        raise argparse.ArgumentTypeError(f"give 1 to {_MOST_LEVELS} numbers, such as 1,8,32")
    return levels


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "levels" not in result:
        page.bullets("Evidence", result.get("evidence", ()))
        return
    levels = result["levels"]
    page.line(f"{result['name']}: {result['input_tokens']} tokens in, {result['output_tokens']} out; medians\n", "bold")
    page.table(list(_COLUMNS), ([level[key] for key in _COLUMNS.values()] for level in levels))
    _chart(
        page,
        "Output tokens a second",
        [(f"{one['concurrency']} at once", one["output_tokens_per_s"]) for one in levels],
    )
    speed, limit = result["single_stream_tokens_per_s"], result["bandwidth_limit_tokens_per_s"]
    if speed and limit:
        _chart(page, "One stream against memory bandwidth, tokens a second", [("measured", speed), ("limit", limit)])
    fallbacks = [
        f"{one['name']}: {one['evidence'].rstrip('.')}. {one['fix']}" for one in result.get("slow_fallbacks", ())
    ]
    page.bullets("Slow fallbacks", fallbacks, "bold yellow")


def _chart(page: Page, title: str, bars: Sequence[tuple[str, float]]) -> None:
    longest = max(value for _, value in bars) or 1
    page.line(f"\n{title}", "bold")
    for label, value in bars:
        page.line(f"  {label:>12} {'#' * max(1, round(_WIDTH * value / longest))} {value:,.1f}")
