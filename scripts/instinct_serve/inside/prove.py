"""The questions of `up`, for a job that nobody waits for. It runs joined to the modules that it imports."""

import os
import sys
from typing import Any

from instinct_serve.diagnosis.answers import Verdict, judge, judge_adapter, lacks_chat_template, question
from instinct_serve.diagnosis.pooling import POOLING_PATHS, judge_pooling, pooling_questions
from instinct_serve.inside.keeper import TASK, call, model_cards

_FIRST_ANSWER_SECONDS = 900


def answered(status: int, reply: str, what: str) -> str:
    if status != 200:
        sys.exit(f"unknown: The server became healthy, then failed {what} with HTTP {status}.")
    return reply


def asked(card: Any, context: Any) -> Verdict:
    name, is_adapter = card.get("id"), bool(card.get("parent"))
    what = f"a request for the adapter {name}" if is_adapter else "the first request"
    if TASK:
        replies = (call(POOLING_PATHS[TASK], body, _FIRST_ANSWER_SECONDS) for body in pooling_questions(TASK, name))
        return judge_pooling(TASK, [answered(*reply, what) for reply in replies])
    for chat in (True, False):
        status, reply = call(*question(name, chat, context), _FIRST_ANSWER_SECONDS)
        if not (400 <= status < 500 or lacks_chat_template(status, reply)):
            break
    return (judge_adapter if is_adapter else judge)(answered(status, reply, what))


def prove() -> None:
    first, *others = model_cards()
    for card in (first, *(card for card in others if card.get("parent"))):
        if (verdict := asked(card, first.get("max_model_len"))).kind == "garbled":
            sys.exit(f"garbled_output: {verdict.text}")
    body = question(first.get("id"), True)[1]
    if os.environ.get("VLLM_API_KEY") and call("/invocations", body, with_key=False)[0] != 401:
        sys.exit("unguarded: Without the key, the endpoint did not answer /invocations with 401.")


if __name__ == "__main__":
    prove()
