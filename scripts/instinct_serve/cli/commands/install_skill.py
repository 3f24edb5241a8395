"""Copy the skill to where an agent finds it."""

import argparse
from collections.abc import Mapping
from typing import Any

from instinct_serve import __version__
from instinct_serve.api import Client
from instinct_serve.cli import text
from instinct_serve.cli.commands.up import confirm
from instinct_serve.cli.parser import one_line
from instinct_serve.cli.text import Page
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.installing import skills_folder

EXAMPLES = ("install-skill", "install-skill --agent codex", "install-skill --project", "install-skill ~/my-skills")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=one_line, metavar="DIR", help="a skills folder (default: the agent's own)")
    add("--agent", type=str.lower, choices=list(bundled("agents")["agents"]), help="default: claude")
    add("--project", action="store_true", help="only for the project in the current folder")
    add("--yes", "-y", action="store_true", help="replace another skill of the same name; a copy of it is kept")


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.folder and (options.agent or options.project):
        raise Refusal("usage", "DIR names a folder, and --agent or --project names another.", "Give only one of them.")
    replaced: dict[str, str] = {}

    def ask(shown: dict[str, str]) -> bool:
        replaced.update(shown)
        return confirm("install-skill", shown, options, lambda: show(text.page(stderr=True), shown))

    folder = options.folder or skills_folder(options.agent or "claude", options.project)
    return {"path": str(Client.install_skill(folder, ask)), "version": __version__, **replaced}


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "path" in result:
        page.text(f"The skill is in {result['path']}.")
    elif "replaces" in result:
        page.text(f"{result['replaces']} is another skill of the same name.")
    if "kept_in" in result:
        page.text(f"The other one {'is' if 'path' in result else 'would be'} kept in {result['kept_in']}.")
