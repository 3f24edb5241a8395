"""Read lines as records: unwrapped, without their prefixes, and with how serious each one is."""

import bisect
import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from instinct_serve.diagnosis.logtext import plain, shorten
from instinct_serve.files import bundled

_LEVELS = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
_STAMP = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z| ?[+-]\d\d:?\d\d)?"
_PREFIXES = (
    r"[\w.-]{1,80} +\|(?= |$)",  # Compose
    rf"\[?(?:\d{{4}}[-/]\d\d[-/]\d\d[T ])?{_STAMP}\]?(?: std(?:out|err) [FP])?",
    rf"[A-Z][a-z]{{2}} +\d+ {_STAMP} \S+ [^\s:]+:",  # journald
    r"\((?:[^()]{0,60}pid=[^()]{1,40}|(?:Worker|EngineCore|APIServer|VllmWorker|Process)\w*)\)",
    r"\[(?:rank\d+|pod/[^\]]+|Stage-\d+|Error|Info|[\w./]+\.py:\d+)\]:?",
    rf"(?:{_LEVELS}) \d\d-\d\d {_STAMP}(?: \[?[\w./-]+:\d+\])?",
    r"(?:ERROR|CRITICAL)(?= \[[\w./]+:\d+\])",  # the time was cut out
    r"[>|E\u2502\u258e](?= )",  # a quotation, an exception group, pytest, a terminal's frame
)
_PREFIX = re.compile(rf"(?:\s*(?:{'|'.join(_PREFIXES)})){{0,10}}\s*")
_VLLM_LEVEL = re.compile(rf"({_LEVELS}) +\d\d-\d\d ")
_OTHER_LEVEL = re.compile(
    r"(?<![\w=-])(?:(?P<loud>ERROR|CRITICAL|FATAL|NCCL WARN|[\w.]*(?:Error|Exception):|Traceback)"
    r"|DEBUG\b|INFO\b|WARN(?:ING)?\b|\w*Warning:|[WI]\d{3,4} \d\d:|level=(?:warn|info))"
)
_EXCEPTION = re.compile(
    r"(?<![\w.`'\"(])[\w.]*[a-zA-Z](?:Error|Exception)(?::(?!:)|$)"
    r"|^(?:Exception|(?:\w+\.)+(?:exc|errors|exceptions)\.[A-Z]\w+): "
)
_OPENING = re.compile(
    r"\s*(?:Traceback|File \"|[\w.]*(?:Error|Exception):|\[aiter\]|docker:|usage:|vllm:|INFO:|ERROR:)"
    r"|.{0,30}\d{4}-\d\d-\d\d[T ]\d\d:"
)
_WRAP_WIDTHS = range(40, 260)
_USUAL_WIDTHS = (72, 80, 100, 120, 132)


@dataclass(frozen=True)
class Record:
    """A `quiet` record is a notice or a warning, whatever its words; an `error` one is marked as an error."""

    text: str
    quiet: bool
    error: bool


def read_records(lines: Iterable[str]) -> list[Record]:
    physical = [plain(part) for line in lines for part in _unpacked(line).splitlines()]
    return [record for line in _unwrapped(physical) if (record := _record(line)).text]


def body(line: str) -> str:
    """A line without the time, process, level and source that stand before its message."""
    return _PREFIX.sub("", line, count=1).rstrip()


@functools.cache
def pattern(source: str) -> re.Pattern[str]:
    """A pattern from data/. It is for lower-case text, and a space in it stands for any gap, or none."""
    return re.compile(source.replace(" ", r"\s*"), re.DOTALL | re.MULTILINE)


def lowered(text: str) -> str:
    """Lower case of the same length, so that a span in one is a span in the other."""
    return text.replace("\u0130", "I").lower()


def fits(sources: Iterable[str], text: str) -> bool:
    lower = lowered(text)
    return any(pattern(source).search(lower) for source in sources)


@dataclass(frozen=True)
class Hit:
    """Where a pattern matched: the first and the last record, and its named groups as the log spells them."""

    first: int
    last: int
    groups: dict[str, str]


class Passage:
    """Records as one text, so that a pattern can reach over line breaks."""

    def __init__(self, records: Sequence[Record], with_quiet: bool = True) -> None:
        self.records = records
        texts = [record.text if with_quiet or not record.quiet else "" for record in records]
        self._text = "\n".join(texts)
        self._lower = lowered(self._text)
        self._starts = list(itertools.accumulate((len(text) + 1 for text in texts), initial=0))

    def hits(self, source: str, start: int = 0) -> Iterator[Hit]:
        """Matches that begin in record `start` or later."""
        for match in pattern(source).finditer(self._lower, self._starts[start]):
            groups = {name: self._text[slice(*match.span(name))] for name, found in match.groupdict().items() if found}
            yield Hit(self._record_at(match.start()), self._record_at(max(match.end() - 1, match.start())), groups)

    def first(self, sources: Iterable[str], start: int = 0) -> Hit | None:
        """The earliest match of the first pattern that has one."""
        return next((hit for source in sources for hit in self.hits(source, start)), None)

    def last_index(self, sources: Iterable[str]) -> int:
        """The last record in which any pattern matches, or -1."""
        return max((hit.first for source in sources for hit in self.hits(source)), default=-1)

    def _record_at(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset) - 1


def _unpacked(line: str) -> str:
    """Docker's own log files hold one JSON object a line."""
    if line.startswith('{"log":'):
        with contextlib.suppress(ValueError, RecursionError):
            return str(json.loads(line)["log"])
    return line


def _record(line: str) -> Record:
    text = body(line)
    if level := _VLLM_LEVEL.search(line, 0, 300):
        marked = level[1] in ("ERROR", "CRITICAL")
        quiet = not marked
    elif level := _OTHER_LEVEL.search(line, 0, 300):
        marked = level["loud"] in ("ERROR", "CRITICAL", "FATAL")
        quiet = not level["loud"]
    else:
        marked = quiet = False
    quiet = quiet or fits(bundled("failures")["harmless"], text)
    return Record(text, quiet, error=not quiet and (marked or bool(_EXCEPTION.search(text))))


def is_exception(record: Record) -> bool:
    return not record.quiet and bool(_EXCEPTION.search(record.text))


def _unwrapped(lines: list[str]) -> list[str]:
    """Undo the breaks of a terminal (within words) or of a mail program (between them)."""
    width = max((len(line) for line in lines if " " in line.strip()), default=0)
    if width not in _WRAP_WIDTHS:
        return lines
    continued = {at for at in range(1, len(lines)) if _continues(lines[at - 1], lines[at], width)}
    convincing = 2 if width < max(_USUAL_WIDTHS) else 3
    if len({lines[at] for at in continued}) < convincing and width not in _USUAL_WIDTHS:
        # Every log has a longest line, so this may be chance: let no notice swallow the line after it.
        continued = {at for at in continued if not _record(lines[at - 1]).quiet and not lines[at][0].isupper()}
    lengths = [len(lines[at - 1]) for at in continued]
    within_words = lengths.count(width) > 2 * sum(length < width - 1 for length in lengths)
    joined: list[list[str]] = []
    for at, line in enumerate(lines):
        above = lines[at - 1]
        if at not in continued or (within_words and len(above) < width - 1):
            joined.append([line])
        elif (within_words and len(above) == width) or re.search(r"\w-$", above):
            joined[-1].append(line)
        else:
            joined[-1].append(f" {line}")
    return [shorten("".join(parts)) for parts in joined]


def _continues(above: str, line: str, width: int) -> bool:
    if not line.strip() or not above.strip() or len(above) + 1 + len(line.split(None, 1)[0]) <= width:
        return False
    prefix = line[: len(line.rstrip()) - len(body(line))].strip()
    return not _OPENING.match(line) and (not prefix or bool(re.fullmatch(r"\[[\w.]+:\d+\]|[\d:]+", prefix)))
