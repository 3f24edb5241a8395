"""Why a launch is over, from what each rank shows: the first cause, not the ranks that it took with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from instinct_serve.diagnosis.causes import Circumstances, Diagnosis, diagnose, garbled
from instinct_serve.launch import FailureReport, Launch
from instinct_serve.runtimes.seam import Observation
from instinct_serve.serving.setup import for_launch

# A rank that loses a peer reports a broken collective, or nothing.
_SECONDARY = {"unknown": 1, "engine_hung": 2, "rccl_failure": 2, "none": 3}
_UP_AGAIN = "Run `up` again; what was downloaded is kept."


@dataclass(frozen=True)
class Failure:
    """`interrupted` means that the plan is not at fault, so the same plan may be started again."""

    diagnosis: Diagnosis
    rank: int = 0
    interrupted: bool = False
    code: str = ""  # the error code where it is not the cause


def first_failure(launch: Launch, ranks: Sequence[Observation], stalled: bool = False) -> Failure:
    failures = [_of_rank(launch, rank, seen, stalled) for rank, seen in enumerate(ranks)]

    def order(failure: Failure) -> tuple[int, bool, str]:
        seen = ranks[failure.rank]
        # A rank that its job stopped for another's sake has no cause of its own.
        weight = 9 if seen.failed_step == "peer" else 0 if failure.code else _SECONDARY.get(failure.diagnosis.cause, 0)
        return weight, not seen.over, seen.finished_at

    return on_its_host(launch, min(failures, key=order))


def unhealthy(launch: Launch, ranks: Sequence[Observation]) -> Failure:
    """Of an endpoint that was ready, and whose containers have not ended."""
    if any(seen.engine_down for seen in ranks):
        return first_failure(launch, ranks)
    fix = "Read its log with `logs NAME`; `restart NAME` starts it again."
    return Failure(Diagnosis("unknown", "The container runs, but /health no longer answers.", ranks[0].log[-3:], fix))


def on_its_host(launch: Launch, failure: Failure) -> Failure:
    """With the fix that suits this plan and, in a group, the host's name."""
    failure = replace(failure, diagnosis=for_launch(launch, failure.diagnosis))
    if not launch.plan.is_group:
        return failure
    message = f"On {launch.targets[failure.rank].label} (rank {failure.rank}): {failure.diagnosis.message}"
    return replace(failure, diagnosis=replace(failure.diagnosis, message=message))


def failure_report(launch: Launch, failure: Failure) -> FailureReport:
    found = for_launch(launch, failure.diagnosis)
    report = FailureReport(code=failure.code or found.cause, cause=found.cause, message=found.message, fix=found.fix)
    report |= {"evidence": list(found.evidence), "details": dict(found.details), "rank": failure.rank}
    if found.report and failure.code in ("", "stalled"):
        report["report"] = found.report
    return report | {"failed_host": launch.targets[failure.rank].label} if launch.plan.is_group else report


def _of_rank(launch: Launch, rank: int, seen: Observation, stalled: bool) -> Failure:
    job = launch.jobs[rank]

    def plainly(cause: str, message: str, fix: str, interrupted: bool = False, code: str = "") -> Failure:
        return Failure(Diagnosis(cause, message, seen.output[-2:], fix), rank, interrupted, code)

    if seen.engine_down:
        message = f"The container engine does not answer: {seen.engine_down[:200]}"
        return plainly("docker_unavailable", message, "Start it on the host, then run `wait` again.")
    if "stopped" in seen.marks and job.claimed:
        return plainly("unknown", "It was stopped by another command.", _UP_AGAIN, code="stopped")
    if seen.ending:
        return Failure(seen.ending, rank)
    if seen.preparing and stalled and "waiting" not in seen.marks:
        what = "image pull" if "pulling" in seen.marks else "download"
        return plainly("download_failed", f"The {what} has stopped moving.", f"Check the host's network. {_UP_AGAIN}")
    if seen.preparing:
        return plainly("none", "The launch is still preparing.", "Wait for it.")
    if seen.failed_step == "gpus":
        message = "A planned GPU was taken by another process before the container started."
        return plainly("gpu_memory_in_use", message, _UP_AGAIN)
    if seen.failed_step == "ports":
        return plainly("port_in_use", "A planned port was taken before the container started.", _UP_AGAIN)
    if seen.failed_step == "barrier":
        return plainly("unknown", "No `wait` came to start the ranks together.", _UP_AGAIN, True, "abandoned")
    if seen.failed_step == "peer":
        return plainly("unknown", "Another rank failed, or could not be reached over the hosts' network.", _UP_AGAIN)
    if seen.failed_step == "answer":
        return Failure(_wrong_answer(seen), rank)
    if seen.failed_step == "stall":
        found = diagnose(seen.log, Circumstances(running=True, stalled=True))
        return Failure(found, rank, code="stalled" if found.cause == "unknown" else "")
    if seen.failed_step:
        return Failure(diagnose(seen.job_output, Circumstances(exit_code=1, running=False)), rank)
    if not seen.container and (seen.marks or not job.claimed):
        return plainly("unknown", "The launch was cut off before its container started.", _UP_AGAIN, True, "cut_off")
    if not seen.container:
        return plainly("unknown", "Its container has been removed.", "Run `up` to start it again.", code="removed")
    found = diagnose(seen.log, _circumstances(seen, stalled))
    engine_restarted = job.engine_start and seen.engine_start and job.engine_start != seen.engine_start
    if engine_restarted and not seen.oom_killed and (found.cause == "unknown" or seen.exit_code != 1):
        return plainly(
            "docker_unavailable", "The container engine restarted, which ended the container.", _UP_AGAIN, True
        )
    return Failure(found, rank, code="stalled" if stalled and found.cause == "unknown" else "")


def _wrong_answer(seen: Observation) -> Diagnosis:
    """The job asked the question itself, and wrote `CAUSE: TEXT`."""
    said = [
        line.partition(": ")
        for line in seen.job_output
        if line.startswith(("garbled_output:", "unguarded:", "unknown:"))
    ]
    cause, _, text = said[-1] if said else ("unknown", "", "The server failed its first request.")
    return garbled(text) if cause == "garbled_output" else Diagnosis(cause, text, seen.log[-2:], "Read its log.")


def _circumstances(seen: Observation, stalled: bool) -> Circumstances:
    if seen.running:
        return Circumstances(running=True, stalled=stalled)
    return Circumstances(seen.exit_code, seen.oom_killed, False, seen.gpus_present, seen.devices_permitted, stalled)
