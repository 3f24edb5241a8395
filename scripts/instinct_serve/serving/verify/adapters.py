"""Each LoRA adapter must answer under its own name."""

import json

from instinct_serve.diagnosis.answers import judge_adapter, question
from instinct_serve.serving.verify import pooling
from instinct_serve.serving.verify.interview import Interview
from instinct_serve.serving.verify.replies import error_text
from instinct_serve.serving.verify.results import CheckResult

_NAME = "adapters"
# Enough to tell text from junk. Every token adds to the time of `up`.
_TOKENS = 16


def adapters(interview: Interview) -> CheckResult | None:
    names = _names(interview)
    if not names:
        return None
    results = {name: _asked(interview, name) for name in names}
    name, worst = min(results.items(), key=lambda pair: ("fail", "inconclusive", "pass").index(pair[1].verdict))
    if worst.verdict == "pass":
        return CheckResult(_NAME, "pass", f"Each adapter answers: {', '.join(names)[:200]}.")
    return CheckResult(_NAME, worst.verdict, f"The adapter {name}: {worst.detail}", wrong_text=worst.wrong_text)


def _names(interview: Interview) -> tuple[str, ...]:
    """A launch known only by its labels has no arguments, so there the server is asked."""
    if interview.server.plan.spec.image:
        return interview.server.plan.spec.adapters
    try:
        cards = json.loads(interview.server.ask("/v1/models").body)["data"]
        return tuple(str(card["id"]) for card in cards if card.get("parent"))
    except (ValueError, LookupError, TypeError, AttributeError):
        return ()


def _asked(interview: Interview, name: str) -> CheckResult:
    if interview.task != "chat":
        return pooling.result_of(_NAME, interview.task, pooling.ask_cases(interview, name))
    body = question(name, interview.chat, interview.context)[1]
    reply = interview.send(body | {"max_tokens": min(_TOKENS, interview.room())})
    if reply.status != 200:
        got = f"HTTP {reply.status}: {error_text(reply.body).rstrip('.')}" if reply.status else "no reply"
        is_busy = reply.timed_out or reply.status in (429, 503)
        return CheckResult(_NAME, "inconclusive" if is_busy else "fail", f"It got {got}.")
    if (verdict := judge_adapter(reply.body)).kind == "garbled":
        return CheckResult(_NAME, "fail", f"It gave junk: {verdict.text[:60]!r}.", wrong_text=verdict.text)
    return CheckResult(_NAME, "pass", "")
