"""Run a coding agent against an endpoint, or print a client's settings."""

import argparse
import os
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from instinct_serve.cli.options import add_name_arguments, client_for
from instinct_serve.cli.text import Page
from instinct_serve.clients.catalog import kind_of, kinds
from instinct_serve.errors import Refusal

EXAMPLES = (
    "connect vllm-qwen3-32b claude",
    "connect vllm-qwen3-32b codex -- exec 'Explain this repository'",
    "connect vllm-qwen3-32b openai --print",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser)
    run, printed = (", ".join(one.name for one in kinds().values() if bool(one.install) is it) for it in (True, False))
    parser.add_argument("client", metavar="CLIENT", help=f"{run}; printed only: {printed}. Its arguments follow `--`")
    parser.add_argument("--print", action="store_true", help="show the variables, files and command, and run nothing")
    parser.set_defaults(vllm_args=[])


def run(options: argparse.Namespace) -> dict[str, Any]:
    kind = kind_of(options.client)
    # A program's stdout holds only its one JSON object.
    stdout = None if options.as_text else sys.stderr
    with client_for(options) as client:
        result = client.connect(options.name, kind.name, options.vllm_args, options.print, stdout)
    if (code := result.get("client_exit_code")) and not options.as_text:
        result |= Refusal("client_failed", f"{kind.title} exited with {code}.", "Its output is on stderr.").to_json()
    return result


def show(page: Page, result: Mapping[str, Any]) -> None:
    """Settings are a script for a POSIX shell. After a run, stdout is the client's alone."""
    if "command" not in result:
        return
    for warning in result["warnings"]:
        page.line(f"# Warning: {warning}", "yellow")
    if "tunnel" in result:
        page.line(f"# Keep this running in another terminal:\n#   {result['tunnel']}", "bold")
    for folder in dict.fromkeys(map(os.path.dirname, result["files"])):
        page.line(shlex.join(["mkdir", "-p", "-m", "700", folder]))
    for path, text in result["files"].items():
        # printf is built into the shell, so no process list shows a key.
        page.line(f"(umask 077; printf %s {shlex.quote(text)} >{shlex.quote(path)})")
    for name, value in result["env"].items():
        page.line(f"export {name}={shlex.quote(value)}")
    page.line(result["command"])
