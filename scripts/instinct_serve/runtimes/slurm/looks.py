"""Read what look.sh prints."""

import base64
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone

from instinct_serve.diagnosis.causes import Circumstances, Diagnosis, diagnose
from instinct_serve.diagnosis.logtext import clean_lines
from instinct_serve.hosts.partitions import hardware_seen, seconds_of
from instinct_serve.planning.pool import describe
from instinct_serve.runtimes.seam import Allocation, Observation
from instinct_serve.runtimes.slurm.endings import ending, goes_on, rejection, why_waiting
from instinct_serve.user_text import secret_values, without_values


def secrets_in(encoded: str) -> dict[str, str]:
    pairs = base64.b64decode(encoded).decode(errors="replace").split("\0")
    return {name: value for name, _, value in (pair.partition("=") for pair in pairs) if value}


def masked_lines(text: str, secrets: Mapping[str, str]) -> list[str]:
    return clean_lines(without_values(text, secret_values(secrets, secrets)))


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def observation_of(sections: Mapping[str, str], try_id: str) -> Observation:
    def text(name: str) -> str:
        return sections.get(name, "").strip()

    if "files" not in sections:
        return Observation()
    secrets, files, now = secrets_in(text("secrets")), set(text("files").split()), int(text("now"))
    logs = {name: masked_lines(sections.get(name, ""), secrets) for name in ("pull", "download", "job", "out", "log")}
    asked_at, state, reason, left, start = [*text("state").split("|"), "", "", "", ""][:5]
    node, address, port, started_at = text("place").split() or ("", "", "0", "")
    job_id, job_files = text("job_id"), text("allocation").split()
    ended = ending(job_id, state, logs["out"])
    has_job = bool(job_id) and goes_on(state) and not ended
    is_fetching, has_exited = bool(text("lives")), bool(text("exit"))
    is_parked = has_job and "parked" in files and not has_exited
    is_waiting = (is_fetching and not node) or (has_job and not node and not has_exited)
    failed_step = next((name.removeprefix("failed.") for name in sorted(files) if name.startswith("failed.")), "")
    rank, code, failed_node = text("first").split() or ("0", text("exit") or "0", node)
    if has_exited and int(code) < 128:
        ended = None  # it had failed before its job ended
    elif any(re.search(r"oom[-_]kill event", line) for line in logs["job"]) and has_exited:
        ended = ending(job_id, "OUT_OF_MEMORY", ())
    elif has_exited and state == "GONE":
        ended = None
    marks = files & {"stopped"} | ({"preparing", "lives"} if is_waiting else set())
    marks |= files & {"pulling", "downloading", "draining"} if is_fetching else set()
    marks |= {"queued"} if is_waiting and has_job and "began" not in job_files else set()
    marks |= {"parked"} if is_parked else set()
    marks |= {"started"} if node and "fallback" in files else set()
    marks |= {"restored"} if has_exited and "fallback" in files else set()
    marks |= {"cut_off"} if not (is_waiting or node) else set()
    if job_id and state in ("FAILED", "COMPLETED") and "began" not in job_files:
        ended = _never_began(job_id, logs["out"])
    seconds = seconds_of(left) if state == "RUNNING" else None
    is_running = has_job and bool(node) and not (has_exited or is_parked)
    where = (f"[rank {rank} of job {job_id}, on {failed_node}]",) * (rank != "0")
    return Observation(
        marks=frozenset(marks),
        failed_step=failed_step,
        job_output=tuple(logs.get(failed_step) or (*logs["job"], *logs["out"])),
        downloaded_bytes=int(text("downloaded_kib") or 0) * 1024,
        container=try_id if node else "",
        running=is_running,
        exit_code=int(code),
        started_at=started_at,
        uptime=now - float(started_at) if started_at else 0,
        restarts=int(text("restarts") or 0),
        restart_policy=text("restart") or "no",
        log=(*where, *logs["log"]) if logs["log"] else tuple(logs["job"]) * has_exited,
        ending=_failed(failed_step, text("hardware"), failed_node, logs.get(failed_step) or logs["job"]) or ended,
        allocation=Allocation(
            job_id=job_id,
            node=node,
            address=address,
            port=int(port),
            time_left_s=None if seconds is None else max(0, seconds - (now - int(asked_at))),
            reason=why_waiting(reason) if state == "PENDING" else "",
            expected_start=moment(int(start)) if state == "PENDING" and start.isdecimal() else "",
        ),
    )


def _failed(step: str, hardware: str, node: str, output: Sequence[str]) -> Diagnosis | None:
    """Of the steps that no other runtime has."""
    evidence = tuple(output[-3:])
    if step == "submit":
        return rejection(output)
    if step == "pull" and diagnose(output, Circumstances(exit_code=1, running=False)).cause == "unknown":
        message = f"Apptainer could not convert the image: {' '.join(output[-1:])[-300:]}"
        fix = "Check --image, the login node's way to its registry, and the room in --image-dir."
        return Diagnosis("download_failed", message, evidence, fix, {"lasting": "yes"})
    if step == "modules":
        return Diagnosis("module_failed", "A --module could not be loaded.", evidence, "See `module avail` for names.")
    if step == "shape":
        message = "The change needs another job than the one that serves now."
        return Diagnosis("job_rejected", message, (), "Run `stop`, then `up` with the new settings.")
    if step != "hardware":
        return None
    if not hardware:
        return Diagnosis("no_gpu_visible", f"{node} has no /dev/kfd, so no AMD GPU.", (), "Give another --partition.")
    if seen := hardware_seen(hardware):
        message = f"{node} has {describe(seen)}, which is not what the plan is for."
        return Diagnosis("unsupported_hardware", message, (), "Run `up` again without --gpu, to plan for that.")
    message = f"{node} has no Instinct GPU that this tool knows."
    return Diagnosis("unsupported_hardware", message, (), "Give another --partition.")


def _never_began(job_id: str, output: Sequence[str]) -> Diagnosis:
    message = f"Slurm job {job_id} ended without writing to its folder, which the compute nodes may not share."
    fix = "On the login node, set XDG_CACHE_HOME to a folder that jobs can write to."
    return Diagnosis("launch_failed", message, tuple(output[-3:]), fix)
