"""Check the host, plan, take a yes, launch, wait and prove that the model answers."""

import argparse
import sys
import time
from typing import Any

from instinct_serve import invocation
from instinct_serve.cli.commands.wait import add_wait_arguments, awaited
from instinct_serve.cli.commands.wait import show as show
from instinct_serve.cli.options import (
    add_plan_arguments,
    agreed,
    client_for,
    request_of,
    without,
)
from instinct_serve.cli.views.plan import announce
from instinct_serve.errors import Refusal

EXAMPLES = (
    "up",
    "up Qwen/Qwen3-32B --host me@gpu-box --yes",
    "up openai/gpt-oss-120b --gpus 4-7 --expose -- --max-num-seqs 64",
    "up --plan plan.json --yes --timeout 100",
)
_WITH_A_SAVED_PLAN = ("--yes", "-y", "--no-retry", "--offline", "--force", "--replace")
_WITH_A_SAVED_PLAN_AND_A_VALUE = ("--plan", "--timeout", "--host", "--ssh-config", "--ssh-backend")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_arguments(parser, hardware=False)
    parser.add_argument("--plan", metavar="FILE", help="launch a plan saved by `plan --out`")
    parser.add_argument("--yes", "-y", action="store_true", help="launch without asking")
    add_wait_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    began = time.monotonic()
    if options.plan is not None and (
        extra := without(options.argv, _WITH_A_SAVED_PLAN, _WITH_A_SAVED_PLAN_AND_A_VALUE)
    ):
        message = f"A saved plan is launched as it is, so {extra[0].partition('=')[0]} cannot go with --plan."
        raise Refusal("usage", message, fix="Make a new plan with it.")
    with client_for(options) as client:
        if options.plan is None:
            plan = client.check(client.plan(request_of(options)))
        else:
            plan = client.check(client.load(options.plan, options.replace, options.force, options.offline))
        if not plan.placement.already_running:
            confirm("up", plan.to_dict(), options)
        return awaited(client.up(plan, not options.no_retry), options, began if options.yes else time.monotonic())


def confirm(verb: str, shown: dict[str, Any], options: argparse.Namespace) -> None:
    if not (options.yes or (sys.stdin.isatty() and sys.stderr.isatty())):
        again = invocation.command(verb, *agreed(options.argv, options.as_text, yes=True))
        message = "Nothing was launched: this plan needs a yes."
        raise Refusal("confirmation_required", message, "Check the plan, then add --yes.", **shown, next=again)
    announce(shown, in_full=options.as_text or not options.yes)
    if not options.yes:
        print("\nLaunch this? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Refusal("confirmation_required", "Nothing was launched.", "Change the flags, or answer y.")
