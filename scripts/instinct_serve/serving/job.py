"""Start job.sh on a host. It outlives our connection; observe.py follows it."""

import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from instinct_serve import packages
from instinct_serve.arguments import value_of
from instinct_serve.diagnosis.causes import Circumstances, diagnose
from instinct_serve.diagnosis.logtext import clean_lines
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hosts.checks import has_image
from instinct_serve.planning.container import (
    GUARD_FILE,
    INNER_HUB_CACHE,
    guard_mount,
    guard_source,
    is_guarded,
    secret_names,
)
from instinct_serve.planning.docker import docker_run, image_for
from instinct_serve.planning.labels import JOB, OWNER, PREFIX, labels_of, own_tenants, tenants
from instinct_serve.planning.placement import Site
from instinct_serve.planning.plan import Node
from instinct_serve.serving.launch import Launch
from instinct_serve.shell import Shell

# The command substitution returns when the job has given its verdict and let go of its output.
_DETACH = 'exec 3<&0; verdict=$(INSTINCT_JOB=$1 setsid sh -s "$1" <&3 3<&- 2>&1 &); printf "%s\\n" "$verdict"'
_DOWNLOAD = (
    "import sys, huggingface_hub as hub; repo, revision, cache, *files = sys.argv[1:]; "
    "hub.snapshot_download(repo, revision=revision, cache_dir=cache, allow_patterns=files)"
)
_GATE_SECONDS = 12 * 3600
_RELEASE_SECONDS = 60


@dataclass(frozen=True)
class Verdict:
    """Either the place is claimed, or `newcomers` lists the launches that the host has now."""

    claimed: bool
    engine_start: str = ""
    newcomers: tuple[str, ...] = ()


def job_folder(node: Node, job_id: str) -> str:
    return f"{node.state_folder}/jobs/{job_id}"


def start_job(
    shell: Shell,
    launch: Launch,
    rank: int,
    site: Site,
    files: Sequence[str],
    secrets: Mapping[str, str],
    seen: set[str],
) -> Verdict:
    lines = [
        *_exports(launch, site, secrets),
        *(f"{name}={shlex.quote(value)}" for name, value in _settings(launch, rank, site, files, seen).items()),
        *(f"{name}() {{ {body}; }}" for name, body in _functions(launch, rank, site, files).items()),
        Path(__file__).with_name("job.sh").read_text(encoding="utf-8"),
    ]
    result = shell.run(["sh", "-c", _DETACH, "sh", launch.jobs[rank].id], stdin="\n".join(lines), timeout=120)
    for words in map(str.split, result.stdout.splitlines()):
        if words[:2] == ["instinct-job", "claimed"]:
            return Verdict(True, "".join(words[2:]))
        if words[:2] == ["instinct-job", "changed"]:
            return Verdict(False, newcomers=tuple(words[2:]))
    said = clean_lines(result.stdout + result.stderr)
    found = diagnose(said, Circumstances(exit_code=1))
    if found.cause not in ("unknown", "none"):
        raise Refusal(found.cause, f"{site.host.label}: {found.message}", found.fix, evidence=list(found.evidence))
    raise Refusal(
        "launch_failed",
        f"The launch could not begin on {site.host.label}: {' '.join(said[-2:])[:300] or 'no answer in time'}.",
        fix=f"The host needs flock and setsid (util-linux), and {site.host.state_folder} must be writable.",
    )


def _exports(launch: Launch, site: Site, secrets: Mapping[str, str]) -> Iterator[str]:
    endpoint = {name: value for name, value in launch.plan.env.items() if name == "HF_ENDPOINT"}
    yield from (f"export {name}={shlex.quote(value)}" for name, value in {**endpoint, **secrets}.items())
    yield f"token_file={shlex.quote(site.host.token_file or '/dev/null')}"


def _settings(launch: Launch, rank: int, site: Site, files: Sequence[str], seen: set[str]) -> dict[str, str]:
    plan, host = launch.plan, site.host
    node = plan.nodes[rank]
    leaving = [t for t in own_tenants(host) if t.name in plan.replaces or (t.name == plan.name and not t.live)]
    known = {(tenant.container_id or "")[:12] or tenant.job or "" for tenant in tenants(host)} | seen
    # sysfs counts the memory of a whole card, which says nothing of one partition.
    whole = [gpu for gpu in host.gpus if gpu.index in node.gpus and gpu.partition in (None, "SPX")]
    watched = [] if launch.force and "gpus" in plan.pinned else [gpu.render_node for gpu in whole if gpu.render_node]
    return {
        "engine": node.engine,
        "job": launch.jobs[rank].id,
        "folder": job_folder(node, launch.jobs[rank].id),
        "known": " ".join(sorted(known)),
        "leaving": " ".join(tenant.container_id for tenant in leaving if tenant.container_id),
        "downloads": "1" if files else "",
        "pull_command": "" if has_image(host, plan.image) else shlex.join([node.engine, "pull", image_for(plan, node)]),
        "gate_seconds": str(_GATE_SECONDS if plan.is_group else 0),
        "host_ports": f"{plan.port:04X} {plan.master_port:04X}" if plan.is_group and rank == 0 else "",
        "render_nodes": " ".join(path.rpartition("/")[2] for path in watched),
        "busy_bytes": str(bundled("host_checks")["busy"]["used_mib"] << 20),
        "release_seconds": str(_RELEASE_SECONDS if leaving or launch.tried else 0),
    }


def _functions(launch: Launch, rank: int, site: Site, files: Sequence[str]) -> dict[str, str]:
    plan, job = launch.plan, launch.jobs[rank].id
    node = plan.nodes[rank]
    own = {JOB: job, f"{PREFIX}asked": launch.asked_digest}
    claim = {**labels_of(plan, rank), **own, f"{PREFIX}claim": job, f"{PREFIX}name": plan.name}
    # Podman reads a volume's labels as CSV.
    claim = {key: re.sub(r'[,"]', " ", value) for key, value in claim.items()}
    repo, revision = plan.model_id, value_of(plan.arguments, "--revision") or "main"
    in_image = [
        *(node.engine, "run", "--rm", "--name", f"{job}-download", *_labels({OWNER: node.owner, JOB: job})),
        # With vLLM's own variables: a mirror or a proxy that it needs, the download needs too.
        *(word for name, value in plan.env.items() for word in ("-e", f"{name}={value}")),
        *(word for name in secret_names(plan, rank) for word in ("-e", name)),
        *("-v", f"{node.hub_cache}:{INNER_HUB_CACHE}"),
        *("--entrypoint", "python3", image_for(plan, node), "-c", _DOWNLOAD, repo, revision, INNER_HUB_CACHE, *files),
    ]
    return {
        "make_folders": _make_folders(launch, rank),
        "create_claim": shlex.join([node.engine, "volume", "create", *_labels(claim)])
        + f' --label "{PREFIX}pid=$$" --label "{PREFIX}boot=$1" "$job"',
        "download_here": shlex.join(_downloader(site, repo, revision, files) if files else ["false"]),
        "download_in_image": shlex.join(in_image),
        "run_container": shlex.join(docker_run(plan, rank, own)),
    }


def _make_folders(launch: Launch, rank: int) -> str:
    """Docker would make missing folders itself, but as root."""
    plan = launch.plan
    node = plan.nodes[rank]
    cache, jobs = shlex.quote(node.hub_cache), shlex.quote(f"{node.state_folder}/jobs")
    steps = [f"{{ mkdir -p {cache} 2>/dev/null; mkdir -p {jobs}; }}"]
    if is_guarded(plan, rank):
        folder = shlex.quote(guard_mount(node).source)
        steps += [
            f"mkdir -p {folder}",
            f'printf %s {shlex.quote(guard_source())} >{folder}/"$job"',
            f'chmod 644 {folder}/"$job"',
            f'mv {folder}/"$job" {folder}/{GUARD_FILE}',
        ]
    return " && ".join(steps)


def _downloader(site: Site, repo: str, revision: str, files: Sequence[str]) -> list[str]:
    """What can download while the image is still being pulled."""
    host = site.host
    tools = {path.rpartition("/")[2]: path for path in host.downloaders}
    hf = ["download", "--revision", revision, "--cache-dir", host.hub_cache, "--", repo, *files]
    if not host.hub_cache_writable:
        return ["false"]
    if site.target.host is None and packages.available("huggingface_hub"):
        search_path = f"PYTHONPATH={':'.join(filter(None, sys.path))}"
        return ["env", search_path, sys.executable, "-c", _DOWNLOAD, repo, revision, host.hub_cache, *files]
    if "hf" in tools:
        return [tools["hf"], *hf]
    return [tools["uvx"], "--from", "huggingface_hub", "hf", *hf] if "uvx" in tools else ["false"]


def _labels(labels: Mapping[str, str]) -> list[str]:
    return [word for key, value in labels.items() for word in ("--label", f"{key}={value}")]
