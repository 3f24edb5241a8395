"""The endpoint under a tune: what it runs now, and changing that through the safe update."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.formats.status import Status
from instinct_serve.gather import Gatherer
from instinct_serve.hosts.connect import Connections
from instinct_serve.launch import Launch
from instinct_serve.planning.change import Running
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import Request
from instinct_serve.serving.beginning import running_of
from instinct_serve.serving.follow import Follower
from instinct_serve.serving.http import Server
from instinct_serve.tuning.trials import changes

if TYPE_CHECKING:
    from instinct_serve.api import Client
    from instinct_serve.serving.endpoint import Endpoint

# The `what` of the change by which `status` tells that a trial is serving.
MARK = "tune"


class Subject:
    """It is looked up anew each time, as anyone may have changed it."""

    def __init__(self, client: "Client", connections: Connections, endpoint: "Endpoint", offline: bool) -> None:
        self._client, self._connections, self._offline = client, connections, offline
        self.endpoint, self.name = endpoint, endpoint.name

    def find(self) -> tuple[Launch, Running]:
        self.endpoint = self._client.get(self.name)
        launch = self.endpoint.serving()
        return launch, running_of(launch, self._connections)

    def look(self, launch: Launch) -> tuple[Status, Server | None]:
        follower = Follower(launch, self._connections, waiting=False, asking=False)
        return follower.follow(0), follower.server

    def gatherer(self, plan: Plan) -> Gatherer:
        spec, offline = plan.spec, self._offline or plan.placement.offline
        revision = ["--revision", spec.revision] if spec.revision else []
        where = Request(spec.model, hf_cache=spec.hf_cache, vllm_args=revision, offline=offline)
        return Gatherer(where.reached_by(plan.access), self.endpoint.targets, self._connections)

    def planned(self, plan: Plan, present: Plan | None) -> Plan:
        """`plan` as a change from `present`. It is refused if that is not what runs."""
        change = self._client.plan_update(self.name, plan)
        was = {one["what"]: one["from"] for one in change.explanation.differences if one["what"] != "HF_HUB_OFFLINE"}
        if present and was != {one["what"]: one["from"] for one in changes(present, change)}:
            raise self.changed()
        return change

    def begin(self, change: Plan, timeout: float | None) -> None:
        """With no retry: a mended trial would not be the trial, and its fix would be remembered for other plans."""
        self._client.up(change, retry=False, timeout=timeout)

    def last_failure(self, plan: Plan) -> str | None:
        """Of the newest launch, if that was of this plan."""
        host = self.endpoint.targets[0].host
        newest = next((one for one in records.named(self.name) if one.targets[0].host == host), None)
        return newest.failure.get("message") if newest and not changes(newest.plan, plan) else None

    def changed(self) -> Refusal:
        message = f"{self.name} was changed by another command, so the tune has ended and leaves it as it is."
        return Refusal("changed_meanwhile", message, "Check it with `status`, and tune it again.")


def is_marked(plan: Plan) -> bool:
    return any(change.what == MARK for change in plan.explanation.changes)


def amend(launch: Launch, before: Plan | None, notes: Sequence[Change] | None = None) -> None:
    """Set what `rollback` returns to, which is never a trial. `notes` take the place of a trial's mark."""
    with records.locked(launch):
        if launch.id and (was := records.refreshed(launch)):
            plan = was.plan
            if notes is not None:
                gone = {MARK, *(note.what for note in notes)}
                kept = (change for change in plan.explanation.changes if change.what not in gone)
                plan = plan.with_explanation(changes=(*kept, *notes), differences=())
            records.save(replace(was, plan=plan, before=before), was)
