"""Name the slow paths that a running endpoint has fallen back to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from instinct_serve.arguments import Arguments, is_on
from instinct_serve.diagnosis.entries import Passage, read_records
from instinct_serve.diagnosis.logtext import shown
from instinct_serve.diagnosis.remedies import AITER, switch_is_on
from instinct_serve.files import bundled

FALLBACK_LINES = (
    "[Ee]mulat|EMULATION|[Ss]imulated weight|native support for|sub-optimal|no tuned config|not found tuned config"
    "|AITER is not found|Enforce eager set|disabled under eager|cudagraph_mode.* to NONE|cudagraph_mode=NONE"
)


@dataclass(frozen=True)
class Fallback:
    name: str
    evidence: str
    fix: str


def slow_fallbacks(lines: Iterable[str], env: Mapping[str, str], arguments: Arguments) -> tuple[Fallback, ...]:
    """Costliest first. `lines` may be the whole log or only those that FALLBACK_LINES selects."""
    log = Passage(read_records(lines))
    settings = {
        "aiter_off": None if switch_is_on(env, AITER) else f"{AITER} is {env.get(AITER) or 'not set'}",
        "eager_mode": "--enforce-eager is set" if is_on(arguments, "--enforce-eager") else None,
    }
    found = []
    for name, fallback in bundled("fallbacks")["fallbacks"].items():
        hit = log.first(fallback["lines"])
        if evidence := settings.get(name) or (hit and log.records[hit.first].text):
            found.append(Fallback(name, shown(evidence, 200), fallback["fix"]))
    return tuple(found)
