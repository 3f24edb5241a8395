"""Check each path that the user names against the hosts, and mount it."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace

from instinct_serve.arguments import Argument
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hosts.findings import Finding
from instinct_serve.hosts.path_facts import CLOSED, FILE, FOLDER, MISSING, MOST_LINKS, SPECIAL, HostPath
from instinct_serve.planning.binds import Bind, check_path, check_target, covering, is_within, on_the_host
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.path_values import PathValue, paths_in, with_paths
from instinct_serve.planning.plan import Plan, ServerSpec
from instinct_serve.planning.request import UNKNOWN, USER

MOST_PATHS = 256
_PROBLEMS = {MISSING: "does not exist", CLOSED: "cannot be read by this user", SPECIAL: "is no file or folder"}


def with_files(plan: Plan, facts: Facts) -> Plan:
    """With the user's paths made absolute, and a mount for each. A recipe's paths never mount anything."""
    spec, force = plan.spec, plan.placement.force
    facts.need_paths(*paths_to_check(spec))
    named = [_named(bind, facts) for bind in spec.mounts if bind.named]
    if twice := next((one for one in named if any(one.target == b.target and one != b for b in named)), None):
        raise Refusal("usage", f"--mount names {twice.target} twice, in different ways.", fix="Leave out one of them.")
    found: list[Bind] = []
    warnings: list[str] = []

    def place(value: PathValue) -> str:
        path, around = value.path, covering(named, value.path)
        if value.is_written:
            lost = f"vLLM writes {path} ({value.setting}) inside the container only; --mount {path}:rw keeps it."
            if around and not around.writable:
                raise Refusal("usage", f"vLLM writes {path}, and --mount {around} is read-only.", "Add :rw to it.")
            warnings.extend([lost] * (not around and plan.runtime != "process"))
            return path
        if path in facts.paths_in_image and not around:
            return path
        seen, refusal = _seen(on_the_host(spec.mounts, path), value.setting, facts)
        if _is_the_containers(seen) and not around:
            return path
        if refusal and not facts.hosts and path.startswith("/"):
            warnings.append(f"{seen.path} is not on this machine. It is mounted unchecked, so the GPU host needs it.")
            found.extend([Bind(seen.path, seen.path)] * (not around))
        elif refusal and force and seen.kind == MISSING:
            warnings.append(f"Forced: {refusal.message} The image must hold it.")
        elif refusal:
            raise refusal
        elif not around:
            # A link inside a folder is relative to where the folder really is.
            path = seen.real if seen.links else seen.path
            found.extend([Bind(path, path, kind=seen.kind), *_link_targets(seen)])
        return path

    arguments = tuple(with_paths(one, place) if _is_users(one) else one for one in spec.arguments)
    mounts = {bind.target: bind for bind in (*found, *named)}
    for bind in mounts.values():
        if ":" in bind.source + bind.target:
            raise Refusal("usage", f"Docker cannot mount {bind.source}, since it holds a colon.", fix="Rename it.")
    return plan.with_spec(arguments=arguments, mounts=tuple(mounts.values())).noting(*warnings)


def paths_to_check(spec: ServerSpec) -> list[str]:
    paths = [on_the_host(spec.mounts, value.path) for value in _values(spec) if not value.is_written]
    paths = list(dict.fromkeys([*paths, *(bind.source for bind in spec.mounts)]))
    if len(paths) > MOST_PATHS:
        raise Refusal("usage", f"At most {MOST_PATHS} paths can be mounted.", fix="--mount the folder that holds them.")
    for path in paths:
        check_path(path)
    return paths


def unmounted_paths(spec: ServerSpec) -> frozenset[str]:
    """For a server that runs, these lie in its image."""
    return frozenset(value.path for value in _values(spec) if not covering(spec.mounts, value.path))


def lost_files(spec: ServerSpec, facts: Facts) -> Iterator[Finding]:
    """A plan may be older than the removal of what it mounts, and Docker would make an empty folder in its place."""
    for bind in spec.mounts:
        for one, seen in zip(facts.hosts, facts.paths.get(bind.source, ()), strict=False):
            if seen.kind == MISSING:
                message = f"{bind.source} no longer exists on {one.host.label}."
                yield Finding("files", message, "Put it back, or `update` what names it.", "file_not_found", True)


def _is_users(argument: Argument) -> bool:
    return argument.origin in (USER, UNKNOWN)


def _values(spec: ServerSpec) -> list[PathValue]:
    return [value for argument in spec.arguments if _is_users(argument) for value in paths_in(argument)]


def _named(bind: Bind, facts: Facts) -> Bind:
    seen, refusal = _seen(bind.source, "--mount", facts)
    if refusal and seen.kind != SPECIAL and (facts.hosts or not bind.source.startswith("/")):
        raise Refusal(refusal.code, refusal.message, "Name a file or folder as the GPU host sees it.")
    check_target(target := bind.target or seen.path)
    return replace(bind, source=seen.path, target=target, kind=seen.kind)


def _seen(path: str, setting: str, facts: Facts) -> tuple[HostPath, Refusal | None]:
    """The path on the first host that has trouble with it, else on the first host."""
    labels = [one.host.label for one in facts.hosts] or ["this machine"]
    first = facts.paths[path][0]
    for label, seen in zip(labels, facts.paths[path], strict=True):
        if seen.kind not in (FILE, FOLDER):
            return seen, Refusal(
                "file_not_found", f"{seen.path} ({setting}) {_PROBLEMS[seen.kind]} on {label}.", _fix(path, seen)
            )
        if (seen.path, seen.links) != (first.path, first.links):
            message = f"{path} ({setting}) leads to other places on {labels[0]} and on {label}."
            return seen, Refusal("usage", message, "Give a full path that is the same on every host.")
    return first, None


def _fix(path: str, seen: HostPath) -> str:
    if seen.kind != MISSING:
        return "Give a file or folder that this user can read."
    if "examples/" in path:
        inside = f"{bundled('recipe_rules')['examples_folder']}/{path.rpartition('examples/')[2]}"
        return f"The ROCm image has vLLM's examples: give {inside}."
    return "Copy it to the GPU host, or correct the path. If it lies inside the image, add --force."


def _is_the_containers(seen: HostPath) -> bool:
    rules = bundled("paths")
    if seen.path in rules["container_folders"] or seen.path.startswith(("/dev/", "/proc/", "/sys/")):
        return not seen.path.startswith("/dev/shm/")
    return seen.kind in (MISSING, CLOSED) and any(is_within(seen.path, folder) for folder in rules["in_the_image"])


def _link_targets(folder: HostPath) -> Iterator[Bind]:
    """Just what its links lead to, and not a folder above them, which may be a whole home."""
    if len(folder.links) > MOST_LINKS:
        message = f"{folder.path} holds more than {MOST_LINKS} links that lead out of it."
        raise Refusal("usage", message, fix="Use --mount for a folder that holds it and their targets.")
    for pointed, end in folder.links:
        blobs = posixpath.dirname(end)
        if pointed == end and posixpath.basename(blobs) == "blobs":  # a snapshot in a Hub cache
            yield Bind(blobs, blobs, kind=FOLDER)
        elif pointed not in bundled("paths")["container_folders"]:
            yield Bind(end, pointed)
