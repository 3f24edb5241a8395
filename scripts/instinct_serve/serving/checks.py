"""Ready means right: ask a question with a known answer, try a tool call, and try the door without the key."""

import json
import time
from dataclasses import replace

from instinct_serve.arguments import is_on
from instinct_serve.diagnosis.answers import (
    judge,
    lacks_chat_template,
    question,
    template_drops_tools,
    tool_call_parsed,
    tool_question,
)
from instinct_serve.diagnosis.causes import Diagnosis, garbled
from instinct_serve.diagnosis.logtext import shown
from instinct_serve.diagnosis.phases import CACHE_LINES, logged_cache
from instinct_serve.launch import Checks
from instinct_serve.serving.http import Reply, Server

_TOOL_CALL_SECONDS = 90
_WARNINGS = {
    "wrong": "Asked for the capital of France, the model answered {text!r}. Check its answers before relying on it.",
    "unfinished": "The model was still thinking when the test question ran out of tokens; its text is coherent.",
}


class Unanswered(Exception):
    """The server has not answered yet. The first request may compile kernels for minutes."""


def check(server: Server, seconds: float) -> Checks | Diagnosis:
    """What was proved, or why the endpoint is not ready."""
    end = time.monotonic() + seconds
    served, length = served_model(server)
    chat, reply = True, server.ask(*question(served, True, length), timeout=seconds)
    warnings = []
    if 400 <= reply.status < 500 or lacks_chat_template(reply.status, reply.body):
        said = (
            "has no chat template"
            if lacks_chat_template(reply.status, reply.body)
            else f"refuses chat ({_error(reply)})"
        )
        warnings.append(f"This model {said}, so use /v1/completions.")
        chat, reply = False, server.ask(*question(served, False, length), timeout=max(end - time.monotonic(), 5))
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
    if chat and is_on(server.plan.spec.arguments, "--enable-auto-tool-choice"):
        parsed, warning = _try_tool_call(server, served, reply, min(max(end - time.monotonic(), 5), _TOOL_CALL_SECONDS))
        checks["tool_call_parsed"] = parsed
        warnings += [] if parsed else [f"A test tool call {warning}."]
    if server.key:
        # Only the guard's own answer shows that it is there: any other comes from vLLM, which let the request in.
        stranger = replace(server, key=None).ask("/invocations", question(served, chat, length)[1])
        if stranger.timed_out:
            raise Unanswered
        if stranger.status not in (0, 401):
            fix = "Serve it without --expose and use the SSH tunnel, or use an image whose vLLM has --middleware."
            message = f"Without the key, the endpoint answered /invocations with HTTP {stranger.status}, not 401."
            return Diagnosis("unguarded", message, (), fix)
        if not stranger.status:
            return _no_answer(stranger)
    if not server.becomes_healthy(1):
        return _no_answer(Reply())
    cache = logged_cache(server.runtime.search_log(server.container, CACHE_LINES))
    return checks | {"logged_gb": cache.gb, "logged_tokens": cache.tokens, "warnings": warnings}


def _try_tool_call(server: Server, served: str, plain: Reply, seconds: float) -> tuple[bool | None, str]:
    """Whether it parsed, if that is known, and what to say if it did not."""
    # A model that is never shown the tool only rambles, and one token is enough to learn the prompt's size.
    call = server.ask(*tool_question(served, max_tokens=1), timeout=seconds)
    if call.status == 200 and not tool_call_parsed(call.body):
        if template_drops_tools(plain.body, call.body):
            return False, "did not parse: the model's chat template leaves the tools out of the prompt"
        call = server.ask(*tool_question(served), timeout=seconds)
    if call.timed_out:
        return None, "had no answer in time, so tool calling is untested"
    if call.status != 200:
        return False, f"failed with HTTP {call.status}: {_error(call)}"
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
    how = f"with HTTP {reply.status}: {_error(reply)}" if reply.status else "by closing the connection"
    fix = "Read the log with `logs NAME`. If the engine died, try --env VLLM_ROCM_USE_AITER=0."
    return Diagnosis("unknown", f"The server became healthy, then failed the first request {how}.", (), fix)


def _error(reply: Reply) -> str:
    try:
        body = json.loads(reply.body)
        return shown(str(body.get("error", body)["message"]), 160)
    except (ValueError, LookupError, TypeError, AttributeError):
        return shown(reply.body, 160)
