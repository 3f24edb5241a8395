"""Stays beside one plain vLLM: keeps its log, ends its workers, restarts it, and tells other users what it holds."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from typing import IO, Any

from instinct_serve.inside.process_records import LOG_BYTES, Record, identity, stamp, write

_LONGEST_LINE = 16384
_HEALTH_SECONDS, _NOTICE_SECONDS, _WORKERS_SECONDS = 15, 2, 20
_HUNG = 2  # keeper.py's exit code
_PR_SET_PDEATHSIG = 1


def ignore_no_signal() -> None:
    """A shell's background job ignores some signals, and so would all that it starts."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)


def end_with_parent() -> None:
    """A server whose supervisor was killed would hold its GPUs, and no list would show it."""
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


class Supervisor:
    def __init__(self, record: Record) -> None:
        self.record, self.settings = record, record.settings()
        self.notice = f"/dev/shm/instinct-serve.{self.settings['Config']['Labels']['instinct-serve.job']}.server"
        self.is_stopping = False
        self.writing = threading.Lock()

    def run(self) -> None:
        ignore_no_signal()
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_stopping", True))
        self.record.end_members(signal.SIGKILL, _WORKERS_SECONDS)
        restarts, pause = 0, 0.1
        while True:
            began = time.monotonic()
            state = {"StartedAt": stamp(), "Restarts": restarts}
            state |= self.serve(state) | {"FinishedAt": stamp()}
            if not self.is_wanted_again(state):
                break
            restarts, pause = restarts + 1, 0.1 if time.monotonic() - began > 10 else min(2 * pause, 60)
            self.tell(**state | {"Status": "restarting", "Restarts": restarts})
            end = time.monotonic() + pause
            while time.monotonic() < end and not self.is_stopping:
                time.sleep(0.05)
            if self.is_stopping:
                break
        with contextlib.suppress(OSError):
            os.remove(self.notice)
        self.tell(**state, Status="exited")

    def is_wanted_again(self, ended: Any) -> bool:
        settings = self.record.settings()
        policy = settings["HostConfig"]["RestartPolicy"]["Name"] if settings else "no"
        return not self.is_stopping and policy != "no" and (policy != "on-failure" or ended["ExitCode"] != 0)

    def serve(self, state: Any) -> "dict[str, Any]":
        """One start, to the end of its last process."""
        process = self.settings["Process"]
        self.post_notice()
        try:
            server = subprocess.Popen(
                process["Argv"],
                env=process["Env"],
                cwd=self.record.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=end_with_parent,
            )
        except OSError as error:
            self.log(f"{process['Argv'][0]} cannot be started: {error.strerror}\n".encode())
            return {"ExitCode": 127}
        self.tell(**state, Status="running")
        copying = threading.Thread(target=self.copy_log, args=(server.stdout,), daemon=True)
        copying.start()
        self.watch(server.pid)
        # Until it is reaped, no other group can have its number.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        self.record.end_members(signal.SIGTERM, _WORKERS_SECONDS / 4)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        self.record.end_members(signal.SIGKILL, _WORKERS_SECONDS)
        code = server.wait()
        copying.join(2)
        return {"ExitCode": 128 - code if code < 0 else code}

    def watch(self, pid: int) -> None:
        """Until the server has ended."""
        process, check, was_told = self.settings["Process"], None, False
        checked_at = posted_at = time.monotonic()
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.1)
            now = time.monotonic()
            if self.is_stopping and not was_told:
                was_told = True
                os.kill(pid, signal.SIGTERM)
            if now - posted_at > _NOTICE_SECONDS and not os.path.exists(self.notice):
                posted_at = now
                self.post_notice()  # logind clears /dev/shm at a user's last logout
            if check and check.poll() is not None:
                if check.returncode == _HUNG:
                    self.log(check.communicate()[0])
                    os.kill(pid, signal.SIGKILL)
                check, checked_at = None, now
            elif process["Health"] and not check and now - checked_at > _HEALTH_SECONDS:
                checked_at = now
                with contextlib.suppress(OSError):
                    check = subprocess.Popen(
                        process["Health"], env=process["Env"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                    )

    def copy_log(self, output: "IO[bytes]") -> None:
        with output:
            for line in iter(lambda: output.readline(_LONGEST_LINE), b""):
                self.log(line)

    def log(self, line: bytes) -> None:
        """A full disk costs lines, and never holds up the server."""
        with self.writing, contextlib.suppress(OSError):
            with open(self.record.log, "ab") as file:
                file.write(b"%s %s\n" % (stamp().encode(), line.removesuffix(b"\n")))
                is_full = file.tell() > LOG_BYTES
            if is_full:
                os.replace(self.record.log, f"{self.record.log}.1")

    def tell(self, **state: Any) -> None:
        with contextlib.suppress(OSError):
            self.record.set_state(**state)

    def post_notice(self) -> None:
        """As runtimes/notices.sh does."""
        about = ["process", self.record.id, self.settings["Name"], self.settings["Config"]["Labels"]]
        with contextlib.suppress(OSError):
            write(self.notice, " ".join([*map(str, identity(os.getpid()) or ()), json.dumps(about)]) + "\n", 0o644)
