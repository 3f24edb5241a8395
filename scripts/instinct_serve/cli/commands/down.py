"""Stop a stack's gateway and services."""

import argparse
from collections.abc import Mapping
from typing import Any

from instinct_serve.cli.options import add_host_arguments, client_for
from instinct_serve.cli.text import Page

EXAMPLES = ("down stack.yaml",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the stack file")
    parser.add_argument("--yes", "-y", action="store_true", help="accepted, though like `stop` it does not ask")
    add_host_arguments(parser, several=True)


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options, hosts_elsewhere=True) as client:
        return client.down(options.file)


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "services" in result:
        names = ", ".join([*["the gateway"] * bool(result["gateway"]), *(one["name"] for one in result["services"])])
        page.text(f"Stopped {names}." if names else f"Nothing of {result['name']} was running.")
        own = [f"{one['name']}: {warning}" for one in result["services"] for warning in one["warnings"]]
        page.bullets("Warnings", [*result["warnings"], *own], "bold yellow")
