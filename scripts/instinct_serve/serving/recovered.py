"""The plan of a launch of which there is no record here, read back from its container."""

import json
import re
from dataclasses import replace

from instinct_serve.arguments import parse_arguments, without
from instinct_serve.errors import Refusal
from instinct_serve.planning.binds import Bind, is_within, read_bind
from instinct_serve.planning.container import (
    GUARD,
    GUARD_FOLDER,
    INNER_COMPILE_CACHE,
    INNER_HUB_CACHE,
    TURNS_FOLDER,
    container_of,
    task_in,
)
from instinct_serve.planning.plan import API_KEY, RESTART, Plan
from instinct_serve.planning.request import UNKNOWN
from instinct_serve.planning.reservations import PLAN, PREFIX
from instinct_serve.runtimes.seam import Described
from instinct_serve.user_text import SECRET_NAME, fault_in

_OF_THE_RANK = ("--nnodes", "--node-rank", "--master-addr", "--master-port", "--host", "--port", "--headless")
_OF_THE_NODE = ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HIP_VISIBLE_DEVICES", "HF_TOKEN", API_KEY)
# Podman adds the last three.
_NOT_THE_PLANS = (*_OF_THE_NODE, "container", "HOME", "HOSTNAME")
_SETTING = re.compile(r"(VLLM|[NR]CCL|HSA|HIP|ROCM|(PY)?TORCH|AITER|HF_HUB|GPU|OMP|SAFETENSORS|TRITON)_")


def recovered(labelled: Plan, container: Described) -> Plan:
    """`labelled` is what the labels alone show."""
    if labelled.spec.memory_gb and "serve" in container.command:  # it first waits for its turn
        container = replace(container, command=container.command[container.command.index("serve") :])
    if container.command[:1] != ("serve",) or len(container.command) < 2:
        message = f"The container of {labelled.name} does not run `vllm serve`, so its settings cannot be read."
        raise Refusal("usage", message, fix="Use `up MODEL --replace` with all of its settings.")
    parsed = without(parse_arguments(container.command[2:], UNKNOWN), *_OF_THE_RANK)
    others = (*_NOT_THE_PLANS, *container.labels.get(f"{PREFIX}proxies", "").split())
    env = {name: value for name, value in container.env.items() if name not in others}
    cache, policy = container.mounts.get(INNER_HUB_CACHE), container.restart_policy
    plan = labelled.with_spec(
        model=container.command[1],
        image=container.image.removeprefix("docker.io/"),
        arguments=tuple(argument for argument in parsed if argument.tokens() != GUARD.tokens()),
        hf_cache=None if cache == labelled.nodes[0].hub_cache else cache,
        compile_cache=INNER_COMPILE_CACHE in container.mounts,
        restart=container.labels.get(f"{PREFIX}restart") or (RESTART if policy == "no" else policy),
        task=task_in(container.env),
        mounts=_mounts(container),
        vllm=container.labels.get(f"{PREFIX}vllm"),
    )
    # What every container gets is no setting of the plan.
    env = {name: value for name, value in env.items() if container_of(plan, 0).env.get(name) != value}
    if path := env.pop("PYTHONPATH", "").removeprefix(GUARD_FOLDER).lstrip(":"):
        env["PYTHONPATH"] = path
    stated = container.labels.get(f"{PREFIX}secrets")
    secrets = [
        name for name in env if name in (stated or "").split() or SECRET_NAME.search(name) or fault_in(env[name])
    ]
    exact = _with_env(plan, env, secrets, API_KEY in container.env)
    if stated or exact.digest == container.labels.get(PLAN):
        return exact
    # Any other variable may have been passed as a secret, and must not come to stand in a plan.
    return _with_env(
        plan, env, [name for name in env if name in secrets or not _SETTING.match(name)], exact.spec.has_key
    )


def _mounts(container: Described) -> tuple[Bind, ...]:
    """Those of --mount are in a label. Any other that is not one of every launch was made for an argument."""
    named = [read_bind(text) for text in json.loads(container.labels.get(f"{PREFIX}mounts", "[]"))]
    usual = {INNER_HUB_CACHE, INNER_COMPILE_CACHE, TURNS_FOLDER, *(bind.target for bind in named)}
    others = {target: source for target, source in container.mounts.items() if target not in usual}
    model = container.command[1]
    return (
        *(
            Bind(source, target)
            for target, source in others.items()
            if not (is_within(target, GUARD_FOLDER) or is_within(model, target))
        ),
        *named,
    )


def _with_env(plan: Plan, env: dict[str, str], secrets: list[str], has_key: bool) -> Plan:
    plain = {name: value for name, value in env.items() if name not in secrets}
    passed = (*secrets, *[API_KEY] * (has_key and not plan.spec.expose))
    return replace(
        plan, spec=replace(plan.spec, env=plain, env_origins=dict.fromkeys(plain, UNKNOWN), passed_env=passed)
    )
