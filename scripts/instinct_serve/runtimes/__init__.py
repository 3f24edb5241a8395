"""The only code that knows what runs vLLM: an engine's container, a plain process or a Slurm job."""

from dataclasses import replace
from typing import TYPE_CHECKING

from instinct_serve.files import source
from instinct_serve.hosts.facts import ENGINES, Access, Host
from instinct_serve.hosts.probe import probe, read_host
from instinct_serve.hosts.readout import Part
from instinct_serve.runtimes.docker.inventory import parse_containers, with_engine
from instinct_serve.runtimes.notices import held_by, with_notices
from instinct_serve.runtimes.process.inventory import as_process_host
from instinct_serve.shell import Shell

if TYPE_CHECKING:
    from instinct_serve.planning.plan import Plan

_SCRIPTS = ("runtimes/notices.sh", "runtimes/docker/inventory.sh", "runtimes/process/inventory.sh")


def inspect_host(
    shell: Shell, label: str, hf_cache: str | None = None, model: str = "", access: Access | None = None
) -> Host:
    """The host's own facts and its runtime's, in one round trip. The launches are those of every runtime."""
    access = access or Access()
    if access.runtime == "slurm":
        from instinct_serve.runtimes.slurm.inventory import inspect_login

        return held_by("slurm", inspect_login(shell, label, hf_cache, model))
    is_process = access.runtime == "process"
    settings = {
        "ENGINES": str(access.runtime) if access.runtime in ENGINES else "podman docker",  # the last that is there
        "SUDO": "sudo -n " * access.sudo,
        "MORE_PARTS": "vllm session" * is_process,
        "VLLM": access.vllm or "",
        "INSTALLED": source("inside/installed.py") if is_process else "",
    }
    parts = probe(shell, label, _SCRIPTS, hf_cache, model, settings)
    host = with_engine(read_host(parts, label, bool(hf_cache)), parts, access)
    host = held_by("sudo " * access.sudo + host.engine.kind, host)
    launches = parts.get("launches", Part())
    own = held_by("process", replace(host, containers=parse_containers(launches, ())))
    host = with_notices(replace(host, containers=(*host.containers, *own.containers)), launches)
    return as_process_host(host, parts, access.vllm) if is_process else host


def command_of(plan: "Plan", rank: int) -> str:
    """One rank's command line, ready to paste. The imports are late, since `detect` needs none of them."""
    from instinct_serve.planning.container import container_of
    from instinct_serve.runtimes.docker import command as docker
    from instinct_serve.runtimes.process import command as process

    if plan.runtime == "slurm":
        from instinct_serve.runtimes.slurm.export import line_to_paste

        return line_to_paste(plan)
    spec, node = container_of(plan, rank), plan.nodes[rank]
    if plan.runtime == "process":
        return process.line_to_paste(spec, node, plan.spec.vllm or "vllm")
    return docker.line_to_paste(spec, node)
