"""Feed the launch machine, and perform what it asks for. Nothing else changes a launch."""

import contextlib
import json
import random
import time
from dataclasses import replace

from instinct_serve import background
from instinct_serve.diagnosis.causes import Diagnosis
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.formats.fixes import remember_fixes
from instinct_serve.formats.plans import plan_to_json
from instinct_serve.gather import gather_for, inspect_hosts
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.images import other_build
from instinct_serve.launch import Launch
from instinct_serve.planning.container import container_of, inner_origin, restart_policy
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.fixes import subject_of
from instinct_serve.planning.plan import API_KEY
from instinct_serve.progress import report
from instinct_serve.runtimes.seam import WHOLE_LOG, Claim
from instinct_serve.serving import events as e
from instinct_serve.serving import jobs
from instinct_serve.serving.failure import Failure
from instinct_serve.serving.lookup import launch_of
from instinct_serve.serving.machine import step
from instinct_serve.serving.ranks import observe, on_each, runtime_of, secrets_of
from instinct_serve.serving.secrets import Secrets, inherited, masked, secrets_for

_MOST_RACES = 30
_DYING_SECONDS = 3


class Driver:
    def __init__(
        self, launch: Launch, connections: Connections, facts: Facts | None = None, secrets: Secrets | None = None
    ) -> None:
        self.launch, self._connections, self._facts = launch, connections, facts or Facts()
        self._secrets = dict(secrets or {})  # the shell that retries may not be the one that launched
        self._newcomers: list[str] = []
        self._races = 0
        self._waiting = True

    def handle(self, event: e.Event) -> list[e.Check | e.Conclude]:
        """With the record locked. Returns what is left to the caller: a check is too slow to hold the lock for."""
        self._waiting = getattr(event, "waiting", True)
        with records.locked(self.launch):
            newest = records.refreshed(self.launch)
            if newest is None and not isinstance(event, e.Stopped):
                message = f"{self.launch.plan.name} was stopped or replaced while it was awaited."
                raise Refusal("stopped", message, fix="Run `up` again.")
            self.launch = replace(newest or self.launch, retry=self.launch.retry)
            return self._advance(event)

    def _advance(self, event: e.Event) -> list[e.Check | e.Conclude]:
        before, left = self.launch, list[e.Check | e.Conclude]()
        self.launch, actions = step(before, event, time.time())
        if self.launch != before:
            records.save(self.launch, before)
        if self.launch.fixes and (before.state, self.launch.state) == ("starting", "ready"):
            spec = self.launch.plan.spec
            remember_fixes(subject_of(spec.model, spec.image, self.launch.plan.placement.hardware), self.launch.fixes)
        for action in actions:
            if isinstance(action, e.Check | e.Conclude):
                left.append(action)
            elif outcome := self._attempt(action):
                left += self._advance(outcome)
        if isinstance(event, e.Refused) and not self.launch.failure:
            raise event.refusal
        return left

    def _attempt(self, action: e.Action) -> e.Event | None:
        try:
            return self._perform(action)
        except Refusal as refusal:
            if refusal.code == "host_unreachable" or not isinstance(action, e.Place | e.Start):
                raise
            return e.Refused(refusal)

    def _perform(self, action: e.Action) -> e.Event | None:
        launch, plan, connections = self.launch, self.launch.plan, self._connections
        match action:
            case e.EndReplaced(held):
                Driver(launch_of(held, self._facts.hosts), connections).handle(e.Stopped())
            case e.Place(releasing):
                return self._place(releasing)
            case e.Start():
                return self._start()
            case e.OpenBarrier(held):
                return self._open_barrier(held)
            case e.Inspect(stalled, suspected):
                if suspected and suspected.diagnosis.cause == "unknown":
                    time.sleep(_DYING_SECONDS)  # an engine that is dying has yet to log why
                seen = observe(launch, connections, log=WHOLE_LOG)
                return e.Inspected(launch.jobs, seen, self._waiting, stalled, suspected)
            case e.KeepLogs():
                return self._keep_logs(action)
            case e.Offer(offered):
                why = offered.explanation.changes[-1].why
                offered = jobs.refitted(offered, gather_for(offered, launch.targets, connections))
                text = json.dumps(
                    plan_to_json(offered if launch.previous else offered.with_placement(replaces=())), indent=2
                )
                if path := records.keep_text(launch, "next-plan.json", text):
                    return e.Kept({"next_plan": str(path), "offer": why})
            case e.Accept():
                # The first rank comes first: the others' jobs take its end for its verdict.
                ranks = enumerate(launch.jobs)
                return e.Accepted(
                    all(runtime_of(launch, r, connections).accept(j, restart_policy(plan)) for r, j in ranks)
                )
            case e.Remove(gently):
                if gently and plan.spec.memory_gb:
                    report(f"Stopping {plan.name}. If another slice on its GPU is starting, that comes first.")
                hands_on = not gently and launch.state == "starting" and bool(launch.failure)
                drain = inner_origin(plan).removeprefix("http://") * gently
                on_each(
                    launch,
                    connections,
                    lambda rt, job: rt.remove(
                        replace(job, hands_on=hands_on), plan.name, gently, drain * (job == launch.jobs[0])
                    ),
                )
            case e.Forget(replaced=False):
                records.delete(launch)
            case e.Forget():
                for old in records.earlier(launch, plan.name, *plan.placement.replaces):
                    self._forget_if_over(old)
        return None

    def _forget_if_over(self, old: Launch) -> None:
        """Also clears away the container that a change left when it was rolled back with nobody waiting."""
        with contextlib.suppress(Refusal):
            if old.state == "failed" or all(seen.over for seen in observe(old, self._connections, log=(1, 1))):
                if old.state == "starting":
                    on_each(old, self._connections, lambda runtime, job: runtime.remove(job, old.plan.name))
                records.delete(old)

    def _place(self, releasing: bool) -> e.Placed:
        if self._races > _MOST_RACES:
            raise Refusal("launch_failed", "Other launches kept changing the host.", fix="Run the command again.")
        if self._races and self.launch.plan.is_group:
            time.sleep(random.uniform(0, 1))  # two groups can each hold a host that the other wants
        self._facts = gather_for(self.launch.plan, self.launch.targets, self._connections)
        plan = jobs.next_plan(self.launch, self._facts, releasing)
        return e.Placed(plan, jobs.new_jobs(plan, self._facts))

    def _start(self) -> e.Claimed:
        launch, key = self.launch, records.api_key(self.launch)
        if launch.previous and launch.tried and not self._secrets:
            self._secrets = inherited(launch.plan, secrets_of(launch.previous, self._connections))
        secrets = secrets_for(launch.plan, self._secrets | ({API_KEY: key} if key else {}))
        records.create(launch, secrets.get(API_KEY))

        def start(rank: int) -> Claim:
            spec = container_of(launch.plan, rank)
            spec = replace(spec, labels={**spec.labels, **jobs.own_labels(launch)})
            own = {name: value for name, value in secrets.items() if name in spec.secret_names}
            before = jobs.preparation(launch, rank, self._facts, frozenset(self._newcomers))
            return runtime_of(launch, rank, self._connections).start(launch.jobs[rank], spec, before, own)

        claims = tuple(background.each(start, range(len(launch.jobs))))
        self._newcomers += [newcomer for claim in claims for newcomer in claim.newcomers]
        self._races += any(claim.held is False for claim in claims)
        return e.Claimed(claims)

    def _open_barrier(self, ranks: tuple[int, ...]) -> e.Inspected | None:
        launch, connections = self.launch, self._connections
        # A host that has only now pulled a moving tag may have got a newer build than the others hold.
        hosts = (
            () if launch.plan.placement.force else inspect_hosts(launch.targets, connections, access=launch.plan.access)
        )
        if differing := other_build([one.host for one in hosts], launch.plan.spec.image):
            failure = Failure(Diagnosis(differing.code, differing.message, (), differing.fix))
            return e.Inspected(launch.jobs, observe(launch, connections), self._waiting, suspected=failure)
        background.each(lambda rank: runtime_of(launch, rank, connections).open_barrier(launch.jobs[rank]), ranks)
        return None

    def _keep_logs(self, action: e.KeepLogs) -> e.Kept | None:
        launch, key = self.launch, records.api_key(self.launch)
        if launch.state == "starting":
            report(f"{launch.failure['message']} Trying again.")
            if container := action.ranks[0].container:
                self._secrets = runtime_of(launch, 0, self._connections).variables(container)
        paths = [
            records.keep_text(
                launch,
                records.log_name(len(launch.tried), rank),
                masked("\n".join(seen.output), launch.plan, key) + "\n",
            )
            for rank, seen in enumerate(action.ranks)
        ]
        return e.Kept({"log": str(path)}) if (path := paths[launch.failure["rank"]]) else None
