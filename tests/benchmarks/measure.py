"""Time a command and read its peak memory."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rig import cli


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    mark: float
    unit: str
    detail: str = ""
    more_is_better: bool = False

    @property
    def met(self) -> bool:
        return self.value >= self.mark if self.more_is_better else self.value <= self.mark


@dataclass(frozen=True)
class Run:
    seconds: float
    stdout: str = ""
    peak_mb: float = 0
    each: tuple[float, ...] = ()  # the seconds of each round

    @property
    def json(self) -> Any:
        return json.loads(self.stdout)


def timed(*argv: object, env: dict[str, str] | None = None) -> Run:
    began = time.perf_counter()
    done = subprocess.run(list(map(str, argv)), stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env)
    if done.returncode:
        raise SystemExit(f"{argv} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return Run(time.perf_counter() - began, done.stdout)


def script(name: str, *args: object, env: dict[str, str] | None = None) -> Run:
    """GNU time reads the peak. A direct child of this process would start out with this process's own."""
    with tempfile.NamedTemporaryFile("r") as peak:
        run = timed("/usr/bin/time", "--format=%M", f"--output={peak.name}", *cli.script_argv(name, *args), env=env)
        return Run(run.seconds, run.stdout, int(peak.read()) * 1024 / 1e6)


def in_turns(rounds: int, *contenders: Callable[[], Run]) -> list[Run]:
    """Each one's median and highest peak, after a round to warm up. They take turns, so a busy moment costs all."""
    table = [[contender() for contender in contenders] for _ in range(rounds + 1)][1:]
    results = []
    for runs in zip(*table, strict=True):
        each = tuple(run.seconds for run in runs)
        results.append(Run(statistics.median(each), runs[-1].stdout, max(run.peak_mb for run in runs), each))
    return results


def ratio(what: str, ours: Run, baseline: Run, mark: float) -> Figure:
    """The median of each round's ratio."""
    each = sorted(one / other for one, other in zip(ours.each, baseline.each, strict=True))
    detail = f"{ours.seconds:.2f} s / {baseline.seconds:.2f} s; rounds from {each[0]:.2f} to {each[-1]:.2f}"
    return Figure(what, statistics.median(each), mark, "x", detail)


def memory(run: Run, what: str = "  memory", mark: float = 100) -> Figure:
    return Figure(what, run.peak_mb, mark, "MB")
