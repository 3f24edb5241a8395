"""Run checks in turn, for `verify` and for `up`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from instinct_serve.diagnosis.answers import question
from instinct_serve.diagnosis.causes import Diagnosis, garbled
from instinct_serve.errors import Refusal
from instinct_serve.progress import report
from instinct_serve.serving.verify import features, pooling, verdicts
from instinct_serve.serving.verify.adapters import adapters
from instinct_serve.serving.verify.interview import Interview
from instinct_serve.serving.verify.long_context import long_context
from instinct_serve.serving.verify.results import CheckResult, proved

# The long prompt comes last: if any request ends a faulty engine, it is that one.
_CHECKS: dict[str, Callable[[Interview], CheckResult | None]] = {
    "streaming": features.streaming,
    "tool_call": features.tool_call,
    "adapters": adapters,
    "concurrent": features.concurrent,
    "structured_output": features.structured_output,
    "image": features.image,
    "long_context": long_context,
}
_POOLING_CHECKS: dict[str, Callable[[Interview], CheckResult | None]] = {
    "adapters": adapters,
    "concurrent": pooling.concurrent,
    "long_context": pooling.long_context,
}
_QUICK = ("streaming", "tool_call", "adapters")
_LOG_FIX = "Read the log with `logs NAME`, or have it read with `diagnose NAME`."
_FIXES = {
    "tool_call": "Give the --tool-call-parser that suits this model, after `--`. For an HTTP error, read `logs NAME`.",
    "structured_output": "Check that --reasoning-parser suits this model, and read `logs NAME`.",
}


def verify(interview: Interview, quick: bool) -> dict[str, Any]:
    """The command's JSON."""
    plan, names = interview.server.plan, [name for name in _checks_of(interview) if name in _QUICK or not quick]
    if interview.task == "chat":
        first, answers = verdicts.answer(interview.first), interview.plain.has_text
    else:
        first = pooling.answer(interview)
        answers = first.verdict != "fail"
    results = [first, *(run_checks(interview, names) if answers else _not_asked(names))]
    result = {"name": plan.name, "model_id": plan.spec.model, "max_model_len": interview.context, **proved(results)}
    if found := failure(results):
        code = "check_failed" if found.cause == "unknown" else found.cause
        return result | Refusal(code, found.message, found.fix.replace("NAME", plan.name)).to_json()
    return result


def run_checks(interview: Interview, names: Sequence[str], task: str = "verifying") -> list[CheckResult]:
    results: list[CheckResult] = []
    for done, name in enumerate(names):
        report(f"checking {name}", task=task, fraction=done / len(names))
        if (result := _checks_of(interview)[name](interview)) is None:
            continue
        if result.verdict != "pass" and not _still_answers(interview):
            detail = f"The server stopped answering during this check. {result.detail}"
            return [*results, replace(result, verdict="fail", detail=detail), *_not_asked(names[done + 1 :])]
        results.append(result)
    return results


def failure(results: Sequence[CheckResult]) -> Diagnosis | None:
    """Wrong answers are `garbled_output`. The cause of any other failure is for the log to tell."""
    failed = [result for result in results if result.verdict == "fail"]
    if not failed:
        return None
    worst = next((result for result in failed if result.wrong_text is not None), failed[0])
    message = f"The {worst.check} check failed. {worst.detail}"
    if worst.wrong_text is None:
        return Diagnosis("unknown", message, (), _FIXES.get(worst.check, _LOG_FIX))
    return replace(garbled(worst.wrong_text), message=message)


def _checks_of(interview: Interview) -> dict[str, Callable[[Interview], CheckResult | None]]:
    return _CHECKS if interview.task == "chat" else _POOLING_CHECKS


def _still_answers(interview: Interview) -> bool:
    """/health would not tell: it answers for an engine that hangs."""
    if interview.task != "chat":
        return any(0 < one.status < 500 or one.status == 503 for one in pooling.ask_cases(interview, interview.served))
    _, body = question(interview.served, interview.chat, interview.context)
    replies = (interview.send(body | {"max_tokens": 1}) for _ in range(2))
    return any(0 < reply.status < 500 or reply.status == 503 for reply in replies)


def _not_asked(names: Sequence[str]) -> list[CheckResult]:
    detail = "Not asked, as the server does not answer a plain question."
    return [CheckResult(name, "inconclusive", detail) for name in names if name not in ("image", "adapters")]
