"""Fetch a model's image and weights ahead of a launch."""

import argparse
from collections.abc import Mapping
from typing import Any

from instinct_serve import invocation
from instinct_serve.cli.options import (
    add_plan_arguments,
    client_for,
    request_of,
    without,
)
from instinct_serve.cli.parser import seconds
from instinct_serve.cli.text import Page
from instinct_serve.cli.views import plan

EXAMPLES = ("pull Qwen/Qwen3-32B --host me@gpu-box", "pull deepseek-ai/DeepSeek-R1 --timeout 90")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_arguments(parser, hardware=False)
    parser.add_argument("--timeout", type=seconds, metavar="S", help="return 75 after S seconds; the fetch goes on")
    parser.add_argument("--yes", "-y", action="store_true", help="not needed, since nothing is asked")


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options) as client:
        result = client.pull(request_of(options), options.timeout)
    if result["state"] == "starting":
        return result | {"next": invocation.command("pull", *options.argv)}
    return result | {"next": invocation.command("plan", *without(options.argv, ["--yes", "-y"], ["--timeout"]))}


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "state" not in result:
        plan.show(page, result)
        page.bullets("Evidence", result.get("evidence", ()))
        return
    rows = [("Model", result["model_id"]), ("Image", result["image"]), ("Host", ", ".join(result["hosts"]))]
    page.pairs("Pulled" if result["state"] == "pulled" else "Still pulling", [*rows, ("Now", result.get("progress"))])
