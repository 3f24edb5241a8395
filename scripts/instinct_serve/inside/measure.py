"""Runs `vllm bench serve` beside the server. The job comes as JSON on stdin, so no prompt is on a command line.

A run outlives the connection that began it. The same job, sent again, finds that run and does not begin another.
"""

import contextlib
import fcntl
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

LOG_BYTES = 4000


def requests_seen(address: str) -> "float | None":
    """Finished and in flight, by the server's own count."""
    key, names = os.environ.get("VLLM_API_KEY"), "request_success_total|num_requests_running|num_requests_waiting"
    with contextlib.closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        try:
            connection.request("GET", "/metrics", headers={"Authorization": "Bearer " + key} if key else {})
            text = connection.getresponse().read().decode(errors="replace")
        except (OSError, http.client.HTTPException):
            return None
    counts = re.findall(rf"^vllm:(?:{names})(?:\{{.*\}})? ([-+.\de]+)$", text, re.MULTILINE)
    return sum(map(float, counts)) if counts else None


def measure(job: Any, base: str) -> Any:
    program = ["python3", "-c", job["replay"]] if job["prompts"] else ["vllm"]
    argv = [*program, "bench", "serve", "--save-result", "--result-filename", base + ".json", *job["words"]]
    env = {**os.environ, "OPENAI_API_KEY": os.environ.get("VLLM_API_KEY", "")}
    before, began, stdin = requests_seen(job["address"]), time.monotonic(), json.dumps(job["prompts"]).encode()
    try:
        done = subprocess.run(
            argv, input=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, timeout=job["limit"]
        )
    except subprocess.TimeoutExpired:
        return {"too_slow": True}
    except OSError as error:
        return {"log": str(error)}
    found: dict[str, Any] = {"log": done.stdout[-LOG_BYTES:].decode(errors="replace")}
    after, found["seconds"] = requests_seen(job["address"]), time.monotonic() - began
    with contextlib.suppress(OSError, ValueError), open(base + ".json") as file:
        os.remove(file.name)
        found["figures"] = {key: value for key, value in json.load(file).items() if isinstance(value, (int, float))}
    return {**found, "seen": None if before is None or after is None else after - before}


def is_free(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def begin(job: Any, base: str, handle: int) -> None:
    """The child holds the file's lock for as long as it lives, and leaves its result there."""
    fcntl.flock(handle, fcntl.LOCK_EX)
    if os.fork() == 0:
        try:
            os.setsid()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            os.pwrite(handle, json.dumps({"pid": os.getpid()}).encode(), 0)
            os.pwrite(handle, json.dumps(measure(job, base)).ljust(32).encode(), 0)
        finally:
            os._exit(0)
    os.close(handle)


def main(job: Any) -> Any:
    base = os.path.join(tempfile.gettempdir(), "instinct-bench-" + job["id"])
    if not job.get("cancel"):
        with contextlib.suppress(FileExistsError):
            begin(job, base, os.open(base, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
    end = time.monotonic() + job["wait"]
    with contextlib.suppress(OSError, ValueError, KeyError), open(base) as file:
        if job.get("cancel") and not is_free(file.fileno()):
            os.killpg(json.load(file)["pid"], signal.SIGKILL)
        while not is_free(file.fileno()):
            if time.monotonic() >= end:
                return {"running": True}
            time.sleep(0.1)
        with contextlib.suppress(ChildProcessError):
            os.wait()
        file.seek(0)
        if job.get("cancel") or not job["keep"]:
            os.remove(base)
        return json.load(file)
    return {}


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
