"""Watches one vLLM from inside its container: `python3 keeper.py COMMAND HOST:PORT`."""

import contextlib
import fcntl
import glob
import http.client
import json
import os
import pathlib
import re
import signal
import sys
import threading
import time
from typing import Any

STATE = os.environ.get("INSTINCT_HEALTH_FILE", "/tmp/instinct-health.json")
SERVER = os.environ.get("INSTINCT_SERVER")  # with no pid namespace of its own, this marks the server's processes
PASS_SECONDS, DRAIN_SECONDS, IDLE_PASS_SECONDS, TURN_SECONDS = 20, 60, 300, 1800
# How long an engine may owe a token and show no progress. One that computes may be building a kernel.
HUNG_SECONDS = {"stopped": 30, "idle": 120, "computing": 600, "compiling": float("inf")}
TASK = os.environ.get("INSTINCT_TASK")  # embed or rerank, which generate no token
WORK = "prompt_tokens_total" if TASK else "generation_tokens_total"
PASSES: Any = {
    None: ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
    "embed": ("/v1/embeddings", {"input": "Hi"}),
    "rerank": ("/v1/rerank", {"query": "Hi", "documents": ["Hi"]}),
}
PROGRESS = ("prompt_tokens_total", "generation_tokens_total", "kv_cache_usage_perc", "gpu_cache_usage_perc")


def address() -> str:
    return os.environ.get("INSTINCT_ADDRESS") or sys.argv[2]


def call(path: str, body: Any = None, timeout: float = 5, with_key: bool = True) -> "tuple[int, str]":
    """The status is 0 for no answer."""
    key = os.environ.get("VLLM_API_KEY") if with_key else None
    headers = {"Content-Type": "application/json", **({"Authorization": "Bearer " + key} if key else {})}
    with contextlib.closing(http.client.HTTPConnection(address(), timeout=timeout)) as connection:
        try:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode(errors="replace")
        except (OSError, http.client.HTTPException):
            return 0, ""


def metrics() -> "dict[str, float]":
    """Summed over the engines; a share is the fullest engine's."""
    found: dict[str, float] = {}
    for name, labels, text in re.findall(r"^vllm:(\w+)(\{.*\})? ([-+.\de]+)$", call("/metrics")[1], re.MULTILINE):
        if name == "engine_sleep_state" and '"awake"' in labels:
            found["asleep"] = max(found.get("asleep", 0), 1 - float(text))
        elif not name.endswith(("_bucket", "_created")):
            found[name] = max(found.get(name, 0), float(text)) if "perc" in name else found.get(name, 0) + float(text)
    return found


def progress(figures: "dict[str, float]") -> "list[float | None]":
    return [figures.get(name) for name in PROGRESS]


def in_flight(figures: "dict[str, float]") -> float:
    return figures.get("num_requests_running", 0) + figures.get("num_requests_waiting", 0)


def model_cards() -> Any:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return json.loads(call("/v1/models")[1])["data"] or [{}]
    return [{}]


def forward_pass(before: "dict[str, float]") -> str:
    """Ask for one token: `ok`, `busy` if others' requests move meanwhile, `asleep`, `error` or `silent`."""
    if before.get("asleep") or re.search(r":\s*true", call("/is_paused")[1] * ("VLLM_SERVER_DEV_MODE" in os.environ)):
        return "asleep"
    statuses: list[int] = []
    path, fields = PASSES[TASK]
    body = {"model": model_cards()[0].get("id"), **fields}
    asking = threading.Thread(target=lambda: statuses.append(call(path, body, PASS_SECONDS)[0]))
    asking.daemon = True
    asking.start()
    for second in range(PASS_SECONDS + 1):
        asking.join(1)
        if statuses and statuses[0]:
            return "ok" if statuses[0] < 500 else "error"
        now = metrics()
        if now and before and progress(now) != progress(before):
            return "busy"
        if statuses or (second > 1 and processes()[0] == "stopped"):
            break
    return "silent"


def own_pids() -> "list[str]":
    found = []
    for path in glob.glob("/proc/[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if not SERVER or f"INSTINCT_SERVER={SERVER}".encode() in pathlib.Path(path).read_bytes().split(b"\0"):
                found.append(path.split("/")[2])
    return found


def processes() -> "tuple[str, int]":
    """What the container's processes are doing, and the clock ticks that all but the API server have used."""
    doing, ticks, pids = "idle", 0, own_pids()
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as file:
            name, _, rest = file.read().rpartition(") ")
            fields = rest.split()
            # A process that the engine has put in from outside, as this one, has no parent here.
            ticks += int(fields[11]) + int(fields[12]) if fields[1] in pids else 0
            if fields[0] == "T":
                doing = "stopped"
            elif doing == "idle" and re.search(r"hipcc|clang|cc1plus|ld\.lld|ninja", name):
                doing = "compiling"
    return doing, ticks


def sample() -> None:
    began, before = time.monotonic(), metrics()
    outcome = forward_pass(before)
    if in_flight(before):
        time.sleep(max(0, began + 1 - time.monotonic()))  # long enough for a rate
    print(json.dumps({"outcome": outcome, "before": before, "after": metrics(), "seconds": time.monotonic() - began}))


def has_clients() -> bool:
    port, table = int(address().rpartition(":")[2]), ""
    for path in glob.glob("/proc/net/tcp*"):
        with open(path) as file:
            table += file.read()
    return re.search(rf"^ *\d+: \w+:{port:04X} \S+ 01 ", table, re.MULTILINE) is not None


def after_check(state: Any, outcome: str, doing: str, ticks: int, now: float) -> "tuple[Any, bool]":
    """The next state, and whether the engine is hung. One that has not yet worked in this start never is."""
    if outcome != "silent" or not state.get("worked"):
        return {"worked": state.get("worked") or outcome in ("ok", "busy"), "tried_at": now}, False
    silent = state.get("silent") or {"at": now, "ticks": ticks}
    is_computing = ticks - silent["ticks"] > 20 * (now - silent["at"])  # a fifth of one core
    limit = HUNG_SECONDS["computing" if doing == "idle" and is_computing else doing]
    return {**state, "silent": silent}, now - silent["at"] >= limit


def first_start() -> str:
    """When its oldest process began, which tells one start of the server from the next."""
    starts = []
    for pid in own_pids():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as file:
            starts.append(int(file.read().rpartition(") ")[2].split()[19]))
    return str(min(starts))


def health() -> None:
    """The container's health check. With `restart` it ends a hung engine, for the restart policy to start anew."""
    start, state = first_start(), {}
    with contextlib.suppress(OSError, ValueError, KeyError), open(STATE) as file:
        state = json.load(file)[start]
    is_wanted, now = has_clients(), time.time()
    if call("/health")[0] != 200:
        sys.exit("/health does not answer")
    figures = metrics()
    if figures.get(WORK) and progress(figures) != state.get("progress"):
        outcome = "busy"
    elif WORK not in figures or not (state.get("worked") or figures[WORK]):
        return  # without counters, hung and busy look alike
    elif is_wanted or in_flight(figures) or "silent" in state or now - state.get("tried_at", 0) > IDLE_PASS_SECONDS:
        outcome = forward_pass(figures)
        figures = metrics() or figures
    else:
        return
    state, is_hung = after_check(state, outcome, *processes(), now)
    with contextlib.suppress(OSError), open(STATE, "w") as file:
        json.dump({start: {**state, "progress": progress(figures)}}, file)
    if is_hung and "restart" in sys.argv:
        line = f"instinct-serve: the engine is hung: no progress for {now - state['silent']['at']:.0f} s"
        if SERVER:  # whatever started the server ends it
            print(line)
            sys.exit(2)
        with contextlib.suppress(OSError), open("/proc/1/fd/1", "w") as log:
            log.write(line + "\n")
        os.kill(1, signal.SIGTERM)
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # all in this container but the first process, which ends with its engine
    sys.exit("the engine gives no token" if outcome == "silent" else 0)


def drain() -> None:
    """Let the requests that are in flight now finish. vLLM would abort them, and under steady load it is never idle."""
    take_turn()
    end, first = time.monotonic() + DRAIN_SECONDS, metrics()
    now, owed = first, first.get("request_success_total", 0) + in_flight(first)
    while in_flight(now) and time.monotonic() < end and processes()[0] != "stopped":
        # Short requests that came later count as finished too, so under load give the long ones some time.
        if now.get("request_success_total", 0) >= owed and time.monotonic() > end - DRAIN_SECONDS / 2:
            break
        time.sleep(0.2)
        now = metrics()


def take_turn() -> None:
    """A neighbour that is starting would count the memory that this server frees as its own."""
    turns = os.environ.get("INSTINCT_TURNS", "").split()
    if turns and call("/health")[0] == 200:
        signal.alarm(TURN_SECONDS)
        for path in turns:
            fcntl.flock(turn := os.open(path, os.O_CREAT), fcntl.LOCK_EX)
            os.utime(turn)
        if not os.fork():  # the child keeps the turn until the container stops
            os.closerange(0, 3)
            time.sleep(2 * DRAIN_SECONDS)
            os._exit(0)
        signal.alarm(0)


def healthy() -> None:
    while call("/health")[0] != 200:
        time.sleep(0.5)


if __name__ == "__main__" and sys.argv[1] != "prove":
    {"sample": sample, "health": health, "drain": drain, "turn": take_turn, "healthy": healthy}[sys.argv[1]]()
