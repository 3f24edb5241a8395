"""Read which vLLM a host has installed, and what would keep a process of it alive."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from instinct_serve.hosts.facts import Engine, Host, Installed
from instinct_serve.hosts.findings import Finding
from instinct_serve.hosts.readout import Part
from instinct_serve.runtimes.choice import offering_another

_INSTALL = "https://docs.vllm.ai/en/latest/getting_started/installation/gpu.html"


def as_process_host(host: Host, parts: Mapping[str, Part], asked: str | None) -> Host:
    """`asked` is --vllm."""
    said, session = parts.get("vllm", Part()), parts.get("session", Part())
    kept_by = next((word for word in ("units", "scheduled", "systemd") if session.value(word)), "")
    facts = {key: said.value(key) or "" for key in ("path", "python", "version", "build")}
    vllm = Installed(**facts, kept_by=kept_by) if facts["path"] else None
    host = replace(host, vllm=vllm, images=(vllm.image,) if vllm else (), image_builds={}, image_disk=None)
    engine = Engine("process", "process", version=vllm.version if vllm else "", rootless=True)
    return replace(host, engine=replace(engine, findings=tuple(_findings(host, asked, said.code is None))))


def _findings(host: Host, asked: str | None, timed_out: bool) -> Iterator[Finding]:
    if not (vllm := host.vllm):
        where = f"{asked} is no program on {host.label}." if asked else f"{host.label} has no vllm on its PATH."
        fix = f"Name it with --vllm PATH; over SSH no virtual environment is active. To install it: {_INSTALL}."
        finding = Finding("vllm", where, fix, "vllm_not_found", True)
        yield finding if asked else offering_another(finding, host, "process")
    elif not vllm.python:
        message = f"No Python was found for {vllm.path}."
        yield Finding("vllm", message, "Give --vllm the program in its environment's bin.", "vllm_not_found", True)
    elif vllm.build == "cuda":
        message = f"{vllm.path} is the CUDA build of vLLM {vllm.version}, which finds no AMD GPU."
        fix = f"pip takes that build unless it is given vLLM's ROCm index and Python 3.12. See {_INSTALL}"
        yield Finding("vllm", message, fix, "wrong_image", True)
    elif vllm.build == "cpu":
        message = f"{vllm.path} is the CPU build of vLLM {vllm.version}. It will leave the GPUs idle, and be slow."
        yield Finding("vllm", message, f"Install the ROCm build: {_INSTALL}", "wrong_image")
    elif not vllm.release:
        why = "did not tell its version in time" if timed_out else "states no release"
        message = f"{vllm.path} {why}, so it is planned for as the newest."
        yield Finding("vllm", message, f"See whether this works there: {vllm.path} --version", "wrong_image")
