"""Name the part at fault, and the flags that an error speaks of, by data/parts.json."""

import re
from collections.abc import Sequence
from typing import Any

from instinct_serve.diagnosis.entries import Hit, Passage, Record, fits, is_exception
from instinct_serve.files import bundled

_RECORDS_AFTER = 8
_RECORDS_JUST_BEFORE = 4
_RECORDS_OF_A_TRACEBACK = 200
_DEEPEST_FRAMES = 4
_FRAME = re.compile(r'File "[^"]+", line \d+')


def traceback_of(records: Sequence[Record], at: int) -> list[Record]:
    """The frames that lead to the error in record `at`, deepest first."""
    frames: list[Record] = []
    for record in records[max(at - _RECORDS_OF_A_TRACEBACK, 0) : at][::-1]:
        # Frames above another error are that error's. Workers that fail together repeat the same one.
        is_another = not frames and is_exception(record) and record.text[:60] != records[at].text[:60]
        if is_another or record.text.startswith("Traceback"):
            break
        if not record.quiet and _FRAME.match(record.text):
            frames.append(record)
    return frames


def part_at_fault(records: Sequence[Record], hit: Hit, in_aiter: bool) -> tuple[str, Record] | None:
    """The part, and the record that names it. `in_aiter` says that the error is known to be AITER's."""
    data = _data()
    after = records[hit.last : hit.last + _RECORDS_AFTER]
    own = [*(record for record in after if fits(data["kernel_lines"], record.text)), records[hit.last]]
    frames = [frame for frame in traceback_of(records, hit.last) if not fits(data["plumbing"], frame.text)]
    before = records[max(hit.first - _RECORDS_JUST_BEFORE, 0) : hit.first][::-1]
    notices = [record for record in before if fits(data["last_words"], record.text)]
    for record in [*own, *frames[:_DEEPEST_FRAMES], *notices]:
        is_aiters = "aiter" in record.text.lower() or (in_aiter and record in own)
        for name, part in data["parts"].items():
            if fits(part.get("names", ()), record.text) or (is_aiters and fits(part.get("in_aiter", ()), record.text)):
                return name, record
    return None


def feature_in(error: str) -> str | None:
    """The feature that a refusal names."""
    return next((name for name, part in _data()["parts"].items() if fits(part.get("refusals", ()), error)), None)


def graph_stage(records: Sequence[Record], at: int) -> str | None:
    """`compile`, `piecewise`, `full` or just `capture`, if the failure in record `at` came during one."""
    stages, recent = _data()["graph_stages"], records[max(at - _RECORDS_OF_A_TRACEBACK, 0) : at + 1]
    for record in recent[::-1]:
        if fits(stages["over"], record.text):
            break
        for stage in ("piecewise", "full"):
            if fits(stages[stage], record.text):
                return stage
    texts = [record.text for record in (*records[at : at + 1], *traceback_of(records, at))]
    return next((stage for stage in ("compile", "capture") if any(fits(stages[stage], text) for text in texts)), None)


def is_before_graphs(records: Sequence[Record], at: int) -> bool:
    """Whether the failure in record `at` came before any graph was made, so that no graph mode can cure it."""
    stages, earlier = _data()["graph_stages"], Passage(records[:at])
    if any(fits(stages["frames_before"], frame.text) for frame in traceback_of(records, at)):
        return True
    return earlier.last_index(stages["before"]) > earlier.last_index([*stages["begun"], *stages["over"]])


def flags_in(error: str) -> list[str]:
    """vLLM's checks speak of `max_num_seqs` or of "expert parallelism", and the user typed a flag."""
    data = _data()
    words = [word.replace("_", "-") for word in re.findall(r"(?<![\w-])(?:--)?[a-z][\w-]*", error)]
    found = [f"--{word.removeprefix('--')}" for word in words if word in data["flags"] or word.startswith("--")]
    found += [flag for flag, phrases in data["flag_phrases"].items() if fits(phrases, error)]
    return list(dict.fromkeys(found))


def _data() -> Any:
    return bundled("parts")
