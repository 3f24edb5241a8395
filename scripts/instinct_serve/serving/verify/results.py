"""What a check found, which checks a launch needs, and both as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from instinct_serve.files import bundled

DEEP = ("concurrent", "long_context")


@dataclass(frozen=True)
class CheckResult:
    check: str
    verdict: Literal["pass", "fail", "inconclusive"]
    detail: str
    tokens: int = 0  # of the longest prompt that was answered correctly, where the server counted them
    wrong_text: str | None = None  # of a failure that lies in what the model said


class Proved(TypedDict, total=False):
    checks: list[dict[str, str]]
    verified_tokens: int | None


def deep_checks_for(symptoms: Iterable[str]) -> tuple[str, ...]:
    """What `up` adds to the quick checks for known faults with these symptoms, the cheaper check first."""
    wanted = {name for symptom in symptoms for name in bundled("verify")["checks_for_symptom"].get(symptom, ())}
    return tuple(name for name in DEEP if name in wanted)


def proved(results: Sequence[CheckResult], earlier: Proved | None = None) -> Proved:
    """What `earlier` holds of the same start stands, unless it was checked again."""
    earlier, names = earlier or {}, {result.check for result in results}
    rows = [{"check": result.check, "verdict": result.verdict, "detail": result.detail} for result in results]
    kept = [row for row in earlier.get("checks", ()) if row.get("check") not in names]
    tokens = max([earlier.get("verified_tokens") or 0, *(result.tokens for result in results)])
    return {"checks": [*rows, *kept], "verified_tokens": tokens or None}
