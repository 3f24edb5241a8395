"""Show the end of an endpoint's log."""

import argparse
import contextlib
from collections.abc import Mapping
from typing import Any

from instinct_serve.cli import text
from instinct_serve.cli.options import (
    add_name_arguments,
    client_for,
)
from instinct_serve.cli.parser import positive_int
from instinct_serve.cli.text import Page
from instinct_serve.runtimes.seam import WHOLE_LOG

EXAMPLES = ("logs vllm-qwen3-32b", "logs vllm-qwen3-32b --tail 500 --host me@gpu-box")
_DEFAULT_LINES = 50
_JSON_CHARACTERS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser)
    parser.add_argument("--tail", type=positive_int, metavar="N", help=f"lines to show, at most {WHOLE_LOG[0]}")
    parser.add_argument("--follow", "-f", action="store_true", help="go on showing lines as they come, until Ctrl-C")


def run(options: argparse.Namespace) -> dict[str, Any]:
    count = options.tail or _DEFAULT_LINES
    with client_for(options) as client:
        endpoint = client.get(options.name)
        if options.follow:
            # A program's stdout holds only its one JSON object.
            page = text.page(stderr=not options.as_text)
            with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
                for rank, line in endpoint.follow_logs(count):
                    page.line(f"[{endpoint.targets[rank].label}] {line}" if len(endpoint.targets) > 1 else line)
            return {} if options.as_text else {"name": endpoint.name, "lines": []}
        logs, lines, cut = endpoint.logs(count), [], False
    for log, target in zip(logs, endpoint.targets, strict=True):
        shown = log if options.tail or options.as_text else _last(log, _JSON_CHARACTERS // len(logs))
        cut |= len(shown) < len(log) or len(log) >= count
        lines += [f"[{target.label}] {line}" for line in shown] if len(logs) > 1 else shown
    more = {"next": endpoint.command("logs", "--tail", "500")} if cut and not options.tail else {}
    return {"name": endpoint.name, "lines": lines, **more}


def _last(lines: list[str], characters: int) -> list[str]:
    kept: list[str] = []
    for line in reversed(lines):
        characters -= min(len(line), 400) + 4
        if characters < 0 and kept:
            break
        kept.append(line[:400])
    return kept[::-1]


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "lines" in result:
        page.line("\n".join(result["lines"]) or "The log is empty.")
