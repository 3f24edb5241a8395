"""What one look at a host found."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from instinct_serve.hardware import Hardware
from instinct_serve.hosts.findings import Finding
from instinct_serve.hosts.partitions import NodeKind
from instinct_serve.versions import parse_version

RUNTIMES = ("docker", "podman", "process", "slurm")
ENGINES = RUNTIMES[:2]


@dataclass(frozen=True)
class Access:
    """How to run things on a host. With no runtime it is Docker, or else Podman."""

    runtime: str | None = None
    sudo: bool = False
    vllm: str | None = None  # the program of a plain process

    def over(self, other: "Access") -> "Access":
        return Access(self.runtime or other.runtime, self.sudo or other.sudo, self.vllm or other.vllm)

    def flags(self) -> list[str]:
        return [*(["--runtime", self.runtime] if self.runtime else []), *["--sudo"] * self.sudo]


@dataclass(frozen=True)
class Gpu:
    """One Instinct device or compute partition."""

    index: int  # as amd-smi shows it: PCI order
    hardware: Hardware
    free_gb: float | None = None
    busy: bool = False  # a process holds memory on it
    allowed: bool = True  # false when a scheduler's *_VISIBLE_DEVICES leaves it out, or only other render nodes open
    render_node: str | None = None  # /dev/dri/renderD128
    hip_index: int | None = None
    pci_address: str | None = None
    partition: str | None = None  # SPX, CPX, ...
    virtual: bool = False  # a virtual function, seen from a guest
    process_index: int | None = None  # HIP's number in a process of this session, after ROCR's filter


@dataclass(frozen=True)
class Engine:
    """What runs containers there. Only `runtimes` reads more into `command` and `kind` than a name."""

    command: str = "docker"  # what to run
    kind: str = "docker"  # what answers: one of RUNTIMES
    state: str = "running"  # running, absent, stopped or forbidden
    version: str = ""
    rootless: bool = False
    detail: str = ""  # the engine's own words when it is not running
    runtime: str = ""  # runc, crun, ...
    findings: tuple[Finding, ...] = ()
    sudo: bool = False


@dataclass(frozen=True)
class Installed:
    """The host's own vLLM."""

    path: str
    python: str
    version: str
    build: str  # rocm, cuda, cpu or unknown (empty)
    kept_by: str = ""  # units: a systemd user unit can; systemd: only with lingering; scheduled: it is in a job

    @property
    def release(self) -> bool:
        return _is_release(self.version)

    @property
    def image(self) -> str:
        return installed_image(self.version)


def installed_image(version: str) -> str:
    """What stands where a plan names its image."""
    tag = re.sub(r"[^A-Za-z0-9.]", "_", version)[:100]
    return f"installed:vllm-{tag}" if _is_release(version) else "installed:unknown"


def _is_release(version: str) -> bool:
    """A build from a checkout without tags calls itself 0.1.devN."""
    return (parse_version(version) or (0, 0, 0)) >= (0, 2, 0)


@dataclass(frozen=True)
class Container:
    """A container of any owner, running or not."""

    id: str
    name: str
    running: bool
    labels: Mapping[str, str] = field(default_factory=dict)
    ports: tuple[int, ...] = ()  # published on the host
    status: str = ""  # the engine's word: created, running, exited, ...
    render_nodes: tuple[str, ...] = ()  # of a running container that is not ours and was given only some GPUs
    mounts: Mapping[str, str] = field(default_factory=dict)  # each target's source
    created_at: float = 0


@dataclass(frozen=True)
class Interface:
    name: str
    address: str  # IPv4
    prefix_length: int


@dataclass(frozen=True)
class Disk:
    """The filesystem that holds `path`, or will."""

    path: str
    free_gb: float
    filesystem: str  # equal for paths that share their free space


@dataclass(frozen=True)
class DeviceFile:
    """/dev/kfd or a render node."""

    path: str
    group_id: int
    group: str  # its name; its number where it has none
    usable: bool  # this user may read and write it
    open_to_all: bool = False


@dataclass(frozen=True)
class Driver:
    loaded: bool = True
    version: str | None = None  # of the amdgpu module; the kernel's own module has none
    kfd_gpu_nodes: int | None = None  # None where there is no KFD tree to read
    denied: bool = False  # amd-smi or the KFD tree refused this user
    smi_state: str = "working"  # working, absent or failed
    smi_detail: str = ""
    other_gpus: tuple[str, ...] = ()  # AMD GPUs that are not Instinct
    on_pci_bus: tuple[str, ...] = ()  # Instinct products that are plugged in, driver or not


@dataclass(frozen=True)
class Host:
    label: str  # for messages: the --host value, or "this machine"
    user: str
    home: str
    gpus: tuple[Gpu, ...] = ()
    rocm_version: str | None = None
    engine: Engine = field(default_factory=Engine)
    images: tuple[str, ...] = ()  # repository:tag and repository@digest, by their short names
    image_builds: Mapping[str, frozenset[str]] = field(default_factory=dict)  # the short hashes of each repository:tag
    containers: tuple[Container, ...] = ()
    # Labels of the volumes that hold a place for a launch with no container yet, while its process lives.
    claims: tuple[Mapping[str, str], ...] = ()
    listening_ports: frozenset[int] = frozenset()
    device_groups: tuple[int, ...] = ()  # numeric ids that own /dev/kfd and the render nodes, and video and render
    hub_cache: str = ""  # the absolute folder in which models--* lie, or will
    state_folder: str = ""  # ${XDG_CACHE_HOME:-~/.cache}/instinct-serve on the host
    has_token: bool = False  # HF_TOKEN or a saved login on the host itself
    downloaders: tuple[str, ...] = ()  # absolute paths of `hf` and `uvx`, where found
    interfaces: tuple[Interface, ...] = ()  # up, without loopback and container bridges
    rdma_devices: tuple[str, ...] = ()  # /dev/infiniband/*
    hostname: str = ""
    token_file: str | None = None  # the host's saved login, if this user can read it
    hub_cache_writable: bool = True  # this user may write to it, or create it
    hub_cache_state: str = "present"  # present, absent, blocked (by a file) or stuck (its filesystem hangs)
    hub_cache_chosen: bool = False  # named by --hf-cache
    hub_cache_disk: Disk | None = None
    image_disk: Disk | None = None
    driver: Driver = field(default_factory=Driver)
    device_files: tuple[DeviceFile, ...] = ()
    visibility: Mapping[str, str] = field(default_factory=dict)  # the *_VISIBLE_DEVICES that are set
    numa_balancing: bool = False
    kernel_arguments: tuple[str, ...] | None = None
    selinux_blocks_devices: bool = False
    runtimes: tuple[str, ...] = ()  # those whose program is on the PATH
    has_sudo: bool = False
    node_kinds: tuple[NodeKind, ...] | None = None  # of a login node, when Slurm is the runtime
    vllm: Installed | None = None  # read only for a plain process
    proxies: Mapping[str, bool] = field(default_factory=dict)  # each variable in lower case: is it on loopback?

    @property
    def hub_cache_free_gb(self) -> float | None:
        return self.hub_cache_disk.free_gb if self.hub_cache_disk else None
