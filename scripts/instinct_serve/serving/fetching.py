"""Fetch a plan's image and weights ahead of a launch, and clear away what was fetched and is not used."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from instinct_serve import background
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.hardware import GIB
from instinct_serve.hosts.connect import Connections
from instinct_serve.launch import Launch
from instinct_serve.planning.companions import companions_of
from instinct_serve.planning.container import container_of
from instinct_serve.planning.facts import Facts, HostFacts
from instinct_serve.planning.plan import Node, Plan
from instinct_serve.progress import report
from instinct_serve.runtimes.seam import Fetched, Runtime, runtime_for
from instinct_serve.serving.failure import first_failure
from instinct_serve.serving.jobs import new_jobs, preparation
from instinct_serve.serving.meter import Meter
from instinct_serve.serving.ranks import observe, on_each, runtime_of
from instinct_serve.serving.secrets import secrets_for

Leftover = tuple[HostFacts, Fetched]


def pull(plan: Plan, facts: Facts, connections: Connections, end: float) -> dict[str, Any]:
    """The job's name follows from what it fetches and for whom, so the same command finds it again."""
    spec, users = plan.spec, [(node.owner, node.state_folder) for node in plan.nodes]
    fetched = [spec.model, spec.revision, spec.image, spec.hf_cache, users, *companions_of(spec)]
    what = hashlib.sha256(repr(fetched).encode())
    jobs = tuple(replace(job, id=f"instinct-{what.hexdigest()[:12]}", claimed=True) for job in new_jobs(plan, facts))
    launch, meter = Launch(plan, jobs=jobs), Meter()
    for rank, seen in enumerate(observe(launch, connections)):
        if not seen.preparing:
            runtime = runtime_of(launch, rank, connections)
            runtime.remove(jobs[rank], plan.name)
            before = replace(preparation(launch, rank, facts, frozenset()), starts=False)
            runtime.start(jobs[rank], container_of(plan, rank), before, secrets_for(plan, {}))
    result = {"model_id": plan.spec.model, "image": plan.spec.image, "hosts": [one.label for one in launch.targets]}
    result_gb = {"download_gb": round(jobs[0].download_bytes / GIB, 2)}
    moved_at, last = time.monotonic(), ""
    while busy := [rank for rank in observe(launch, connections, patience=1) if rank.preparing]:
        steps = meter.steps(busy[0], jobs[0], time.time())
        for step in steps:
            report(step.text, task=step.phase, fraction=step.fraction)
        if (mark := repr([(rank.downloaded_bytes, rank.layers) for rank in busy])) != last:
            moved_at, last = time.monotonic(), mark
        if time.monotonic() >= end:
            return {"state": "starting", **result, **result_gb, "phase": steps[0].phase, "progress": steps[0].text}
        if time.monotonic() - moved_at > max(step.stall_seconds for step in steps):
            break
    ranks = observe(launch, connections)
    if unfinished := [seen for seen in ranks if not seen.vanished]:
        found = first_failure(
            replace(launch, jobs=jobs[:1], plan=plan.with_placement(nodes=plan.nodes[:1])), unfinished[:1], True
        )
        on_each(launch, connections, lambda runtime, job: runtime.remove(job, plan.name))
        said = found.diagnosis
        code = "download_failed" if said.cause == "unknown" else said.cause
        raise Refusal(code, said.message, said.fix, **result, evidence=list(said.evidence))
    return {"state": "pulled", **result, **result_gb}


def leftovers(hosts: Sequence[HostFacts], connections: Connections) -> list[Leftover]:
    """What `rollback` or `restart` would need counts as in use."""
    plans = [
        (one.plan.name, plan)
        for one in records.named()
        for plan in (one.plan, one.before)
        if plan and one.state != "failed"
    ]
    needed = {
        word: name
        for name, plan in plans
        for model in (plan.spec.model, *(one.model for one in companions_of(plan.spec)))
        for word in (plan.spec.image, f"models--{model.replace('/', '--')}")
    }

    def on_host(one: HostFacts) -> list[Leftover]:
        found = _runtime(one, connections).fetched()
        keeper = {
            item: needed.get(item.name.removeprefix("docker.io/")) or needed.get(item.name.rpartition("/")[2])
            for item in found
        }
        return [
            (one, replace(item, used_by=item.used_by or (f"a rollback of {keeper[item]}" if keeper[item] else "")))
            for item in found
        ]

    return [leftover for found in background.each(on_host, hosts) for leftover in found]


def prune(found: Sequence[Leftover], connections: Connections, remove: bool) -> dict[str, Any]:
    unused = [(one, item) for one, item in found if not item.used_by]
    result: dict[str, Any] = {
        "unused": [_entry(*leftover) for leftover in unused],
        "in_use": [_entry(one, item) | {"used_by": item.used_by} for one, item in found if item.used_by],
        "removed": [],
        "warnings": [],
    }
    for one, item in unused if remove else ():
        if why := _runtime(one, connections).discard(item):
            result["warnings"].append(f"{item.name} stays on {one.target.label}: {why.rstrip('.')}.")
        else:
            result["removed"].append(_entry(one, item))
    result["unused"] = [entry for entry in result["unused"] if entry not in result["removed"]]
    return result | {"freed_gb": round(sum(entry["size_gb"] or 0 for entry in result["removed"]), 2)}


def _runtime(one: HostFacts, connections: Connections) -> Runtime:
    node = Node((), one.target, one.host.user, one.host.engine, state_folder=one.host.state_folder)
    return runtime_for(node, connections.to(one.target))


def _entry(one: HostFacts, item: Fetched) -> dict[str, Any]:
    name = item.name.rpartition("/models--")[2].replace("--", "/") if item.kind == "model" else item.name
    return {
        "kind": item.kind.replace("volume", "compile cache"),
        "name": name,
        "host": one.target.host,
        "size_gb": None if item.size_bytes is None else round(item.size_bytes / GIB, 3),
        "last_used": datetime.fromtimestamp(item.used_at, timezone.utc).isoformat(timespec="seconds"),
    }
