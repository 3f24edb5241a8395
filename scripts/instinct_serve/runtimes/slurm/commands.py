"""A ContainerSpec as the shell functions that run it under srun and Apptainer. A launch and an export share them."""

import re
import shlex
from collections.abc import Iterator

from instinct_serve.errors import Refusal
from instinct_serve.planning.batch import Batch
from instinct_serve.planning.container import GUARD, GUARD_FOLDER, INNER_COMPILE_CACHE, ContainerSpec, Mount
from instinct_serve.planning.plan import LOOPBACK, Node
from instinct_serve.recipes.references import is_image_path

_NEXT_LINE = " \\\n        "
# The image's own PYTHONPATH stays behind the guard's folder.
_WITH_GUARD = f'PYTHONPATH={GUARD_FOLDER}${{PYTHONPATH:+:$PYTHONPATH}} exec "$@"'


def batch_of(node: Node) -> Batch:
    assert node.batch
    return node.batch


def root_folder(node: Node) -> str:
    return f"{node.state_folder or '~/.cache/instinct-serve'}/slurm"


def image_file(image: str, node: Node) -> str:
    """Where the image lies, or will once it is converted."""
    if is_image_path(image):
        return image
    folder = batch_of(node).image_dir.rstrip("/") or f"{root_folder(node)}/images"
    return f"{folder}/{re.sub(r'[^A-Za-z0-9.-]+', '_', image.removeprefix('docker.io/'))[-200:]}.sif"


def path_word(path: str) -> str:
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)


def sbatch_lines(name: str, batch: Batch) -> list[str]:
    options = (option.partition("=") for option in (f"--job-name={name}", *batch.sbatch_options))
    return [
        f'#SBATCH {flag}="{it}"' if re.search(r"[\s#']", it) else f"#SBATCH {flag}{is_}{it}"
        for flag, is_, it in options
    ]


def own_folders(spec: ContainerSpec, node: Node) -> dict[str, str]:
    """By their variables. They keep their paths in the container, where an ordinary user cannot enter /root."""
    hub, compiled = spec.mount("hub"), spec.mount("compile")
    folders = {"HF_HUB_CACHE": hub.source} if hub else {}
    if compiled:
        folders["VLLM_CACHE_ROOT"] = (
            f"{root_folder(node)}/compiled/{compiled.source.removeprefix('instinct-compile-')[-200:]}"
        )
    return folders


def server_functions(spec: ContainerSpec, node: Node, guard_folder: str) -> list[str]:
    """`guard_folder` is a shell word. They need node.sh, and `image`, HEAD, PORT and MASTER_PORT."""
    folders = own_folders(spec, node)
    for folder in folders.values():
        _check_path(folder)
    named = " ".join(f"{name.lower()}={path_word(folder)}" for name, folder in folders.items())
    binds = [f'--bind "${name.lower()}"' for name in folders]
    binds += [f"--bind {_bind(mount)}" for mount in spec.mounts if mount.role in ("model", "file")]
    binds.append(f"--bind {guard_folder}:{GUARD_FOLDER}:ro")
    run = '"$apptainer" -s exec --cleanenv --no-eval --home "$scratch"'
    srun = "srun --export=ALL --ntasks-per-node=1 --kill-on-bad-exit"
    return [
        *_function(
            "in_image", [f"local {named}", *_variables(spec, node), _NEXT_LINE.join([run, *binds, '"$image" "$@"'])]
        ),
        *_function("serve", _serve(spec, node)),
        # Since 22.05 a step does not inherit it.
        f'start_tasks() {{ exec {srun} ${{SLURM_CPUS_PER_TASK:+-c "$SLURM_CPUS_PER_TASK"}} "$@"; }}',
    ]


def _function(name: str, lines: list[str]) -> list[str]:
    return [f"{name}() {{", *(f"    {line}" for line in lines), "}"]


def _check_path(path: str) -> None:
    if re.search(r'[:,"\n]', path):
        message = f"Apptainer cannot bind {path!r}, since it holds a colon, a comma, a quote or a line break."
        raise Refusal("usage", message, fix="Rename it.")


def _bind(mount: Mount) -> str:
    paths = mount.source, mount.target or mount.source
    for path in paths:
        _check_path(path)
    return ":".join(map(path_word, paths)) + ":ro" * mount.read_only


def _variables(spec: ContainerSpec, node: Node) -> Iterator[str]:
    folders = own_folders(spec, node)
    words = {name: f'"${name.lower()}"' for name in folders}
    for name, value in spec.env.items():
        if value.startswith(INNER_COMPILE_CACHE) and "VLLM_CACHE_ROOT" in folders:
            words[name] = f'"$vllm_cache_root"{shlex.quote(value.removeprefix(INNER_COMPILE_CACHE))}'
        elif name == "PYTHONPATH":
            words |= {name: shlex.quote(rest)} if (rest := value.removeprefix(GUARD_FOLDER).lstrip(":")) else {}
        elif name != "HIP_VISIBLE_DEVICES":
            words[name] = shlex.quote(value)
    # On one node, that keeps vLLM's own sockets from the rest of the cluster.
    address = '"$(address_of "$SLURMD_NODENAME")"' if batch_of(node).nodes > 1 else LOOPBACK
    if node.interface:
        address = f"\"$(ip -o -4 address show {shlex.quote(node.interface)} | awk -F '[ /]+' '{{print $4; exit}}')\""
    if not spec.env.get("VLLM_HOST_IP"):
        words["VLLM_HOST_IP"] = address
    if batch_of(node).nodes > 1 and "GLOO_SOCKET_IFNAME" not in words:
        words["GLOO_SOCKET_IFNAME"] = f'"$(interface_of {address})"'
    # A plain value is quoted with its name, as a saved plan looks for it.
    plain = {name for name, value in spec.env.items() if words.get(name) == shlex.quote(value)}
    return (f"give {shlex.quote(f'{n}={spec.env[n]}') if n in plain else f'{n}={word}'}" for n, word in words.items())


def _serve(spec: ContainerSpec, node: Node) -> list[str]:
    command, nodes = list(spec.command), batch_of(node).nodes
    assert command[-2:] == list(GUARD.tokens())
    start = _NEXT_LINE.join(
        [f"in_image sh -c {shlex.quote(_WITH_GUARD)} sh", shlex.join([*spec.entrypoint, *command[:-2]]), ""]
    )
    api = f'--host 0.0.0.0 --port "$PORT" {shlex.join(GUARD.tokens())}'
    if nodes == 1:
        return [f"{start}{api}"]
    meet = f'--nnodes {nodes} --node-rank "$SLURM_PROCID" --master-addr "$HEAD" --master-port "$MASTER_PORT"'
    return [
        f"local role=({api})",
        "[[ $SLURM_PROCID == 0 ]] || role=(--headless)",
        f'{start}{meet} "${{role[@]}}"',
    ]
