"""Wait for a launch, or look at it once. Only a dead container or a stall ends it, never the total time."""

import time
from collections.abc import Sequence
from dataclasses import replace

from instinct_serve.diagnosis.causes import Diagnosis
from instinct_serve.diagnosis.phases import stall_seconds
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.formats.status import Status
from instinct_serve.hosts.connect import Connections
from instinct_serve.launch import Launch, Step
from instinct_serve.planning.container import restart_policy, task_in
from instinct_serve.planning.plan import API_KEY
from instinct_serve.progress import report
from instinct_serve.runtimes.seam import Observation
from instinct_serve.serving import events as e
from instinct_serve.serving import health
from instinct_serve.serving.checks import check
from instinct_serve.serving.driver import Driver
from instinct_serve.serving.failure import Failure
from instinct_serve.serving.http import Server
from instinct_serve.serving.machine import has_served, is_proven
from instinct_serve.serving.meter import Meter
from instinct_serve.serving.ranks import observe, runtime_of
from instinct_serve.serving.secrets import masked
from instinct_serve.serving.verify.interview import Unanswered
from instinct_serve.serving.verify.results import deep_checks_for

_LOOK_SECONDS = 3
_RECONNECT_SECONDS = 300
_ANSWER_SECONDS = 120
_LEASE_SECONDS, _LONGEST_LEASE_SECONDS = 15, 3600


class Follower:
    """Unless `waiting`, it only looks. Without `asking`, one forward pass stands in for the checks."""

    def __init__(self, launch: Launch, connections: Connections, waiting: bool, asking: bool = True) -> None:
        self._driver, self._connections = Driver(launch, connections), connections
        self._waiting, self._asking = waiting, asking
        self._meters: dict[str, Meter] = {}
        self._steps: tuple[Step, ...] = ()
        self._head = Observation()
        self._sample = health.Sample()
        self._crashes: dict[tuple[int, bool], list[str]] = {}
        self._saw_it_start = self._is_unasked = False
        self.server: Server | None = None

    def follow(self, seconds: float) -> Status:
        end, reached_at = time.monotonic() + seconds, time.monotonic()
        while True:
            try:
                conclusion, reached_at = self._turn(end), time.monotonic()
            except Refusal as refusal:
                now = time.monotonic()
                if refusal.code == "docker_unavailable" and now >= self._connections.deadline and self._waiting:
                    return self._status(None)
                if refusal.code != "host_unreachable" or now > min(end, reached_at + _RECONNECT_SECONDS):
                    raise
                report("lost; trying again while the launch goes on", task="connection")
                time.sleep(min(0.5 + (now - reached_at) / 4, 15))
                continue
            if conclusion or self._driver.launch.state == "failed" or reached_at >= end:
                return self._status(conclusion)

    def _status(self, conclusion: e.Conclude | None) -> Status:
        launch, head = self._driver.launch, self._head
        if self.server:
            launch = replace(launch, plan=launch.plan.with_spec(task=self.server.plan.spec.task))
        key = self.server.key if self.server else records.api_key(launch)
        crash = health.last_crash(self._earlier_log()) if head.restarts else None
        status = Status(launch, key, restarts=head.restarts, metrics=self._sample.metrics)
        status = replace(status, time_left_s=head.allocation.time_left_s)
        if crash:
            status = replace(status, last_crash={"cause": crash.cause, "message": crash.message})
        if conclusion and conclusion.failure:
            needs_wait = (
                bool(launch.id) and not self._waiting and (launch.plan.is_group or not has_served(launch, head))
            )
            failed, code = replace(launch, state="failed", failure=conclusion.failure), conclusion.failure["code"]
            state = {"engine_hung": "hung", "crash_looping": "crash_looping"}.get(code, "unreachable")
            return replace(status, launch=failed, health=state, needs_wait=needs_wait)
        if conclusion:
            return replace(status, launch=replace(launch, state="ready"), health="ok", warnings=self._restart_warning())
        if launch.state == "failed":
            return replace(status, health="unreachable")
        # That it once answered is no proof that it does now.
        return replace(status, launch=replace(launch, state="starting"), steps=self._steps)

    def _restart_warning(self) -> tuple[str, ...]:
        launch, server = self._driver.launch, self.server
        if not (server and launch.id and self._waiting and self._head.restart_policy != restart_policy(launch.plan)):
            return ()
        is_bare = server.runtime.describe(server.container).restart_policy == "no"
        return ("It does not restart after a crash: this engine cannot set that on a running container.",) * is_bare

    def _turn(self, end: float) -> e.Conclude | None:
        """One look, and what follows from it."""
        launch, patience = self._driver.launch, max(0, min(_LOOK_SECONDS, end - time.monotonic()))
        ranks = observe(launch, self._connections, patience / 3, lease=_LEASE_SECONDS * self._waiting)
        self._head = head = ranks[0]
        self._is_unasked |= "unasked" in head.marks
        self._measure(launch, ranks)
        healthy = all(rank.running for rank in ranks) and self._server(head).becomes_healthy(patience)
        self._saw_it_start |= not healthy or head.uptime < _LEASE_SECONDS
        if any(rank.engine_down for rank in ranks):
            time.sleep(patience / 3)
        left = self._observed(launch, ranks, healthy, self._trouble(launch, head, healthy))
        is_unproven = healthy and self._sample.outcome == "unknown"
        if e.Check() in left and self._sample.outcome in ("busy", "asleep"):
            left = [e.Conclude()]  # a question would only wait in the queue
        elif (e.Check() in left and self._asking) or (is_unproven and (e.Check() in left or e.Conclude() in left)):
            left = self._check(launch, ranks, end)
        elif e.Check() in left:
            left = [] if self._sample.outcome in ("silent", "error") else [e.Conclude()]
        return next((action for action in left if isinstance(action, e.Conclude)), None)

    def _trouble(self, launch: Launch, head: Observation, healthy: bool) -> Failure | None:
        self._sample = health.Sample()
        if healthy and not head.on_trial and (has_served(launch, head) or not self._waiting):
            self._sample = health.sample(self._server(head))
            hang = health.hang(self._sample, is_proven(launch, head), head)
            return Failure(hang) if hang else None
        if head.restarts and head.running and not healthy and health.is_crash_looping(head, self._earlier_log()):
            crash = health.last_crash(self._earlier_log())
            message = f"It keeps crashing, and was restarted {head.restarts} times. {crash.message}"
            return Failure(replace(crash, message=message), code="crash_looping")
        return None

    def _earlier_log(self) -> list[str]:
        head = self._head
        if (key := (head.restarts, head.restarting)) not in self._crashes:
            runtime = runtime_of(self._driver.launch, 0, self._connections)
            self._crashes = {key: runtime.log_before(head.container, "" if head.restarting else head.started_at)}
        return self._crashes[key]

    def _observed(
        self, launch: Launch, ranks: tuple[Observation, ...], healthy: bool, trouble: Failure | None = None
    ) -> list[e.Check | e.Conclude]:
        patience = max((step.stall_seconds for step in self._steps), default=0)
        return self._driver.handle(e.Observed(launch.jobs, ranks, self._waiting, healthy, patience, trouble))

    def _measure(self, launch: Launch, ranks: Sequence[Observation]) -> None:
        # The rank that is furthest behind speaks for a group.
        behind = next((number for number, rank in enumerate(ranks) if "waiting" not in rank.marks), 0)
        meter, is_over = self._meters.setdefault(launch.jobs[behind].id, Meter()), any(rank.over for rank in ranks)
        self._steps = () if is_over else tuple(meter.steps(ranks[behind], launch.jobs[behind], time.time()))
        for step in self._steps if launch.state == "starting" and self._waiting else ():
            report(step.text or "vLLM is setting up", task=step.phase, fraction=step.fraction)

    def _server(self, head: Observation) -> Server:
        if not (self.server and self.server.container == head.container):
            launch = self._driver.launch.located(head.allocation)
            runtime = runtime_of(launch, 0, self._connections)
            plan, key = launch.plan, records.api_key(launch)
            if not launch.id:
                variables = runtime.variables(head.container)
                plan, key = plan.with_spec(task=task_in(variables)), variables.get(API_KEY)
            self.server = Server(runtime, plan, head.container, key)
        return self.server

    def _check(self, launch: Launch, ranks: tuple[Observation, ...], end: float) -> list[e.Check | e.Conclude]:
        asking = Step("warming up", "asking the model a question", None, stall_seconds("warming up", ()))
        if self._waiting:
            report(asking.text, task=asking.phase)
        seconds = max(end - time.monotonic(), 15) if self._waiting else _ANSWER_SECONDS
        began = time.monotonic()
        if self._waiting and ranks[0].on_trial:
            ranks = observe(launch, self._connections, lease=min(seconds, _LONGEST_LEASE_SECONDS) + _LEASE_SECONDS)
        # A launch is checked in depth once, by one who waits for it.
        earlier, faults = self._driver.launch.checks, launch.plan.explanation.known_faults
        is_first = self._waiting and self._driver.launch.state == "starting"
        deep = deep_checks_for(fault.symptom for fault in faults if is_first)
        try:
            outcome = check(self._server(self._head), min(asking.stall_seconds, seconds), deep, seconds, earlier)
        except Unanswered:
            self._steps = (asking,)
            return self._observed(launch, observe(launch, self._connections), healthy=False)
        if isinstance(outcome, Diagnosis):
            key = self._server(self._head).key
            outcome = replace(outcome, message=masked(outcome.message, launch.plan, key))
        elif self._is_unasked:
            unasked = "The image could not be asked about the settings beforehand, so the start itself tried them."
            outcome = outcome | {"warnings": [*outcome.get("warnings", ()), unasked]}
        took = ranks[0].uptime + time.monotonic() - began if self._saw_it_start and self._waiting else None
        return self._driver.handle(e.Checked(launch.jobs, ranks, self._waiting, outcome, took))
