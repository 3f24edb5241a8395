"""A Launch as its record holds it."""

from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

from instinct_serve import shapes
from instinct_serve.arguments import Argument
from instinct_serve.changes import Change
from instinct_serve.formats.fixes import fix_from_json, fix_to_json
from instinct_serve.hardware import Hardware
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.models.settings import settings_from
from instinct_serve.planning.batch import Batch
from instinct_serve.planning.binds import Bind
from instinct_serve.planning.lora_modules import adapters_in
from instinct_serve.planning.plan import Explanation, KnownFault, Node, Placement, Plan, ServerSpec
from instinct_serve.runtimes.seam import Job

RECORD_FORMAT = 1
# The stored keys, as `key=field` where the code has another name for one. A key may be added, and never changed.
_KEYS: dict[type, str] = {
    Launch: "id jobs asked_digest state retry tried hosts_not_named activity active_at proof=checks failure "
    "start_seconds",
    ServerSpec: "model_id=model image arguments env env_origins passed_env expose hf_cache compile_cache restart "
    "memory_gb task mounts vllm",
    Bind: "source target writable named",
    Placement: "name hardware nodes port master_port pinned replaces replaces_ids kept_secrets rotates_key service "
    "declared runtime",
    Explanation: "variant recipe precision precision_reason weight_memory_gb bytes_read_per_token max_model_len fit "
    "goal enable disable request differences downtime_s downtime_basis warnings changes known_faults",
    KnownFault: "id symptom what fix source sure",
    Node: "gpus target owner qualify_image=lacks_image render_nodes hip_indices groups hub_cache state_folder "
    "model_mount address interface rdma_devices rocr_devices batch",
    Batch: "product gpus nodes node_gpus partition account minutes cpus memory_gb gpu_type constraint options modules "
    "image_dir",
    Job: "id claimed engine_start download_bytes container slurm_id node",
    Argument: "flag values origin",
    Change: "what why",
    Hardware: "product gfx vram_gb",
    Target: "host ssh_config backend",
}
_HOLDS = {"jobs": Job, "arguments": Argument, "changes": Change, "hardware": Hardware, "nodes": Node, "target": Target}
_HOLDS |= {"known_faults": KnownFault, "mounts": Bind}
_HOLDS |= {"batch": Batch}
_PARTS = {"spec": ServerSpec, "placement": Placement, "explanation": Explanation}


def launch_to_json(launch: Launch) -> dict[str, Any]:
    place, previous = launch.plan.placement, launch.previous
    more = {"force": place.force, "offline": place.offline, "fixes": list(map(fix_to_json, launch.fixes))}
    earlier = {
        "previous": previous and launch_to_json(previous),
        "before": launch.before and _plan_to_json(launch.before),
    }
    return {"format": RECORD_FORMAT, "plan": _plan_to_json(launch.plan), **_stored(launch), **more, **earlier}


def _plan_to_json(plan: Plan) -> dict[str, Any]:
    stored: dict[str, Any] = _stored(plan.spec) | _stored(plan.placement) | _stored(plan.explanation)
    for node, engine in zip(stored["nodes"], (node.engine for node in plan.nodes), strict=True):
        node |= {"engine": engine.command, "is_podman": engine.kind == "podman", "rootless": engine.rootless}
        node |= {"kind": engine.kind, "sudo": engine.sudo}
    return stored


def _plan_fields(stored: Any, **placement: object) -> dict[str, Any]:
    plan = {name: _fields(shape, stored) for name, shape in _PARTS.items()}
    plan["placement"] |= placement
    for fields, node in zip(plan["placement"]["nodes"], stored["nodes"], strict=True):
        kind = "podman" if node["is_podman"] else node.get("kind", "docker")
        fields["engine"] = {"command": node["engine"], "kind": kind, "rootless": node["rootless"]}
        fields["engine"]["sudo"] = node.get("sudo", False)
    return plan


def launch_from_json(stored: Any) -> Launch:
    """Raises ValueError, LookupError, TypeError or a Refusal for a record that is damaged."""
    if stored["format"] != RECORD_FORMAT:
        raise ValueError(f"its format is not {RECORD_FORMAT}")
    plans = {"plan": _plan_fields(stored["plan"], force=stored["force"], offline=stored["offline"])}
    plans |= {"before": _plan_fields(stored["before"])} if stored.get("before") else {}
    launch = shapes.read(Launch, _fields(Launch, stored) | plans)
    settings_from(launch.plan.spec.arguments, None)
    adapters_in(launch.plan.spec.arguments)
    shapes.read(float, (launch.plan.explanation.fit or {}).get("remaining_for_kv_gb", 0), "fit")
    is_explained = {"code", "cause", "message", "evidence", "fix"} <= launch.failure.keys()
    has_state = launch.state in ("starting", "ready", "failed") and is_explained >= (launch.state == "failed")
    if not (has_state and len(launch.jobs) == len(launch.plan.nodes) > 0 and is_explained == bool(launch.failure)):
        raise ValueError("its parts contradict each other")
    previous = launch_from_json(stored["previous"]) if stored.get("previous") else None
    return replace(launch, previous=previous, fixes=tuple(map(fix_from_json, stored["fixes"])))


def _pairs(shape: type) -> list[tuple[str, str]]:
    return [(word.partition("=")[0], word.rpartition("=")[2]) for word in _KEYS[shape].split()]


def _stored(value: Any) -> Any:
    if is_dataclass(value):
        return {key: _stored(getattr(value, name)) for key, name in _pairs(type(value))}
    return (
        [*map(_stored, value)] if isinstance(value, tuple) else sorted(value) if isinstance(value, frozenset) else value
    )


def _fields(shape: type | None, stored: Any) -> Any:
    if shape and isinstance(stored, Mapping):
        return {name: _fields(_HOLDS.get(key), stored[key]) for key, name in _pairs(shape) if key in stored}
    return [_fields(shape, item) for item in stored] if shape and isinstance(stored, list) else stored
