"""Make the hosts match a stack file, and touch only what differs."""

import argparse
import time
from typing import Any

from instinct_serve import invocation
from instinct_serve.cli import text
from instinct_serve.cli.commands.up import add_launch_arguments, confirm
from instinct_serve.cli.options import add_host_arguments, agreed, client_for, without
from instinct_serve.cli.views.stack import show as show
from instinct_serve.errors import Refusal

EXAMPLES = ("apply stack.yaml", "apply stack.yaml --dry-run", "apply stack.yaml --yes --timeout 100")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the stack file")
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and change nothing")
    parser.add_argument("--rotate-key", action="store_true", help="give the gateway a new key, or this shell's")
    parser.add_argument("--force", action="store_true", help="try what is expected to fail")
    add_host_arguments(parser, several=True)
    add_launch_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    began = time.monotonic()
    again = invocation.command("apply", *agreed(without(options.argv, ["--yes", "-y", "--rotate-key"], []), True, True))
    with client_for(options, hosts_elsewhere=True) as client:
        plan = client.plan_stack(options.file, options.force, options.offline, options.rotate_key)
        if options.dry_run:
            words = agreed(without(options.argv, ["--dry-run", "--yes", "-y"], []), options.as_text)
            return plan.to_dict() | ({} if plan.changes_nothing else {"next": invocation.command("apply", *words)})
        if not plan.changes_nothing:
            shown = plan.to_dict()
            confirm("apply", shown, options, lambda: show(text.page(stderr=True), shown))
        began = began if options.yes or plan.changes_nothing else time.monotonic()
        left = None if options.timeout is None else max(0, options.timeout - (time.monotonic() - began))
        try:
            status = client.apply(plan, left, not options.no_retry)
        except KeyboardInterrupt:
            message = "Interrupted. What has begun goes on."
            raise Refusal("interrupted", message, fix="Apply the file again to finish.", next=again) from None
    return status.to_dict() | ({"next": again} if status.state == "starting" else {})
