"""Begin a launch, or its next try: claim a place on every host, and plan the place again if another came first."""

import os
import random
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from instinct_serve import background
from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.hosts.probe import probe
from instinct_serve.planning.connections import Connections
from instinct_serve.planning.container import API_KEY
from instinct_serve.planning.labels import own_tenants
from instinct_serve.planning.placement import Site, place, running_twin
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.planner import Planned
from instinct_serve.planning.readiness import missing_files
from instinct_serve.serving import records
from instinct_serve.serving.job import Verdict, start_job
from instinct_serve.serving.launch import Job, Launch
from instinct_serve.serving.lookup import launch_of
from instinct_serve.serving.secrets import Secrets, secrets_for
from instinct_serve.serving.teardown import stop, tear_down

_MOST_RACES = 30


def begin(planned: Planned, connections: Connections, *, retry: bool, force: bool, offline: bool) -> Launch:
    """The new launch, or the same plan's launch if that one won a race with it."""
    plan = planned.plan
    secrets = secrets_for(plan, {})
    _end_replaced_jobs(planned, connections)
    new_id = f"{time.time_ns() // 10**6:x}-{os.urandom(3).hex()}"
    launch = Launch(plan, new_id, asked_digest=plan.digest, retry=retry, force=force, offline=offline)
    return claim(launch, planned, connections, secrets)


def claim(launch: Launch, planned: Planned, connections: Connections, secrets: Secrets) -> Launch:
    sites, seen = planned.sites, set[str]()
    is_first_try = not launch.tried
    for _ in range(_MOST_RACES):
        launch = replace(launch, jobs=_new_jobs(planned, sites), activity="", active_at=time.time())
        started, newcomers = _try_claim(launch, replace(planned, sites=sites), connections, secrets, seen)
        if started:
            return started
        seen |= newcomers
        if launch.plan.is_group:
            time.sleep(random.uniform(0, 1))  # two groups can each hold a host that the other wants
        sites = refreshed(sites, launch.plan, connections)
        if is_first_try and (twin := running_twin(launch.plan, sites[0].host)):
            return launch_of(twin, sites)
        launch = records.with_plan(launch, placed_again(launch.plan, sites, launch.force))
    raise Refusal("launch_failed", "Other launches kept changing the host.", fix="Run the command again.")


def refreshed(sites: Sequence[Site], plan: Plan, connections: Connections) -> list[Site]:
    def again(site: Site) -> Site:
        return replace(site, host=probe(connections.to(site.target), site.target.label, plan.hf_cache, plan.model_id))

    return background.each(again, sites)


def placed_again(plan: Plan, sites: Sequence[Site], force: bool) -> Plan:
    moved = place(plan, sites, force)
    if [node.gpus for node in moved.nodes] == [node.gpus for node in plan.nodes]:
        return moved
    now = " and ".join(",".join(map(str, node.gpus)) for node in moved.nodes)
    change = Change("--gpus", f"Someone else took a planned GPU, so GPU {now} is used.")
    return replace(moved, changes=(*moved.changes, change))


def _try_claim(
    launch: Launch, planned: Planned, connections: Connections, secrets: Secrets, seen: set[str]
) -> tuple[Launch | None, set[str]]:
    """All ranks or none. If our process or the connection dies here, the record lets `wait` carry on."""
    is_first_try = not launch.tried

    def start_rank(rank: int) -> Verdict:
        site = planned.sites[rank]
        files = [name for name, _ in missing_files(site, planned.checkpoint)]
        own = {name: value for name, value in secrets.items() if rank == 0 or name != API_KEY}
        return start_job(connections.to(site.target), launch, rank, site, files, own, seen)

    def withdraw() -> None:
        tear_down(launch, connections)
        if is_first_try:
            records.delete(launch)

    records.create(launch, secrets.get(API_KEY))
    # A later try is made by a process that holds the lock already.
    with records.locked(launch) if is_first_try else nullcontext():
        try:
            verdicts = background.each(start_rank, range(len(launch.jobs)))
        except Refusal as refusal:
            if refusal.code != "host_unreachable":
                withdraw()
            raise
        if not all(verdict.claimed for verdict in verdicts):
            withdraw()
            return None, {newcomer for verdict in verdicts for newcomer in verdict.newcomers}
        pairs = zip(launch.jobs, verdicts, strict=True)
        jobs = tuple(replace(job, claimed=True, engine_start=verdict.engine_start) for job, verdict in pairs)
        return records.save(replace(launch, jobs=jobs)), set()


def _new_jobs(planned: Planned, sites: Sequence[Site]) -> tuple[Job, ...]:
    sizes = (sum(size for _, size in missing_files(site, planned.checkpoint)) for site in sites)
    return tuple(Job(f"instinct-{os.urandom(6).hex()}", download_bytes=size) for size in sizes)


def _end_replaced_jobs(planned: Planned, connections: Connections) -> None:
    """A replaced container serves until the new one can start; a replaced launch that is still preparing ends now."""
    for tenant in own_tenants(planned.sites[0].host):
        if tenant.name in planned.plan.replaces and (tenant.container_id is None or tenant.node_count > 1):
            stop(launch_of(tenant, planned.sites), connections)
