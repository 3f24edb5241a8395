"""Wait for a launch, or look at it once. Only a dead container or a stall ends it, never the total time."""

import time
from collections.abc import Sequence
from dataclasses import replace

from instinct_serve.diagnosis.phases import stall_seconds
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.formats.status import Status
from instinct_serve.hosts.connect import Connections
from instinct_serve.launch import Launch, Step
from instinct_serve.planning.plan import API_KEY
from instinct_serve.progress import report
from instinct_serve.runtimes.seam import Observation
from instinct_serve.serving import events as e
from instinct_serve.serving.checks import Unanswered, check
from instinct_serve.serving.driver import Driver
from instinct_serve.serving.http import Server
from instinct_serve.serving.meter import Meter
from instinct_serve.serving.ranks import observe, runtime_of

_LOOK_SECONDS = 3
_RECONNECT_SECONDS = 300
_ANSWER_SECONDS = 120


class Follower:
    """Unless `waiting`, it only looks. Without `asking`, a healthy server counts as ready."""

    def __init__(self, launch: Launch, connections: Connections, waiting: bool, asking: bool = True) -> None:
        self._driver, self._connections = Driver(launch, connections), connections
        self._waiting, self._asking = waiting, asking
        self._meters: dict[str, Meter] = {}
        self._steps: tuple[Step, ...] = ()
        self.server: Server | None = None

    def follow(self, seconds: float) -> Status:
        end, reached_at = time.monotonic() + seconds, time.monotonic()
        while True:
            try:
                conclusion, reached_at = self._turn(end), time.monotonic()
            except Refusal as refusal:
                now = time.monotonic()
                if refusal.code != "host_unreachable" or now > min(end, reached_at + _RECONNECT_SECONDS):
                    raise
                report("lost; trying again while the launch goes on", task="connection")
                time.sleep(min(0.5 + (now - reached_at) / 4, 15))
                continue
            if conclusion or self._driver.launch.state == "failed" or reached_at >= end:
                return self._status(conclusion)

    def _status(self, conclusion: e.Conclude | None) -> Status:
        launch = self._driver.launch
        key = self.server.key if self.server else records.api_key(launch)
        if conclusion and conclusion.failure:
            needs_wait = bool(launch.id) and not self._waiting and (launch.state == "starting" or launch.plan.is_group)
            return Status(replace(launch, state="failed", failure=conclusion.failure), needs_wait=needs_wait)
        # That it once answered is no proof that it does now.
        state = "ready" if conclusion else "failed" if launch.state == "failed" else "starting"
        return Status(replace(launch, state=state), key, self._steps)

    def _turn(self, end: float) -> e.Conclude | None:
        """One look, and what follows from it."""
        launch, patience = self._driver.launch, max(0, min(_LOOK_SECONDS, end - time.monotonic()))
        ranks = observe(launch, self._connections, patience / 3)
        self._measure(launch, ranks)
        healthy = all(rank.running for rank in ranks) and self._server(ranks[0]).becomes_healthy(patience)
        if any(rank.engine_down for rank in ranks):
            time.sleep(patience / 3)
        left = self._observed(launch, ranks, healthy)
        if e.Check() in left:
            left = self._check(launch, ranks, end) if self._asking else [e.Conclude()]
        return next((action for action in left if isinstance(action, e.Conclude)), None)

    def _observed(self, launch: Launch, ranks: tuple[Observation, ...], healthy: bool) -> list[e.Check | e.Conclude]:
        patience = max((step.stall_seconds for step in self._steps), default=0)
        return self._driver.handle(e.Observed(launch.jobs, ranks, self._waiting, healthy, patience))

    def _measure(self, launch: Launch, ranks: Sequence[Observation]) -> None:
        # The rank that is furthest behind speaks for a group.
        behind = next((number for number, rank in enumerate(ranks) if "waiting" not in rank.marks), 0)
        meter, is_over = self._meters.setdefault(launch.jobs[behind].id, Meter()), any(rank.over for rank in ranks)
        self._steps = () if is_over else tuple(meter.steps(ranks[behind], launch.jobs[behind], time.time()))
        for step in self._steps if launch.state == "starting" and self._waiting else ():
            report(step.text or "vLLM is setting up", task=step.phase, fraction=step.fraction)

    def _server(self, head: Observation) -> Server:
        if not (self.server and self.server.container == head.container):
            launch = self._driver.launch
            runtime = runtime_of(launch, 0, self._connections)
            key = records.api_key(launch) if launch.id else runtime.variables(head.container).get(API_KEY)
            self.server = Server(runtime, launch.plan, head.container, key)
        return self.server

    def _check(self, launch: Launch, ranks: tuple[Observation, ...], end: float) -> list[e.Check | e.Conclude]:
        asking = Step("warming up", "asking the model a question", None, stall_seconds("warming up", ()))
        if self._waiting:
            report(asking.text, task=asking.phase)
        seconds = max(end - time.monotonic(), 15) if self._waiting else _ANSWER_SECONDS
        try:
            outcome = check(self._server(ranks[0]), min(asking.stall_seconds, seconds))
        except Unanswered:
            self._steps = (asking,)
            return self._observed(launch, observe(launch, self._connections), healthy=False)
        return self._driver.handle(e.Checked(launch.jobs, ranks, self._waiting, outcome))
