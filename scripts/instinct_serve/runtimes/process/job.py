"""The job of a plain process: Docker's, with other commands to start things."""

import json
import posixpath
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.files import joined_source, source
from instinct_serve.hosts.facts import Installed
from instinct_serve.models.names import is_folder
from instinct_serve.planning.container import ContainerSpec
from instinct_serve.planning.plan import Node
from instinct_serve.planning.reservations import JOB, OWNER
from instinct_serve.runtimes.docker import job as common
from instinct_serve.runtimes.keeper import health_command
from instinct_serve.runtimes.process.command import OTHER_GPU_LISTS, invocation_of
from instinct_serve.runtimes.seam import Job, Preparation
from instinct_serve.user_text import SECRET_NAME

_ENGINE = ("process_records", "supervisor", "user_unit", "process_engine")
# A server's environment is kept in a file, for its restarts. No secret goes there unless the plan names it.
_NOT_INHERITED = "|".join(
    [f"(?i){SECRET_NAME.pattern}", "^(INSTINCT|SSH)_", f"^(HIP_VISIBLE_DEVICES|{'|'.join(OTHER_GPU_LISTS)})$"]
)
# To sh this finds a Python, also once vLLM's own has been deleted; to Python it is a string.
_LAUNCHER = """#!/bin/sh
\"\"\":"
for python in {python} python3; do command -v "$python" >/dev/null && exec "$python" -I -S "$0" "$@"; done
echo "No Python is left to run $0." >&2; exit 127
\"\"\"
"""


def engine_of(node: Node) -> str:
    return f"{node.state_folder}/process/engine"


def job_script(job: Job, spec: ContainerSpec, node: Node, before: Preparation, secrets: Mapping[str, str]) -> str:
    if not (vllm := before.host.vllm):
        raise Refusal("vllm_not_found", f"vLLM is no longer installed on {before.host.label}.", "Install it again.")
    spec, engine = common.labelled(spec, job), engine_of(node)
    how = invocation_of(spec, node)

    def helper(kind: str, *argv: str) -> str:
        one = replace(spec, name=f"{job.id}-{kind}", labels={OWNER: node.owner, JOB: job.id})
        return _description(one, node, vllm, [vllm.python, *argv])

    def run_once(description: str) -> str:
        return shlex.join([engine, "run", "--rm", description])

    repository = "" if is_folder(before.model) else f"{node.hub_cache}/models--{before.model.replace('/', '--')}"
    asking = source("inside/preflight.py")
    ask = (
        f"{steps}) $briefly {run_once(helper('preflight', '-c', asking, steps, repository, *how.arguments))};;"
        for steps in ("config", "config,kernel")
    )
    fetch = (
        run_once(helper("download", "-c", common.DOWNLOAD, one.model, one.revision, node.hub_cache, *one.files))
        for one in before.downloads
    )
    turn = [vllm.python, *spec.entrypoint[1:-1]] if spec.mount("turns") else []
    health = [vllm.python, *health_command(before.address, True)[1:]] * (
        before.restart != "no" and bool(before.address)
    )
    program = _LAUNCHER.format(python=shlex.quote(vllm.python)) + joined_source(*(f"inside/{n}.py" for n in _ENGINE))
    lay = [
        common.make_folders(spec, node),
        'mkdir -p -m 700 "${engine%/*}"',
        f'printf %s {shlex.quote(program)} >"$engine.$job"',
        'chmod 700 "$engine.$job"',
        'mv "$engine.$job" "$engine"',
    ]
    link = before.link
    functions = {
        "make_folders": " && ".join(lay),
        "create_claim": "post_claim",
        "post_server": ":",  # its supervisor does
        "download_in_image": " && ".join(fetch) or "false",
        "run_container": shlex.join(
            [engine, "run", _description(spec, node, vllm, [*turn, vllm.path, *how.arguments], health)]
        ),
        "run_preflight": f"case $1 in {' '.join(ask)} esac",
        "run_link": run_once(helper("link", *common.link_arguments(link))) if link else "false",
    }
    settings = {"engine": engine, "image": "", "volume": "", "pull_command": ""}
    return common.script(job, spec, node, before, secrets, settings, functions)


def _description(
    spec: ContainerSpec, node: Node, vllm: Installed, argv: Sequence[str], health: Sequence[str] = ()
) -> str:
    """What inside/process_engine.py runs. `config` and `mounts` keep the container's terms, to be read back."""
    how = invocation_of(spec, node)
    search = {"PATH": posixpath.dirname(vllm.path), "PYTHONPATH": how.python_path}
    variables = [f"{name}={value}" for name, value in spec.env.items()]
    return json.dumps(
        {
            "name": spec.name,
            "argv": argv,
            "python": vllm.python,
            "health": health,
            # vLLM renames its workers, which would overwrite the environment that /proc shows.
            "env": how.env | {"SPT_NOENV": "1", "PYTHONUNBUFFERED": "1"},
            "secret_names": spec.secret_names,
            "not_inherited": _NOT_INHERITED,
            "search_first": {name: folder for name, folder in search.items() if folder},
            "has_unit": vllm.kept_by == "units",
            "config": {"Image": spec.image, "Cmd": spec.command, "Env": variables, "Labels": spec.labels}
            | {"Entrypoint": [vllm.path], "User": ""},
            "mounts": [{"Source": mount.source, "Destination": mount.target} for mount in spec.mounts],
        }
    )
