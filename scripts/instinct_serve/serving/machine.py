"""The life of a launch, as a pure function. The launch is saved before its actions are performed, in order.

A job leaves the record only after `Remove` has succeeded for it, and enters it before `Start`. So whatever holds a
GPU is named by a record, wherever a process dies.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from instinct_serve.diagnosis.causes import Diagnosis
from instinct_serve.diagnosis.phases import activity_mark
from instinct_serve.launch import Launch
from instinct_serve.planning.container import restart_policy
from instinct_serve.runtimes.seam import Observation
from instinct_serve.serving import events as e
from instinct_serve.serving.failure import Failure, failure_report, first_failure, on_its_host, unhealthy
from instinct_serve.serving.retry import next_step, try_key

Outcome = tuple[Launch, tuple[e.Action, ...]]


def step(launch: Launch, event: e.Event, now: float) -> Outcome:
    match event:
        case e.Begun(own):
            # A replaced container serves until the new one can start. A launch that is still under way ends now.
            replaced = [held for held in own if held.name in launch.plan.placement.replaces]
            ends = [e.EndReplaced(held) for held in replaced if held.container_id is None]
            return launch, (*ends, e.Place(releasing=True) if ends else e.Start())
        case e.Placed(plan, jobs):
            action = e.Forget() if plan.placement.already_running else e.Start()
            return replace(launch, plan=plan, jobs=jobs, activity="", active_at=now), (action,)
        case e.Claimed(claims) if all(claim.held is not False for claim in claims):
            pairs = zip(launch.jobs, claims, strict=True)
            jobs = tuple(
                replace(job, claimed=bool(claim.held), engine_start=claim.engine_start) for job, claim in pairs
            )
            return replace(launch, jobs=jobs, failure={}), ()
        case e.Claimed():
            return launch, (e.Remove(), e.Place())
        case e.Refused(refusal) if launch.failure:
            fix = f"{launch.failure['fix']} Another try was not possible: {refusal.message}"
            return replace(launch, state="failed", failure=launch.failure | {"fix": fix}), (e.Remove(),)
        case e.Refused():
            return launch, (e.Remove(), e.Forget())
        case e.Kept(files):
            return replace(launch, failure=launch.failure | files), ()
        case e.Stopped():
            return launch, (e.Remove(gently=True), e.Forget())
        case e.Accepted(in_time):
            return _ready(launch) if in_time else (launch, (e.Inspect(),))
        case e.Seen(jobs) if [job.id for job in jobs] != [job.id for job in launch.jobs]:
            return launch, ()
        case e.Seen() if launch.failure:
            return launch, _unfinished(launch, event) if event.waiting else ()
        case e.Observed():
            return _observed(launch, event, now)
        case e.Checked():
            return _checked(launch, event)
        case e.Inspected():
            return _inspected(launch, event)
    raise AssertionError(event)


def _unfinished(launch: Launch, seen: e.Seen) -> tuple[e.Action, ...]:
    """The process that dealt with the failure died, or lost its connection, half-way."""
    if launch.state == "starting":
        return e.Remove(), e.Place(releasing=launch.failure["cause"] != "gpu_memory_in_use")
    return () if all(rank.vanished or rank.engine_down for rank in seen.ranks) else (e.Remove(),)


def has_served(launch: Launch, head: Observation) -> bool:
    """Only once it has answered does a job give the container its restart policy, or end the trial of a change."""
    is_committed = bool(launch.previous) and head.running and not (head.on_trial or head.over)
    return launch.state == "ready" or head.restart_policy != "no" or is_committed


def is_proven(launch: Launch, head: Observation) -> bool:
    """The checks were made on this very start of the container."""
    return launch.checks.get("started_at") == head.started_at


def _observed(launch: Launch, seen: e.Observed, now: float) -> Outcome:
    ranks, head = seen.ranks, seen.ranks[0]
    jobs = (replace(job, claimed=job.claimed or rank.running) for job, rank in zip(launch.jobs, ranks, strict=True))
    launch = replace(launch, jobs=tuple(jobs)).located(head.allocation)
    if any(rank.over for rank in ranks):
        return launch, (e.Inspect(),)
    if (mark := _activity(ranks, launch.activity)) != launch.activity:
        launch = replace(launch, activity=mark, active_at=now)
    if seen.trouble:
        return launch, (e.Conclude(failure_report(launch, seen.trouble)),)
    is_settled = launch.state == "ready" and (is_proven(launch, head) or not head.running) and not seen.waiting
    held = tuple(number for number, rank in enumerate(ranks) if "waiting" in rank.marks and "go" not in rank.marks)
    if seen.healthy:
        return launch, (e.Conclude() if is_settled else e.Check(),)
    if held and not launch.hosts_not_named and all(rank.running or {"waiting", "go"} & rank.marks for rank in ranks):
        return launch, (e.OpenBarrier(held),)
    if is_settled and not head.restarting:
        return launch, (e.Conclude(failure_report(launch, unhealthy(launch, ranks))),)
    has_stalled = seen.waiting and now - launch.active_at > seen.stall_seconds
    return launch, (e.Inspect(stalled=True),) if has_stalled else ()


def _checked(launch: Launch, seen: e.Checked) -> Outcome:
    head = seen.ranks[0]
    if isinstance(seen.outcome, Diagnosis):
        return launch, (e.Inspect(suspected=on_its_host(launch, Failure(seen.outcome))),)
    checks = seen.outcome | {"started_at": head.started_at}
    launch = replace(launch, checks=checks, start_seconds=seen.start_seconds or launch.start_seconds)
    on_trial = any(rank.on_trial for rank in seen.ranks)
    if launch.id and seen.waiting and (on_trial or head.restart_policy != restart_policy(launch.plan)):
        return launch, (e.Accept(),)
    # Whoever only looks leaves the verdict to the job.
    return (launch, (e.Conclude(),)) if on_trial else _ready(launch)


def _ready(launch: Launch) -> Outcome:
    tidy = (e.Forget(replaced=True),) * (launch.state != "ready")
    return replace(launch, state="ready"), (*tidy, e.Conclude())


def _inspected(launch: Launch, seen: e.Inspected) -> Outcome:
    ranks, is_over = seen.ranks, any(rank.over for rank in seen.ranks)
    if not (is_over or seen.stalled or seen.suspected):
        return launch, ()
    failure, was_ready = _cause(launch, seen), has_served(launch, ranks[0])
    report = failure_report(launch, failure)
    # A running endpoint that once answered may be in use, and a sick engine can remove nothing.
    hands_off = (was_ready and not is_over) or any(rank.engine_down for rank in ranks)
    if hands_off or not (launch.id and seen.waiting):
        return launch, (e.Conclude(report),)
    failed = replace(launch, state="failed", failure=report, tried=(*launch.tried, try_key(launch.plan)))
    failed = replace(failed, previous=None) if was_ready else failed
    retry = None if was_ready else next_step(failed, failure)
    clean_up = e.KeepLogs(ranks), e.Remove()
    if retry is None or retry.needs_yes:
        return failed, (*clean_up, e.Offer(retry.plan)) if retry and retry.plan != launch.plan else clean_up
    # What a job replaced and cannot bring back is gone, and its name may be in new use.
    has_replaced = any(rank.container or rank.failed_step in ("gpus", "ports", "run") for rank in ranks)
    plan = retry.plan.with_placement(replaces=()) if has_replaced and not launch.previous else retry.plan
    again = replace(failed, state="starting", plan=plan, fixes=(*launch.fixes, *filter(None, [retry.fix])))
    return again, (*clean_up, e.Place(releasing=bool(ranks[0].container) and report["cause"] != "gpu_memory_in_use"))


def _cause(launch: Launch, seen: e.Inspected) -> Failure:
    if seen.suspected and seen.suspected.diagnosis.cause != "unknown":
        return seen.suspected
    logged = first_failure(launch, seen.ranks, seen.stalled)
    says_more = logged.diagnosis.cause != "none" and (logged.diagnosis.evidence or logged.diagnosis.cause != "unknown")
    return seen.suspected if seen.suspected and not says_more else logged


def _activity(ranks: Sequence[Observation], before: str) -> str:
    """Changes when any rank's log, download, pull or compiler has moved. A log of heartbeats keeps its last mark."""
    marks = []
    for rank, old in zip(ranks, [*before.split(), *[""] * len(ranks)], strict=False):
        rest = sorted(rank.marks), rank.downloaded_bytes, rank.layers, rank.compilers, rank.running
        pulled = rank.job_output if "pulling" in rank.marks and not rank.layers else ()
        log = activity_mark(rank.log) or old.partition("/")[0]
        marks.append(f"{log}/{hashlib.sha256(repr((rest, pulled)).encode()).hexdigest()[:8]}")
    return " ".join(marks)
