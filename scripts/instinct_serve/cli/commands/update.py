"""Change what is named in an endpoint, and keep the rest."""

import argparse
import time
from typing import Any

from instinct_serve.cli.commands.up import add_launch_arguments, launched
from instinct_serve.cli.commands.wait import show as show
from instinct_serve.cli.options import (
    add_plan_arguments,
    client_for,
    request_of,
)
from instinct_serve.cli.parser import one_line

EXAMPLES = (
    "update chat --max-model-len 8192",
    "update chat Qwen/Qwen3-32B-FP8 --yes",
    "update chat --unset --enforce-eager -- --max-num-seqs 64",
    "update chat --rotate-key",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("endpoint", metavar="NAME", help="the name that `up` printed")
    add_plan_arguments(parser, hardware=False, default_model="the one that it serves")
    add("--unset", action="append", type=one_line, default=[], metavar="FLAG_OR_VARIABLE", help="take a setting away")
    add("--rotate-key", action="store_true", help="give it a new key: this shell's VLLM_API_KEY, or a generated one")
    add_launch_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    began = time.monotonic()
    with client_for(options) as client:
        plan = client.plan_update(options.endpoint, request_of(options), options.unset, options.rotate_key)
        return launched("update", client, plan, options, began)
