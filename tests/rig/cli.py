"""Run the product's scripts as a user or an agent does: in a process of their own."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]
Changes = Mapping[str, object] | None  # to the environment; a value of None removes the variable
PIPES = {
    "stdin": subprocess.PIPE,
    "stdout": subprocess.PIPE,
    "stderr": subprocess.PIPE,
    "encoding": "utf-8",
    "errors": "replace",
    # No terminal to prompt on, and a group of its own for os.killpg, which is what Ctrl-C does.
    "start_new_session": True,
}
# A shell starts `nohup .ci/run &` with SIGINT ignored, and every script would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Reply(NamedTuple):
    code: int
    json: Any  # None unless stdout is exactly one JSON value
    stdout: str
    stderr: str


def script_argv(name: str, *args: object) -> list[str]:
    """`name` is "detect" or "detect.py"."""
    return [sys.executable, str(CHECKOUT / "scripts" / f"{name.removesuffix('.py')}.py"), *map(str, args)]


def changed(env: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: str(value) for name, value in {**env, **(changes or {})}.items() if value is not None}


def start_script(name: str, *args: object, env: Changes = None, cwd: Path | None = None) -> subprocess.Popen:
    return subprocess.Popen(script_argv(name, *args), env=changed(os.environ, env), cwd=cwd, **PIPES)


def finish(process: subprocess.Popen, stdin: str = "", timeout: float = 300) -> Reply:
    try:
        stdout, stderr = process.communicate(stdin, timeout)
    except subprocess.TimeoutExpired as expired:
        raise AssertionError(f"{process.args} still ran after {timeout} s:\n{expired.stderr}") from None
    finally:
        process.kill()
        process.wait()
    try:
        parsed = json.loads(stdout)
    except ValueError:
        parsed = None
    return Reply(process.returncode, parsed, stdout, stderr)


def run_script(
    name: str, *args: object, env: Changes = None, stdin: str = "", cwd: Path | None = None, timeout: float = 300
) -> Reply:
    return finish(start_script(name, *args, env=env, cwd=cwd), stdin, timeout)
