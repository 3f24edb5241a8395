"""Print a shell's completion script. It holds every command and flag, so a Tab starts no Python."""

import argparse
import importlib
import shlex
import sys
from typing import Any

from instinct_serve.cli.parser import COMMANDS
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.paths import state_home

EXAMPLES = ("completion bash", "completion zsh", "completion fish")
# Not among packages.REQUIREMENTS: only the installed command can be completed, and nothing else may wait for this.
REQUIREMENT = "shtab>=1.13"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", type=str.lower, choices=("bash", "zsh", "fish"), help="whose script to print")
    parser.description = (
        f"{parser.description}\n\nPut one of these into the shell's start-up file, or save the script once:\n"
        '  eval "$(instinct-serve completion bash)"\n'
        '  eval "$(instinct-serve completion zsh)"      # after compinit\n'
        "  instinct-serve completion fish | source"
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    try:
        import shtab
        from shtab import cmd
    except ImportError:
        fix = shlex.join([sys.executable, "-m", "pip", "install", REQUIREMENT])
        raise Refusal("missing_package", "The Python package shtab is missing or too old.", fix) from None
    from instinct_serve.cli.parser import Parser

    endpoints = cmd(f"ls {shlex.quote(str(state_home() / 'launches'))} 2>/dev/null")
    root = argparse.ArgumentParser(prog="instinct-serve")
    root.add_argument("--version", action="version", version="", help="show the version")
    commands = root.add_subparsers()
    for name, command in COMMANDS.items():
        own = Parser(name, ())
        importlib.import_module(f"instinct_serve.cli.commands.{command.module}").add_arguments(own)
        for action in own._actions:
            shown = str(action.metavar)
            if action.dest == "name" and not action.option_strings:
                vars(action)["complete"] = endpoints
            elif action.dest == "gpu":
                action.choices = [product.lower() for product in bundled("gpus")["products"]]
            elif shown.startswith(("FILE", "STACK", "DIR")):
                vars(action)["complete"] = shtab.DIRECTORY if shown == "DIR" else shtab.FILE
        commands.add_parser(name, help=command.summary, parents=[own], add_help=False)
    return {"content": shtab.complete(root, options.shell)}
