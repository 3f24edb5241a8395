"""An unfinished tune, in a file on the user's machine: all that a later process needs to carry on."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from instinct_serve import shapes
from instinct_serve.errors import Refusal
from instinct_serve.files import write_whole
from instinct_serve.formats.record_shape import launch_from_json, launch_to_json
from instinct_serve.launch import Launch
from instinct_serve.models.speed import Workload
from instinct_serve.paths import state_home
from instinct_serve.planning.plan import Plan
from instinct_serve.progress import report
from instinct_serve.runtimes.seam import Job
from instinct_serve.tuning.search import Search

TUNE_FORMAT = 1


@dataclass(frozen=True)
class Method:
    """How trials are chosen and measured. It holds from the first trial to the last."""

    workload: Workload
    rounds: int
    prompts: str | None = None  # the file's path; the prompts themselves are not stored
    prompts_digest: str | None = None
    lossy: bool = False
    keep: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tuning:
    id: str
    method: Method
    search: Search
    plans: tuple[Plan, ...]  # one for each trial
    before: Plan | None = None  # what `rollback` returned to before the tune
    passed: tuple[str, ...] = ()  # the checks that the original passed


class Store:
    """The files of one endpoint's tune."""

    def __init__(self, name: str, host: str | None) -> None:
        self._name = name
        self._folder = state_home() / "tunes" / f"{name}-{hashlib.sha256((host or '').encode()).hexdigest()[:8]}"
        self._path = self._folder / "tune.json"

    @property
    def chart(self) -> Path:
        return self._folder / "chart.svg"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            handle = os.open(self._folder, os.O_RDONLY)
        except OSError as error:
            raise _unwritable(error) from None
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"Another `tune` of {self._name} is running."
                raise Refusal("not_ready", message, "Wait for it, or interrupt it.") from None
            except OSError:
                pass  # some network file systems have no locks
            yield
        finally:
            os.close(handle)

    def load(self) -> Tuning | None:
        try:
            return from_json(json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, RecursionError, Refusal) as error:
            report(f"{self._path} cannot be read ({str(error)[:100]}), so that tune cannot be resumed.")
            return None

    def save(self, tuning: Tuning) -> None:
        try:
            write_whole(self._path, json.dumps(to_json(tuning)), 0o600)
        except OSError as error:
            raise _unwritable(error) from None

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def to_json(tuning: Tuning) -> dict[str, Any]:
    return {
        "format": TUNE_FORMAT,
        "id": tuning.id,
        "method": asdict(tuning.method),
        "search": asdict(tuning.search),
        "plans": [*map(_stored, tuning.plans)],
        "before": tuning.before and _stored(tuning.before),
        "passed": tuning.passed,
    }


def from_json(stored: Any) -> Tuning:
    if stored["format"] != TUNE_FORMAT:
        raise ValueError(f"its format is not {TUNE_FORMAT}")
    search, plans = shapes.read(Search, stored["search"]), tuple(launch_from_json(one).plan for one in stored["plans"])
    if len(search.trials) != len(plans) or not {search.serving, search.moving_to or 0} <= {*range(len(plans))}:
        raise ValueError("its parts contradict each other")
    before = launch_from_json(stored["before"]).plan if stored["before"] else None
    method, passed = shapes.read(Method, stored["method"]), tuple(map(str, stored["passed"]))
    return Tuning(shapes.read(str, stored["id"]), method, search, plans, before, passed)


def _stored(plan: Plan) -> dict[str, Any]:
    """As a launch record, whose format later releases keep reading."""
    return launch_to_json(Launch(plan, jobs=(Job(),) * len(plan.nodes)))


def _unwritable(error: OSError) -> Refusal:
    message = f"The state of the tune cannot be written in {state_home()}: {error.strerror}."
    return Refusal("disk_full" if "space" in (error.strerror or "") else "tune_failed", message, "Make room there.")
