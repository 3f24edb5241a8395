"""A Plan as a Compose file."""

import re
from dataclasses import replace
from typing import Any

from instinct_serve.errors import Refusal
from instinct_serve.planning.container import GUARD_FILE, INNER_PORT, container_of, guard_source, startup_seconds
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.reservations import OWNER
from instinct_serve.runtimes.docker.command import engine_flags, flags, groups, image_for, published_port, volume
from instinct_serve.runtimes.keeper import health_command

_COMPILE_VOLUME = "compile-cache"
_ANY_OWNER = "${USER:-root}"
_LISTS = {"--cap-add": "cap_add", "--security-opt": "security_opt"}


def compose_file(plan: Plan) -> dict[str, Any]:
    node, container = plan.nodes[0], container_of(plan, 0)
    if not container.published:
        message = f"Compose runs one host, and this plan spans {len(plan.nodes)}."
        raise Refusal("usage", message, fix="Use `export kubernetes`, or `up` with each --host.")
    # Compose keeps the compile cache with its project, and carries the guard in the file.
    mounts = [replace(one, source=_COMPILE_VOLUME) if one.role == "compile" else one for one in container.mounts]
    service: dict[str, Any] = {
        "image": image_for(container, node),
        "container_name": plan.name,
        "entrypoint": list(container.entrypoint),
        "command": list(container.command),
        "environment": dict(container.env),
        "ports": [published_port(*container.published)],
        "devices": list(container.devices),
        "group_add": groups(node),
        **_options([*flags(container), *engine_flags(node)]),
        "volumes": [volume(mount) for mount in mounts if mount.role != "guard"],
        # Other users' launches read these to leave our GPUs alone.
        "labels": dict(container.labels),
        "restart": plan.spec.restart,
        "healthcheck": {
            "test": ["CMD", *health_command(f"127.0.0.1:{INNER_PORT}", plan.spec.restart != "no")],
            "interval": "10s",
            "timeout": "60s",
            "retries": 6,
            "start_period": f"{startup_seconds(plan)}s",
        },
    }
    shared: dict[str, Any] = {"volumes": {_COMPILE_VOLUME: {}}} if container.mount("compile") else {}
    if turns := container.mount("turns"):
        shared["volumes"] = {**shared.get("volumes", {}), turns.source: {"name": turns.source}}
    if guard := container.mount("guard"):
        service["configs"] = [{"source": "guard", "target": f"{guard.target}/{GUARD_FILE}"}]
        shared["configs"] = {"guard": {"content": literal(guard_source())}}
    service = literal(service)
    for name in container.secret_names:
        service["environment"][name] = None if name == "HF_TOKEN" else f"${{{name}:?Set {name} in your shell}}"
    service["labels"][OWNER] = service["labels"][OWNER] or _ANY_OWNER
    project = project_name(plan.name, plan)
    return {"name": project, "services": {"vllm": {key: value for key, value in service.items() if value}}, **shared}


def project_name(name: str, plan: Plan) -> str:
    """Compose takes over every container of a project with the same name, also a colleague's."""
    return f"{_project_word(name)}-{_project_word(plan.nodes[0].owner) or _ANY_OWNER}"


def compose_notes(plan: Plan) -> list[str]:
    target = plan.nodes[0].target
    notes = ["Compose takes HF_TOKEN from its environment or a .env file, not from `hf auth login`."]
    if required := [name for name in container_of(plan, 0).secret_names if name != "HF_TOKEN"]:
        notes.append(f"It refuses to start unless these are set there too: {', '.join(required)}.")
    if target is None:
        notes.append("No host was checked: make sure that the file's port and HIP_VISIBLE_DEVICES are free there.")
    elif target.host:
        notes.append(f"Copy the file to {target.host} and run there: docker compose -f FILE up -d")
    in_the_way = dict.fromkeys([*([plan.name] if plan.placement.already_running else []), *plan.placement.replaces])
    return [*notes, *(f"{name} is running now: stop it first." for name in in_the_way)]


def _project_word(text: str) -> str:
    return re.sub(r"[^a-z0-9_-]", "-", text.lower())


def _options(words: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, _, value in (flag.partition("=") for flag in words):
        if name in _LISTS:
            options.setdefault(_LISTS[name], []).append(value)
        else:
            options[name.lstrip("-").replace("-", "_")] = int(value) if name == "--pids-limit" else value
    return options


def literal(value: Any) -> Any:
    """Compose expands $NAME in every value."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
