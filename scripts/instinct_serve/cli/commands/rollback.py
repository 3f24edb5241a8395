"""Return an endpoint to its settings before the last change that worked."""

import argparse
import time
from typing import Any

from instinct_serve.cli.commands.up import add_launch_arguments, launched
from instinct_serve.cli.commands.wait import show as show
from instinct_serve.cli.options import (
    add_name_arguments,
    client_for,
)

EXAMPLES = ("rollback chat", "rollback chat --host me@gpu-box --yes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser)
    add_launch_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    began = time.monotonic()
    with client_for(options) as client:
        return launched("rollback", client, client.plan_rollback(options.name), options, began)
