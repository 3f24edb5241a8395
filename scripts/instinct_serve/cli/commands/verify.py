"""Prove a running endpoint's answers in depth."""

import argparse
from collections.abc import Mapping
from typing import Any

from instinct_serve.cli.options import add_name_arguments, client_for
from instinct_serve.cli.text import Page
from instinct_serve.cli.views.checks import show_checks

EXAMPLES = ("verify vllm-qwen3-32b", "verify vllm-qwen3-32b --quick --host me@gpu-box")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser)
    parser.add_argument("--quick", action="store_true", help="only an answer, streaming and a tool call")


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options) as client:
        return client.get(options.name).verify(options.quick)


def show(page: Page, result: Mapping[str, Any]) -> None:
    show_checks(page, result)
