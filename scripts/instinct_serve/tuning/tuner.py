"""Take the search's steps, saving the state before each one that changes the endpoint."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.formats.measurements import remember_measurement
from instinct_serve.formats.prompts import Prompts
from instinct_serve.gather import Gatherer
from instinct_serve.launch import Launch
from instinct_serve.progress import report
from instinct_serve.serving.http import Server
from instinct_serve.serving.measuring import LONGEST_SECONDS, Run, cancel, measure
from instinct_serve.tuning import search as s
from instinct_serve.tuning.ideas import REMEMBERED, ideas_for
from instinct_serve.tuning.state import Store, Tuning
from instinct_serve.tuning.subject import MARK, Subject, amend
from instinct_serve.tuning.trials import Candidate, candidate, changes, settings_of
from instinct_serve.tuning.winners import Winner, nearest, remember_winner, winners_for

# `verify` cannot be left running, so near a timeout it is left to the next command.
_VERIFY_SECONDS = 60
# These say nothing about a trial's settings.
_NOT_ITS_FAULT = ("host_unreachable", "docker_unavailable", "not_ready", "name_in_use", "not_found", "stopped")
# A weak model makes these inconclusive. Where the original got them right, a trial must too.
_MUST_STILL_PASS = ("answer", "long_context")


class OutOfTime(Exception):
    """The command's timeout has come. What was begun goes on."""


class Tuner:
    def __init__(self, subject: Subject, store: Store, tuning: Tuning, prompts: Prompts | None) -> None:
        self.tuning, self._subject, self._store, self._prompts = tuning, subject, store, prompts
        self._end, self._counted_at = math.inf, time.monotonic()

    @property
    def search(self) -> s.Search:
        return self.tuning.search

    @cached_property
    def _gatherer(self) -> Gatherer:
        return self._subject.gatherer(self.tuning.plans[0])

    def candidates(self) -> Iterator[Candidate]:
        """For the best settings so far, less what was tried."""
        search, method, best = self.search, self.tuning.method, self.tuning.plans[self.search.best]
        checkpoint = self._gatherer.answer(lambda facts: facts.checkpoint_if_readable(best.spec.model))
        winner, by_latency = nearest(winners_for(best), method.workload), search.max_tpot_ms is not None
        by_latency &= not s.is_within_limit(search, search.trials[search.best])
        tried = {plan.digest for plan in self.tuning.plans}
        for idea in ideas_for(best, checkpoint, method.workload, winner, by_latency):
            if all(idea.name != trial.idea for trial in search.trials):
                one = self._gatherer.answer(partial(candidate, idea, best, method.keep))
                if one and not (one.plan and one.plan.digest in tried):
                    tried |= {one.plan.digest} if one.plan else set()
                    yield one

    def run(self, timeout: float | None) -> s.Step:
        """Returns the last step, `finish` or `stuck`."""
        self._counted_at, is_first = time.monotonic(), True
        self._end = self._counted_at + (math.inf if timeout is None else timeout)
        self._save(self.search)
        try:
            while (step := s.next_step(self.search)).do != "stuck":
                if not is_first and step.do != "finish" and self._left() <= _VERIFY_SECONDS * (step.do == "verify"):
                    raise OutOfTime
                if self._take(step):
                    break
                is_first = False
        except OutOfTime:
            self._save(self.search)
            raise
        return step

    def retreat(self) -> None:
        """After an interrupt, leave the best settings serving. The search can still go on later."""
        if self.search.moving_to is None and self.search.serving == self.search.best:
            return
        report("Returning to the best settings so far. Interrupt again to leave at once.")
        with contextlib.suppress(KeyboardInterrupt, OutOfTime, Refusal):
            if self.search.moving_to is not None:
                self._launch(self.search.moving_to)
            if self.search.serving != self.search.best:
                self._launch(self.search.best)

    def _take(self, step: s.Step) -> bool:
        """True once the tune is over."""
        if step.do == "launch":
            self._launch(step.trial)
        elif ready := self._ready():
            launch, server = ready
            if step.do == "finish":
                self._finish(launch)
                return True
            if step.do == "measure":
                self._measure(server)
            elif step.do == "verify":
                self._verify()
            else:
                self._propose()
        return False

    def _propose(self) -> None:
        usable = (one for one in self.candidates() if one.plan and (self.tuning.method.lossy or not one.idea.lossy))
        found, best = next(usable, None), self.search.trials[self.search.best]
        if not (found and found.plan):
            return self._save(s.proposed(self.search, None))
        settings, is_lossy = settings_of(self.tuning.plans[0], found.plan), best.lossy or bool(found.idea.lossy)
        search = s.proposed(self.search, s.Trial(found.idea.name, best.edit.then(found.idea.edit), settings, is_lossy))
        if not search.ended_by:
            report(f"Trial {len(self.tuning.plans)}: {found.idea.name}. {found.idea.why}")
        return self._save(search, plans=(*self.tuning.plans, found.plan)[: len(search.trials)])

    def _launch(self, at: int) -> None:
        began, subject, plans = time.monotonic(), self._subject, self.tuning.plans
        if self.search.moving_to is None and (failure := self._begin(at)):
            return self._save(s.launched(self.search, at, failure))
        launch = self._own_launch(at, self.search.serving)
        if not changes(launch.plan, plans[at]):
            amend(launch, plans[0] if at else self.tuning.before)
        status = subject.endpoint.wait(self._timeout(), retry=False)
        if status.state == "starting":
            raise OutOfTime
        if status.state == "ready" and not changes(status.launch.plan, plans[at]):
            seconds = max(time.monotonic() - began, status.launch.start_seconds or 0)
            return self._save(s.launched(self.search, at, None, seconds))
        failure = status.error.message if status.error else subject.last_failure(plans[at])
        if not failure:  # the process that was to begin it died first
            return self._save(replace(self.search, moving_to=None))
        search = s.launched(self.search, at, failure)
        return self._save(replace(search, is_down=True) if status.error and not status.rolled_back else search)

    def _begin(self, at: int) -> str | None:
        """Why it cannot even begin, if so."""
        search, plans, name = self.search, self.tuning.plans, self._subject.name
        mark = Change(
            MARK,
            f"This is trial {at} of a tune that has not ended, and it may be slow or wrong. "
            f"`tune {name}` goes on, and with --finish it ends on the best.",
        )
        if at == search.best:
            report(f"Returning to {f'trial {at}' if at else 'the original settings'}.")
        self._own_launch(search.serving)
        try:
            plan = plans[at] if at == search.best else plans[at].noting(mark)
            change = self._subject.planned(plan, None if search.is_down else plans[search.serving])
            if changes(plan, change) and at != search.best:
                return "It could not stay on the endpoint's own GPUs."
            self._save(replace(search, moving_to=at))
            self._subject.begin(change, self._timeout())
        except Refusal as refusal:
            if refusal.code in (*_NOT_ITS_FAULT, "changed_meanwhile"):
                raise
            return refusal.message
        return None

    def _measure(self, server: Server) -> None:
        search, method = self.search, self.tuning.method
        at, usual = search.serving, max((one.seconds for one in search.trials[search.best].samples), default=0)
        count = len(search.trials[at].samples)
        # One that takes several times as long as the best has lost, and need not be waited for.
        limit = min(LONGEST_SECONDS, 4 * usual + 300) if at else LONGEST_SECONDS
        run = Run(method.workload, method.rounds, self._prompts, f"{self.tuning.id}-{at}-{count}", limit)
        report(f"{f'trial {at}' if at else 'the original'}, run {count + 1}", task="measuring")
        try:
            found = measure(server, run, self._left())
        except Refusal as refusal:
            if refusal.code != "bench_failed":
                raise
            said = " ".join([refusal.message, *refusal.known.get("evidence", ())[-1:]])
            after = s.not_measured(search, said, "too_slow" in refusal.known)
        else:
            if found is None:
                raise OutOfTime
            if found.failed:
                after = s.not_measured(search, f"{found.failed} of {run.requests} requests failed.")
            else:
                after = s.measured(
                    search, s.Sample(found.output_tokens_per_s, found.tpot_ms, found.seconds, found.others)
                )
        self._own_launch(at)
        self._save(after)
        cancel(server, run.id)

    def _verify(self) -> None:
        began, at = time.monotonic(), self.search.serving
        try:
            result = self._subject.endpoint.verify()
        except Refusal as refusal:
            if refusal.code != "not_ready":
                raise
            return  # the next look finds out why
        self._own_launch(at)
        passed = tuple(one["check"] for one in result["checks"] if one["verdict"] == "pass")
        lost = (name for name in _MUST_STILL_PASS if name in self.tuning.passed and name not in passed)
        failure = result.get("error", {}).get("message")
        failure = failure or next((f"It does not pass the {name} check, as the original does." for name in lost), None)
        search = s.verified(self.search, failure, time.monotonic() - began)
        self._save(search, passed=self.tuning.passed if at else passed)

    def _finish(self, launch: Launch) -> None:
        search, method, plans = self.search, self.tuning.method, self.tuning.plans
        best, earlier = search.trials[search.best], nearest(winners_for(plans[0]), method.workload)
        speed, is_quiet = best.output_tokens_per_s, not any(one.others for t in search.trials for one in t.samples)
        if earlier and any(one.idea == REMEMBERED and one.verdict in s.BROKEN for one in search.trials):
            remember_winner(plans[0], earlier.workload, None)
        if search.best:
            why = f"`tune` measured this as faster at {method.workload.concurrency} requests at once."
            amend(launch, plans[0], [Change(what, why) for what in best.settings])
        if search.best and speed and is_quiet:
            winner = Winner(method.workload, best.edit, round(speed, 1), best.lossy)
            if earlier and earlier.edit.holds_in(plans[0]):  # this tune went on from that one
                winner = replace(winner, edit=earlier.edit.then(best.edit), lossy=best.lossy or earlier.lossy)
            remember_winner(plans[0], method.workload, winner)
        if speed and best.tpot_ms and is_quiet and not method.prompts:
            remember_measurement(plans[search.best], method.workload, best.tpot_ms, speed)
        self._store.delete()

    def _ready(self) -> tuple[Launch, Server] | None:
        """None if it is not, once the search knows."""
        launch = self._own_launch(self.search.serving)
        status, server = self._subject.look(launch)
        if status.state == "starting":  # its restart policy, or someone's `restart`
            status, server = self._subject.endpoint.wait(self._timeout(), retry=False), None
        if status.state == "starting":
            raise OutOfTime
        if status.error:
            self._save(s.went_down(self.search, status.error.message))
        return (launch, server) if server and not status.error else None

    def _own_launch(self, *trials: int) -> Launch:
        launch, running = self._subject.find()
        plans = self.tuning.plans
        if all(changes(running.plan, plan) for plan in (plans if self.search.is_down else [plans[n] for n in trials])):
            raise self._subject.changed()
        return launch

    def _left(self) -> float:
        return max(0, self._end - time.monotonic())

    def _timeout(self) -> float | None:
        return None if self._end == math.inf else self._left()

    def _save(self, search: s.Search, **fields: Any) -> None:
        now, before = time.monotonic(), self.search.trials
        search, self._counted_at = replace(search, spent=self.search.spent + now - self._counted_at), now
        self.tuning = replace(self.tuning, search=search, **fields)
        self._store.save(self.tuning)
        for at, (old, new) in enumerate(zip(before, search.trials, strict=False)):
            if new.verdict != old.verdict:
                speed = f", {new.output_tokens_per_s:,.1f} tokens/s" if new.samples else ""
                report(f"Trial {at}: {new.verdict.replace('_', ' ')}{speed}. {new.detail}".strip())
