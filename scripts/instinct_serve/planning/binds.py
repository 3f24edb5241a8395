"""A file or folder of the host that the container can reach."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.models.names import is_folder

_LONGEST = 1024


@dataclass(frozen=True)
class Bind:
    source: str
    target: str  # empty until the host has told what a relative source means
    writable: bool = False
    named: bool = False  # by --mount; any other was found in vLLM's arguments
    kind: str = field(default="", compare=False)  # file or folder, where it was seen

    def __str__(self) -> str:
        """As --mount takes it."""
        target = [self.target] * (self.target not in ("", self.source))
        return ":".join([self.source, *target, *["rw"] * self.writable])


def read_bind(text: str) -> Bind:
    """HOST[:CONTAINER][:rw]."""
    source, *rest = text.strip().split(":")
    mode = rest.pop() if rest and rest[-1].lower() in ("ro", "rw") else "ro"
    if not source or len(rest) > 1 or (rest and not rest[0].startswith("/")):
        message = f"--mount takes HOST[:CONTAINER][:rw], where CONTAINER is a full path; not {text[:120]!r}."
        raise Refusal("usage", message, fix="For example: --mount /data/images or --mount ./out:/out:rw")
    check_path(text)
    target = rest[0] if rest else source if source.startswith("/") else ""
    target = target and "/" + posixpath.normpath(target).lstrip("/")
    check_target(target)
    return Bind(source.rstrip("/") or "/" if is_folder(source) else f"./{source}", target, mode.lower() == "rw", True)


def check_path(text: str) -> None:
    if len(text) > _LONGEST or re.search(r"[\t\r\n]", text):
        message = f"The path {text[:80]!r} holds a tab or a line break, or is longer than {_LONGEST} characters."
        raise Refusal("usage", message, fix="Correct it, or rename the file.")


def check_target(target: str) -> None:
    if target in bundled("paths")["container_folders"]:
        fix = "Use --hf-cache DIR." if "huggingface" in target else "Give it another place: --mount HOST:/mnt/NAME"
        raise Refusal("usage", f"A mount at {target} would hide what the container needs there.", fix)


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def covering(binds: Iterable[Bind], path: str) -> Bind | None:
    """The innermost of those through which the container sees this path."""
    around = (bind for bind in binds if bind.target and is_within(posixpath.normpath(path), bind.target))
    return max(around, key=lambda bind: len(bind.target), default=None)


def on_the_host(binds: Iterable[Bind], path: str) -> str:
    """Where a path of the container lies on the host."""
    bind = covering((bind for bind in binds if bind.named), path)
    return bind.source + posixpath.normpath(path).removeprefix(bind.target) if bind else path
