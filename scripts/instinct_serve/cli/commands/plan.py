"""Decide everything and change nothing."""

import argparse
import json
from typing import Any

from instinct_serve import invocation
from instinct_serve.cli.options import (
    add_plan_arguments,
    agreed,
    client_for,
    request_of,
    without,
)
from instinct_serve.cli.output import is_stdout, save_output
from instinct_serve.cli.parser import one_line
from instinct_serve.cli.views.plan import show as show

EXAMPLES = (
    "plan --gpu mi300x",
    "plan deepseek-ai/DeepSeek-R1 --gpu mi355x --gpu-count 8 --explain",
    "plan Qwen/Qwen3-32B --host me@gpu-box --out plan.json -- --kv-cache-dtype fp8",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_arguments(parser, hardware=True)
    parser.add_argument("--out", type=one_line, metavar="FILE", help="save the plan for `up --plan FILE`; - is stdout")
    parser.add_argument("--explain", action="store_true", help="say where each flag and variable comes from")


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options) as client:
        plan = client.plan(request_of(options))
    result = plan.to_dict(options.explain)
    saved = (
        json.dumps({key: result[key] for key in result if key not in ("origins", "already_running")}, indent=2) + "\n"
    )
    launch = without(options.argv, ["--explain"], ["--out", "--gpu", "--gpu-count", "--nodes"])
    if options.out and not is_stdout(options.out):
        result["file"] = save_output(options.out, saved)
        switches = {"--offline": options.offline, "--force": options.force, "--replace": plan.placement.replaces}
        launch = ["--plan", result["file"], *(switch for switch, is_on in switches.items() if is_on)]
    elif options.out and options.as_text:
        result["content"] = saved  # a program's result is the plan already
    if options.gpu is None:
        result["next"] = invocation.command("up", *agreed(launch, options.as_text))
    elif not plan.is_group:
        # Hardware that is not at hand has no launch to agree to yet, and a group would need its hosts' names.
        result["next"] = invocation.command("up", *without(launch, ["--offline"], []))
    return result
