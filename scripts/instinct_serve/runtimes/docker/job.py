"""Write the script of one job: its settings and its engine commands, then job.sh."""

import json
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace

from instinct_serve import packages
from instinct_serve.arguments import parse_arguments, value_of
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled, joined_source, source
from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.images import has_image
from instinct_serve.models.names import is_folder
from instinct_serve.planning.container import GUARD_FILE, INNER_HUB_CACHE, ContainerSpec, Mount, guard_source
from instinct_serve.planning.plan import LOOPBACK, Node
from instinct_serve.planning.reservations import JOB, MOUNT, OWNER, PREFIX, reservations
from instinct_serve.runtimes.docker.command import docker_run, each, feeding, image_for, labels, secrets_by
from instinct_serve.runtimes.keeper import health_command
from instinct_serve.runtimes.seam import Download, Job, Link, Preparation

DOWNLOAD = (
    "import sys, huggingface_hub as hub; repo, revision, cache, *files = sys.argv[1:]; "
    "hub.snapshot_download(repo, revision=revision, cache_dir=cache, allow_patterns=files)"
)
_BARRIER_SECONDS = 12 * 3600
_CACHE_TO_READ = "/opt/instinct-cache"
_STALL_SECONDS = 1800
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_PROVER = (
    "diagnosis/logtext.py",
    "diagnosis/answers.py",
    "diagnosis/pooling.py",
    "inside/keeper.py",
    "inside/prove.py",
)


def job_folder(node: Node, job: Job) -> str:
    return f"{node.state_folder}/jobs/{job.id}"


def job_script(job: Job, spec: ContainerSpec, node: Node, before: Preparation, secrets: Mapping[str, str]) -> str:
    if node.engine.sudo and (name := next((name for name, value in secrets.items() if "\n" in value), None)):
        raise Refusal("usage", f"{name} holds a line break, which cannot pass through sudo.", "Put it in a file.")
    spec, proxies = labelled(spec, job), _proxies(spec, before.host)
    spec = replace(spec, labels={**spec.labels, **({f"{PREFIX}proxies": " ".join(proxies)} if proxies else {})})
    # By name, like a secret: a proxy's address may hold a password.
    spec = replace(spec, secret_names=(*spec.secret_names, *proxies))
    return script(job, spec, node, before, secrets, {}, _engine_functions(job, spec, node, before))


def labelled(spec: ContainerSpec, job: Job) -> ContainerSpec:
    return replace(spec, labels={**spec.labels, JOB: job.id, f"{PREFIX}secrets": " ".join(spec.secret_names)})


def script(
    job: Job,
    spec: ContainerSpec,
    node: Node,
    before: Preparation,
    secrets: Mapping[str, str],
    settings: Mapping[str, object],
    functions: Mapping[str, str],
) -> str:
    """`settings` and `functions` are the runtime's own, and win."""
    own = {name: value for name, value in spec.env.items() if name == "HF_ENDPOINT" or name.lower() in _PROXIES}
    peers = {value_of(parse_arguments(spec.command[2:], ""), "--master-addr"), spec.env.get("VLLM_HOST_IP")}
    peers.add(spec.published[0] if spec.published else None)
    functions = {
        "make_folders": make_folders(spec, node),
        "download_here": download_here(node, before),
        "files_are_there": shlex.join(["ls", "-dL", "--", "/", *(m.source for m in spec.mounts if m.role == "file")]),
        **functions,
    }
    lines = [
        source("runtimes/proxies.sh", "runtimes/notices.sh", "runtimes/docker/swap.sh"),
        f"export_proxies {shlex.quote(','.join(sorted(filter(None, peers - {LOOPBACK, '0.0.0.0', '::'}))))}",
        # What the user set in one letter case wins over the host's in the other.
        *(f"unset {name.swapcase()}" for name in (*own, *secrets) if name.lower() in _PROXIES),
        *(f"export {name}={shlex.quote(value)}" for name, value in {**own, **secrets}.items()),
        *(f"{name}={shlex.quote(str(it))}" for name, it in {**_settings(job, spec, node, before), **settings}.items()),
        through_sudo(node),
        *(f"{name}() {{ {body}; }}" for name, body in functions.items()),
    ]
    return "\n".join([*lines, source("runtimes/docker/job.sh")])


def through_sudo(node: Node) -> str:
    """Shell text after which the engine's name runs it, with sudo if need be."""
    engine, sudo = node.engine, "sudo " * node.engine.sudo
    function = f'{engine.command}() {{ sudo -n {engine.command} "$@"; }}'
    return f"runtime={shlex.quote(sudo + engine.kind)}; {function if sudo else ':'}"


def _proxies(spec: ContainerSpec, host: Host) -> tuple[str, ...]:
    """The host's variables that a container gets. One with its own network cannot reach the host's loopback."""
    names = [name for name, is_loopback in host.proxies.items() if not (is_loopback and spec.published)]
    own = {name.lower() for name in (*spec.env, *spec.secret_names)}
    wanted = [name for name in (*names, *["no_proxy"] * bool(names)) if name not in own]
    return (*wanted, *map(str.upper, wanted))


def _claim(job: Job, spec: ContainerSpec, before: Preparation) -> dict[str, str]:
    claim = {**spec.labels, f"{PREFIX}claim": job.id, f"{PREFIX}name": spec.name, f"{PREFIX}image": spec.image}
    claim |= {PREFIX + key: value for key, value in before.also_held.items()}
    return claim | {MOUNT + mount.target: mount.source for mount in spec.mounts if mount.role in ("hub", "compile")}


def _settings(job: Job, spec: ContainerSpec, node: Node, before: Preparation) -> dict[str, object]:
    host, engine = before.host, node.engine.command
    known = {
        one for held in reservations(host) for one in ((held.container_id or "")[:12], held.job) if one
    } | before.seen
    sudo = ["sudo", "-n"] * node.engine.sudo
    return {
        "engine": engine,
        "sudo": " ".join(sudo),
        "claim_notice": json.dumps(
            ["sudo " * node.engine.sudo + node.engine.kind, "", spec.name, _claim(job, spec, before)]
        ),
        "job": job.id,
        "folder": job_folder(node, job),
        "known": " ".join(sorted(known)),
        "leaving": " ".join(f"{container}={address}" for container, address in before.leaving.items()),
        "starts": "1" * before.starts,
        "address": before.address,
        "restart": before.restart,
        "links": "1" * bool(before.link),
        "keeper": source("inside/keeper.py"),
        "prover": joined_source(*_PROVER),
        "stall_seconds": _STALL_SECONDS,
        "ledger": f"{node.state_folder}/fetched",
        "image": image_for(spec, node),
        "model_folders": _in_cache(node, [before.model, *(one.model for one in before.companions)]),
        "fetches": _in_cache(node, [one.model for one in before.downloads]),
        "volume": compiled.source if (compiled := spec.mount("compile")) and before.starts else "",
        "is_change": "1" if before.also_held else "",
        "preflight": ",".join(before.preflight if before.starts else ()),
        "token_file": host.token_file or "/dev/null",
        "downloads": ("image" if download_here(node, before) == "false" else "host") if before.downloads else "",
        "pull_command": ""
        if has_image(host, spec.image)
        else shlex.join([*sudo, engine, "pull", image_for(spec, node)]),
        "barrier_seconds": _BARRIER_SECONDS * before.has_barrier,
        "host_ports": " ".join(f"{port:04X}" for port in before.ports),
        "render_nodes": " ".join(path.rpartition("/")[2] for path in before.idle),
        "busy_bytes": before.others_bytes or bundled("host_checks")["busy"]["used_mib"] << 20,
        "release_seconds": before.release_seconds,
    }


def _in_cache(node: Node, models: list[str]) -> str:
    """One folder on each line."""
    return "\n".join(f"{node.hub_cache}/models--{one.replace('/', '--')}" for one in models if not is_folder(one))


def _engine_functions(job: Job, spec: ContainerSpec, node: Node, before: Preparation) -> dict[str, str]:
    engine, run, feed = node.engine.command, docker_run(spec, node), feeding(spec.secret_names, node)
    # Podman reads a volume's labels as CSV.
    claim = {key: re.sub(r'[,"]', " ", value) for key, value in _claim(job, spec, before).items()}
    in_image = [
        *(engine, "run", "--rm", "--name", f"{job.id}-download", *labels({OWNER: node.owner, JOB: job.id})),
        # With vLLM's own variables: a mirror or a proxy that it needs, the download needs too.
        *each("-e", (f"{name}={value}" for name, value in spec.env.items())),
        *secrets_by(spec.secret_names, node),
        *("-v", f"{node.hub_cache}:{INNER_HUB_CACHE}", "--entrypoint", "python3", image_for(spec, node)),
    ]
    if any(before.host.proxies.values()):
        # A proxy on the host's loopback is within reach only on the host's network.
        names = [name for name in _proxies(replace(spec, published=None), before.host) if name not in spec.secret_names]
        in_image[3:3] = ["--network=host", *(() if node.engine.sudo else each("-e", names))]
        download_feed = feeding([*spec.secret_names, *names], node)
    else:
        download_feed = feed
    fetch = (
        [*in_image, "-c", DOWNLOAD, one.model, one.revision, INNER_HUB_CACHE, *one.files] for one in before.downloads
    )
    return {
        "create_claim": "post_claim 2>/dev/null; $briefly "
        + shlex.join([engine, "volume", "create", *labels(claim)])
        + f' --label "{PREFIX}pid=$$" --label "{PREFIX}boot=$1" "$job"',
        "download_in_image": " && ".join(download_feed + shlex.join(one) for one in fetch) or "false",
        "run_container": feed + shlex.join([*run[:3], *_health_check(node, before), *run[3:]]),
        "run_preflight": feed + _preflight(job, spec, node, before),
        "run_link": shlex.join(_link(job, spec, node, before.link) if before.link else ["false"]),
    }


def _preflight(job: Job, spec: ContainerSpec, node: Node, before: Preparation) -> str:
    """The server's own container, less its port and labels. As root, it must not write into the user's cache."""
    mounts = [Mount("hub", node.hub_cache, _CACHE_TO_READ, True), *(m for m in spec.mounts if m.read_only)]
    mounts += [replace(m, read_only=True) for m in spec.mounts if m.role == "file" and not m.read_only]
    own = {OWNER: node.owner, JOB: job.id}
    asking = replace(spec, name=f"{job.id}-preflight", command=(), mounts=tuple(mounts), labels=own, published=None)
    words = docker_run(replace(asking, entrypoint=("vllm",)), node)
    words = [word for word in words[3:-3] if word != "--network=host" or not spec.published]
    repository = "" if is_folder(before.model) else f"{_CACHE_TO_READ}/models--{before.model.replace('/', '--')}"
    start = [node.engine.command, "run", "--rm", *words, "--entrypoint", "python3", image_for(spec, node)]
    start += ["-c", source("inside/preflight.py")]
    return f'$briefly {shlex.join(start)} "$1" {shlex.join([repository, *spec.command])}'


def _health_check(node: Node, before: Preparation) -> list[str]:
    """Podman runs none without systemd, and before 5.1 it could not start the container again."""
    if not before.address or node.engine.kind == "podman":
        return []
    command = shlex.join(health_command(before.address, before.restart != "no"))
    return [f"--health-cmd={command}", "--health-interval=15s", "--health-timeout=60s", "--health-start-period=12h"]


def _link(job: Job, spec: ContainerSpec, node: Node, link: Link) -> list[str]:
    words = [node.engine.command, "run", "--rm", "--name", f"{job.id}-link", "--network=host", "--entrypoint=python3"]
    return [*words, *labels({OWNER: node.owner, JOB: job.id}), image_for(spec, node), *link_arguments(link)]


def link_arguments(link: Link) -> list[str]:
    """For Python."""
    return ["-I", "-S", "-c", source("inside/link.py"), link.address, str(link.port), link.token, str(link.workers)]


def make_folders(spec: ContainerSpec, node: Node) -> str:
    """Docker would make missing folders itself, but as root."""
    cache, jobs = shlex.quote(node.hub_cache), shlex.quote(f"{node.state_folder}/jobs")
    steps = [f"{{ mkdir -p {cache} 2>/dev/null; mkdir -p {jobs}; }}"]
    if guard := spec.mount("guard"):
        folder = shlex.quote(guard.source)
        steps += [
            f"mkdir -p {folder}",
            f'printf %s {shlex.quote(guard_source())} >{folder}/"$job"',
            f'chmod 644 {folder}/"$job"',
            f'mv {folder}/"$job" {folder}/{GUARD_FILE}',
        ]
    return " && ".join(steps)


def download_here(node: Node, before: Preparation) -> str:
    commands = [_downloader(node, before.host, one) for one in before.downloads]
    return " && ".join(dict.fromkeys(map(shlex.join, commands))) or "false"


def _downloader(node: Node, host: Host, wanted: Download) -> list[str]:
    """What can download while the image is still being pulled."""
    repo, revision, files = wanted.model, wanted.revision, wanted.files
    tools = {path.rpartition("/")[2]: path for path in host.downloaders}
    hf = ["download", "--revision", revision, "--cache-dir", host.hub_cache, "--", repo, *files]
    if not host.hub_cache_writable:
        return ["false"]
    if node.target and node.target.host is None and packages.available("huggingface_hub"):
        search_path = f"PYTHONPATH={':'.join(filter(None, sys.path))}"
        return ["env", search_path, sys.executable, "-c", DOWNLOAD, repo, revision, host.hub_cache, *files]
    if "hf" in tools:
        return [tools["hf"], *hf]
    return [tools["uvx"], "--from", "huggingface_hub", "hf", *hf] if "uvx" in tools else ["false"]
