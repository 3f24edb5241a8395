"""A ContainerSpec as a process of the host: no mounts, and the host's own network."""

import shlex
from dataclasses import dataclass

from instinct_serve.planning.container import (
    GUARD_FILE,
    GUARD_FOLDER,
    TURNS_FOLDER,
    ContainerSpec,
    guard_source,
    url_host,
)
from instinct_serve.planning.plan import API_KEY, LOOPBACK, Node

# vLLM raises if CUDA's list differs from HIP's, and the last would filter the GPUs a second time.
OTHER_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


@dataclass(frozen=True)
class Invocation:
    arguments: tuple[str, ...]  # after `vllm`
    env: dict[str, str]
    python_path: str  # goes before the inherited one


def invocation_of(spec: ContainerSpec, node: Node) -> Invocation:
    env, arguments = dict(spec.env), spec.command
    if spec.published:
        # Left alone, vLLM listens on every address.
        arguments += ("--host", spec.published[0], "--port", str(spec.published[1]))
    if (hub := spec.mount("hub")) and not hub.source.startswith("~"):
        env["HF_HUB_CACHE"] = hub.source
    if not (compiled := spec.mount("compile")):
        env.setdefault("VLLM_DISABLE_COMPILE_CACHE", "1")
    elif env.get("TRITON_CACHE_DIR", "").startswith(compiled.target):
        del env["TRITON_CACHE_DIR"]  # the usual folders last, on a host
    if spec.mount("turns") and spec.published:
        address = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(spec.published[0], spec.published[0])
        env["INSTINCT_TURNS"] = env["INSTINCT_TURNS"].replace(f"{TURNS_FOLDER}/", f"/tmp/instinct-turn-{node.owner}-")
        env["INSTINCT_ADDRESS"] = f"{url_host(address)}:{spec.published[1]}"
    if node.rocr_devices:
        env["ROCR_VISIBLE_DEVICES"] = node.rocr_devices
    guard = spec.mount("guard")
    if guard and (own := env.pop("PYTHONPATH").removeprefix(GUARD_FOLDER).lstrip(":")):
        env["PYTHONPATH"] = own
    return Invocation(arguments, env, guard.source if guard else "")


def line_to_paste(spec: ContainerSpec, node: Node, vllm: str) -> str:
    """It runs in the foreground, and claims nothing."""
    how = invocation_of(spec, node)
    env = {name: value for name, value in how.env.items() if name not in ("INSTINCT_TURNS", "INSTINCT_ADDRESS")}
    unset = [word for name in OTHER_GPU_LISTS for word in ("-u", name)]
    start = shlex.join(["env", *unset, *(f"{name}={value}" for name, value in env.items())])
    program = shlex.join([vllm, *how.arguments])
    if not how.python_path:
        return f"{start} {program}"
    folder = how.python_path
    folder = f'"$HOME"/{shlex.quote(folder[2:])}' if folder.startswith("~/") else shlex.quote(folder)
    rest = f":{shlex.quote(env['PYTHONPATH'])}" if "PYTHONPATH" in env else '"${PYTHONPATH:+:$PYTHONPATH}"'
    write = f"printf %s {shlex.quote(guard_source())} | install -Dm644 /dev/stdin {folder}/{GUARD_FILE}"
    return f': "${{{API_KEY}:?export it first}}" && {write} && {start} PYTHONPATH={folder}{rest} {program}'
