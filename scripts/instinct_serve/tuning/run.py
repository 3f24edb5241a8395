"""`tune`: begin one or find the unfinished one, take a yes, and carry it on."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from instinct_serve import shapes
from instinct_serve.errors import Refusal
from instinct_serve.formats.prompts import Prompts, read_prompts
from instinct_serve.hosts.connect import Connections
from instinct_serve.launch import Launch
from instinct_serve.models.speed import Workload
from instinct_serve.planning.change import Running, as_change
from instinct_serve.planning.request import Request
from instinct_serve.progress import report
from instinct_serve.serving.bench import ready_server
from instinct_serve.serving.measuring import Run, check_run
from instinct_serve.tuning import results
from instinct_serve.tuning.search import Search, ended, resumed
from instinct_serve.tuning.state import Method, Store, Tuning
from instinct_serve.tuning.subject import Subject, is_marked
from instinct_serve.tuning.trials import changes, check_kept, root
from instinct_serve.tuning.tuner import OutOfTime, Tuner

if TYPE_CHECKING:
    from instinct_serve.api import Client
    from instinct_serve.serving.endpoint import Endpoint

MINUTES, CONCURRENCY, ROUNDS, MOST_TRIALS = 60, 32, 4, 12
_ENDPOINT_IS_GONE = ("changed_meanwhile", "not_found", "stopped")


@dataclass(frozen=True)
class TuneRequest:
    """The flags of `tune` as keywords. What is not given has its default, or its value in the unfinished tune."""

    concurrency: int | None = None
    input_len: int | None = None
    output_len: int | None = None
    max_tpot_ms: float | None = None
    minutes: float | None = None
    trials: int | None = None
    rounds: int | None = None
    prompts: str | None = None
    lossy: bool = False
    keep: Sequence[str] = ()
    force: bool = False
    finish: bool = False
    offline: bool = False


def tune(
    client: "Client",
    connections: Connections,
    endpoint: "Endpoint",
    flags: Mapping[str, Any],
    timeout: float | None,
    confirm: Callable[[dict[str, Any]], object],
) -> dict[str, Any]:
    """The command's JSON."""
    began, request = time.monotonic(), _checked(flags)
    subject = Subject(client, connections, endpoint, request.offline)
    store = Store(subject.name, subject.endpoint.targets[0].host)
    with store.locked():
        launch, running = subject.find()
        tuning, prompts = _unfinished(store, running, request) or _new(subject, launch, running, request)
        tuner = Tuner(subject, store, tuning, prompts)
        ahead = [] if tuning.search.ended_by else [*tuner.candidates()]
        downtime = as_change(running.plan, running, Request()).explanation.downtime_s
        looked = time.monotonic() - began
        confirm(results.proposal(tuning, ahead, downtime))
        return _carried_on(tuner, subject, store, None if timeout is None else timeout - looked)


def _carried_on(tuner: Tuner, subject: Subject, store: Store, timeout: float | None) -> dict[str, Any]:
    command = subject.endpoint.command

    def paused(refusal: Refusal) -> Refusal:
        refusal.message += f" {results.whereabouts(tuner.search)}"
        refusal.fix += f" To end on the best so far, run: {command('tune', '--finish', '--yes')}"
        refusal.known = results.progress(tuner.tuning) | {"next": command("tune", "--yes")}
        return refusal

    try:
        last = tuner.run(timeout)
    except OutOfTime:
        return results.progress(tuner.tuning) | {"state": "starting", "next": command("tune", "--yes")}
    except KeyboardInterrupt:
        tuner.retreat()
        raise paused(Refusal("interrupted", "Interrupted.", "The next command goes on with the tune.")) from None
    except Refusal as refusal:
        if refusal.code not in _ENDPOINT_IS_GONE:
            raise paused(refusal) from None
        store.delete()
        refusal.known = {"name": subject.name, "trials": results.progress(tuner.tuning)["trials"]}
        raise
    if last.do == "stuck":
        message = f"The original settings did not come back: {tuner.search.trials[0].detail}"
        raise paused(Refusal("tune_failed", message, f"Find the cause with: {command('diagnose')}."))
    offers = [one.idea for one in tuner.candidates() if one.plan and one.idea.lossy and not tuner.tuning.method.lossy]
    return results.outcome(tuner.tuning, offers, store.chart)


def _unfinished(store: Store, running: Running, request: TuneRequest) -> tuple[Tuning, Prompts | None] | None:
    if (tuning := store.load()) is None:
        return None
    search, method, name = tuning.search, tuning.method, running.plan.name
    serving = next((at for at, plan in enumerate(tuning.plans) if not changes(running.plan, plan)), None)
    if serving is None:
        report(f"{name} was changed since its unfinished tune, which is therefore dropped.")
        return None
    search = _with_limits(resumed(search, serving), request)
    if request.finish or search.ended_by:
        return replace(tuning, search=ended(search, "request")), None
    prompts = read_prompts(path) if (path := request.prompts or method.prompts) else None
    given = {**vars(request), "prompts": prompts and prompts.digest, "keep": request.keep or None}
    stored = {**vars(method.workload), **vars(method), "prompts": method.prompts_digest}
    stored |= {"max_tpot_ms": search.max_tpot_ms}
    other = next((key for key, value in stored.items() if given.get(key) and given[key] != value), None)
    if other is None:
        return replace(tuning, search=search), prompts
    if serving == 0 and search.moving_to is None:
        report(f"The unfinished tune of {name} had other flags, so this one begins anew.")
        return None
    message = f"An unfinished tune of {name} was begun with another --{other.replace('_', '-')}."
    raise Refusal("usage", message, fix=f"Leave that out to go on with it, or end it with `tune {name} --finish`.")


def _new(subject: Subject, launch: Launch, running: Running, request: TuneRequest) -> tuple[Tuning, Prompts | None]:
    plan, command = running.plan, subject.endpoint.command
    if is_marked(plan):
        message = f"{plan.name} runs a trial of a tune whose state is not on this machine, or is under another --host."
        raise Refusal("not_ready", message, "`rollback` returns it to its original settings.", next=command("rollback"))
    if request.finish:
        raise Refusal("usage", f"{plan.name} has no unfinished tune.", "Leave out --finish to begin one.")
    prompts = read_prompts(request.prompts) if request.prompts else None
    check_kept(request.keep, plan)
    status, server = ready_server(subject.endpoint)
    lengths = {key: value for key in ("input_len", "output_len") if (value := getattr(request, key))}
    workload, rounds = Workload(request.concurrency or CONCURRENCY, **lengths), request.rounds or ROUNDS
    check_run(server, Run(workload, rounds, prompts))
    load = status.metrics or {}
    if (busy := load.get("running", 0) + load.get("waiting", 0)) and not request.force:
        message = f"{plan.name} is serving {busy} request{'s' * (busy > 1)}, and a tune takes it down for each trial."
        raise Refusal("in_use", message, "Tune it when it is idle, or tune a second launch. --force goes ahead anyway.")
    path, digest = (prompts.path, prompts.digest) if prompts else (None, None)
    method = Method(workload, rounds, path, digest, request.lossy, tuple(request.keep))
    search = Search(60 * MINUTES, MOST_TRIALS, request.max_tpot_ms, start_seconds=running.start_seconds or 0)
    return Tuning(os.urandom(6).hex(), method, _with_limits(search, request), (plan,), launch.before), prompts


def _with_limits(search: Search, request: TuneRequest) -> Search:
    return replace(
        search,
        seconds=60 * request.minutes if request.minutes else search.seconds,
        most_trials=request.trials or search.most_trials,
        despite_traffic=search.despite_traffic or request.force,
    )


def _checked(flags: Mapping[str, Any]) -> TuneRequest:
    if unknown := sorted(flags.keys() - vars(TuneRequest()).keys()):
        raise Refusal("usage", f"`tune` has no {unknown[0][:80]}.", f"It takes: {', '.join(vars(TuneRequest()))}.")
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in flags.items()}
    try:
        request = shapes.read(TuneRequest, given)
    except ValueError as error:
        raise Refusal("usage", f"In the request, {error}.", fix="Correct it.") from None
    for name, value in vars(request).items():
        if type(value) in (int, float) and not 0 < value < 2**31:
            raise Refusal("usage", f"--{name.replace('_', '-')} is {value}.", "Give a usual number above 0.")
    if (request.trials or 0) > MOST_TRIALS:
        raise Refusal("usage", f"A tune makes at most {MOST_TRIALS} trials.", "Tune again to go on from its winner.")
    return replace(request, keep=tuple(sorted({root(word) for word in request.keep})))
