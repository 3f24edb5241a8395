"""Remove what this tool fetched or made for the user, and nothing uses."""

import argparse
from collections.abc import Mapping
from typing import Any

from instinct_serve.cli import text
from instinct_serve.cli.commands.up import confirm
from instinct_serve.cli.options import (
    add_host_arguments,
    client_for,
)
from instinct_serve.cli.text import Page

EXAMPLES = ("prune", "prune --host me@gpu-box --yes")
_TITLES = {"removed": "Removed", "unused": "Not in use", "in_use": "In use, and kept"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--yes", "-y", action="store_true", help="remove without asking")
    add_host_arguments(parser, several=True)


def run(options: argparse.Namespace) -> dict[str, Any]:
    def agrees(listed: dict[str, Any]) -> bool:
        return options.yes or confirm("prune", listed, options, lambda: show(text.page(stderr=True), listed))

    with client_for(options) as client:
        return client.prune(agrees)


def show(page: Page, result: Mapping[str, Any]) -> None:
    for key, title in _TITLES.items():
        if result[key]:
            page.line(f"\n{title}", "bold")
            rows = [(e["name"], e["kind"], e["size_gb"], e["last_used"][:10], e.get("used_by")) for e in result[key]]
            page.table(("Name", "Kind", "GiB", "Last used", "Used by"), rows)
    if not (result["removed"] or result["unused"]):
        page.line("There is nothing to remove.")
    page.bullets("Warnings", result["warnings"], "bold yellow")
