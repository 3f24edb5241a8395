"""What the rest of the code may ask of a runtime, and what it hears back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from instinct_serve.diagnosis.causes import Diagnosis
from instinct_serve.hardware import Hardware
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
    slurm_id: str = ""
    node: str = ""  # that Slurm gave it
    hands_on: bool = False  # as it is removed: another try follows, which may have its place in Slurm


@dataclass(frozen=True)
class Link:
    """Where the jobs of a group meet, to take a change or roll it back together."""

    address: str
    port: int
    token: str
    workers: int  # that the first rank waits for; 0 for a worker


@dataclass(frozen=True)
class Download:
    model: str
    revision: str
    files: tuple[str, ...]  # none where the host has them, or they are unknown


@dataclass(frozen=True)
class Preparation:
    """What a job does before its container starts."""

    host: Host  # the claim holds only if no launch has appeared there since, other than those `seen`
    seen: frozenset[str]
    model: str
    revision: str
    files: tuple[str, ...]  # to download
    leaving: Mapping[str, str]  # containers that serve until the new one can start, and where each answers inside
    idle: tuple[str, ...]  # render nodes that must be idle then
    release_seconds: int  # how long their memory may take to come back
    ports: tuple[int, ...]  # of the host's own network, which must be free then
    has_barrier: bool
    address: str = ""  # where the new server answers inside its container; empty for a rank with no API
    restart: str = "no"  # the policy, once it has answered
    link: Link | None = None
    also_held: Mapping[str, str] = field(default_factory=dict)  # labels for what the replaced ones may need back
    preflight: tuple[str, ...] = ()  # what to ask of the image beforehand: `config`, and `kernel` on free GPUs
    others_bytes: int = 0  # beside a slice, what may be in use on a GPU that counts as idle
    companions: tuple[Download, ...] = ()  # a draft model and adapters from the Hub
    hardware: Hardware | None = None  # to check, where it could not be seen beforehand
    starts: bool = True  # false for a job that only fetches

    @property
    def downloads(self) -> tuple[Download, ...]:
        return tuple(one for one in (Download(self.model, self.revision, self.files), *self.companions) if one.files)


@dataclass(frozen=True)
class Claim:
    """Either the place is held, or `newcomers` lists the launches that the host has now."""

    held: bool | None  # None while the engine keeps the job waiting
    engine_start: str = ""
    newcomers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Allocation:
    """What a scheduler has given a launch so far."""

    job_id: str = ""
    node: str = ""
    address: str = ""
    port: int = 0
    time_left_s: int | None = None
    reason: str = ""  # why it waits
    expected_start: str = ""


@dataclass(frozen=True)
class Observation:
    """One rank at one moment."""

    marks: frozenset[str] = frozenset()  # the job's words, such as lives, preparing, pulling or restored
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
    uptime: float = 0
    restarts: int = 0
    restarting: bool = False  # between two starts
    restart_policy: str = "no"
    compilers: str = ""  # changes while kernels are being built
    gpus_present: bool | None = None
    devices_permitted: bool | None = None
    log: tuple[str, ...] = ()
    allocation: Allocation = Allocation()
    ending: Diagnosis | None = None  # where the runtime knows better than the log why it is over

    @property
    def preparing(self) -> bool:
        return "preparing" in self.marks

    @property
    def on_trial(self) -> bool:
        """Its job has yet to commit it, or has died before it could."""
        return "started" in self.marks

    @property
    def over(self) -> bool:
        """A container that a change has parked may yet come back."""
        is_rolled_back = {"restoring", "restored"} & self.marks
        is_there = self.preparing or self.running or "parked" in self.marks
        return not self.engine_down and bool(is_rolled_back or not is_there)

    @property
    def vanished(self) -> bool:
        return self.over and not self.container and not self.marks

    @property
    def output(self) -> tuple[str, ...]:
        return self.log or self.job_output


@dataclass(frozen=True)
class Described:
    """A container's own settings, for one of which there is no record."""

    image: str
    command: tuple[str, ...]
    env: Mapping[str, str]  # beyond the image's, and with the values of secrets
    mounts: Mapping[str, str]
    labels: Mapping[str, str]
    restart_policy: str
    manager: str = ""  # another tool that made it


@dataclass(frozen=True)
class Fetched:
    """Something that a job of this user brought onto the host."""

    kind: str  # model, image or volume
    name: str
    size_bytes: int | None
    used_at: float
    used_by: str = ""


class Runtime(Protocol):
    """One for each host. Whatever changes something is safe to repeat."""

    @property
    def shell(self) -> Shell: ...

    def start(self, job: Job, spec: ContainerSpec, preparation: Preparation, secrets: Mapping[str, str]) -> Claim:
        """Returns once the place is claimed. The job goes on without us."""

    def observe(
        self, job: Job, model: str, patience: float = 0, log: tuple[int, int] = GLANCE, lease: float = 0
    ) -> Observation:
        """While the job prepares, wait up to `patience` seconds. For `lease` seconds it leaves the verdict to us."""

    def accept(self, job: Job, restart: str) -> bool:
        """Give the container its restart policy and let go of what it replaces. False if it is too late."""

    def open_barrier(self, job: Job) -> None: ...

    def remove(self, job: Job, name: str, gently: bool = False, drain: str = "") -> None:
        """Touches only what is this user's, and brings back what the job has put aside. `drain` is an address."""

    def exec(self, container: str, argv: Sequence[str], stdin: str = "", timeout: float = 60) -> Result: ...

    def variables(self, container: str) -> dict[str, str]: ...

    def describe(self, container: str) -> Described: ...

    def log_before(self, container: str, started_at: str) -> list[str]:
        """The end of the log of its earlier starts."""

    def log_since(self, container: str, cursor: str, tail: int) -> tuple[list[str], str] | None:
        """New lines, and the cursor after them. None once the container is gone."""

    def fetched(self) -> list[Fetched]: ...

    def discard(self, item: Fetched) -> str | None:
        """Returns why not."""

    def search_log(self, container: str, pattern: str) -> list[str]:
        """Matching lines from the start of the log, which is sifted on the host however large it is."""


def runtime_for(node: Node, shell: Shell, deadline: float = math.inf) -> Runtime:
    """Nothing waits for the engine beyond `deadline`, a time of the monotonic clock."""
    if node.engine.kind == "slurm":
        from instinct_serve.runtimes.slurm.engine import Slurm

        return Slurm(node, shell, deadline)
    if node.engine.kind == "process":
        from instinct_serve.runtimes.process.engine import Process

        return Process(node, shell, deadline)
    from instinct_serve.runtimes.docker.engine import Docker

    return Docker(node, shell, deadline)
