"""One of the user's endpoints, from its first try to its stop."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from instinct_serve import invocation
from instinct_serve.diagnosis.causes import Diagnosis
from instinct_serve.diagnosis.logtext import redact
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.formats.status import Status
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target, host_flags
from instinct_serve.launch import Launch, Step
from instinct_serve.planning.plan import API_KEY, Plan
from instinct_serve.planning.request import Request
from instinct_serve.progress import report
from instinct_serve.runtimes.seam import WHOLE_LOG
from instinct_serve.serving import events
from instinct_serve.serving.checks import first_question
from instinct_serve.serving.driver import Driver
from instinct_serve.serving.failure import first_failure
from instinct_serve.serving.follow import Follower
from instinct_serve.serving.lookup import is_there, previous_of
from instinct_serve.serving.ranks import observe, runtime_of
from instinct_serve.serving.secrets import masked
from instinct_serve.serving.verify.interview import REQUEST_SECONDS
from instinct_serve.serving.verify.run import verify

if TYPE_CHECKING:
    from instinct_serve.api import Client
    from instinct_serve.formats.prompts import Prompts

_FOLLOW_SECONDS = 0.5


class Endpoint:
    """Get one from `Client.up` or `Client.get`. It works while that client is open."""

    def __init__(self, launch: Launch, client: "Client", connections: Connections, reused: bool = False) -> None:
        self._launch, self._client, self._connections, self._reused = launch, client, connections, reused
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
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._connections.until(end):
            launch = self._launch = replace(self._launch, retry=self._launch.retry and retry)
            if "rolled_back" in launch.failure:
                self._launch = self.serving()  # its failure has been told
            status = self._follow(end, waiting=True)[0]
            return self._rolled_back(status, end) if status.error and previous_of(self._launch) else status

    def status(self) -> Status:
        """One look, which stops nothing. After a change that failed, it is of the server that came back."""
        return self._look()[0]

    def update(self, change: Plan | Request, unset: Sequence[str] = (), rotate_key: bool = False) -> Status:
        """Change what a request names and keep the rest, or put a whole plan in its place. A failure rolls back."""
        return self._launched(self._client.plan_update(self.name, change, unset, rotate_key))

    def rollback(self) -> Status:
        return self._launched(self._client.plan_rollback(self.name))

    def restart(self) -> Status:
        return self._launched(self._client.plan_restart(self.name))

    def serving(self) -> Launch:
        """Its launch; or if that is a change which has failed, the launch that came back."""
        launch = records.refreshed(self._launch) or self._launch
        was = previous_of(launch)
        if not was or (launch.state == "starting" and not any(r.over for r in observe(launch, self._connections))):
            return launch
        return was if is_there(was, self._connections) else launch

    def follow_logs(self, tail: int = 50) -> Iterator[tuple[int, str]]:
        """Each rank's lines as they come, until its containers are gone."""
        launch, cursors = self.serving(), dict[int, str]()
        while True:
            ranks = observe(launch, self._connections, log=(1, 1))
            for rank, seen in enumerate(ranks):
                runtime = runtime_of(launch, rank, self._connections)
                if seen.container and (new := runtime.log_since(seen.container, cursors.get(rank, ""), tail)):
                    cursors[rank] = new[1]
                    yield from ((rank, redact(line)) for line in new[0])
            if all(seen.over for seen in ranks):
                return
            time.sleep(_FOLLOW_SECONDS)

    def logs(self, tail: int = 50) -> list[list[str]]:
        """The last lines of each rank, with secrets masked."""
        launch, tail = self.serving(), min(tail, WHOLE_LOG[0])
        key, logs = records.api_key(launch), []
        for rank, seen in enumerate(observe(launch, self._connections, log=(tail, WHOLE_LOG[1]))):
            kept = (
                seen.output or (records.read_text(launch, records.log_name(len(launch.tried), rank)) or "").splitlines()
            )
            logs.append(masked("\n".join(kept[-tail:]), launch.plan, key).splitlines())
        return logs

    def diagnose(self) -> Diagnosis:
        launch = self.serving()
        if not (launch.failure or launch.hosts_not_named):
            status = Follower(launch, self._connections, waiting=False, asking=False).follow(0)
            launch = status.launch if status.health in ("hung", "crash_looping") else launch
        if was := launch.failure:
            return Diagnosis(was["cause"], was["message"], tuple(was["evidence"]), was["fix"], was.get("details", {}))
        return first_failure(launch, observe(launch, self._connections, log=WHOLE_LOG)).diagnosis

    def bench(
        self,
        concurrency: Sequence[int] = (1, 8, 32),
        input_len: int = 512,
        output_len: int = 128,
        rounds: int = 4,
        prompts: "str | os.PathLike[str] | Prompts | None" = None,
        report: bool = False,
    ) -> dict[str, Any]:
        """`prompts` is a JSONL file, to be replayed in place of random ones. `report` adds one to publish."""
        from instinct_serve.formats.prompts import Prompts, read_prompts
        from instinct_serve.serving.bench import Load, bench_endpoint

        own = prompts if prompts is None or isinstance(prompts, Prompts) else read_prompts(prompts)
        return bench_endpoint(self, Load(concurrency, input_len, output_len, rounds, own), report)

    def tune(
        self,
        *,
        timeout: float | None = None,
        confirm: Callable[[dict[str, Any]], object] = lambda shown: None,
        **flags: Any,
    ) -> dict[str, Any]:
        """Try other settings and end on the best; it is down between trials. `flags` are those of the command.

        `confirm` is shown what would be tried, and raises to prevent it.
        """
        from instinct_serve.tuning.run import tune

        try:
            return tune(self._client, self._connections, self, flags, timeout, confirm)
        finally:
            with contextlib.suppress(Refusal):  # each trial was a new launch
                self._launch = self._client.get(self.name)._launch

    def verify(self, quick: bool = False) -> dict[str, Any]:
        """Prove its answers, and change nothing. A check that fails is a result, with `error`."""
        status, follower = self._look(asking=False)
        if status.state != "ready" or follower.server is None:
            then = self.command("wait" if status.state == "starting" else "diagnose")
            message = f"The state of {self.name} is {status.state}."
            raise Refusal("not_ready", message, "Only an endpoint that is serving can be verified.", next=then)
        return verify(first_question(follower.server, REQUEST_SECONDS)[0], quick)

    def stop(self) -> dict[str, Any]:
        """End its newest try and forget it, with any dead launch of the same name."""
        serving = self.serving()
        if serving.plan.placement.service:
            from instinct_serve.serving.stack.routing import withdraw_route

            withdraw_route(serving, self._connections)
        for launch in {self._launch.id: self._launch, serving.id: serving}.values():
            Driver(launch, self._connections).handle(events.Stopped())
        warnings = list(self._damage)
        if more := self._launch.hosts_not_named:
            warnings.append(f"It still has ranks on {more} more hosts: run `stop` with --host for each.")
        replaced = [*records.earlier(self._launch, self.name), *filter(None, [previous_of(self._launch)])]
        for old in {old.id: old for old in replaced}.values():
            if old.state == "failed" or all(seen.over for seen in observe(old, self._connections, log=(1, 1))):
                Driver(old, self._connections).handle(events.Stopped())
            else:
                warnings.append(f"The launch that it was to replace still runs: `stop {old.plan.name}` ends that too.")
        hosts = [target.label for target in self.targets]
        return {"name": self.name, "state": "stopped", "hosts": hosts, "warnings": warnings}

    def _launched(self, plan: Plan) -> Status:
        changed = self._client.up(plan)
        status = changed.wait()
        self._launch, self._reused, self._damage = changed._launch, False, ()
        return status

    def _look(self, asking: bool = True) -> tuple[Status, Follower]:
        change, serving = self._launch, self.serving()
        if serving.id == change.id:
            return self._follow(0, False, asking)
        failure = change.failure or self._follow(0, waiting=False)[0].launch.failure
        follower = Follower(serving, self._connections, False, asking)
        note = f"The last change failed, and this is the server from before it. {failure.get('message', '')}".strip()
        return replace(follower.follow(0), warnings=(note,)), follower

    def _rolled_back(self, failed: Status, end: float) -> Status:
        """A failed change is over only when the server from before it answers again."""
        was, failure = previous_of(self._launch), failed.launch.failure
        assert was
        report(f"{failure['message']} Rolling back.")
        old = Follower(replace(was, retry=False), self._connections, waiting=True).follow(end - time.monotonic())
        if old.state == "starting":
            back = Step("rolling back", "the change failed, and the old server is starting again", None, 0)
            return replace(failed, launch=replace(failed.launch, state="starting"), steps=(back,), health=None)
        if old.error:
            failure = failure | {"fix": f"{failure['fix']} The old server did not come back: {old.error.message}"}
        failure = failure | {"rolled_back": not old.error}
        if self._launch.state == "failed":
            before, self._launch = self._launch, replace(self._launch, failure=failure)
            records.save(self._launch, before)
        return replace(failed, launch=replace(failed.launch, failure=failure), health=old.health)

    def _follow(self, end: float, waiting: bool, asking: bool = True) -> tuple[Status, Follower]:
        if more := self._launch.hosts_not_named:
            message = f"{self.name} also runs on {more} more, and there is no record of it here."
            raise Refusal("usage", message, fix="Give --host once for each of its hosts.")
        follower = Follower(self._launch, self._connections, waiting, asking)
        status = follower.follow(end - time.monotonic())
        if status.launch.id:
            self._launch = records.refreshed(status.launch) or self._launch
        warnings = [*self._damage, *status.warnings]
        if self._reused and status.api_key and os.environ.get(API_KEY, "").strip() not in ("", status.api_key):
            warnings.append(
                f"It keeps its key. To take this shell's {API_KEY}: {self.command('update', '--rotate-key')}"
            )
        if self._reused or not waiting:
            status = replace(
                status, launch=replace(status.launch, plan=status.launch.plan.with_explanation(differences=()))
            )
        return replace(status, warnings=tuple(warnings), reused=self._reused and waiting), follower
