"""What is kept of each plain process: a folder with its settings, its state and its log.

The keys are those of `docker inspect`, so that the scripts which drive a container can drive a process.
"""

import contextlib
import glob
import json
import os
import signal
import socket
import sys
import time
from typing import Any

RECORD_FORMAT = 1
MARK = "INSTINCT_SERVER"  # every process of a server inherits it, so no pid has to be trusted
ENGINE = os.path.abspath(sys.argv[0])
STORE = os.path.dirname(ENGINE)
LOG_BYTES = 8 << 20  # in each of two files


def read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""


def write(path: str, text: str, mode: int = 0o600) -> None:
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            os.chmod(draft, mode)
            file.write(text)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def stamp() -> str:
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanoseconds:09}Z"


def this_place() -> str:
    """Where a pid means what it means here: this boot, and this pid namespace."""
    return f"{read('/proc/sys/kernel/random/boot_id').strip()}-{os.readlink('/proc/self/ns/pid')}"


def identity(pid: int) -> "list[Any] | None":
    """Tells a living process from any other that had or will have its pid."""
    fields = read(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    return [this_place(), pid, fields[19]] if fields and fields[0] not in "ZX" else None


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


class Record:
    def __init__(self, identifier: str) -> None:
        self.id, self.folder = identifier, f"{STORE}/{identifier}"
        self.log = f"{self.folder}/log"

    def settings(self) -> Any:
        return json.loads(read(f"{self.folder}/settings.json") or "{}")

    def save(self, settings: Any) -> None:
        write(f"{self.folder}/settings.json", json.dumps(settings))

    def state(self) -> Any:
        """What its supervisor last wrote holds only while that lives."""
        state = {"Status": "created", "ExitCode": 0, "OOMKilled": False, "StartedAt": "", "FinishedAt": "", "Pid": 0}
        state |= json.loads(read(f"{self.folder}/state.json") or "{}")
        keeper: Any = state.get("Supervisor")
        lives = bool(keeper) and identity(keeper[1]) == keeper
        if not lives and state["Status"] in ("running", "restarting"):
            state |= {"Status": "exited", "ExitCode": 128 + signal.SIGKILL}
        return state | {"Running": state["Status"] in ("running", "restarting"), "Pid": keeper[1] if lives else 0}

    def set_state(self, **fields: Any) -> None:
        write(f"{self.folder}/state.json", json.dumps({**fields, "Supervisor": identity(os.getpid())}))

    def members(self) -> "list[int]":
        mark = f"\0{MARK}={self.id}\0"
        return [int(path.split("/")[2]) for path in glob.glob("/proc/[0-9]*/environ") if mark in "\0" + read(path)]

    def end_members(self, number: int, seconds: float) -> bool:
        """Whether all have gone. Workers that outlive the API server would keep their GPU memory."""
        end, told = time.monotonic() + seconds, set[int]()
        while (members := self.members()) and time.monotonic() < end:
            for pid in {*members} - told:
                send(pid, number)
            told.update(members)
            time.sleep(0.02)
        return not members


def records() -> "list[Record]":
    """This host's, the newest first. A home folder may be shared with other hosts."""
    found = [Record(path.split("/")[-2]) for path in glob.glob(f"{glob.escape(STORE)}/*/settings.json")]
    here = {socket.gethostname(), this_place()}
    dated = [(kept["Created"], one) for one in found if (kept := one.settings()) and here & {*kept["Host"]}]
    return [one for _, one in sorted(dated, key=lambda pair: str(pair[0]), reverse=True)]
