"""Write the scripts of one try: to fetch and submit, to hold the job, and to run the server."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace

from instinct_serve.files import bundled, source
from instinct_serve.hardware import Hardware
from instinct_serve.planning.container import GUARD_FILE, ContainerSpec, guard_source
from instinct_serve.planning.plan import Node
from instinct_serve.planning.reservations import JOB, PREFIX, reservations
from instinct_serve.runtimes.docker.job import DOWNLOAD, download_here
from instinct_serve.runtimes.seam import Job, Preparation
from instinct_serve.runtimes.slurm.commands import (
    batch_of,
    image_file,
    own_folders,
    path_word,
    root_folder,
    sbatch_lines,
    server_functions,
)

FORMAT = 1
_LEAST_SHARE_OF_MEMORY = 0.95


def shell_files(*names: str) -> str:
    return source(*(f"runtimes/slurm/{name}.sh" for name in names))


def try_folder(node: Node, job_id: str) -> str:
    return f"{root_folder(node)}/tries/{job_id}"


def submit_script(job: Job, spec: ContainerSpec, node: Node, before: Preparation, secrets: Mapping[str, str]) -> str:
    batch, folders = batch_of(node), own_folders(spec, node)
    known = {held.identity for held in reservations(before.host)} | before.seen
    settings = {
        **_shared_settings(job, spec, node),
        "job": job.id,
        "name": spec.name,
        "known": " ".join(sorted(known)),
        "leaving": " ".join(before.leaving),
        "starts": "1" * before.starts,
        "reference": spec.image,
        "downloads": "1" * bool(before.downloads),
        "shape": batch.shape,
        "options": [f"--job-name={spec.name}", *batch.sbatch_options],
        "token_file": before.host.token_file or "/dev/null",
        "keeper": source("inside/keeper.py"),
    }
    labels = {**spec.labels, JOB: job.id, f"{PREFIX}name": spec.name, f"{PREFIX}secrets": " ".join(spec.secret_names)}
    described = {"image": spec.image, "command": spec.command, "env": dict(spec.env), "labels": labels}
    files = {
        "try.sh": _try_script(job, spec, node, before),
        f"guard/{GUARD_FILE}": guard_source(),
        "spec.json": json.dumps({"format": FORMAT, **described, "mounts": {m.target: m.source for m in spec.mounts}}),
        "labels": json.dumps(labels),
    }
    pairs = " ".join(f'${{{name}+"{name}=${name}"}}' for name in spec.secret_names)
    fetches = (
        ["python3", "-c", DOWNLOAD, one.model, one.revision, node.hub_cache, *one.files] for one in before.downloads
    )
    functions = {
        "make_folders": shlex.join(["mkdir", "-p", *folders.values()]),
        "write_files": " && ".join(
            [
                'mkdir "$try/guard"',
                f"printf '%s\\0' {pairs} >\"$try/secrets\"",
                *(f'printf "%s\\n" {shlex.quote(text)} >"$try/{name}"' for name, text in files.items()),
            ]
        ),
        "write_batch_script": f'printf "%s\\n" {shlex.quote(_batch_script(job, spec, node))} >batch.sh',
        "download_here": download_here(node, before),
        "download_there": " && ".join(f"in_image {shlex.join(words)}" for words in fetches) or "false",
    }
    endpoint = {name: value for name, value in spec.env.items() if name == "HF_ENDPOINT"}
    return "\n".join(
        [
            *(f"export {name}={shlex.quote(value)}" for name, value in {**endpoint, **secrets}.items()),
            shell_files("folders", "site", "node"),
            *assignments(settings),
            *server_functions(_for_download(spec), node, '"$scratch"'),
            *(f"{name}() {{ {body}; }}" for name, body in functions.items()),
            shell_files("submit"),
        ]
    )


def _for_download(spec: ContainerSpec) -> ContainerSpec:
    return replace(
        spec, env={**spec.env, "HF_HUB_OFFLINE": "0", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    )


def _shared_settings(job: Job, spec: ContainerSpec, node: Node) -> dict[str, object]:
    return {
        "try": try_folder(node, job.id),
        "image": image_file(spec.image, node),
        "modules": list(batch_of(node).modules),
        "secret_names": list(spec.secret_names),
    }


def _batch_script(job: Job, spec: ContainerSpec, node: Node) -> str:
    root = root_folder(node)
    settings = {"tries": f"{root}/tries", "allocation": f"{root}/allocations/{job.id}"}
    settings["idle_seconds"] = bundled("slurm")["idle_seconds"]
    return "\n".join(
        ["#!/bin/bash", *sbatch_lines(spec.name, batch_of(node)), *assignments(settings), shell_files("allocation")]
    )


def _try_script(job: Job, spec: ContainerSpec, node: Node, before: Preparation) -> str:
    assert spec.published
    hardware = before.hardware
    settings = {
        **_shared_settings(job, spec, node),
        "port": spec.published[1],
        "port_is_fixed": "1" * bool(before.ports),
        "gfx_version": _gfx_version(hardware) if hardware else "",
        "least_mib": int(hardware.vram_gb * 1024 * _LEAST_SHARE_OF_MEMORY) if hardware else 0,
    }
    functions = server_functions(spec, node, path_word(f"{try_folder(node, job.id)}/guard"))
    return "\n".join([*assignments(settings), shell_files("site", "node"), *functions, shell_files("try")])


def _gfx_version(hardware: Hardware) -> int:
    """As the driver writes it: gfx90a is 90010."""
    digits = hardware.gfx.removeprefix("gfx")
    return int(digits[:-2]) * 10000 + int(digits[-2], 16) * 100 + int(digits[-1], 16)


def assignments(settings: Mapping[str, object]) -> list[str]:
    return [
        f"{name}=({shlex.join(value)})" if isinstance(value, list) else f"{name}={path_word(str(value))}"
        for name, value in settings.items()
    ]
