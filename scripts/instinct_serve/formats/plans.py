"""A Plan as JSON: what `plan` prints is what `--out` saves and what `up --plan` reads."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from instinct_serve.arguments import render
from instinct_serve.changes import Change
from instinct_serve.hosts.target import Target
from instinct_serve.planning.container import arguments_of
from instinct_serve.planning.plan import RESTART, KnownFault, Node, Plan
from instinct_serve.planning.request import USER
from instinct_serve.runtimes import command_of

PLAN_FORMAT = 1
_FAULTS_SHOWN = 3


def printed_plan(plan: Plan, explain: bool) -> dict[str, Any]:
    flags = {argument.flag: argument.origin for argument in arguments_of(plan, 0)}
    origins = flags | {name: plan.spec.env_origins.get(name, "") for name in plan.spec.env}
    beside = {"origins": explain and origins, "already_running": bool(plan.placement.already_running)}
    return plan_to_json(plan, explain) | {key: value for key, value in beside.items() if value}


def plan_to_json(plan: Plan, every_command: bool = False) -> dict[str, Any]:
    """Of a group's workers only the first has its `command` by default: each is a third of the plan's size."""
    spec, place, about, head = plan.spec, plan.placement, plan.explanation, plan.nodes[0]
    command = command_of(plan, 0)
    nodes = [_node_to_json(node) for node in plan.nodes] if plan.is_group else []
    for rank in range(1, len(nodes) if every_command else min(len(nodes), 2)):
        nodes[rank]["command"] = command_of(plan, rank)
    users = [a.key for a in spec.arguments if a.origin == USER] + [n for n, o in spec.env_origins.items() if o == USER]
    origins = {one.key: one.origin for one in spec.arguments} | dict(spec.env_origins)
    when_set = {
        "recipe": about.recipe,
        "sudo": head.engine.sudo,
        "vllm": spec.vllm,
        "host": _target_to_json(head.target),
        "nodes": nodes,
        "master_port": place.master_port if plan.is_group else None,
        "pipeline_parallel_size": spec.pp if spec.pp > 1 else None,
        "data_parallel_size": spec.dp if spec.dp > 1 else None,
        "slurm": head.batch and head.batch.to_json(),
        "gpu_hours": head.batch and head.batch.gpu_hours,
        "expected_start": head.batch and head.batch.expected_start,
        "interface": head.batch and head.interface,
        "expose": spec.expose,
        "passed_env": list(spec.passed_env),
        "memory_gb": spec.memory_gb,
        "task": spec.task if spec.task != "chat" else None,
        "adapters": list(spec.adapters),
        "mount": list(spec.named_mounts),
        "hf_cache": spec.hf_cache,
        "no_compile_cache": not spec.compile_cache,
        "replaces": list(place.replaces),
        "replaces_ids": list(place.replaces_ids),
        "kept_secrets": list(place.kept_secrets),
        "rotates_key": place.rotates_key,
        "differences": list(about.differences),
        "downtime_s": about.downtime_s,
        "downtime_basis": about.downtime_basis,
        "restart": spec.restart if spec.restart != RESTART else None,
        "goal": about.goal,
        "enable": list(about.enable),
        "disable": list(about.disable),
        "request": about.request and f"{about.request}:{plan.digest}",
        "chosen_by_user": [*sorted(place.pinned), *["runtime"] * bool(place.runtime), *users],
        "only_for_speed": [key for key, origin in origins.items() if origin.startswith("speed")],
        "bytes_read_per_token": about.bytes_read_per_token,
        "predicted_speed": about.predicted_speed,
    }
    return {
        "format": PLAN_FORMAT,
        "model_id": spec.model,
        "variant": about.variant,
        "precision": about.precision,
        "precision_reason": about.precision_reason,
        "weight_memory_gb": about.weight_memory_gb,
        "product": place.hardware.product,
        "gfx_version": place.hardware.gfx,
        "vram_gb": place.hardware.vram_gb,
        "gpus": list(head.gpus),
        "tensor_parallel_size": spec.tp,
        "max_model_len": about.max_model_len,
        "port": place.port,
        "name": plan.name,
        "runtime": plan.runtime,
        "image": spec.image,
        "env": dict(spec.env),
        "vllm_args": render(arguments_of(plan.with_spec(expose=None, passed_env=()), 0)),
        **{key: value for key, value in when_set.items() if value},
        "command": command,
        "command_checksum": checksum([command, *(node.get("command") for node in nodes)]),
        "fit": about.fit,
        "warnings": list(dict.fromkeys(about.warnings)),
        "changes": changes_to_json(about.changes),
        **_faults_to_json(about.known_faults, in_full=every_command),
    }


def _faults_to_json(faults: Sequence[KnownFault], in_full: bool) -> dict[str, Any]:
    """To keep a plan short, only the gravest are spelled out by default: first one of each symptom."""
    firsts = [one for at, one in enumerate(faults) if all(one.symptom != other.symptom for other in faults[:at])]
    chosen = faults if in_full else list(dict.fromkeys([*firsts, *faults]))[:_FAULTS_SHOWN]
    shown = [
        {"id": one.id, "symptom": one.symptom, "what": one.what, "fix": one.fix, "source": one.source, "sure": one.sure}
        for one in faults
        if one in chosen
    ]
    more = [one.id for one in faults if one not in chosen]
    return {"known_faults": shown, **({"more_known_faults": more} if more else {})}


def changes_to_json(changes: Iterable[Change]) -> list[dict[str, str]]:
    return [{"what": change.what, "why": change.why} for change in changes]


def checksum(commands: Iterable[str | None]) -> str:
    return f"{zlib.crc32(' '.join(filter(None, commands)).encode()):08x}"


def _target_to_json(target: Target | None) -> dict[str, str] | None:
    if target is None:
        return None
    named = {"address": target.host, "ssh_config": target.ssh_config, "ssh_backend": target.backend}
    return {key: value for key, value in named.items() if value} if target.host else {"address": target.label}


def _node_to_json(node: Node) -> dict[str, Any]:
    link = {"host": _target_to_json(node.target), "address": node.address, "interface": node.interface}
    return {**link, "gpus": list(node.gpus)}
