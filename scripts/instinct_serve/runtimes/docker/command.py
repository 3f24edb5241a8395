"""A ContainerSpec as a `docker run` line."""

import re
import shlex
from collections.abc import Iterable, Mapping

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hosts.images import names_registry
from instinct_serve.planning.container import GUARD_FILE, INNER_PORT, ContainerSpec, Mount, guard_source, url_host
from instinct_serve.planning.plan import API_KEY, Node
from instinct_serve.planning.reservations import OWNER


class _ForTheShell(str):
    """A word that is already quoted, and that the shell completes on a host that we have not seen."""


def secrets_by(names: Iterable[str], node: Node) -> list[str]:
    """The flags that give a container these variables of the shell. sudo clears the environment: see `feeding`."""
    return ["--env-file", "/dev/stdin"] if node.engine.sudo else each("-e", names)


def feeding(names: Iterable[str], node: Node) -> str:
    """What goes before such a command. printf is built into the shell, so no process list shows the values."""
    lines = " ".join(f'${{{name}+"{name}=${name}"}}' for name in names)
    return f"printf '%s\\n' {lines} | " if node.engine.sudo else ""


def docker_run(spec: ContainerSpec, node: Node) -> list[str]:
    words = [node.engine.command, "run", "-d", "--name", spec.name, *each("--device", spec.devices)]
    # A name would be looked up in the image, where it is missing or has another number.
    words += each("--group-add", groups(node) if node.target else [_ForTheShell('"$(stat -c %g /dev/kfd)"')])
    words += [*flags(spec), *engine_flags(node)]
    words += ["-p", published_port(*spec.published)] if spec.published else ["--network=host"]
    words += each("-v", map(volume, spec.mounts))
    words += [
        *each("-e", (f"{name}={value}" for name, value in spec.env.items())),
        *secrets_by(spec.secret_names, node),
    ]
    program, *first = spec.entrypoint
    return [*words, *labels(spec.labels), "--entrypoint", program, image_for(spec, node), *first, *spec.command]


def line_to_paste(spec: ContainerSpec, node: Node) -> str:
    """Needs nothing laid on the host: the guard's mount is a command substitution, which writes the guard."""
    instead = {f"{OWNER}=": f'{OWNER}="$(id -un)"'}
    instead |= {volume(mount): _path(volume(mount)) for mount in spec.mounts}
    if guard := spec.mount("guard"):
        folder = _path(guard.source)
        write = f"printf %s {shlex.quote(guard_source())} | install -Dm644 /dev/stdin {folder}/{GUARD_FILE}"
        # Without a key, Docker refuses these words as a volume's name and so shows them.
        source = f"test ${{{API_KEY}:+set}} && {write} && echo {folder} || echo export {API_KEY} first"
        instead[volume(guard)] = f'"$({source})":{guard.target}:ro'
    words = [*["sudo", "-n"] * node.engine.sudo, *docker_run(spec, node)]
    return feeding(spec.secret_names, node) + " ".join(
        word if isinstance(word, _ForTheShell) else instead.get(word) or shlex.quote(word) for word in words
    )


def flags(spec: ContainerSpec) -> list[str]:
    usual = [flag for flag in bundled("gpu_overrides")["docker_flags"] if not flag.startswith(("--device", "--group"))]
    return usual + ["--cap-add=IPC_LOCK", "--ulimit=memlock=-1:-1"] * spec.locks_memory


def engine_flags(node: Node) -> list[str]:
    """Podman allows 2,048 threads unless told otherwise, and eight workers can need more."""
    return ["--pids-limit=-1"] if node.engine.kind == "podman" else []


def groups(node: Node) -> list[str]:
    return ["keep-groups"] if node.engine.kind == "podman" and node.engine.rootless else list(map(str, node.groups))


def published_port(address: str, port: int) -> str:
    return f"{url_host(address)}:{port}:{INNER_PORT}"


def image_for(spec: ContainerSpec, node: Node) -> str:
    """Podman must be told the registry of an image that it does not have."""
    needs_registry = node.engine.kind == "podman" and node.lacks_image and not names_registry(spec.image)
    return f"docker.io/{spec.image}" if needs_registry else spec.image


def volume(mount: Mount) -> str:
    if re.search(r"[:\n]", mount.source):
        message = f"Docker cannot mount {mount.source!r}, since it holds a colon or a line break."
        raise Refusal("usage", message, fix="Rename the folder.")
    return f"{mount.source}:{mount.target}{':ro' if mount.read_only else ''}"


def labels(values: Mapping[str, str]) -> list[str]:
    return each("--label", (f"{key}={value}" for key, value in values.items()))


def each(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def _path(text: str) -> str:
    return f"~/{shlex.quote(text[2:])}" if text.startswith("~/") else shlex.quote(text)
