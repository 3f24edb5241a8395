"""The Plan: every side effect of a launch, decided before any of them happens."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from instinct_serve.arguments import Arguments, value_of
from instinct_serve.changes import Change
from instinct_serve.hardware import Hardware
from instinct_serve.hosts.facts import Access, Engine
from instinct_serve.hosts.target import Target
from instinct_serve.planning.batch import Batch
from instinct_serve.planning.binds import Bind
from instinct_serve.planning.lora_modules import adapters_in

API_KEY = "VLLM_API_KEY"
RESTART = "unless-stopped"
LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_MASTER_PORT = 29501


@dataclass(frozen=True)
class Node:
    """One host's share of a plan. For hardware that is not at hand, only `gpus` is known."""

    gpus: tuple[int, ...]
    target: Target | None = None
    owner: str = ""
    engine: Engine = field(default_factory=Engine)
    lacks_image: bool = False
    render_nodes: tuple[str, ...] = ()  # empty when one is unknown; then hip_indices choose the GPUs
    hip_indices: tuple[int, ...] = ()
    groups: tuple[int, ...] = ()
    hub_cache: str = ""
    state_folder: str = ""
    model_mount: str | None = None
    address: str = ""  # where the other nodes reach this one
    interface: str = ""
    rdma_devices: tuple[str, ...] = ()
    rocr_devices: str = ""  # the list that a process inherits, within which hip_indices then count
    batch: Batch | None = None  # under Slurm, where one Node stands for the whole job and `address` is its first node's


@dataclass(frozen=True)
class ServerSpec:
    """What runs."""

    model: str
    image: str
    arguments: Arguments = ()
    env: Mapping[str, str] = field(default_factory=dict)
    env_origins: Mapping[str, str] = field(default_factory=dict)
    passed_env: tuple[str, ...] = ()  # names whose values come from the user's shell at launch
    expose: str | None = None
    hf_cache: str | None = None
    compile_cache: bool = True
    restart: str = RESTART  # the policy that it gets once it has been ready
    memory_gb: float | None = None  # its slice of each GPU; None for the whole
    task: str = "chat"  # or embed, or rerank
    mounts: tuple[Bind, ...] = ()
    vllm: str | None = None  # the program of a plain process

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names under which its LoRA adapters answer."""
        return tuple(adapters_in(self.arguments))

    @property
    def named_mounts(self) -> tuple[str, ...]:
        """As --mount takes them. The other mounts follow from the arguments."""
        return tuple(str(bind) for bind in self.mounts if bind.named)

    @property
    def tp(self) -> int:
        return int(value_of(self.arguments, "--tensor-parallel-size") or 1)

    @property
    def pp(self) -> int:
        return int(value_of(self.arguments, "--pipeline-parallel-size") or 1)

    @property
    def dp(self) -> int:
        return int(value_of(self.arguments, "--data-parallel-size") or 1)

    @property
    def served_name(self) -> str:
        return value_of(self.arguments, "--served-model-name") or self.model

    @property
    def revision(self) -> str | None:
        return value_of(self.arguments, "--revision")

    @property
    def address(self) -> str:
        """Where the API listens on the first host."""
        return self.expose or LOOPBACK

    @property
    def has_key(self) -> bool:
        return self.expose is not None or API_KEY in self.passed_env


@dataclass(frozen=True)
class Placement:
    """Where it runs."""

    name: str
    hardware: Hardware
    nodes: tuple[Node, ...]
    port: int = DEFAULT_PORT
    master_port: int = DEFAULT_MASTER_PORT
    pinned: frozenset[str] = frozenset()  # which of gpus, port and name the user chose: refused if taken, never moved
    replaces: tuple[str, ...] = ()
    replaces_ids: tuple[str, ...] = ()  # the very launches that had those names; empty in a plan of an early release
    kept_secrets: tuple[str, ...] = ()  # taken from the replaced launch, whatever the user's shell holds
    rotates_key: bool = False
    force: bool = False
    offline: bool = False
    service: str = ""  # STACK/SERVICE, where a stack file made it
    declared: str = ""  # a digest of its entry in that file, while it runs as declared
    runtime: str | None = None  # as it was asked for; None takes the host's engine
    already_running: str = ""  # the identity of the launch that serves this plan


@dataclass(frozen=True)
class KnownFault:
    """A published fault that the plan's settings meet. `id` names its rule; `sure` ones are refused."""

    id: str
    symptom: str
    what: str
    fix: str
    source: str
    sure: bool = False


@dataclass(frozen=True)
class Explanation:
    """Describes the plan, and changes nothing in the launch."""

    variant: str | None = None
    recipe: str | None = None
    precision: str | None = None
    precision_reason: str = ""
    weight_memory_gb: float | None = None
    bytes_read_per_token: int | None = None
    max_model_len: int | None = None
    fit: Mapping[str, Any] | None = None
    predicted_speed: str = ""  # in words
    goal: str | None = None
    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    request: str = ""  # a digest of what was asked for, while the plan is still that
    differences: tuple[Mapping[str, Any], ...] = ()  # from the launch that it replaces: what, from, to
    downtime_s: int | None = None
    downtime_basis: str = ""
    warnings: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()
    known_faults: tuple[KnownFault, ...] = ()  # the gravest first


@dataclass(frozen=True)
class Plan:
    spec: ServerSpec
    placement: Placement
    explanation: Explanation = field(default_factory=Explanation)

    @property
    def name(self) -> str:
        return self.placement.name

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.placement.nodes

    @property
    def runtime(self) -> str:
        return self.nodes[0].engine.kind

    @property
    def access(self) -> Access:
        return Access(self.placement.runtime, self.nodes[0].engine.sudo, self.spec.vllm)

    @property
    def is_group(self) -> bool:
        return len(self.nodes) > 1

    @property
    def digest(self) -> str:
        """Equal for plans that run the same server, wherever on the host they are placed."""
        spec = self.spec
        arguments = sorted(argument.tokens() for argument in spec.arguments)
        # Whether the Hub may be asked at start-up does not change what is served.
        env = sorted(item for item in spec.env.items() if item[0] != "HF_HUB_OFFLINE")
        what = [spec.model, spec.image, arguments, env, sorted(spec.passed_env), spec.expose, len(self.nodes)]
        what += [f"memory {spec.memory_gb:g}"] if spec.memory_gb else []
        what += [f"task {spec.task}"] if spec.task != "chat" else []
        what += sorted(f"mount {bind}" for bind in spec.named_mounts)
        what += [f"vllm {spec.vllm}"] if spec.vllm else []
        what += [[batch.shape, *batch.modules]] if (batch := self.nodes[0].batch) else []
        return hashlib.sha256(json.dumps(what).encode()).hexdigest()[:16]

    def with_spec(self, **fields: Any) -> "Plan":
        return replace(self, spec=replace(self.spec, **fields))

    def with_placement(self, **fields: Any) -> "Plan":
        return replace(self, placement=replace(self.placement, **fields))

    def with_explanation(self, **fields: Any) -> "Plan":
        return replace(self, explanation=replace(self.explanation, **fields))

    def noting(self, *notes: Change | str | None) -> "Plan":
        """With these changes and warnings added."""
        return self.with_explanation(
            changes=(*self.explanation.changes, *(note for note in notes if isinstance(note, Change))),
            warnings=(*self.explanation.warnings, *(note for note in notes if isinstance(note, str))),
        )

    def to_dict(self, explain: bool = False) -> dict[str, Any]:
        """What `plan` prints, less `next`."""
        from instinct_serve.formats.plans import printed_plan

        return printed_plan(self, explain)
