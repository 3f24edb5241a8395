"""One of the user's endpoints, from its first try to its stop."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from instinct_serve import invocation
from instinct_serve.diagnosis.causes import Diagnosis
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.formats.status import Status
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target, host_flags
from instinct_serve.launch import Launch
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.reservations import own_reservations
from instinct_serve.runtimes.seam import WHOLE_LOG
from instinct_serve.serving import events
from instinct_serve.serving.driver import Driver
from instinct_serve.serving.failure import first_failure
from instinct_serve.serving.follow import Follower
from instinct_serve.serving.jobs import new_jobs
from instinct_serve.serving.lookup import find_launch, launch_named
from instinct_serve.serving.ranks import observe
from instinct_serve.serving.secrets import masked


class Endpoint:
    """Get one from `Client.up` or `Client.get`. It works while that client is open."""

    def __init__(self, launch: Launch, connections: Connections, reused: bool = False) -> None:
        self._launch, self._connections, self._reused = launch, connections, reused
        self._damage = () if launch.id else records.damage(launch.plan.name)

    @property
    def name(self) -> str:
        return self._launch.plan.name

    @property
    def targets(self) -> list[Target]:
        return self._launch.targets

    def command(self, verb: str, *more: str) -> str:
        """The command line that does `verb` to this endpoint."""
        return invocation.command(verb, self.name, *host_flags(self.targets), *more)

    def wait(self, timeout: float | None = None, retry: bool = True) -> Status:
        """Until it is ready or has failed, retrying where that is safe. At `timeout` it is still `starting`."""
        self._launch = replace(self._launch, retry=self._launch.retry and retry)
        return self._follow(math.inf if timeout is None else timeout, waiting=True)[0]

    def status(self) -> Status:
        """One look, which stops nothing."""
        return self._follow(0, waiting=False)[0]

    def logs(self, tail: int = 50) -> list[list[str]]:
        """The last lines of each rank, with secrets masked."""
        launch, tail = records.refreshed(self._launch) or self._launch, min(tail, WHOLE_LOG[0])
        key, logs = records.api_key(launch), []
        for rank, seen in enumerate(observe(launch, self._connections, log=(tail, WHOLE_LOG[1]))):
            kept = (
                seen.output or (records.read_text(launch, records.log_name(len(launch.tried), rank)) or "").splitlines()
            )
            logs.append([masked(line, key) for line in kept[-tail:]])
        return logs

    def diagnose(self) -> Diagnosis:
        launch = records.refreshed(self._launch) or self._launch
        if was := launch.failure:
            return Diagnosis(was["cause"], was["message"], tuple(was["evidence"]), was["fix"], was.get("details", {}))
        return first_failure(launch, observe(launch, self._connections, log=WHOLE_LOG)).diagnosis

    def bench(
        self, concurrency: Sequence[int] = (1, 8, 32), input_len: int = 512, output_len: int = 128, rounds: int = 4
    ) -> dict[str, Any]:
        from instinct_serve.serving.bench import Load, bench

        status, follower = self._follow(0, waiting=False)
        if status.state != "ready" or follower.server is None:
            then = self.command("wait" if status.state == "starting" else "diagnose")
            message = f"The state of {self.name} is {status.state}."
            raise Refusal("not_ready", message, "Only a ready endpoint can be measured.", next=then)
        measured = bench(follower.server, Load(concurrency, input_len, output_len, rounds))
        return {"name": self.name, "model_id": status.launch.plan.spec.model, **measured}

    def stop(self) -> dict[str, Any]:
        """End its newest try and forget it, with any dead launch of the same name."""
        Driver(self._launch, self._connections).handle(events.Stopped())
        warnings = list(self._damage)
        if more := self._launch.hosts_not_named:
            warnings.append(f"It still has ranks on {more} more hosts: run `stop` with --host for each.")
        for old in records.earlier(self._launch, self.name):
            if old.state == "failed" or all(seen.over for seen in observe(old, self._connections, log=(1, 1))):
                Driver(old, self._connections).handle(events.Stopped())
            else:
                warnings.append("The launch that it was to replace still runs under this name: `stop` again to end it.")
        hosts = [target.label for target in self.targets]
        return {"name": self.name, "state": "stopped", "hosts": hosts, "warnings": warnings}

    def _follow(self, seconds: float, waiting: bool) -> tuple[Status, Follower]:
        if more := self._launch.hosts_not_named:
            message = f"{self.name} also runs on {more} more, and there is no record of it here."
            raise Refusal("usage", message, fix="Give --host once for each of its hosts.")
        follower = Follower(self._launch, self._connections, waiting)
        status = follower.follow(seconds)
        if status.launch.id:
            self._launch = records.refreshed(status.launch) or self._launch
        return replace(status, warnings=self._damage, reused=self._reused and waiting), follower


def begin(plan: Plan, facts: Facts, connections: Connections, retry: bool) -> Endpoint:
    """The new launch, or the same plan's launch if that runs already or wins a race with it."""
    if plan.placement.already_running and (twin := launch_named(plan.name, facts.hosts)):
        return Endpoint(twin, connections, reused=True)
    new_id = f"{time.time_ns() // 10**6:x}-{os.urandom(3).hex()}"
    launch = Launch(plan, new_id, new_jobs(plan, facts), plan.digest, retry=retry, active_at=time.time())
    records.create(launch, None)
    driver = Driver(launch, connections, facts)
    driver.handle(events.Begun(tuple(held for one in facts.hosts for held in own_reservations(one.host))))
    launch = driver.launch
    if records.refreshed(launch) is None:
        launch = find_launch(launch.plan.name, launch.targets, connections)
    return Endpoint(launch, connections)
