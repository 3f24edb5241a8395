"""Check that the host can serve."""

import argparse
from contextlib import closing
from typing import Any

from instinct_serve.cli import invocation
from instinct_serve.cli.host_options import add_host_arguments, host_words, targets
from instinct_serve.cli.parser import positive_float
from instinct_serve.errors import Refusal
from instinct_serve.hosts.autofix import auto_fix
from instinct_serve.hosts.checks import Needs, validate
from instinct_serve.hosts.connect import open_shell
from instinct_serve.hosts.probe import probe
from instinct_serve.models.token import hub_token

EXAMPLES = ("validate", "validate --host me@gpu-box --auto-fix", "validate --hf-cache /data/models --download-gb 640")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--auto-fix", action="store_true", help="make the safe fixes, and say how to undo each")
    parser.add_argument("--image", metavar="REF", help="check the driver and the disk for this image")
    parser.add_argument("--hf-cache", metavar="DIR", help="the model cache on the host, if not the usual one")
    parser.add_argument(
        "--download-gb", type=positive_float, default=0, metavar="N", help="check for room for N GiB of weights"
    )
    add_host_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    target = targets(options)[0]
    needs = Needs((options.image or "").strip() or None, options.download_gb, hub_token() is not None)
    with closing(open_shell(target)) as shell:
        report = validate(probe(shell, target.label, options.hf_cache), needs)
        report, fixes = auto_fix(shell, report) if options.auto_fix else (report, [])
    result = {
        "host": target.label,
        "ready": report.ready,
        "errors": [finding.to_json() for finding in report.errors],
        "warnings": [finding.to_json() for finding in report.warnings],
        "fixes_applied": [fix.to_json() for fix in fixes],
    }
    if not report.ready:
        first = report.errors[0]
        return Refusal(first.code, first.message, first.fix, **result).to_json()
    chosen = (("--image", needs.image), ("--hf-cache", options.hf_cache))
    carried = [f"{flag}={value}" for flag, value in chosen if value]
    return result | {"next": invocation.command("plan", *carried, *host_words(options))}
