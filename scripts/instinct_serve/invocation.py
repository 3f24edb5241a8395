"""Spell a command the way the user runs this tool, so that it works when pasted."""

import shlex
import sys
from pathlib import Path

from instinct_serve.paths import PACKAGE, SKILL


def command(*words: str) -> str:
    """`command("validate", "--auto-fix")` gives a shell line for that command."""
    started_as = Path(sys.argv[0])
    if started_as.name == "instinct-serve":
        return shlex.join([_on_path(started_as), *words])
    serve = started_as.parent / "serve.py"
    is_beside = serve.exists() and (serve.parent / PACKAGE.name).is_dir()
    return shlex.join([_python(), str(serve if is_beside else SKILL / "scripts/serve.py"), *words])


def _python() -> str:
    """The PATH's python3 may be too old, or lack the packages that this one has."""
    import shutil

    ours, found = Path(sys.executable), Path(shutil.which("python3") or "/")
    return "python3" if found.parent == ours.parent and found.resolve() == ours.resolve() else str(ours)


def _on_path(program: Path) -> str:
    import shutil

    return program.name if shutil.which(program.name) == str(program) else str(program)
