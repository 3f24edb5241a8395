"""The checks of an embedder or a reranker."""

from collections.abc import Sequence

from instinct_serve.diagnosis.pooling import (
    POOLING_PATHS,
    judge_pooling,
    pooling_body,
    pooling_questions,
    pooling_scores,
)
from instinct_serve.serving.http import Reply
from instinct_serve.serving.verify.interview import REQUEST_SECONDS, Interview
from instinct_serve.serving.verify.replies import error_text
from instinct_serve.serving.verify.results import CheckResult

_BUSY = (429, 503)
_ROUNDS_AT_ONCE = 3
# Another batch rounds differently. This share of the spread between a case's scores is far beyond that.
_MOST_DRIFT = 0.25
_SENTENCE = "The baker walked to the market in the morning. "


def ask_cases(interview: Interview, name: str, rounds: int = 1, seconds: float = REQUEST_SECONDS) -> list[Reply]:
    task = interview.task
    return interview.send_together(POOLING_PATHS[task], pooling_questions(task, name) * rounds, seconds)


def result_of(check: str, task: str, replies: Sequence[Reply]) -> CheckResult:
    if failed := next((reply for reply in replies if reply.status != 200), None):
        return _unanswered(check, failed)
    verdict = judge_pooling(task, [reply.body for reply in replies])
    if verdict.kind == "garbled":
        return CheckResult(check, "fail", verdict.text, wrong_text=verdict.text)
    return CheckResult(check, "pass" if verdict.kind == "right" else "inconclusive", verdict.text)


def answer(interview: Interview) -> CheckResult:
    return result_of("answer", interview.task, ask_cases(interview, interview.served))


def concurrent(interview: Interview) -> CheckResult:
    task, path = interview.task, POOLING_PATHS[interview.task]
    alone = [interview.send_together(path, [body])[0] for body in pooling_questions(task, interview.served)]
    for _ in range(2):  # a fault must show twice
        together = ask_cases(interview, interview.served, _ROUNDS_AT_ONCE)
        if failed := next((reply for reply in (*alone, *together) if reply.status != 200), None):
            return _unanswered("concurrent", failed)
        if all(_agree(task, *pair) for pair in zip(alone * _ROUNDS_AT_ONCE, together, strict=True)):
            return CheckResult("concurrent", "pass", f"{len(together)} requests at once gave what each gives alone.")
    detail = "Requests at once gave other results than each gives alone."
    return CheckResult("concurrent", "fail", detail, wrong_text=detail)


def _agree(task: str, alone: Reply, together: Reply) -> bool:
    wanted, found = pooling_scores(task, alone.body), pooling_scores(task, together.body)
    if not (wanted and found and len(wanted) == len(found)):
        return False
    most = _MOST_DRIFT * (max(wanted) - min(wanted))
    return all(abs(one - other) <= most for one, other in zip(wanted, found, strict=True))


def long_context(interview: Interview) -> CheckResult:
    """vLLM cuts the text to the context, so that the last position is used too."""
    task, name = interview.task, "long_context"
    if not interview.context:
        return CheckResult(name, "inconclusive", "The server does not state its context.")
    body = pooling_body(task, interview.served, "Who walked?", _SENTENCE * (interview.context // 8 + 1))
    reply = interview.send_together(POOLING_PATHS[task], [body | {"truncate_prompt_tokens": interview.context}])[0]
    if reply.status != 200:
        return _unanswered(name, reply, refusal_fails=False)
    if not pooling_scores(task, reply.body):
        detail = f"An input of {interview.context:,} tokens gave a result that is empty, zero or NaN."
        return CheckResult(name, "fail", detail, wrong_text=detail)
    return CheckResult(name, "pass", f"An input of {interview.context:,} tokens gave real numbers.")


def _unanswered(check: str, reply: Reply, refusal_fails: bool = True) -> CheckResult:
    is_unclear = reply.status in _BUSY or reply.timed_out or (400 <= reply.status < 500 and not refusal_fails)
    got = f"HTTP {reply.status}: {error_text(reply.body)}" if reply.status else "no reply"
    return CheckResult(check, "inconclusive" if is_unclear else "fail", f"It got {got.rstrip('.')}.")
