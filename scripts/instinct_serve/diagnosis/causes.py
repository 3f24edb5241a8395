"""Name a failure's root cause from the log, the exit code and the host's facts, by the rules in data/failures.json."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from instinct_serve.diagnosis.advice import advice
from instinct_serve.diagnosis.entries import Hit, Passage, Record, fits, is_exception, read_records
from instinct_serve.diagnosis.excerpt import excerpt
from instinct_serve.diagnosis.logtext import shown
from instinct_serve.diagnosis.parts import (
    feature_in,
    flags_in,
    graph_stage,
    is_before_graphs,
    part_at_fault,
    traceback_of,
)
from instinct_serve.diagnosis.phases import is_heartbeat, names_a_phase, read_phase
from instinct_serve.diagnosis.report import report_facts, report_text
from instinct_serve.diagnosis.setup import Setup, read_setup
from instinct_serve.files import bundled

Rule = Mapping[str, Any]
_MOST_EVIDENCE = 5
_MOST_STARTS = 4
_RECORDS_NEARBY = 8
_FRAMES_REPORTED = 3
_LONGEST_DETAIL = {"arguments": 600, "reason": 300}
_NOTICES_FOR_A_DEADLOCK = 2
_NOTICES_FOR_A_BUILD = 20
_SIGKILL_EXIT = 137
_FIELD = re.compile(r"\{(\w+)\}")
_GIB = {"bytes": 2**-30, "kib": 2**-20, "mib": 2**-10, "gib": 1.0}


@dataclass(frozen=True)
class Circumstances:
    """What is known beside the log. None means not known."""

    exit_code: int | None = None
    oom_killed: bool = False
    running: bool | None = None
    gpus_present: bool | None = None
    devices_permitted: bool | None = None
    stalled: bool = False


@dataclass(frozen=True)
class Diagnosis:
    """`details` holds the numbers and names in the evidence, such as `max_model_len` or `part`."""

    cause: str
    message: str
    evidence: tuple[str, ...]
    fix: str
    details: Mapping[str, str] = field(default_factory=dict)
    setup: Setup = field(default_factory=Setup, repr=False, compare=False)
    fix_template: str = field(default="", repr=False, compare=False)

    @property
    def report(self) -> str | None:
        """For an error that no rule explains: a masked account to paste into an upstream issue."""
        return report_text(self.details, self.evidence) if self.cause == "unknown" and self.evidence else None

    def knowing(self, setup: Setup) -> "Diagnosis":
        """With the fix and the report that suit these settings and this model."""
        fix = advice(self.fix_template, self.cause, self.details, setup) if self.fix_template else self.fix
        facts = report_facts(setup) if self.report else {}
        return replace(self, fix=fix, details={**self.details, **facts}, setup=setup)

    def to_json(self) -> dict[str, Any]:
        told = {"cause": self.cause, "message": self.message, "evidence": list(self.evidence), "fix": self.fix}
        return told | {"details": dict(self.details)} | ({"report": self.report} if self.report else {})


_NOTHING_KNOWN = Circumstances()


def diagnose(lines: Iterable[str], circumstances: Circumstances = _NOTHING_KNOWN) -> Diagnosis:
    """Read a log of vLLM, or the output of `docker pull`, `docker run` or `hf download`."""
    records = read_records(excerpt(lines))
    found = _first_cause(records, circumstances)
    return found if found.cause == "none" else found.knowing(read_setup(Passage(records)))


def _first_cause(records: list[Record], circumstances: Circumstances) -> Diagnosis:
    if circumstances.oom_killed:
        return _finding("killed_for_memory", records[-2:])
    starts = _unresolved_starts(records)
    for start in starts:
        log = Passage(start)
        if found := _by_rule(log) or _lock_wait(log, circumstances) or _by_error(log, circumstances):
            return _with_host_facts(found, circumstances)
    return _without_an_error(records, circumstances)


def garbled(answer: str) -> Diagnosis:
    """The diagnosis for an answer that `answers.judge` calls garbled."""
    return _finding("garbled", [Record(answer or "(an empty answer)", quiet=False, error=False)]).knowing(Setup())


def _data() -> Any:
    return bundled("failures")


def _unresolved_starts(records: list[Record]) -> list[list[Record]]:
    """A restarted container's log holds several starts: newest first, back to the last time that it served."""
    records = records[max(Passage(records).last_index(_data()["ready"]), 0) :]
    log = Passage(records)
    cuts = sorted({0, len(records), *(hit.first for hit in log.hits(_data()["start"]))})
    return [records[begin:end] for begin, end in itertools.pairwise(cuts)][::-1][:_MOST_STARTS]


def _by_rule(log: Passage) -> Diagnosis | None:
    loud = Passage(log.records, with_quiet=False)
    served = log.first(_data()["ready"]) is not None
    fatal = log.first(_data()["fatal"]) is not None
    past_loading = log.last_index(_data()["loaded"])
    recovered, survived, progressed = _recovered_at(log), _survived_until(log), _progressed_at(log)
    for rule in _data()["rules"]:
        early = rule.get("before_loading")
        if (early and served) or log.first(rule.get("unless", ())):
            continue
        passed = progressed if rule.get("survivable") and not fatal else -1 if rule.get("any_level") else survived
        since = 0 if rule.get("final") else max(past_loading if early else -1, recovered, passed) + 1
        hit = (log if rule.get("any_level") else loud).first(rule["match"], since)
        if hit and not (rule.get("symptom") and _has_exception(log.records[progressed + 1 : hit.first])):
            return _from_rule(rule, hit, log, loud)
    return None


def _has_exception(records: Sequence[Record]) -> bool:
    """When one worker raises, the others are killed or lose their connection, and say so."""
    secondary = [*_data()["wrappers"], *_data()["symptoms"]]
    return any(is_exception(record) and not fits(secondary, record.text) for record in records)


def _recovered_at(log: Passage) -> int:
    """The last record that shows the server getting on with its work; errors before it were survived."""
    return -1 if log.first(_data()["fatal"]) else log.last_index(_data()["alive"])


def _survived_until(log: Passage) -> int:
    """The last progress before the start broke down with an exception of its own; earlier errors did not stop it."""
    breakdown = min((hit.first for source in _data()["fatal"] for hit in log.hits(source)), default=len(log.records))
    progressed = _progressed_at(Passage(log.records[:breakdown]))
    return progressed if _has_exception(log.records[progressed + 1 :]) else -1


def _from_rule(rule: Rule, hit: Hit, log: Passage, loud: Passage) -> Diagnosis:
    nearby = Passage(log.records[max(hit.first - 2, 0) : hit.last + _RECORDS_NEARBY])
    details = dict(hit.groups)
    places = {hit.first, hit.last}
    for source in rule.get("details", ()):
        if found := nearby.first([source]):
            details = {**found.groups, **details}
            places.add(max(hit.first - 2, 0) + found.first)
    for case in rule.get("cases", ()):
        where = nearby if case.get("nearby") else loud if case.get("in_errors") else log
        if found := where.first(case["when"]):
            rule = {**rule, **case}
            places.add(found.first + (max(hit.first - 2, 0) if where is nearby else 0))
            break
    details.update(rule.get("set", {}))
    if _held_by_others(details):
        rule = _data()["findings"]["memory_held_by_others"]
    evidence = [log.records[at] for at in sorted(places)]
    if rule["cause"] in _data()["causes_with_a_part"]:
        details, naming = _with_the_part(rule["cause"], details, log.records, hit)
        evidence += naming
    if rule["cause"] in ("bad_argument", "unsupported_feature") and "flag" not in details:
        flags = flags_in(details.get("reason", ""))
        details |= {"flags": ", ".join(flags)} if flags else {}
    return _diagnosis(rule, evidence, details)


def _held_by_others(details: Mapping[str, str]) -> bool:
    """Whether PyTorch's out-of-memory figures leave most of the GPU to some other process."""
    if not {"total", "free", "allocated"} <= details.keys():
        return False
    gib = {name: _gib(details.get(name, "")) for name in ("total", "free", "allocated", "reserved", "own")}
    return gib["total"] - gib["free"] - max(gib["allocated"] + gib["reserved"], gib["own"]) > gib["total"] / 2


def _gib(size: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(bytes|[kmg]ib)", size.lower())
    return float(match[1]) * _GIB[match[2]] if match else 0.0


def _with_the_part(
    cause: str, details: Mapping[str, str], records: Sequence[Record], hit: Hit
) -> tuple[dict[str, str], list[Record]]:
    """The details with the part at fault and the stage of the graphs, and the record that names the part."""
    name, naming = details.get("part"), []
    if not name and cause == "unsupported_feature":
        name = feature_in(details.get("reason", ""))
    if not name and (found := part_at_fault(records, hit, cause == "aiter_crash")):
        name, naming = found[0], [found[1]]
    part = bundled("parts")["parts"].get(name, {})
    more = {"part": name, "part_name": part.get("name"), "aiter_part": part.get("switch")}
    more["graphs"] = graph_stage(records, hit.last)
    if cause == "gpu_fault" and not more["graphs"] and is_before_graphs(records, hit.last):
        more["graphs"] = "not yet"
    return {key: value for key, value in more.items() if value} | dict(details), naming


def _lock_wait(log: Passage, circumstances: Circumstances) -> Diagnosis | None:
    """Workers also wait for the lock while one of them compiles, which is slow and healthy."""
    words = _data()["lock_wait"]
    waits = list(log.hits(words["waiting"]))
    if not waits:
        return None
    after = log.records[waits[-1].last + 1 :]
    if any(fits(words["released"], record.text) for record in after):
        return None
    notices = [record for record in after if is_heartbeat(record.text) and fits(words["notice"], record.text)]
    timed_out = [record for record in after if not record.quiet and fits(words["timed_out"], record.text)]
    building = log.last_index(words["build_started"]) > log.last_index(words["build_finished"])
    needed = _NOTICES_FOR_A_BUILD if building else _NOTICES_FOR_A_DEADLOCK if circumstances.running else 0
    moved_on = any(is_exception(record) for record in after) or circumstances.exit_code == _SIGKILL_EXIT
    if circumstances.stalled or timed_out or (len(notices) >= needed and not moved_on):
        return _finding("lock_wait", [log.records[waits[-1].first], *notices[-1:], *timed_out[:1]], waits[-1].groups)
    return None


def _by_error(log: Passage, circumstances: Circumstances) -> Diagnosis | None:
    """No rule fits: show the last real error, not the wrappers that follow it."""
    since = max(_recovered_at(log), -1 if log.first(_data()["fatal"]) else _progressed_at(log)) + 1
    loud = [record for record in log.records[since:] if not record.quiet]
    errors = [record for record in loud if record.error or fits(_data()["errors"], record.text)]
    if not errors:
        return None
    own = [record for record in errors if not fits(_data()["wrappers"], record.text)]
    if circumstances.exit_code == _SIGKILL_EXIT and not any(map(is_exception, own)):
        return None
    last = ([record for record in own if is_exception(record)] or own or errors)[-1]
    at = max(at for at, record in enumerate(loud) if record is last)
    explained = loud[at : at + 3] if fits(_data()["continued"], last.text) else [last]
    found = _finding("unknown_error", explained, {"error": last.text})
    frames = [shown(frame.text, 200) for frame in traceback_of(loud, at)[:_FRAMES_REPORTED][::-1]]
    more = {"frames": "\n".join(frames), "graphs": graph_stage(loud, at)}
    return replace(found, details={**found.details, **{name: text for name, text in more.items() if text}})


def _progressed_at(log: Passage) -> int:
    return log.last_index(_data()["progress"])


def _with_host_facts(found: Diagnosis, circumstances: Circumstances) -> Diagnosis:
    """PyTorch says "No HIP GPUs are available" both when there is none and when it may not open one."""
    if found.cause != "no_gpu_visible":
        return found
    if circumstances.gpus_present is False:
        name = "no_gpu_on_host"
    elif circumstances.devices_permitted is False:
        name = "devices_forbidden"
    else:
        return found
    return _finding(name, [Record(line, quiet=False, error=True) for line in found.evidence])


def _without_an_error(records: list[Record], circumstances: Circumstances) -> Diagnosis:
    work = [record for record in records[-500:] if not is_heartbeat(record.text)]
    end = (work or records)[-3:]
    phase = read_phase([record.text for record in work]).name
    details = (
        {"phase": phase, "exit_code": str(circumstances.exit_code)} if circumstances.exit_code else {"phase": phase}
    )
    if circumstances.stalled:
        for rule in _data()["stalls"]:
            if phase == rule.get("phase") or any(fits(rule.get("last_line", ()), record.text) for record in end[-1:]):
                stage = graph_stage(end, len(end) - 1)
                return _diagnosis(rule, end, details | ({"graphs": stage} if stage else {}))
        return _finding("stalled", end, details)
    if circumstances.exit_code or circumstances.running is False:
        if any(fits(_data()["told_to_stop"], record.text) for record in work[-15:]):
            return _finding("stopped", end, details)
        return _finding("killed" if circumstances.exit_code == _SIGKILL_EXIT else "ended", end, details)
    if not records and not circumstances.running:
        return _finding("empty", [])
    if Passage(records).first(_data()["ready"]):
        return _finding("serving", [])
    if circumstances.running or any(map(_is_routine, records)):
        return _finding("no_failure", [])
    return _finding("not_a_log", end)


def _is_routine(record: Record) -> bool:
    """An error that was pasted without its class or level must not pass for a healthy log."""
    return (
        record.quiet or is_heartbeat(record.text) or names_a_phase(record.text) or fits(_data()["routine"], record.text)
    )


def _finding(name: str, evidence: Sequence[Record], details: Mapping[str, str] | None = None) -> Diagnosis:
    return _diagnosis(_data()["findings"][name], evidence, details or {})


def _diagnosis(rule: Rule, evidence: Sequence[Record], details: Mapping[str, str]) -> Diagnosis:
    safe = {name: shown(value, _LONGEST_DETAIL.get(name, 200)) for name, value in details.items()}
    lines = tuple(dict.fromkeys(shown(record.text) for record in evidence))[:_MOST_EVIDENCE]
    fix = _filled(rule["fix"], safe)
    return Diagnosis(rule["cause"], _filled(rule["message"], safe), lines, fix, safe, fix_template=fix)


def _filled(templates: str | list[str], details: Mapping[str, str]) -> str:
    """The first template whose fields are all known."""
    choices = [templates] if isinstance(templates, str) else templates
    template = next(choice for choice in choices if set(_FIELD.findall(choice)) <= details.keys())
    return _FIELD.sub(lambda match: details[match[1]], template)
