"""Launch records, on the user's machine: launches/NAME/ID/ holds launch.json, failed tries' logs and the API key."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from instinct_serve.errors import Refusal
from instinct_serve.files import write_whole
from instinct_serve.formats.record_shape import launch_from_json, launch_to_json
from instinct_serve.launch import Launch
from instinct_serve.paths import state_home
from instinct_serve.progress import report

_PRIVATE = 0o600


def folder_of(launch: Launch) -> Path:
    return state_home() / "launches" / launch.plan.name / launch.id


def create(launch: Launch, api_key: str | None) -> None:
    """Before anything starts, so that no launch is ever without its record."""
    try:
        if api_key:
            write_whole(folder_of(launch) / "api_key", api_key, _PRIVATE)
        _write(launch)
    except OSError as error:
        message = f"The launch record cannot be written in {state_home()}: {error.strerror}."
        code = "disk_full" if "space" in (error.strerror or "") else "launch_failed"
        raise Refusal(code, message, fix="Free some space there, or set INSTINCT_HOME to another folder.") from None


def save(launch: Launch, before: Launch) -> None:
    """A record that `stop` has deleted stays deleted, and a full disk does not end a launch."""
    if launch.id and folder_of(before).is_dir():
        try:
            os.renames(folder_of(before), folder_of(launch))  # the plan may have another name
            _write(launch)
        except OSError as error:
            report(f"The launch record was not updated: {error.strerror}.")


def refreshed(launch: Launch) -> Launch | None:
    """The record as it is now, reached as `launch` is; None once it is deleted."""
    path = folder_of(launch) / "launch.json"
    if not (launch.id and path.exists()):
        return None if launch.id else launch
    newest = _read(path)
    if isinstance(newest, str):
        report(newest, task="record")
    return newest.with_targets(launch.targets) if isinstance(newest, Launch) else launch


def named(name: str = "*") -> list[Launch]:
    """Newest first."""
    return [found for found in _read_all(name) if isinstance(found, Launch)]


def damage(name: str = "*") -> tuple[str, ...]:
    """A sentence for each record that cannot be read."""
    return tuple(found for found in _read_all(name) if isinstance(found, str))


def earlier(launch: Launch, *names: str) -> list[Launch]:
    """Older launches under these names on the same first host."""
    found = (old for name in dict.fromkeys(names) for old in named(name))
    replaced = launch.plan.placement.replaces_ids  # whatever the host was called then
    older = (old for old in found if old.id < launch.id)
    return [old for old in older if old.targets[0].host == launch.targets[0].host or old.jobs[0].id in replaced]


def delete(launch: Launch) -> None:
    if launch.id:
        shutil.rmtree(folder_of(launch), ignore_errors=True)
        with contextlib.suppress(OSError):
            folder_of(launch).parent.rmdir()


@contextlib.contextmanager
def locked(launch: Launch) -> Iterator[None]:
    """Only one process at a time may start, mend or stop a launch."""
    try:
        handle = os.open(folder_of(launch), os.O_RDONLY) if launch.id else None
    except OSError:
        handle = None
    try:
        if handle is not None:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        if handle is not None:
            os.close(handle)


def api_key(launch: Launch) -> str | None:
    return read_text(launch, "api_key")


def log_name(attempt: int, rank: int) -> str:
    return f"try-{attempt}.log" if rank == 0 else f"try-{attempt}-rank-{rank}.log"


def read_text(launch: Launch, name: str) -> str | None:
    try:
        return (folder_of(launch) / name).read_text(encoding="utf-8") if launch.id else None
    except OSError:
        return None


def keep_text(launch: Launch, name: str, text: str) -> Path | None:
    try:
        write_whole(folder_of(launch) / name, text, _PRIVATE)
    except OSError:
        return None
    return folder_of(launch) / name


def _write(launch: Launch) -> None:
    stored = launch_to_json(launch) | {"machine": socket.gethostname()}
    write_whole(folder_of(launch) / "launch.json", json.dumps(stored), _PRIVATE)


def _read_all(name: str) -> list[Launch | str | None]:
    paths = (state_home() / "launches").glob(f"{name}/*/launch.json")
    return [_read(path) for path in sorted(paths, key=lambda path: path.parent.name, reverse=True)]


def _read(path: Path) -> Launch | str | None:
    try:
        stored = json.loads(path.read_bytes())
        launch, machine = launch_from_json(stored), stored["machine"]
        if folder_of(launch) != path.parent:
            raise ValueError("it is the record of another launch")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError, Refusal) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:100].rstrip(".")
        return f"The launch record {path} cannot be read ({why}), so the container's labels stand in for it."
    # With a shared home folder, "this machine" in a record may be another one.
    return None if launch.targets[0].host is None and machine != socket.gethostname() else launch
