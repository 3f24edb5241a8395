"""The way in: run a client against an endpoint, or say how to."""

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from instinct_serve.clients import claude_settings
from instinct_serve.clients.access import Access
from instinct_serve.clients.catalog import Kind, check_task, kind_of, warnings_for
from instinct_serve.clients.child import run_child
from instinct_serve.clients.decide import decide
from instinct_serve.clients.setup import Surroundings
from instinct_serve.errors import Refusal
from instinct_serve.files import write_whole
from instinct_serve.hosts.tunnel import Tunnel
from instinct_serve.paths import state_home
from instinct_serve.progress import report


def connect(
    access: Access, client: str, args: Sequence[str] = (), print_only: bool = False, stdout: IO[Any] | None = None
) -> dict[str, Any]:
    """Run `client` until it ends, and give `client_exit_code`. Its output goes to `stdout`, by default ours.

    With `print_only`, and for a client that is never run, change nothing and give `env`, `command` and `files`.
    """
    kind = kind_of(client)
    check_task(kind, access)
    if args and not kind.install:
        raise Refusal("usage", f"{kind.name} is not run, so it takes no arguments.", "Leave out what follows `--`.")
    around, warnings = _surroundings(kind, access), warnings_for(kind, access)
    result = {"name": access.name, "client": kind.name, "served_model_name": access.model, "warnings": warnings}
    if print_only or not kind.install:
        return result | _printed(kind, access, around, args)
    if not shutil.which(kind.name):
        raise Refusal("client_not_found", f"There is no {kind.name} on the PATH.", f"Install it: {kind.install}")
    for warning in warnings:
        report(f"Warning: {warning}")
    return result | {"client_exit_code": _run(kind, access, around, args, stdout)}


def _surroundings(kind: Kind, access: Access) -> Surroundings:
    home = state_home() / "clients" / kind.name
    around = Surroundings(home / "profile", home / "endpoints" / access.name, dict(os.environ))
    if kind.name != "claude":
        return around
    claude_settings.refuse_managed_route(kind)
    return replace(around, limits=claude_settings.limits(os.environ, Path.cwd()))


def _printed(kind: Kind, access: Access, around: Surroundings, args: Sequence[str]) -> dict[str, Any]:
    tunnel = {}
    if (route := access.route) and not access.exposed:
        port = urlsplit(access.base_url).port or route.port
        access = replace(access, base_url=_local_url(port))
        # If something else has the port, the client's prompts would go to that.
        forward = ["-o", "ExitOnForwardFailure=yes", "-L", f"127.0.0.1:{port}:{route.address}"]
        tunnel = {"tunnel": shlex.join(["ssh", "-N", *forward, *route.target.ssh_words()])}
    setup = decide(kind, access, around, args)
    without = ["env", *(word for name in setup.unset for word in ("-u", name))] if setup.unset else []
    command = shlex.join([*without, *setup.command])
    return {"base_url": access.base_url, **tunnel, "env": setup.env, "files": setup.files, "command": command}


def _run(kind: Kind, access: Access, around: Surroundings, args: Sequence[str], stdout: IO[Any] | None) -> int:
    with contextlib.ExitStack() as cleanup:
        if tunnel := _tunnel(access):
            cleanup.callback(tunnel.close)
            access = replace(access, base_url=_local_url(tunnel.port))
        try:
            Path(around.profile).mkdir(0o700, parents=True, exist_ok=True)
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="instinct-")))
            setup = decide(kind, access, replace(around, folder=folder), args)
            for path, text in setup.files.items():
                write_whole(Path(path), text, 0o600)
            inherited = {name: value for name, value in around.environ.items() if name not in setup.unset}
            return run_child(setup.command, {**inherited, **setup.env}, stdout)
        except OSError as error:
            message = f"{kind.title} cannot be started: {error}."
            fix = f"Check that `{kind.name} --version` runs, and that {state_home()} can be written."
            raise Refusal("client_failed", message, fix) from None


def _tunnel(access: Access) -> Tunnel | None:
    """Also to an exposed port: it speaks plain HTTP, and may lie behind a jump host."""
    try:
        return Tunnel(access.route) if access.route else None
    except Refusal as refusal:
        if not (access.exposed and refusal.code == "tunnel_failed"):
            raise
        report(f"Warning: {refusal.message} Using {access.base_url}, which is not encrypted.")
        return None


def _local_url(port: int) -> str:
    return f"http://127.0.0.1:{port}/v1"
