"""Read data/known_faults.json, and test a rule's condition against what is known of a launch."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from instinct_serve.files import bundled
from instinct_serve.versions import Version, parse_version

Condition = Mapping[str, Any]
Lookup = Callable[[str], Any]  # a fact by its name; None if it is unknown

# The gravest first. A wrong answer comes with HTTP 200, so nothing else would tell the user of it.
SYMPTOMS = ("wrong_answers", "wrong_at_long_context", "crash_at_start", "hang", "crash_under_load", "slow")


@dataclass(frozen=True)
class Cure:
    """In `set`, a flag or a field of one has a value, "" if it takes none, or None to be dropped."""

    set: Mapping[str, Any]
    cost: str = ""
    when: Condition = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    id: str
    symptom: str
    since: Version
    before: Version | None
    fixed: str  # how the end is known: "fixed", "likely_fixed", or "" if the reports merely stop
    when: Condition
    sure: Condition | None  # what else must hold for the launch to fail for certain
    what: str
    fix: str
    source: str
    cures: tuple[Cure, ...]

    def covers(self, version: Version) -> bool:
        return self.since <= version and (self.before is None or version < self.before)


@functools.cache
def rules() -> tuple[Rule, ...]:
    return tuple(map(_rule, bundled("known_faults")["rules"]))


def releases_covered() -> tuple[Version, Version]:
    """The first, and the one after the last."""
    span = bundled("known_faults")["vllm"]
    return _version(span["since"]), _next_minor(span["through"])


def verdict(condition: Condition, fact: Lookup) -> bool | None:
    """Whether every entry holds. None if that hangs on something unknown."""
    return _settled((_entry(name, test, fact) for name, test in condition.items()), by=False)


def _settled(verdicts: Iterable[bool | None], by: bool) -> bool | None:
    """One verdict of `by` settles it: False for "all of these", True for "any of these"."""
    result: bool | None = not by
    for one in verdicts:
        if one is by:
            return by
        result = None if one is None else result
    return result


def _entry(name: str, test: Any, fact: Lookup) -> bool | None:
    if name == "any":
        return _settled((verdict(option, fact) for option in test), by=True)
    terms = bundled("known_faults")["terms"]
    value = verdict(terms[name], fact) if name in terms else fact(name)
    return None if value is None else _passes(value, test)


def _passes(value: Any, test: Any) -> bool:
    if isinstance(test, dict):
        return all(_TESTS[name](value, operand) for name, operand in test.items())
    return bool(value in test if isinstance(test, list) else value == test)


@functools.cache
def _version(text: str) -> Version:
    version = parse_version(text)
    assert version, text
    return version


_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "not": lambda value, test: not _passes(value, test),
    "min": lambda value, least: value >= least,
    "max": lambda value, most: value <= most,
    "multiple_of": lambda value, step: value % step == 0,
    "like": lambda value, pattern: re.search(pattern, value) is not None,
    "since": lambda value, text: value >= _version(text),
    "before": lambda value, text: value < _version(text),
}


def _rule(entry: Mapping[str, Any]) -> Rule:
    data, span = bundled("known_faults"), entry.get("vllm", {})
    fixed = next((key for key in ("fixed", "likely_fixed") if key in span), "")
    unfixed_end = _next_minor(span["through"]) if "through" in span else None
    return Rule(
        id=entry["id"],
        symptom=entry["symptom"],
        since=_version(span.get("since", data["vllm"]["since"])),
        before=_version(span[fixed]) if fixed else unfixed_end,
        fixed=fixed,
        when={"gfx": data["gfx"], **entry["when"]},
        sure={} if entry.get("sure") is True else entry.get("sure"),
        what=entry["what"],
        fix=entry.get("fix", ""),
        source=entry["source"],
        cures=tuple(Cure(**(data["cures"][one] if isinstance(one, str) else one)) for one in entry.get("cures", ())),
    )


def _next_minor(text: str) -> Version:
    major, minor, _ = _version(text)
    return major, minor + 1, 0
