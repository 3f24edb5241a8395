"""Tell slow from stuck: where a start has got to, whether it moves, and what cache it ended with."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from instinct_serve.diagnosis.entries import Passage, body, fits, read_records
from instinct_serve.diagnosis.logtext import plain, shown
from instinct_serve.files import bundled

CACHE_LINES = "KV cache size|Available KV cache memory|Memory after warmup|for KV [Cc]ache|Maximum concurrency for"
_LINES_READ = 600
_PERCENT = re.compile(r"(?<![\d.])(\d{1,3})%(?:\||\s*Completed)")
_BAR = re.compile(r"\|[^|]*\|")
# A bar is redrawn with a new clock and rate even when its count stands still.
_BAR_CLOCK = re.compile(r"\s*\[[\d:]+(?:<[^\]]*|,[^\]]*/[^\]]*)\]")


@dataclass(frozen=True)
class Phase:
    """`name` is waiting, starting, downloading, loading, compiling, capturing or "warming up"."""

    name: str
    fraction: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class LoggedCache:
    """The KV cache that vLLM reported: GiB on one GPU, and tokens."""

    gb: float | None = None
    tokens: int | None = None


def read_phase(lines: Iterable[str]) -> Phase:
    """The phase of the newest line that belongs to one."""
    for line in _newest_first(lines):
        for name, phase in bundled("phases")["phases"].items():
            if fits(phase["lines"], line):
                percent = _PERCENT.findall(line)
                fraction = min(int(percent[-1]), 100) / 100 if percent else None
                return Phase(name, fraction, "" if name == "starting" else shown(_BAR.sub(" ", body(line)), 100))
    return Phase("starting")


def names_a_phase(line: str) -> bool:
    return any(fits(phase["lines"], line) for phase in bundled("phases")["phases"].values())


def is_heartbeat(line: str) -> bool:
    """Whether a process that is stuck would go on printing this line."""
    return fits(bundled("phases")["heartbeats"], line)


def activity_mark(lines: Iterable[str]) -> str:
    """Changes only when the log shows real progress. Empty when these lines show none: that is no change."""
    for line in _newest_first(lines):
        if not is_heartbeat(line):
            steady = _BAR_CLOCK.sub("", body(line)) if _BAR_CLOCK.search(line) else line
            return hashlib.sha256(steady.encode("utf-8", "replace")).hexdigest()[:16]
    return ""


def stall_seconds(phase_name: str, lines: Iterable[str]) -> float:
    """How long a start may show no progress of any kind: in its log, on disk, or by a compiler at work."""
    data = bundled("phases")
    patience = float(data["phases"].get(phase_name, data["phases"]["starting"])["stall_seconds"])
    for line in _newest_first(lines):
        if fits([bundled("failures")["lock_wait"]["waiting"]], line):
            return min(patience, float(data["lock_wait_seconds"]))
        if not is_heartbeat(line):
            break
    return patience


def logged_cache(lines: Iterable[str]) -> LoggedCache:
    """The last figures count: newer versions size the cache again after warming up."""
    log = Passage(read_records(lines))
    gb, tokens = (_last_figure(log, bundled("phases")["cache"][name]) for name in ("gb", "tokens"))
    return LoggedCache(gb, None if tokens is None else int(tokens))


def _last_figure(log: Passage, sources: list[str]) -> float | None:
    hits = [hit for source in sources for hit in log.hits(source)]
    return float(max(hits, key=lambda hit: hit.first).groups["figure"].replace(",", "")) if hits else None


def _newest_first(lines: Iterable[str]) -> Iterable[str]:
    for line in reversed(list(lines)[-_LINES_READ:]):
        for part in reversed(line.splitlines()):
            if body(text := plain(part)):
                yield text
