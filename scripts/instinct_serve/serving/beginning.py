"""Begin a launch, which may be a change to one that runs."""

import os
import time
from dataclasses import replace

from instinct_serve.formats import records
from instinct_serve.hosts.connect import Connections
from instinct_serve.launch import Launch
from instinct_serve.planning.change import Running, differences
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import API_KEY, Plan
from instinct_serve.planning.reservations import own_reservations
from instinct_serve.serving import events
from instinct_serve.serving.driver import Driver
from instinct_serve.serving.jobs import new_jobs
from instinct_serve.serving.lookup import find_launch, launch_of, recorded_launch
from instinct_serve.serving.ranks import observe, runtime_of, secrets_of
from instinct_serve.serving.recovered import recovered
from instinct_serve.serving.secrets import inherited


def begin(plan: Plan, facts: Facts, connections: Connections, retry: bool) -> Launch:
    """The new launch, or the same plan's launch if that runs already or wins a race with it."""
    own, place = tuple(held for one in facts.hosts for held in own_reservations(one.host)), plan.placement
    if twin := next((held for held in own if held.identity == place.already_running), None):
        return launch_of(twin, facts.hosts)
    # A launch that is still under way has a claim, and is ended. Any other comes back if the new one fails.
    under_way = {held.identity for held in own if held.container_id is None}
    parked = {held.name for held in own if held.also_ports or held.also_gpus}
    settled = [held for held in own if held.name in place.replaces and held.identity not in under_way]
    settled = [held for held in settled if held.live or held.name in parked]
    settled.sort(key=lambda held: (held.name != plan.name, held.port != place.port, held.rank))
    previous = launch_of(settled[0], facts.hosts) if settled else None
    dead = next((launch_of(held, facts.hosts) for held in own if held.name == plan.name), None)
    source = previous or (dead or recorded_launch(plan.name, [facts.hosts[0].target]) if place.kept_secrets else None)
    if not place.service:  # a change by hand leaves it in its stack
        plan = plan.with_placement(service=next((held.service for held in own if held.name == plan.name), ""))
    secrets = inherited(plan, secrets_of(source, connections)) if source else {}
    launch = Launch(
        plan,
        f"{time.time_ns() // 10**6:x}-{os.urandom(3).hex()}",
        new_jobs(plan, facts),
        plan.digest,
        retry=retry,
        active_at=time.time(),
        previous=previous and replace(previous, previous=None, before=None),
        before=_before(source, plan, connections) if source else None,
    )
    records.create(launch, None)
    driver = Driver(launch, connections, facts, secrets)
    driver.handle(events.Begun(own))
    launch = driver.launch
    return launch if records.refreshed(launch) else find_launch(launch.plan.name, launch.targets, connections)


def running_of(launch: Launch, connections: Connections) -> Running:
    """With its whole plan, also where there is no record of it here."""
    head, plan, manager = observe(launch, connections, log=(1, 1))[0], launch.plan, ""
    key, shells_key = records.api_key(launch), os.environ.get(API_KEY, "").strip()
    if head.container and not launch.id:
        container = runtime_of(launch, 0, connections).describe(head.container)
        plan, key, manager = recovered(plan, container), container.env.get(API_KEY), container.manager
    return Running(plan, head.running, launch.start_seconds, key == shells_key if shells_key else None, manager)


def _before(source: Launch, plan: Plan, connections: Connections) -> Plan | None:
    """A restart changes nothing, so it leaves what `rollback` returns to as it was."""
    earlier = source.plan if source.id else running_of(source, connections).plan
    return earlier if earlier.spec.image and any(differences(earlier, plan)) else source.before
