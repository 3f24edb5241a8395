"""What the readers find: containers, vLLM's command lines, and things to tell the user."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled

Words = tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    what: str
    why: str


@dataclass(frozen=True)
class Bind:
    source: str
    target: str
    writable: bool = True
    is_volume: bool = False  # `source` is then a name, not a path


@dataclass(frozen=True)
class Published:
    address: str
    outer: str  # empty where the engine picks one
    inner: str


@dataclass(frozen=True)
class Container:
    image: str
    name: str = ""
    entrypoint: Words | None = None
    command: Words = ()
    env: Mapping[str, str] = field(default_factory=dict)
    binds: tuple[Bind, ...] = ()
    ports: tuple[Published, ...] = ()
    options: tuple[tuple[str, str], ...] = ()  # all the others
    shares_host: bool = False  # its network and its user's folders, as under Apptainer
    engine: str = ""
    sudo: bool = False

    def option(self, *names: str) -> str | None:
        return next((value for name, value in reversed(self.options) if name in names), None)

    @property
    def on_host_network(self) -> bool:
        return self.shares_host or self.option("--network", "--net") == "host"


@dataclass(frozen=True)
class Invocation:
    """One start of vLLM's server."""

    words: Words  # after `vllm serve`
    env: Mapping[str, str]
    folder: str
    container: Container | None
    job: Mapping[str, str] | None  # Slurm's options, if it runs in a job
    place: str = field(default="", compare=False)
    files: Mapping[str, str] = field(default_factory=dict, compare=False)  # those that the script wrote
    notes: tuple[Finding, ...] = field(default=(), compare=False)


def refusal(message: str, fix: str) -> Refusal:
    """`message` may name variables, flags and lines, and never a value: it could be a secret."""
    return Refusal("cannot_import", message, fix)


def listed(name: str) -> list[str]:
    return str(bundled("importing")[name]).split()


def is_variable(kind: str, name: str) -> bool:
    return re.search(bundled("importing")["variables"][kind], name) is not None


def is_flag(kind: str, flag: str) -> bool:
    return re.search(bundled("importing")["flags"][kind], flag) is not None


def located(path: str, folder: str) -> str:
    """`path` as seen from `folder`. A result that is still relative starts with a dot."""
    whole = path if re.match(r"[/~\ue000]", path) else posixpath.join(folder, path)
    whole = posixpath.normpath(whole)
    return whole if re.match(r"[/~\ue000]|\.\.?(/|$)", whole) else f"./{whole}"


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def bind_of(path: str, container: Container | None) -> Bind | None:
    """The innermost mount that holds a path of the container."""
    holding = [bind for bind in (container.binds if container else ()) if is_within(path, bind.target)]
    return max(holding, key=lambda bind: len(bind.target), default=None)


def on_host(path: str, container: Container | None) -> str | None:
    """None for a path in the image or in a named volume."""
    if bind := bind_of(path, container):
        return None if bind.is_volume else located(path[len(bind.target) :].lstrip("/"), bind.source)
    return path if container is None or container.shares_host else None
