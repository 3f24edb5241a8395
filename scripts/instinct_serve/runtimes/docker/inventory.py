"""Read what Docker or Podman says of itself, its images and its containers."""

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from instinct_serve.hosts.facts import ENGINES, Access, Container, Engine, Host
from instinct_serve.hosts.findings import Finding
from instinct_serve.hosts.images import short_name
from instinct_serve.hosts.readout import Part
from instinct_serve.runtimes.choice import offering_another

_OWNER_LABEL = "instinct-serve.owner"
_BOOT_LABEL = "instinct-serve.boot"
_RUNNING = ("running", "paused", "restarting", "stopping")
# A container or a claim may go between being listed and being inspected.
_VANISHED = re.compile(r"no such (container|object|volume)", re.IGNORECASE)
_NOT_A_COMPLAINT = re.compile(
    r"(boot|claim|command|container|image|disk_\w+) |Emulate Docker CLI|WARN|time=\S+ level=warn"
)


def with_engine(host: Host, parts: Mapping[str, Part], access: Access) -> Host:
    info, listing, images = (parts.get(name, Part()) for name in ("engine", "containers", "images"))
    command = info.value("command") or ("docker" if "engine" in parts else "")
    engine = replace(parse_engine(command, info, listing, images), sudo=access.sudo)
    if not command and access.runtime in ENGINES:
        engine = replace(engine, command=access.runtime, kind=access.runtime)
    builds = parse_builds(images, engine.kind)
    host = replace(
        host,
        engine=engine,
        images=tuple(builds),
        image_builds=builds,
        image_disk=info.disk(),
        containers=parse_containers(listing, {gpu.render_node for gpu in host.gpus if gpu.render_node}),
        claims=parse_claims(listing),
    )
    return replace(host, engine=replace(engine, findings=tuple(engine_findings(host, access.runtime))))


def engine_findings(host: Host, asked: str | None = None) -> Iterator[Finding]:
    engine = host.engine
    name = engine.kind.capitalize()
    files = host.device_files
    is_let_in = all(file.usable for file in files) and not all(file.open_to_all for file in files)
    if engine.rootless and engine.runtime != "crun" and is_let_in:
        message = f"Rootless {engine.kind} with {engine.runtime or 'this runtime'} drops the groups that open the GPUs."
        fix = "Use Podman with the crun runtime, or a Docker engine that runs as root."
        yield Finding("device_access", message, fix, "device_permission")
    if host.selinux_blocks_devices and engine.kind == "podman":
        fix = "sudo setsebool -P container_use_devices true"
        yield Finding("selinux", "SELinux keeps containers from using devices.", fix, "device_permission")
    if engine.state == "running":
        return
    if engine.state == "absent" and asked:
        message, fix = f"{name} is not installed on {host.label}.", "Install it."
    elif engine.state == "absent":
        message = f"Neither Docker nor Podman is installed on {host.label}."
        fix = "Install Docker Engine: https://docs.docker.com/engine/install/"
    elif engine.sudo and "sudo" in engine.detail:
        message = f"`sudo -n {engine.command}` does not work for {host.user}: {engine.detail}"
        fix = f"--sudo needs a sudoers rule with NOPASSWD for {engine.command}, since a launch goes on without you."
    elif engine.kind == "podman":
        message, fix = f"Podman does not work for {host.user}: {engine.detail}", "See what is wrong with: podman info"
    elif engine.state == "forbidden":
        message = f"{host.user} is not permitted to use {name}: {engine.detail}"
        fix = f"Run this, then log in again: sudo usermod -aG docker {shlex.quote(host.user)}"
    else:
        message = f"{name} is installed but not running: {engine.detail}"
        fix = "Start it: sudo systemctl start docker. If it is running, check DOCKER_HOST and: docker context ls"
    yield offering_another(Finding("docker", message, fix, "docker_unavailable", True), host, engine.kind)


def parse_engine(command: str, info: Part, *listings: Part) -> Engine:
    """An engine whose `listings` failed is not running: an empty list would pass for an idle host."""
    if not command:
        return Engine(state="absent")
    facts, info = _split_off_json(info)
    podman = facts.get("host") or {}
    kind = "podman" if podman or command == "podman" or "podman" in info.text.lower() else "docker"
    problems = [*(facts.get("ServerErrors") or []), *(_problem(part) for part in (info, *listings))]
    if problem := next(filter(None, problems), None):
        state = "forbidden" if "permission denied" in problem.lower() else "stopped"
        return Engine(command, kind, state, detail=problem[:300])
    return Engine(
        command,
        kind,
        version=facts.get("ServerVersion") or (facts.get("version") or {}).get("Version", ""),
        rootless=bool(podman.get("security", {}).get("rootless"))
        or "name=rootless" in (facts.get("SecurityOptions") or []),
        runtime=facts.get("DefaultRuntime") or podman.get("ociRuntime", {}).get("name", ""),
    )


def _split_off_json(info: Part) -> tuple[dict[str, Any], Part]:
    """Docker prints it on one line, Podman on many."""
    match = re.search(r"^\{.*\}$", info.text, re.MULTILINE | re.DOTALL)
    return (_json(match[0]) or {}, Part(info.text.replace(match[0], ""), info.code)) if match else ({}, info)


def parse_builds(listing: Part, kind: str) -> dict[str, frozenset[str]]:
    """What tells each reference's build apart. Engines differ in which of its two hashes they call its id."""
    builds: dict[str, frozenset[str]] = {}
    for row in listing.values("image"):
        repository, tag, digest, identifier = [*row.split(), *["<none>"] * 4][:4]
        known = {one.removeprefix("sha256:")[:12] for one in (digest, identifier) if one != "<none>"}
        # Podman files what was built or loaded here under localhost/.
        for name in (repository, repository.removeprefix("localhost/") if kind == "podman" else repository):
            for reference in map(short_name, (f"{name}:{tag}", f"{name}@{digest}")):
                if "<none>" not in reference:
                    builds[reference] = builds.get(reference, frozenset()) | known
    return builds


def parse_claims(listing: Part) -> tuple[Mapping[str, str], ...]:
    """The probe lists claims whose pid is alive. After a reboot that pid is another process's."""
    claims = (_json(row) for row in listing.values("claim"))
    return tuple(labels for labels in claims if labels and labels.get(_BOOT_LABEL) == listing.value("boot"))


def parse_containers(listing: Part, gpu_render_nodes: Collection[str]) -> tuple[Container, ...]:
    return tuple(_container(fields, gpu_render_nodes) for row in listing.values("container") if (fields := _json(row)))


def _container(fields: list[Any], gpu_render_nodes: Collection[str]) -> Container:
    identifier, name, status, labels, asked_ports, bound_ports, devices, mounted, created = fields
    running = status in _RUNNING
    bindings = (binding for ports in (asked_ports, bound_ports) for binding in _tcp_bindings(ports or {}))
    ports = {int(port) for binding in bindings if (port := str(binding.get("HostPort"))).isdecimal() and int(port)}
    given = {device.get("PathOnHost") for device in devices or []} & set(gpu_render_nodes)
    # Passing every GPU is the habit of any ROCm container, a monitoring agent too. It reserves nothing.
    reserves = running and _OWNER_LABEL not in (labels or {}) and len(given) < len(gpu_render_nodes)
    nodes = tuple(sorted(given)) if reserves else ()
    mounts = {mount["Destination"]: mount.get("Source", "") for mount in mounted or []}
    return Container(
        identifier,
        name.lstrip("/"),
        running,
        labels or {},
        tuple(sorted(ports)),
        status,
        nodes,
        mounts,
        seconds_of(created),
    )


def seconds_of(moment: str) -> float:
    """The engines write nanoseconds, and a zone in several ways."""
    parts = re.match(r"(\d{4}-\d\d-\d\d)[T ]([\d:]{8})[.\d]* ?(?:([+-]\d\d):?(\d\d))?", moment)
    if not parts or parts[1] < "1970":
        return 0
    return datetime.fromisoformat(f"{parts[1]}T{parts[2]}{parts[3] or '+00'}:{parts[4] or '00'}").timestamp()


def _tcp_bindings(ports: Mapping[str, Any]) -> list[Any]:
    return [binding for port, bindings in ports.items() if not port.endswith("/udp") for binding in bindings or []]


def _problem(part: Part) -> str | None:
    if part.code is None:
        return "it did not answer in time"
    complaints = _complaints(part)
    serious = [line for line in complaints if not _VANISHED.search(line)]
    if part.code and (serious or not complaints):
        return " ".join(serious[:2]) or f"it exited with code {part.code}"
    return None


def _complaints(part: Part) -> list[str]:
    return [line.strip() for line in part.text.split("\n") if line.strip() and not _NOT_A_COMPLAINT.match(line)]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
