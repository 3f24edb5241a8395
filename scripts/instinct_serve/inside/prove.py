"""The question of `up`, for a job that nobody waits for. It runs joined to the modules that it imports."""

import os
import sys

from instinct_serve.diagnosis.answers import judge, lacks_chat_template, question
from instinct_serve.inside.keeper import call, model_card

_FIRST_ANSWER_SECONDS = 900


def prove() -> None:
    card = model_card()
    for chat in (True, False):
        path, body = question(card.get("id"), chat, card.get("max_model_len"))
        status, reply = call(path, body, _FIRST_ANSWER_SECONDS)
        if not (400 <= status < 500 or lacks_chat_template(status, reply)):
            break
    if status != 200:
        sys.exit(f"unknown: The server became healthy, then failed the first request with HTTP {status}.")
    if (verdict := judge(reply)).kind == "garbled":
        sys.exit(f"garbled_output: {verdict.text}")
    if os.environ.get("VLLM_API_KEY") and call("/invocations", body, with_key=False)[0] != 401:
        sys.exit("unguarded: Without the key, the endpoint did not answer /invocations with 401.")


if __name__ == "__main__":
    prove()
