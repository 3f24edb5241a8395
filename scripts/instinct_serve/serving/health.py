"""Tell a server that works from one that hangs or keeps crashing."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instinct_serve.diagnosis.causes import Circumstances, Diagnosis, diagnose
from instinct_serve.diagnosis.entries import fits
from instinct_serve.diagnosis.load import load
from instinct_serve.files import bundled
from instinct_serve.planning.container import inner_origin
from instinct_serve.runtimes.keeper import keeper_command
from instinct_serve.runtimes.seam import Observation
from instinct_serve.serving.http import Server

_RESTARTS_OF_A_LOOP = 3


@dataclass(frozen=True)
class Sample:
    """`outcome` is that of a forward pass: ok, busy, asleep, error or silent; unknown where none could be asked for."""

    outcome: str = "unknown"
    metrics: Mapping[str, Any] | None = None
    has_answered: bool = False  # anyone, since its start


def sample(server: Server) -> Sample:
    address = inner_origin(server.plan).removeprefix("http://")
    result = server.runtime.exec(server.container, keeper_command("sample", address))
    if not result.ok:
        return Sample()
    found = json.loads(result.stdout)
    figures = load(found["before"], found["after"], found["seconds"], own=found["outcome"] == "ok")
    counter = "generation_tokens_total" if server.plan.spec.task == "chat" else "prompt_tokens_total"
    return Sample(found["outcome"], figures, bool(found["before"].get(counter)))


def hang(found: Sample, is_proven: bool, head: Observation) -> Diagnosis | None:
    """The first request of a start may compile kernels for minutes, so only an engine that has answered can hang."""
    if found.outcome not in ("silent", "error") or not (is_proven or found.has_answered):
        return None
    how = "fails a request for one token" if found.outcome == "error" else "gives no token and shows no progress"
    doubt = "" if found.metrics else " It has no /metrics, so it may only be very busy."
    by_itself = "If it stays so, its health check restarts it. " * (head.restart_policy != "no" and bool(found.metrics))
    fix = f"{by_itself}To restart it now, run `restart NAME`."
    return Diagnosis("engine_hung", f"/health answers, but the engine {how}.{doubt}", head.log[-2:], fix)


def last_crash(earlier_log: Sequence[str]) -> Diagnosis:
    """The engine forgets the exit code when it starts a container again."""
    found = diagnose(earlier_log, Circumstances(exit_code=1, running=False))
    if found.cause in ("none", "unknown") and not any("Error" in line for line in found.evidence):
        fix = "See `dmesg` on the host for a kill for memory."
        return Diagnosis("unknown", "It ended with no error in its log, as when it is killed.", found.evidence, fix)
    return found


def is_crash_looping(head: Observation, earlier_log: Sequence[str]) -> bool:
    """For a server that does not answer now: the start before this one never got as far as serving."""
    if head.restarting and head.restarts >= _RESTARTS_OF_A_LOOP:
        return True
    patterns = bundled("failures")
    for line in reversed(earlier_log):
        if fits(patterns["ready"], line) or ' HTTP/1.1" ' in line:
            return False
        if fits([patterns["start"]], line):
            break
    return head.restarts > 0
