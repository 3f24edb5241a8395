"""Check that the host can serve."""

import argparse
from typing import Any

from instinct_serve import invocation
from instinct_serve.cli.options import (
    add_host_arguments,
    client_for,
)
from instinct_serve.cli.parser import positive_float
from instinct_serve.cli.text import Page
from instinct_serve.hosts.target import host_flags

EXAMPLES = ("validate", "validate --host me@gpu-box --auto-fix", "validate --hf-cache /data/models --download-gb 640")
_SECTIONS = (("errors", "Errors", "bold red"), ("warnings", "Warnings", "yellow"), ("fixes_applied", "Fixed", "green"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--auto-fix", action="store_true", help="make the safe fixes, and say how to undo each")
    parser.add_argument("--image", metavar="REF", help="check the driver and the disk for this image")
    parser.add_argument("--hf-cache", metavar="DIR", help="the model cache on the host, if not the usual one")
    parser.add_argument(
        "--download-gb", type=positive_float, default=0, metavar="N", help="check for room for N GiB of weights"
    )
    add_host_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    image = (options.image or "").strip() or None
    with client_for(options) as client:
        result = client.validate(image, options.hf_cache, options.download_gb, options.auto_fix)
    carried = [f"{flag}={value}" for flag, value in (("--image", image), ("--hf-cache", options.hf_cache)) if value]
    return result | {"next": invocation.command("plan", *carried, *host_flags(client.targets), *client.access.flags())}


def show(page: Page, result: dict[str, Any]) -> None:
    if "ready" not in result:
        return
    verdict, style = ("Ready", "bold green") if result["ready"] else ("Not ready", "bold red")
    page.line(f"{verdict} to serve on {result['host']}.", style)
    for key, title, style in _SECTIONS:
        page.bullets(
            title, [f"{entry['check']}: {entry['message']}\n    {entry['fix']}" for entry in result[key]], style
        )
