"""Read a saved plan, which a person may have edited. No edit may be lost in silence."""

import json
import re
import shlex
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from instinct_serve import shapes
from instinct_serve.arguments import Arguments, find, parse_arguments, value_of, without
from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.formats.plans import PLAN_FORMAT, checksum
from instinct_serve.hardware import Hardware
from instinct_serve.hosts.facts import Access, Engine
from instinct_serve.hosts.target import BACKENDS, Target, normalise_host
from instinct_serve.models.names import normalize_model
from instinct_serve.models.settings import settings_from
from instinct_serve.planning import request
from instinct_serve.planning.batch import SLURM, Batch, check_batch
from instinct_serve.planning.binds import read_bind
from instinct_serve.planning.container import arguments_of
from instinct_serve.planning.plan import (
    DEFAULT_MASTER_PORT,
    RESTART,
    Explanation,
    KnownFault,
    Node,
    Placement,
    Plan,
    ServerSpec,
)
from instinct_serve.recipes.references import is_image_path, is_image_reference
from instinct_serve.user_text import fault_among

MOST_BYTES = 2**20
_FROM_THE_RANK = ("--nnodes", "--node-rank", "--master-port", "--host", "--port")
# What `plan` and `up` print beside a plan, so that their output can be launched too.
_PRINTED_BESIDE = (
    "gpu_hours",
    "expected_start",
    "next",
    "file",
    "origins",
    "already_running",
    "error",
    "errors",
    "ready",
    "add_flags",
)


@dataclass(frozen=True)
class _Host:
    address: str
    ssh_config: str | None = None
    ssh_backend: str | None = None


@dataclass(frozen=True, kw_only=True)
class _Node:
    gpus: tuple[int, ...]
    host: _Host | None = None
    address: str = ""
    interface: str = ""
    slurm: Batch | None = None
    command: str = ""  # for reading: it is never run


@dataclass(frozen=True, kw_only=True)
class _Plan(_Node):
    format: int
    model_id: str
    image: str
    product: str
    gfx_version: str
    vram_gb: float
    vllm_args: tuple[str, ...]
    env: dict[str, str]
    name: str
    port: int
    runtime: str = "docker"
    sudo: bool = False
    vllm: str | None = None
    nodes: tuple[_Node, ...] = ()
    master_port: int = DEFAULT_MASTER_PORT
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    data_parallel_size: int | None = None
    expose: str | None = None
    passed_env: tuple[str, ...] = ()
    hf_cache: str | None = None
    memory_gb: float | None = None
    task: str = "chat"
    adapters: tuple[str, ...] = ()
    mount: tuple[str, ...] = ()
    no_compile_cache: bool = False
    replaces: tuple[str, ...] = ()
    replaces_ids: tuple[str, ...] = ()
    kept_secrets: tuple[str, ...] = ()
    rotates_key: bool = False
    differences: tuple[dict[str, Any], ...] = ()
    downtime_s: int | None = None
    downtime_basis: str = ""
    restart: str = RESTART
    predicted_speed: str = ""
    goal: str | None = None
    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    request: str = ""  # the request's digest, and that of the plan which it gave
    chosen_by_user: tuple[str, ...] = ()
    only_for_speed: tuple[str, ...] = ()
    command_checksum: str = ""
    variant: str | None = None
    recipe: str | None = None
    precision: str | None = None
    precision_reason: str = ""
    weight_memory_gb: float | None = None
    bytes_read_per_token: int | None = None
    max_model_len: int | None = None
    fit: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()
    known_faults: tuple[KnownFault, ...] = ()
    more_known_faults: tuple[str, ...] = ()


def read_plan(path: Path) -> Plan:
    """- is stdin."""
    fix = "Mend it, or save a new one with `plan MODEL --out FILE`."
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            plan = _plan(_json_object(file.read(MOST_BYTES + 1)))
        _check_like_flags(plan)
    except OSError as error:
        fix = "Save one with `plan MODEL --out FILE`."
        raise Refusal("usage", f"{path} cannot be read: {error.strerror}.", fix) from None
    except ValueError as error:
        raise Refusal("usage", f"{path} is not a usable plan: {error}.", fix) from None
    except Refusal as refusal:
        raise Refusal("usage", f"{path} is not a usable plan. {refusal.message}", fix) from None
    return plan


def _json_object(content: bytes) -> dict[str, Any]:
    if len(content) > MOST_BYTES:
        raise ValueError("it is larger than 1 MiB")
    try:
        data = json.loads(content, object_pairs_hook=_without_repeats) if content.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg})") from None
    except UnicodeDecodeError:
        raise ValueError("it is not in UTF-8 or UTF-16") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(data, dict):
        raise ValueError("it holds no JSON object")
    return data


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data and data[key] != value:
            raise ValueError(f"{key[:60]!r} is given twice, with different values")
        data[key] = value
    return data


def _plan(data: dict[str, Any]) -> Plan:
    if (number := data.get("format")) is None:
        raise ValueError("format is missing")
    if shapes.read(int, number, "format") != PLAN_FORMAT:
        raise ValueError(f"its format is {number}, and this release reads format {PLAN_FORMAT}")
    data = {key: value for key, value in data.items() if key not in _PRINTED_BESIDE}
    saved = shapes.read(_Plan, data)
    if fault := fault_among(data | {"fit": None}):
        raise ValueError(fault[0])
    given = _arguments(saved)
    spec = ServerSpec(
        model=saved.model_id,
        image=saved.image,
        arguments=without(given, "--master-addr", *_FROM_THE_RANK) if saved.nodes else given,
        env=saved.env,
        env_origins={name: _origin(saved, name, f"{name}={value}") for name, value in saved.env.items()},
        passed_env=saved.passed_env,
        expose=saved.expose,
        hf_cache=saved.hf_cache,
        compile_cache=not saved.no_compile_cache,
        restart=saved.restart,
        memory_gb=saved.memory_gb,
        task=saved.task,
        mounts=tuple(map(read_bind, saved.mount)),
        vllm=saved.vllm,
    )
    request.check_access(Access(saved.runtime, saved.sudo, saved.vllm))
    engine = Engine(saved.runtime, saved.runtime, sudo=saved.sudo)
    # An engine that the host happened to have, and that nobody has edited, may be another on the next host.
    was_found = "runtime" not in saved.chosen_by_user and re.search(rf"(^|sudo -n ){saved.runtime} run ", saved.command)
    placement = Placement(
        name=saved.name,
        hardware=Hardware(saved.product, saved.gfx_version, saved.vram_gb),
        nodes=tuple(replace(_node(one), engine=engine) for one in saved.nodes or [saved]),
        runtime=None if was_found or "runtime" not in data else saved.runtime,
        port=saved.port,
        master_port=saved.master_port,
        pinned=frozenset(saved.chosen_by_user) & {"gpus", "port", "name"},
        replaces=saved.replaces,
        replaces_ids=saved.replaces_ids,
        kept_secrets=saved.kept_secrets,
        rotates_key=saved.rotates_key,
    )
    about = {name: getattr(saved, name) for name in Explanation.__dataclass_fields__}
    plan = Plan(spec, placement, replace(Explanation(**about), fit=saved.fit or None))
    _check_agreement(plan, saved, given)
    asked, _, digest = saved.request.partition(":")
    return plan.with_explanation(request=asked if digest == plan.digest else "")


def _arguments(saved: _Plan) -> Arguments:
    parsed = parse_arguments(saved.vllm_args, "")
    for flag in ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"):
        if size := find(parsed, flag):
            request.whole_number(size)
    return tuple(replace(argument, origin=_origin(saved, argument.key, *argument.tokens())) for argument in parsed)


def _origin(saved: _Plan, key: str, *words: str) -> str:
    """`command` shows the plan as it was made, so whatever it lacks was edited in, and is the user's own."""
    is_ours = key not in saved.chosen_by_user and any(
        f" {shlex.join(words)}{end}" in f"{saved.command} " for end in " \n"
    )
    return f"{'speed: ' * (key in saved.only_for_speed)}saved plan" if is_ours else request.USER


def _node(saved: _Node) -> Node:
    target = None
    if host := saved.host:
        if host.ssh_backend not in (None, *BACKENDS):
            raise ValueError(f"ssh_backend is not one of {', '.join(BACKENDS)}")
        is_here = host.address == Target().label
        target = Target() if is_here else Target(normalise_host(host.address, {}), host.ssh_config, host.ssh_backend)
    if len(set(saved.gpus)) < len(saved.gpus) or min(saved.gpus, default=-1) < 0:
        raise ValueError("gpus is not a list of different numbers from 0")
    return Node(saved.gpus, target, interface=saved.interface, batch=saved.slurm)


def _check_agreement(plan: Plan, saved: _Plan, given: Arguments) -> None:
    """Some keys say the same thing, and only one of them may have been edited."""
    spec, head = plan.spec, _node(saved)
    for kind, size in {"tensor": spec.tp, "pipeline": spec.pp, "data": spec.dp}.items():
        if getattr(saved, f"{kind}_parallel_size") not in (None, size):
            raise ValueError(f"{kind}_parallel_size differs from --{kind}-parallel-size in vllm_args")
    if bool(batch := head.batch) != (plan.runtime == SLURM) or (batch and batch.gpus != len(head.gpus)):
        raise ValueError("slurm does not match runtime and gpus")
    if any(
        len(node.gpus) * (batch.nodes if batch else len(plan.nodes)) != spec.tp * spec.pp * spec.dp
        for node in plan.nodes
    ):
        raise ValueError("the number of gpus does not match the parallel sizes in vllm_args")
    if (head.gpus, head.target) != (plan.nodes[0].gpus, plan.nodes[0].target):
        raise ValueError("gpus or host differs from the first of nodes")
    for flag in _FROM_THE_RANK:
        # The address stays loopback in vllm_args, which is written as if there were no key.
        if value_of(given, flag) != value_of(arguments_of(plan.with_spec(expose=None), 0), flag):
            raise ValueError(f"{flag} in vllm_args differs from the plan's own keys")
    if find(spec.arguments, "--port"):
        raise ValueError("vllm_args holds --port, which only `port` may set")
    engine = settings_from(spec.arguments, None)
    if (
        engine.max_model_len or saved.fit.get("native_max_model_len")
    ) != saved.max_model_len and not engine.auto_length:
        raise ValueError("max_model_len differs from --max-model-len in vllm_args")
    if spec.task not in request.TASKS or (spec.task != "chat" and not engine.pooling):
        raise ValueError(f"task is not one of {', '.join(request.TASKS)}, or differs from --runner in vllm_args")
    if saved.adapters not in ((), spec.adapters):
        raise ValueError("adapters differs from --lora-modules in vllm_args")
    if find(spec.arguments, "--config"):
        raise ValueError("vllm_args holds --config, which only `plan` reads")
    if spec.memory_gb is not None and (
        plan.is_group
        or engine.kv_cache_memory_bytes
        or (engine.gpu_memory_utilization or 1) * saved.vram_gb > spec.memory_gb
    ):
        raise ValueError("vllm_args lets vLLM take more than memory_gb")
    if saved.command and saved.command_checksum:
        if checksum(one.command for one in (saved, *saved.nodes)) != saved.command_checksum:
            raise ValueError("command was edited, but it is never run; edit the other keys and delete it")
        if f" serve {shlex.quote(spec.model)} " not in f"{saved.command} ":
            raise ValueError("model_id was edited, and the plan's arguments are those of the other model")


def _check_like_flags(plan: Plan) -> None:
    spec = plan.spec
    if batch := plan.nodes[0].batch:
        check_batch(batch)
        if spec.expose != "0.0.0.0" or spec.memory_gb or spec.restart == "always":
            raise ValueError("a Slurm job needs expose 0.0.0.0, and can have neither memory_gb nor restart always")
    if not (is_image_reference(spec.image) or (batch and is_image_path(spec.image))):
        raise ValueError("image is not an image reference")
    if normalize_model(spec.model) != spec.model:
        raise ValueError("model_id is not a Hub id or a folder")
    request.check_port(plan.placement.master_port)
    if spec.restart not in request.RESTARTS:
        raise ValueError(f"restart is not one of {', '.join(request.RESTARTS)}")
    request.check_name(plan.name)
    request.check_port(plan.placement.port)
    request.check_arguments(spec.arguments)
    for name in (*spec.env, *spec.passed_env):
        request.check_variable(name, name in spec.env)
    if spec.expose is not None and request.check_address(spec.expose) != spec.expose:
        raise ValueError(f"expose is not written as {request.check_address(spec.expose)}")
