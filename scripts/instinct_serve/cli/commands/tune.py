"""Search for faster settings by measured trials."""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from instinct_serve import invocation
from instinct_serve.cli.options import add_name_arguments, agreed, client_for
from instinct_serve.cli.output import save_output
from instinct_serve.cli.parser import one_line, positive_float, positive_int, seconds
from instinct_serve.cli.text import Page, page
from instinct_serve.cli.views.tune import show_tune
from instinct_serve.cli.workload import add_workload_arguments
from instinct_serve.errors import Refusal
from instinct_serve.formats.charts import points_of_trials, svg
from instinct_serve.tuning.run import CONCURRENCY, MINUTES, MOST_TRIALS, ROUNDS, TuneRequest

EXAMPLES = (
    "tune chat --concurrency 64 --minutes 90",
    "tune chat --concurrency 16 --prompts requests.jsonl --max-tpot-ms 30",
    "tune chat --keep max-num-seqs --yes --timeout 100",
    "tune chat --finish",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser)
    add_workload_arguments(parser, CONCURRENCY)
    parser.set_defaults(concurrency=None, input_len=None, output_len=None)  # an unfinished tune has its own
    add = parser.add_argument
    add("--minutes", type=positive_float, metavar="N", help=f"the time for all trials (default: {MINUTES})")
    add("--trials", type=positive_int, metavar="N", help=f"make at most N trials (default: {MOST_TRIALS})")
    add("--rounds", type=positive_int, metavar="N", help=f"requests for each stream in a run (default: {ROUNDS})")
    add("--prompts", type=one_line, metavar="FILE", help="measure with the prompts of this JSONL file")
    add(
        "--keep",
        action="append",
        type=one_line,
        default=[],
        metavar="SETTING",
        help="a flag or variable to leave alone",
    )
    add("--lossy", action="store_true", help="also try settings that cost accuracy, such as an FP8 cache")
    add("--force", action="store_true", help="go ahead though clients are using the endpoint")
    add("--finish", action="store_true", help="end an unfinished tune on its best settings, with no further trial")
    add("--chart", type=one_line, metavar="FILE", help="write the chart to this SVG file")
    add("--yes", "-y", action="store_true", help="go ahead without asking")
    add("--timeout", type=seconds, metavar="S", help="return 75 after S seconds; the same command goes on from there")


def run(options: argparse.Namespace) -> dict[str, Any]:
    flags = {field.name: getattr(options, field.name) for field in fields(TuneRequest)}
    with client_for(options) as client:
        result = client.get(options.name).tune(timeout=options.timeout, confirm=lambda s: _ask(s, options), **flags)
    if result["state"] == "starting":
        result["next"] = invocation.command("tune", *options.argv, *["--yes"] * (not options.yes))
    elif options.chart and "error" not in result:
        try:
            result["chart"] = save_output(options.chart, svg(result["name"], points_of_trials(result)))
        except Refusal as refusal:  # a long tune's result must not be lost to this
            result["warnings"].append(refusal.message)
    return result


def show(paper: Page, result: Mapping[str, Any]) -> None:
    show_tune(paper, result)


def _ask(shown: dict[str, Any], options: argparse.Namespace) -> None:
    if not (options.yes or (sys.stdin.isatty() and sys.stderr.isatty())):
        then = invocation.command("tune", *agreed(options.argv, options.as_text, yes=True))
        message, fix = "Nothing was tried: this needs a yes.", "Check what is shown, then add --yes."
        raise Refusal("confirmation_required", message, fix, **shown, next=then)
    if options.as_text or not options.yes:
        show_tune(page(stderr=True), shown)
    else:
        print(*shown["warnings"], file=sys.stderr, flush=True)
    if not options.yes:
        print("\nGo ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Refusal("confirmation_required", "Nothing was tried.", "Change the flags, or answer y.")
