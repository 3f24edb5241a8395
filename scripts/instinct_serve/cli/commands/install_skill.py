"""Copy the skill to where an agent finds it."""

import argparse
from collections.abc import Mapping
from typing import Any

from instinct_serve import __version__
from instinct_serve.api import Client
from instinct_serve.cli.parser import one_line
from instinct_serve.cli.text import Page

EXAMPLES = ("install-skill", "install-skill .claude/skills")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = "~/.claude/skills"
    parser.add_argument("folder", nargs="?", type=one_line, default=usual, metavar="DIR", help=f"default: {usual}")


def run(options: argparse.Namespace) -> dict[str, Any]:
    return {"path": str(Client.install_skill(options.folder)), "version": __version__}


def show(page: Page, result: Mapping[str, Any]) -> None:
    page.line(f"The skill is in {result['path']}.")
