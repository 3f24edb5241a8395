"""Stop one of the user's endpoints, or a launch that is still preparing, and free its GPUs."""

import argparse
from collections.abc import Mapping
from typing import Any

from instinct_serve.cli.options import (
    add_name_arguments,
    client_for,
)
from instinct_serve.cli.text import Page

EXAMPLES = ("stop vllm-qwen3-32b", "stop vllm-qwen3-32b --host me@gpu-box")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser)
    parser.add_argument("--forget", action="store_true", help="delete its record even if its host does not answer")


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options) as client:
        return client.forget(options.name) if options.forget else client.get(options.name).stop()


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "hosts" not in result:
        return
    page.line(f"{'Forgot' if result.get('forgotten') else 'Stopped'} {result['name']} on {', '.join(result['hosts'])}.")
    page.bullets("Warnings", result.get("warnings", ()), "bold yellow")
