"""Ready means right: ask a question with a known answer, try a tool call, and try the door without the key."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from instinct_serve.arguments import is_on
from instinct_serve.diagnosis.answers import (
    judge,
    lacks_chat_template,
    question,
    template_drops_tools,
    tool_call_parsed,
)
from instinct_serve.diagnosis.causes import Diagnosis, garbled
from instinct_serve.diagnosis.logtext import shown
from instinct_serve.diagnosis.phases import CACHE_LINES, logged_cache
from instinct_serve.diagnosis.pooling import POOLING_PATHS, judge_pooling
from instinct_serve.launch import Checks
from instinct_serve.serving.http import Reply, Server
from instinct_serve.serving.verify import features, pooling, verdicts
from instinct_serve.serving.verify.adapters import adapters
from instinct_serve.serving.verify.interview import Interview, Unanswered
from instinct_serve.serving.verify.replies import error_text
from instinct_serve.serving.verify.results import CheckResult, Proved, proved
from instinct_serve.serving.verify.run import failure, run_checks

_TOOL_CALL_SECONDS = 90
_TOOL_CALL_TOKENS = 256
_STREAM_SECONDS = 30
_ADAPTER_SECONDS = 15
# Enough to see events arrive and end. Every token adds to the time of `up`.
_STREAM_TOKENS = 4
# Each `wait --timeout` begins the deep checks anew, so a thought that loops must not outlast it.
_THINKING_TOKENS = 1024
_WARNINGS = {
    "wrong": "Asked for the capital of France, the model answered {text!r}. Check its answers before relying on it.",
    "unfinished": "The model was still thinking when the test question ran out of tokens; its text is coherent.",
}
_Proof = tuple[Checks, list[CheckResult]]


def check(
    server: Server, seconds: float, deep: Sequence[str] = (), deep_seconds: float = 0, earlier: Checks | None = None
) -> Checks | Diagnosis:
    """What was proved, or why the endpoint is not ready. Both times count from now."""
    end, deep_end = time.monotonic() + seconds, time.monotonic() + deep_seconds
    interview, warnings = first_question(server, seconds)
    proof = _prove_chat if interview.task == "chat" else _prove_pooling
    if isinstance(outcome := proof(interview, end, warnings), Diagnosis):
        return outcome
    checks, results = outcome
    if found := _unguarded(interview):
        return found
    in_time = replace(interview, end=max(deep_end, time.monotonic() + _ADAPTER_SECONDS))
    results += filter(None, [adapters(in_time)])
    if found := failure([result for result in results if result.check == "adapters"]):
        return found
    warnings += [one.detail for one in results if (one.check, one.verdict) == ("adapters", "inconclusive")]
    in_depth = run_checks(replace(interview, end=deep_end, thinking_tokens=_THINKING_TOKENS), deep, task="warming up")
    if found := failure(in_depth):
        return found
    unsure = [result.check for result in in_depth if result.verdict != "pass"]
    warnings += [f"A known fault is not ruled out: the {name} check was inconclusive." for name in unsure]
    if not server.becomes_healthy(1):
        return _no_answer(Reply())
    cache = logged_cache(server.runtime.search_log(server.container, CACHE_LINES))
    checks |= {"logged_gb": cache.gb, "logged_tokens": cache.tokens, "warnings": warnings}
    return {**checks, **proved([*results, *in_depth], cast(Proved, earlier))}


def _prove_pooling(interview: Interview, end: float, warnings: list[str]) -> _Proof | Diagnosis:
    replies = pooling.ask_cases(interview, interview.served, seconds=max(end - time.monotonic(), 5))
    if any(reply.timed_out for reply in replies):
        raise Unanswered
    if failed := next((reply for reply in replies if reply.status != 200), None):
        return _no_answer(failed) if failed.status not in (400, 404, 501) else _other_task(interview.task, failed)
    verdict = judge_pooling(interview.task, [reply.body for reply in replies])
    if verdict.kind == "garbled":
        return replace(garbled(verdict.text), message=f"The server answers, but wrongly. {verdict.text}")
    warnings += [f"{verdict.text} Check its results before relying on it."] * (verdict.kind == "wrong")
    checks: Checks = {"served_model_name": interview.served, "max_model_len": interview.context}
    checks["answer"] = {"verdict": verdict.kind, "text": verdict.text}
    return checks, [pooling.result_of("answer", interview.task, replies)]


def _other_task(task: str, reply: Reply) -> Diagnosis:
    message = f"The server refuses {POOLING_PATHS[task]} with HTTP {reply.status}: {error_text(reply.body)}"
    return Diagnosis("wrong_task", message, (), f"Check that the model is one for --task {task}.")


def _prove_chat(interview: Interview, end: float, warnings: list[str]) -> _Proof | Diagnosis:
    server = interview.server
    served, length, chat, reply = interview.served, interview.context, interview.chat, interview.first

    def left(most: float) -> float:
        return min(max(end - time.monotonic(), 5), most)

    if reply.timed_out:
        raise Unanswered
    if reply.status != 200:
        return _no_answer(reply)
    verdict = judge(reply.body)
    if verdict.kind == "garbled":
        return garbled(verdict.text)
    if verdict.kind in _WARNINGS:
        warnings.append(_WARNINGS[verdict.kind].format(text=shown(verdict.text, 80)))
    checks: Checks = {"served_model_name": served, "max_model_len": length, "chat": chat}
    checks["answer"] = {"verdict": verdict.kind, "text": shown(verdict.text, 80)}
    results = [verdicts.answer(reply), features.streaming(interview, _STREAM_TOKENS, left(_STREAM_SECONDS))]
    warnings += [f"A streamed request failed. {results[-1].detail}"] if results[-1].verdict == "fail" else []
    if chat and is_on(server.plan.spec.arguments, "--enable-auto-tool-choice"):
        call = features.call_tool(interview, _TOOL_CALL_TOKENS, left(_TOOL_CALL_SECONDS))
        results.append(verdicts.tool_call(reply, call))
        parsed, warning = _parsed(reply, call)
        checks["tool_call_parsed"] = parsed
        warnings += [] if parsed else [f"A test tool call {warning}."]
    return checks, results


def _unguarded(interview: Interview) -> Diagnosis | None:
    """Only the guard's own answer shows that it is there: any other comes from vLLM, which let the request in."""
    if not interview.server.key:
        return None
    body = question(interview.served, interview.chat, interview.context)[1]
    stranger = replace(interview.server, key=None).ask("/invocations", body)
    if stranger.timed_out:
        raise Unanswered
    if stranger.status not in (0, 401):
        fix = "Serve it without --expose and use the SSH tunnel, or use an image whose vLLM has --middleware."
        message = f"Without the key, the endpoint answered /invocations with HTTP {stranger.status}, not 401."
        return Diagnosis("unguarded", message, (), fix)
    return None if stranger.status else _no_answer(stranger)


def first_question(server: Server, seconds: float) -> tuple[Interview, list[str]]:
    """Ask the question with a known answer, as a chat if the model takes one; and the warning if it does not."""
    end = time.monotonic() + seconds
    served, length = served_model(server)
    if server.plan.spec.task != "chat":
        return Interview(server, served, length, False, Reply()), []
    reply = server.ask(*question(served, True, length), timeout=seconds)
    has_no_template = lacks_chat_template(reply.status, reply.body)
    if not (400 <= reply.status < 500 or has_no_template):
        return Interview(server, served, length, True, reply), []
    said = "has no chat template" if has_no_template else f"refuses chat ({error_text(reply.body)})"
    reply = server.ask(*question(served, False, length), timeout=max(end - time.monotonic(), 5))
    return Interview(server, served, length, False, reply), [f"This model {said}, so use /v1/completions."]


def _parsed(plain: Reply, call: Reply) -> tuple[bool | None, str]:
    """Whether the tool call parsed, if that is known, and what to say if it did not."""
    if call.status == 200 and not tool_call_parsed(call.body) and template_drops_tools(plain.body, call.body):
        return False, "did not parse: the model's chat template leaves the tools out of the prompt"
    if call.timed_out:
        return None, "had no answer in time, so tool calling is untested"
    if call.status != 200:
        return False, f"failed with HTTP {call.status}: {error_text(call.body)}"
    return tool_call_parsed(call.body), "did not parse: the model made none, or --tool-call-parser does not suit it"


def served_model(server: Server) -> tuple[str, int | None]:
    """The name and context length that the server itself states; the plan's if it states none."""
    plan = server.plan
    try:
        first = json.loads(server.ask("/v1/models").body)["data"][0]
        return str(first["id"]), first.get("max_model_len") or plan.explanation.max_model_len
    except (ValueError, LookupError, TypeError, AttributeError):
        return plan.spec.served_name, plan.explanation.max_model_len


def _no_answer(reply: Reply) -> Diagnosis:
    how = f"with HTTP {reply.status}: {error_text(reply.body)}" if reply.status else "by closing the connection"
    fix = "Read the log with `logs NAME`. If the engine died, try --env VLLM_ROCM_USE_AITER=0."
    return Diagnosis("unknown", f"The server became healthy, then failed the first request {how}.", (), fix)
