"""Check the host, plan, take a yes, launch, wait and prove that the model answers."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from instinct_serve import invocation
from instinct_serve.api import Client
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

if TYPE_CHECKING:
    from instinct_serve import Plan

EXAMPLES = (
    "up",
    "up Qwen/Qwen3-32B --host me@gpu-box --yes",
    "up openai/gpt-oss-120b --gpus 4-7 --expose -- --max-num-seqs 64",
    "up --plan plan.json --yes --timeout 100",
)
_ASKING = {
    "prune": ("removed", "Remove these?"),
    "apply": ("changed", "Apply this?"),
    "install-skill": ("changed", "Replace it?"),
}
_WITH_A_SAVED_PLAN = ("--yes", "-y", "--no-retry", "--offline", "--force", "--replace")
_WITH_A_SAVED_PLAN_AND_A_VALUE = ("--plan", "--timeout", "--host", "--ssh-config", "--ssh-backend")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_arguments(parser, hardware=False)
    parser.add_argument("--plan", metavar="FILE", help="launch a plan saved by `plan --out`")
    add_launch_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    began = time.monotonic()
    if options.plan is not None and (
        extra := without(options.argv, _WITH_A_SAVED_PLAN, _WITH_A_SAVED_PLAN_AND_A_VALUE)
    ):
        message = f"A saved plan is launched as it is, so {extra[0].partition('=')[0]} cannot go with --plan."
        raise Refusal("usage", message, fix="Make a new plan with it.")
    with client_for(options, hosts_elsewhere=options.plan is not None) as client:
        if options.plan is None:
            plan = client.plan(request_of(options))
        else:
            plan = client.load(options.plan, options.replace, options.force, options.offline)
        return launched("up", client, plan, options, began)


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--yes", "-y", action="store_true", help="go ahead without asking")
    add_wait_arguments(parser)


def launched(verb: str, client: Client, plan: "Plan", options: argparse.Namespace, began: float) -> dict[str, Any]:
    plan = client.check(plan)
    if not plan.placement.already_running:
        shown = plan.to_dict() | ({} if verb == "up" else {"differences": list(plan.explanation.differences)})
        confirm(verb, shown, options, lambda: announce(shown, in_full=options.as_text or not options.yes))
    began = began if options.yes else time.monotonic()
    left = None if options.timeout is None else options.timeout - (time.monotonic() - began)
    result = awaited(client.up(plan, not options.no_retry, left), options, began)
    return result if verb == "up" else {"differences": [], **result}


def confirm(verb: str, shown: dict[str, Any], options: argparse.Namespace, draw: Callable[[], None]) -> bool:
    """Raises unless the answer is yes."""
    done, question = _ASKING.get(verb, ("launched", "Launch this?"))
    if not (options.yes or (sys.stdin.isatty() and sys.stderr.isatty())):
        words = agreed(options.argv, options.as_text or verb in ("prune", "install-skill"), yes=True)
        message, fix = f"Nothing was {done}: this needs a yes.", "Check what is shown, then add --yes."
        raise Refusal("confirmation_required", message, fix, **shown, next=invocation.command(verb, *words))
    draw()
    if not options.yes:
        print(f"\n{question} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Refusal("confirmation_required", f"Nothing was {done}.", "Change the flags, or answer y.")
    return True
