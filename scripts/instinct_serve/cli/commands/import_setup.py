"""Turn a docker line, a Compose file or a batch script into a stack file."""

import argparse
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instinct_serve import invocation
from instinct_serve.api import Client
from instinct_serve.cli.output import is_stdout, save_output
from instinct_serve.cli.parser import one_line
from instinct_serve.cli.text import Page
from instinct_serve.errors import Refusal
from instinct_serve.importing.source import MAX_BYTES

EXAMPLES = ("import serve.sh", "import compose.yaml --out stack.yaml", "import - --set MODEL=Qwen/Qwen3-32B --out -")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE|-", help="a command line, script or Compose file, or - for standard input")
    add("--out", type=one_line, metavar="STACK", help="the stack file to write; - is stdout")
    add("--force", action="store_true", help="replace that file if it exists")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a variable that the input uses")
    add("--gpu", metavar="NAME", help="look for this GPU's known faults (default: MI300X and MI355X)")


def run(options: argparse.Namespace) -> dict[str, Any]:
    if not all(word.partition("=")[0].isidentifier() and "=" in word for word in options.set):
        raise Refusal("usage", "--set needs NAME=VALUE.", "For example: --set MODEL=Qwen/Qwen3-32B")
    file = None if options.file == "-" else Path(os.path.expanduser(options.file))
    content, variables = _content(file), dict(word.split("=", 1) for word in options.set)
    if options.out and not is_stdout(options.out):
        _refuse_overwriting(os.path.expanduser(options.out), file, options.force)
    imported = Client.import_setup(content, file and file.parent, variables, options.gpu, options.offline)
    if options.out is None:
        again = invocation.command(*["import", *options.argv, "--out", "stack.yaml"])
        return imported.to_dict() | ({} if variables else {"next": again})
    if is_stdout(options.out):
        return {**imported.to_dict(), "content": imported.stack_text}
    path = save_output(options.out, imported.stack_text)
    return {"file": path, **imported.to_dict(), "next": invocation.command("apply", path)}


def _content(file: Path | None) -> bytes:
    fix = "Name a file, or pipe the command in and give -."
    if file is None and sys.stdin.isatty():
        print("Paste the command, then press Ctrl-D on a line of its own.", file=sys.stderr)
    try:
        with file.open("rb") if file else sys.stdin.buffer as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        # A whole command line in the file's place may hold a secret.
        name = "The file" if " " in str(file) else str(file)[:200]
        raise Refusal("usage", f"{name} cannot be read: {error.strerror}.", fix) from None


def _refuse_overwriting(out: str, file: Path | None, force: bool) -> None:
    if file and os.path.exists(out) and os.path.samefile(out, file):
        raise Refusal("usage", "--out names the input itself.", "Give --out another file.")
    if os.path.lexists(out) and not force:
        raise Refusal("file_exists", f"{out} exists already.", "Give --out another file, or --force to replace it.")


def show(page: Page, result: Mapping[str, Any]) -> None:
    for service in result["services"]:
        env = [name if value is None else f"{name}={shlex.quote(value)}" for name, value in service["env"].items()]
        rows = {"Model": service["model"], "Image": service["image"], "TP": service["tp"], "Port": service["port"]}
        rows |= {"Mounts": "\n".join(service["mounts"]) or None, "Env": "\n".join(env) or None}
        page.pairs(service["service"], [*rows.items(), ("Args", shlex.join(service["vllm_args"]) or None)])
    notes = (
        f"{one['what']}{''.join(f' [{name}]' for name in one.get('services', ()))}: {one['why']}"
        for one in result["findings"]
    )
    page.bullets("Findings", [*notes], "bold yellow")
    if "file" in result:
        page.line(f"\nWrote {result['file']}")
