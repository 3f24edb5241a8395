"""Read the bundled data, and write files that are whole or absent."""

import contextlib
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from instinct_serve.paths import DATA, PACKAGE


@functools.cache
def bundled(name: str) -> Any:
    """The content of data/NAME.json. Callers must not change it."""
    return json.loads((DATA / f"{name}.json").read_text(encoding="utf-8"))


def source(*names: str) -> str:
    """The text of the package's files that run elsewhere: on a host, or in a container."""
    return "\n".join((PACKAGE / name).read_text(encoding="utf-8") for name in names)


def joined_source(*names: str) -> str:
    """Modules as one program, each after those that it imports."""
    return re.sub(r"(?m)^from instinct_serve\S* import (\([^)]*\)|.*)$", "", source(*names))


def write_whole(path: Path, text: str, mode: int = 0o644) -> None:
    """Replace `path` in one step, so that a kill or a full disk leaves the old content. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
