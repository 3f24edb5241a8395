"""What the rest of the code may ask of a runtime, and what it hears back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from instinct_serve.hosts.facts import Host
from instinct_serve.planning.container import ContainerSpec
from instinct_serve.planning.plan import Node
from instinct_serve.shell import Result, Shell

# Lines and bytes of a log. A traceback from each of eight workers is still far below the whole.
GLANCE, WHOLE_LOG = (300, 100_000), (50_000, 4_000_000)


@dataclass(frozen=True)
class Job:
    """One rank of one try. Its id names the claim, the job's folder and a label on the container."""

    id: str = ""
    claimed: bool = False
    engine_start: str = ""  # changes when the engine restarts
    download_bytes: int = 0
    container: str = ""  # for a container that no job started: the plan's command, pasted, or an export


@dataclass(frozen=True)
class Preparation:
    """What a job does before its container starts."""

    host: Host  # the claim holds only if no launch has appeared there since, other than those `seen`
    seen: frozenset[str]
    model: str
    revision: str
    files: tuple[str, ...]  # to download
    leaving: tuple[str, ...]  # containers that serve until the new one can start
    idle: tuple[str, ...]  # render nodes that must be idle then
    release_seconds: int  # how long their memory may take to come back
    ports: tuple[int, ...]  # of the host's own network, which must be free then
    has_barrier: bool


@dataclass(frozen=True)
class Claim:
    """Either the place is held, or `newcomers` lists the launches that the host has now."""

    held: bool
    engine_start: str = ""
    newcomers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Observation:
    """One rank at one moment."""

    marks: frozenset[str] = frozenset()  # the job's words: lives, pulling, downloading, waiting, go, stopped
    failed_step: str = ""
    job_output: tuple[str, ...] = ()  # of the failed step, or else of all
    layers: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # bytes pulled, and in all if known
    downloaded_bytes: int = 0
    engine_down: str = ""
    engine_start: str = ""
    container: str = ""
    running: bool = False
    exit_code: int = 0
    oom_killed: bool = False
    started_at: str = ""
    finished_at: str = ""
    compilers: str = ""  # changes while kernels are being built
    gpus_present: bool | None = None
    devices_permitted: bool | None = None
    log: tuple[str, ...] = ()

    @property
    def preparing(self) -> bool:
        return "lives" in self.marks

    @property
    def over(self) -> bool:
        return not (self.preparing or self.running or self.engine_down)

    @property
    def vanished(self) -> bool:
        return self.over and not self.container and not self.marks

    @property
    def output(self) -> tuple[str, ...]:
        return self.log or self.job_output


class Runtime(Protocol):
    """One for each host. Whatever changes something is safe to repeat."""

    @property
    def shell(self) -> Shell: ...

    def start(self, job: Job, spec: ContainerSpec, preparation: Preparation, secrets: Mapping[str, str]) -> Claim:
        """Returns once the place is claimed. The job goes on without us."""

    def observe(self, job: Job, model: str, patience: float = 0, log: tuple[int, int] = GLANCE) -> Observation:
        """While the job prepares, wait up to `patience` seconds for it."""

    def open_barrier(self, job: Job) -> None: ...

    def remove(self, job: Job, name: str, grace: int = 0) -> None:
        """Only what carries our label and this user's name is ever touched."""

    def exec(self, container: str, argv: Sequence[str], stdin: str = "", timeout: float = 60) -> Result: ...

    def variables(self, container: str) -> dict[str, str]: ...

    def search_log(self, container: str, pattern: str) -> list[str]:
        """Matching lines from the start of the log, which is sifted on the host however large it is."""


def runtime_for(node: Node, shell: Shell) -> Runtime:
    from instinct_serve.runtimes.docker.engine import Docker

    return Docker(node, shell)
