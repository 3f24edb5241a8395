"""One rank's container, in terms that every runtime and export shares."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from instinct_serve.arguments import Argument, Arguments, render, value_of
from instinct_serve.files import bundled, source
from instinct_serve.hosts.facts import ENGINES
from instinct_serve.models.names import is_folder
from instinct_serve.planning.batch import SLURM
from instinct_serve.planning.plan import API_KEY, LOOPBACK, Node, Plan
from instinct_serve.planning.reservations import LABEL_FORMAT, PREFIX
from instinct_serve.recipes.references import is_stable_release
from instinct_serve.recipes.workarounds import covers
from instinct_serve.versions import image_version

INNER_PORT = 8000
INNER_HUB_CACHE = "/root/.cache/huggingface/hub"
INNER_COMPILE_CACHE = "/root/.cache/vllm"
TURNS_FOLDER = "/run/instinct-turns"
TASK = "INSTINCT_TASK"  # tells the health check and the job's own proof what to ask
GUARD_FOLDER = "/opt/instinct-serve"
GUARD_FILE = "instinct_guard.py"
GUARD = Argument("--middleware", ("instinct_guard.RequireKey",), "--expose")
_LEAST_READY_SECONDS = 3600


@dataclass(frozen=True)
class Mount:
    role: str  # hub, compile, turns, model, guard or file
    source: str  # a folder, which starts with ~ when the host is not known; or a volume's name
    target: str
    read_only: bool = False
    kind: str = ""  # of a `file` mount that was seen: file or folder


@dataclass(frozen=True)
class ContainerSpec:
    name: str
    image: str
    command: tuple[str, ...]  # after the entrypoint
    env: Mapping[str, str]
    secret_names: tuple[str, ...]
    devices: tuple[str, ...]
    mounts: tuple[Mount, ...]
    published: tuple[str, int] | None  # the host's address and port for INNER_PORT; None shares the host's network
    labels: Mapping[str, str]
    locks_memory: bool = False  # as RDMA does
    entrypoint: tuple[str, ...] = ("vllm",)

    def mount(self, role: str) -> Mount | None:
        return next((mount for mount in self.mounts if mount.role == role), None)


def container_of(plan: Plan, rank: int, rendezvous: Arguments | None = None) -> ContainerSpec:
    """`rendezvous` tells the ranks how to meet, where a scheduler chooses their places."""
    spec, node, is_guarded = plan.spec, plan.nodes[rank], plan.spec.has_key and rank == 0
    passed = [name for name in spec.passed_env if name != API_KEY]
    return ContainerSpec(
        name=plan.name,
        image=spec.image,
        command=("serve", spec.model, *render(arguments_of(plan, rank, rendezvous))),
        env=_env(plan, rank, is_guarded),
        secret_names=tuple(dict.fromkeys(["HF_TOKEN", *passed, *[API_KEY] * is_guarded])),
        devices=("/dev/kfd", *(_own_devices(node) or ["/dev/dri"]), *node.rdma_devices),
        mounts=_mounts(plan, rank, is_guarded),
        published=None if plan.is_group else (spec.address, plan.placement.port),
        labels=_labels(plan, rank),
        locks_memory=bool(node.rdma_devices),
        entrypoint=(*(("python3", "-I", "-S", "-c", source("inside/turn.py")) if spec.memory_gb else ()), "vllm"),
    )


def arguments_of(plan: Plan, rank: int, rendezvous: Arguments | None = None) -> Arguments:
    """The plan's arguments, then those that follow from the rank's place."""
    if rendezvous is None:
        place = plan.placement
        placed: dict[str, object] = {"--nnodes": len(plan.nodes), "--node-rank": rank}
        placed |= {"--master-addr": plan.nodes[0].address or "HEAD_ADDRESS", "--master-port": place.master_port}
        placed |= {"--headless": None} if rank else {"--host": plan.spec.address, "--port": place.port}
        rendezvous = tuple(Argument(flag, () if it is None else (str(it),), "nodes") for flag, it in placed.items())
    return (*plan.spec.arguments, *rendezvous * plan.is_group, *[GUARD] * (plan.spec.has_key and rank == 0))


def restart_policy(plan: Plan) -> str:
    """The ranks of a group work only if they start together, so none restarts alone."""
    return "no" if plan.is_group else plan.spec.restart


def task_in(variables: Mapping[str, str]) -> str:
    """Of a container with these variables."""
    return variables.get(TASK, "chat")


def guard_source() -> str:
    return source(f"inside/{GUARD_FILE}")


def url_host(address: str) -> str:
    return f"[{address}]" if ":" in address else address


def host_origin(plan: Plan) -> str:
    """The API's address as its own host sees it; for a job, as the login node does."""
    if plan.runtime == SLURM:
        return f"http://{plan.nodes[0].address or 'NODE'}:{plan.placement.port}"
    address = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(plan.spec.address, plan.spec.address)
    return f"http://{url_host(address)}:{plan.placement.port}"


def on_hosts_network(plan: Plan) -> bool:
    return plan.is_group or plan.runtime not in ENGINES


def inner_origin(plan: Plan) -> str:
    return host_origin(plan) if on_hosts_network(plan) else f"http://{LOOPBACK}:{INNER_PORT}"


def _env(plan: Plan, rank: int, is_guarded: bool) -> dict[str, str]:
    node = plan.nodes[rank]
    env = {}
    if node.interface:
        env = {"VLLM_HOST_IP": node.address, "GLOO_SOCKET_IFNAME": node.interface, "NCCL_SOCKET_IFNAME": node.interface}
    if plan.spec.compile_cache:
        # vLLM moves Triton's kernels into its own cache only for the models that it compiles.
        env["TRITON_CACHE_DIR"] = f"{INNER_COMPILE_CACHE}/triton"
    if plan.spec.dp > 1 or value_of(plan.spec.arguments, "--api-server-count") not in (None, "1"):
        # Each API server waits only ten minutes for engines that may still be loading.
        env["VLLM_ENGINE_READY_TIMEOUT_S"] = str(max(_LEAST_READY_SECONDS, startup_seconds(plan)))
    if plan.spec.memory_gb:
        env["INSTINCT_TURNS"] = " ".join(f"{TURNS_FOLDER}/gpu-{index}" for index in sorted(node.gpus))
    if plan.spec.task != "chat":
        env[TASK] = plan.spec.task
    # A value from the user's shell has no place in `spec.env`, and wins too.
    env = {name: value for name, value in env.items() if name not in plan.spec.passed_env} | dict(plan.spec.env)
    if not _own_devices(node) and (indices := node.hip_indices if node.target else node.gpus):
        env["HIP_VISIBLE_DEVICES"] = ",".join(map(str, indices))
    if is_guarded:
        env["PYTHONPATH"] = ":".join(filter(None, [GUARD_FOLDER, plan.spec.env.get("PYTHONPATH", _images_path(plan))]))
    return env


def _own_devices(node: Node) -> tuple[str, ...]:
    """Empty where HIP's numbers choose the GPUs. Rootless, ROCm fails to start with only some of the render nodes."""
    return () if node.engine.rootless and node.hip_indices else node.render_nodes


def _images_path(plan: Plan) -> str:
    """The PYTHONPATH that the image sets, which ours would replace."""
    known, image = bundled("gpu_overrides")["image_python_path"], plan.spec.image
    return str(known["path"]) if is_stable_release(image) and covers(known, image_version(image)) else ""


def _mounts(plan: Plan, rank: int, is_guarded: bool) -> tuple[Mount, ...]:
    spec, node = plan.spec, plan.nodes[rank]
    mounts = [Mount("hub", node.hub_cache or spec.hf_cache or "~/.cache/huggingface/hub", INNER_HUB_CACHE)]
    if spec.compile_cache:
        # AITER's own folder stays inside the container: an empty mount would hide its prebuilt kernels,
        # and a lock left by a killed start would block the next.
        # It is a volume, since the container writes as root, which a home folder on NFS does not allow.
        name = f"instinct-compile {node.owner} {spec.image} {plan.placement.hardware.gfx}"
        mounts.append(Mount("compile", re.sub(r"[^A-Za-z0-9.]+", "-", name), INNER_COMPILE_CACHE))
    if spec.memory_gb:
        mounts.append(Mount("turns", "instinct-turns", TURNS_FOLDER))
    if is_folder(spec.model):
        mounts.append(Mount("model", node.model_mount or spec.model, node.model_mount or spec.model, read_only=True))
    if is_guarded:
        mounts.append(Mount("guard", f"{node.state_folder or '~/.cache/instinct-serve'}/guard", GUARD_FOLDER, True))
    taken = {mount.target for mount in mounts}
    mounts += [Mount("file", b.source, b.target, not b.writable, b.kind) for b in spec.mounts if b.target not in taken]
    return tuple(mounts)


def _labels(plan: Plan, rank: int) -> dict[str, str]:
    node = plan.nodes[rank]
    labels = {
        "format": str(LABEL_FORMAT),
        "owner": node.owner,
        "plan": plan.digest,
        "model": plan.spec.model,
        "gpus": ",".join(map(str, node.gpus)),
        "tp": str(plan.spec.tp),
    }
    if rank == 0:
        labels["port"] = str(plan.placement.port)
    if plan.spec.memory_gb:
        labels["memory-mib"] = str(round(plan.spec.memory_gb * 1024))
    if plan.spec.named_mounts:
        labels["mounts"] = json.dumps(plan.spec.named_mounts)
    if node.batch:
        labels["slurm"] = json.dumps(node.batch.to_json())
    if plan.spec.vllm:
        labels["vllm"] = plan.spec.vllm
    if plan.spec.expose:
        labels["expose"] = plan.spec.expose
    if plan.is_group:
        labels |= {"rank": str(rank), "nodes": str(len(plan.nodes)), "master-port": str(plan.placement.master_port)}
    return {PREFIX + key: value for key, value in labels.items()}


def startup_seconds(plan: Plan) -> int:
    """How long a first start may take: half an hour to compile, and a download at 25 MiB a second."""
    return 1800 + round(weight_gb_or_guess(plan) * 1024 / 25)


def weight_gb_or_guess(plan: Plan) -> float:
    """A checkpoint that cannot be read is no larger than the GPUs that hold it."""
    return plan.explanation.weight_memory_gb or plan.placement.hardware.vram_gb * plan.spec.tp * plan.spec.pp
