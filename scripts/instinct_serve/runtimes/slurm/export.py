"""A plan as a batch script that needs nothing of this tool."""

import re
import shlex

from instinct_serve.models.names import is_folder
from instinct_serve.planning.container import GUARD_FILE, container_of, guard_source
from instinct_serve.planning.plan import API_KEY, Plan
from instinct_serve.recipes.references import is_image_path
from instinct_serve.runtimes.slurm.commands import (
    batch_of,
    image_file,
    own_folders,
    path_word,
    root_folder,
    sbatch_lines,
    server_functions,
)
from instinct_serve.runtimes.slurm.scripts import shell_files


def key_file(plan: Plan) -> str:
    return f"{root_folder(plan.nodes[0])}/keys/{plan.name}"


def batch_script(plan: Plan, brief: bool = False) -> str:
    spec, node = container_of(plan, 0), plan.nodes[0]
    batch, folders = batch_of(node), own_folders(spec, node)
    passed = [name for name in spec.secret_names if name in plan.spec.passed_env and name != API_KEY]
    is_fixed = "port" in plan.placement.pinned
    lines = [
        f"#!/bin/bash{' -l' * bool(batch.modules)}",
        *sbatch_lines(plan.name, batch),
        "#SBATCH --output=%x-%j.out",
        "#",
        "# An OpenAI-compatible vLLM server. The job's output names its node, its port and its key's file.",
        *_fetch_first(plan),
        "",
        *([f"module load {shlex.join(batch.modules)} || exit"] if batch.modules else []),
        f"export image={path_word(image_file(spec.image, node))} key_file={path_word(key_file(plan))}",
        '[[ -e $image ]] || { echo "There is no $image."; exit 1; }',
        f'mkdir -p "${{key_file%/*}}" {" ".join(map(path_word, folders.values()))} || exit',
        "# The port is open to the whole cluster, so there is always a key.",
        '[[ -s $key_file ]] || (umask 077; od -An -N32 -tx8 /dev/urandom | tr -d " \\n" >"$key_file") || exit',
        "",
        _brief(shell_files("node")) if brief else shell_files("node"),
        *server_functions(spec, node, '"$scratch/guard"'),
        "",
        "task() {",
        "    set_up",
        "    trap : TERM",
        f'    give {API_KEY}="$(cat "$key_file")"',
        *(f'    give {name}="${{{name}:?}}"' for name in passed),
        f'    mkdir guard && cat >guard/{GUARD_FILE} <<"GUARD"',
        _brief(guard_source()) if brief else guard_source().rstrip(),
        "GUARD",
        "    unpack_if_needed && serve",
        "}",
        "",
        f'export HEAD=$(address_of "$SLURMD_NODENAME") PORT=$(free_port {plan.placement.port})',
        *([f'[[ $PORT == {plan.placement.port} ]] || {{ echo "Address already in use"; exit 1; }}'] * is_fixed),
        *(["export MASTER_PORT=$(free_port $((PORT + 1)))"] * (batch.nodes > 1)),
        'echo "Serving on http://$HEAD:$PORT/v1 ($SLURMD_NODENAME), with the key in $key_file"',
        'echo "From your own machine: ssh -N -L $PORT:$HEAD:$PORT $USER@$SLURM_SUBMIT_HOST"',
        "export -f address_of interface_of give set_up unpack_if_needed in_image serve task",
        "start_tasks bash -c task",
    ]
    return "".join(f"{line}\n" for line in lines if not brief or (line and not re.match(r"#( |$)", line)))


def _brief(text: str) -> str:
    """Of our own files, never of a user's value: no comments or empty lines, and one space for each indent."""
    return re.sub(r'(?m)\A""".*\n|^ *# .*\n|^\n|  # .*', "", text).replace("    ", " ").rstrip()


def line_to_paste(plan: Plan) -> str:
    """The same script, less what is there only for its readers."""
    return f"sbatch <<'END_OF_JOB'\n{batch_script(plan, brief=True)}END_OF_JOB"


def _fetch_first(plan: Plan) -> list[str]:
    spec, node, commands = plan.spec, plan.nodes[0], []
    if not is_image_path(spec.image):
        image = path_word(image_file(spec.image, node))
        folder = image_file(spec.image, node).rpartition("/")[0]
        commands.append(f"mkdir -p {path_word(folder)}")
        commands.append(
            f"APPTAINER_TMPDIR={path_word(folder)} apptainer pull --disable-cache {image} docker://{spec.image}"
        )
    if not is_folder(spec.model):
        cache = own_folders(container_of(plan, 0), node)["HF_HUB_CACHE"]
        revision = ["--revision", spec.revision] if spec.revision else []
        commands.append(f"hf download {shlex.join([spec.model, *revision])} --cache-dir {path_word(cache)}")
    title = ["# It downloads nothing. Once, on the login node:"] * bool(commands)
    return [*title, *(f"#   {line}" for command in commands for line in command.splitlines())]
