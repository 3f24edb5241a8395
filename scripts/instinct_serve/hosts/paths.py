"""Look at files and folders on a host, in one round trip."""

import base64
import posixpath
from collections.abc import Sequence

from instinct_serve.errors import Refusal
from instinct_serve.files import source
from instinct_serve.hosts.path_facts import MOST_LINKS, HostPath
from instinct_serve.shell import Shell

_LOOK = rf"""
for given do
    absolute "$given"
    parent=$path
    while [ "$parent" ] && [ ! -e "$parent" ]; do parent=${{parent%/*}}; done
    if [ ! -e "$path" ]; then kind=missing; [ ! -d "$parent" ] || [ -x "$parent" ] || kind=closed
    elif [ ! -r "$path" ]; then kind=closed
    elif [ -d "$path" ]; then kind=folder; [ -x "$path" ] || kind=closed
    elif [ -f "$path" ]; then kind=file
    else kind=special; fi
    real=$(readlink -f -- "$path")
    printf '%s	%s	%s
' "$kind" "$path" "$real"
    [ $kind != folder ] || find "$real" -maxdepth 1 -type l 2>/dev/null | head -n {MOST_LINKS + 1} |
        while IFS= read -r link; do
            [ ! -r "$link" ] || printf 'link	%s	%s
' "$(readlink -- "$link")" "$(readlink -f -- "$link")"
        done
done
"""
_READ = 'absolute "$1"; [ -f "$path" ] && [ -r "$path" ] && head -c "$2" -- "$path" | base64'


def look_at(shell: Shell, label: str, paths: Sequence[str]) -> dict[str, HostPath]:
    result = shell.run(["sh", "-c", source("paths.sh") + _LOOK, "sh", *paths])
    found: list[HostPath] = []
    for kind, path, real in (row for line in result.stdout.split("\n") if len(row := line.split("\t")) == 3):
        if kind != "link":
            # Where a link comes before `..`, only the host knows what that means.
            found.append(HostPath(kind, real if real and ".." in path.split("/") else _plain(path), real))
        elif not (pointed := _plain(posixpath.join((last := found[-1]).real, path))).startswith(f"{last.real}/"):
            found[-1] = HostPath(last.kind, last.path, last.real, (*last.links, (pointed, real)))
    if len(found) != len(paths):
        message = f"{', '.join(paths)[:200]} could not be looked at on {label}."
        raise Refusal("file_not_found", message, "Check that its file system answers.")
    return dict(zip(paths, found, strict=True))


def read_file(shell: Shell, path: str, most_bytes: int) -> bytes | None:
    """None unless it is a file that this user can read."""
    result = shell.run(["sh", "-c", source("paths.sh") + _READ, "sh", path, str(most_bytes)])
    return base64.b64decode(result.stdout) if result.ok else None


def _plain(path: str) -> str:
    return "/" + posixpath.normpath(path).lstrip("/")
