"""Name the cause of a failed launch, or of a saved log."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from instinct_serve import invocation
from instinct_serve.api import Client
from instinct_serve.cli.options import (
    add_host_arguments,
    client_for,
)
from instinct_serve.cli.text import Page
from instinct_serve.diagnosis.logtext import read_lines
from instinct_serve.errors import Refusal
from instinct_serve.user_text import secret_values, without_values

EXAMPLES = ("diagnose vllm-qwen3-32b --host me@gpu-box", "diagnose --log vllm.log", "diagnose --log - --exit-code 137")
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")
_STYLES = {"none": "bold green", "unknown": "bold yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="one of your endpoints")
    parser.add_argument("--log", metavar="FILE|-", help="a saved log, or - for standard input")
    parser.add_argument("--exit-code", type=int, metavar="N", help="with --log: the code that the container ended with")
    add_host_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    if (options.name is None) == (options.log is None):
        raise _usage("Give either an endpoint's name or --log FILE.")
    if options.log is not None:
        return _diagnose_log(options.log, options.exit_code)
    if options.exit_code is not None:
        raise _usage("--exit-code goes with --log; an endpoint's exit code is read from its container.")
    with client_for(options) as client:
        return client.get(options.name).diagnose().to_json()


def _diagnose_log(source: str, exit_code: int | None) -> dict[str, Any]:
    if exit_code is not None and not -64 <= exit_code <= 255:
        raise _usage(f"{exit_code} is not an exit code.")
    if source == "-" and sys.stdin.isatty():
        raise _usage("--log - reads a log that is piped in, and none is.")
    try:
        with open(sys.stdin.fileno() if source == "-" else Path(source).expanduser(), "rb") as stream:
            if stream.peek(8).startswith(_ARCHIVES):
                fix = f"Unpack it first, as in: zcat FILE | {invocation.command('diagnose', '--log', '-')}"
                raise Refusal("usage", "The log is compressed.", fix)
            found = Client.diagnose(read_lines(stream), exit_code).to_json()
            return dict(json.loads(without_values(json.dumps(found), secret_values(os.environ))))
    except OSError as error:
        raise _usage(f"The log {source!r} cannot be read: {error.strerror}.") from error


def _usage(message: str) -> Refusal:
    piped = f"docker logs CONTAINER 2>&1 | {invocation.command('diagnose', '--log', '-')}"
    return Refusal("usage", message, fix=f"Run `{invocation.command('diagnose', 'NAME')}`, or `{piped}`.")


def show(page: Page, result: dict[str, Any]) -> None:
    if "cause" not in result:
        return
    page.line(f"Cause: {result['cause']}", _STYLES.get(result["cause"], "bold red"))
    page.text(result.get("message", ""))
    page.bullets("Evidence", result.get("evidence", ()))
    if result.get("fix"):
        page.line()
        page.labelled("Fix: ", "bold", result["fix"])
    if result.get("report"):
        page.line("\nTo report it, read this over and paste it into an issue of vllm-project/vllm", "bold")
        page.line(result["report"])
