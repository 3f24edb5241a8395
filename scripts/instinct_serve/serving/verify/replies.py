"""Read a reply: what it says, and whether that is right, a weak model's miss, or junk."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from instinct_serve.diagnosis.answers import judge
from instinct_serve.diagnosis.logtext import shown
from instinct_serve.serving.http import Reply

# `refused` is the server's no to this request, `error` its own failure, and `silent` no reply at all.
Kind = Literal["right", "missed", "garbled", "unfinished", "refused", "error", "silent"]
_BUSY_OR_UNSUPPORTED = (501, 503)
_LONGEST_READ = 20_000
_LEAST_JUNK = 8
_REPEATED = re.compile(r"(.{12,200}?)\1+", re.DOTALL)
_THOUGHT_TAG = re.compile(r"think(?:ing)?[>▷]|THINK\]|<\|channel\|>|assistantfinal")


@dataclass(frozen=True)
class Answer:
    kind: Kind
    content: str = ""  # or why there is none
    thought: str = ""
    finish: str = ""
    tokens: int = 0  # of the prompt

    @property
    def is_coherent(self) -> bool:
        return self.kind in ("right", "missed", "unfinished")

    @property
    def has_text(self) -> bool:
        return self.is_coherent or self.kind == "garbled"

    @property
    def thinks(self) -> bool:
        return bool(self.thought or _THOUGHT_TAG.search(self.content))

    @property
    def excerpt(self) -> str:
        return shown(self.content or self.thought, 60 if self.has_text else 160)

    def mentions(self, word: str) -> bool:
        """A word that the model only thinks of was recalled all the same."""
        return re.search(rf"(?<![a-z]){word}", f"{self.thought} {self.content}", re.IGNORECASE) is not None


def read(reply: Reply, word: str, thinks: bool = False) -> Answer:
    if reply.status != 200:
        return _failure(reply)
    body = _json(reply.body)
    choice, tokens = _at(body, "choices", 0), _at(body, "usage", "prompt_tokens")
    finish = _text(choice, "finish_reason")
    if finish in ("abort", "error"):
        return Answer("refused" if finish == "abort" else "error", f"the finish reason {finish}")
    content, thought = _content_and_thought(choice, "message")
    said = Answer("missed", content, thought, finish, tokens if isinstance(tokens, int) else 0)
    return Answer(_kind(said, word, thinks), content, thought, finish, said.tokens)


def read_stream(reply: Reply, word: str) -> Answer:
    """Server-sent events, joined. A stream that breaks off is an `error`."""
    if reply.status != 200:
        return _failure(reply)
    data = [line[5:].strip() for line in reply.body.split("\n") if line.startswith("data:")]
    if not data:
        return Answer("refused", "a reply in one piece, with no events")
    events = [_json(text) for text in data if text != "[DONE]"]
    if failed := next((event for event in events if _at(event, "error")), None):
        return Answer("error", f"an error in the stream: {error_text(json.dumps(failed))}")
    if None in events:
        return Answer("error", "an event that is not JSON")
    choices = [_at(event, "choices", 0) for event in events]
    finish = "".join(_text(choice, "finish_reason") for choice in choices)
    if data[-1] != "[DONE]" or not finish:
        return Answer("error", "a stream that broke off before its end")
    pieces = [_content_and_thought(choice, "delta") for choice in choices]
    return read(Reply(200, _body("".join(one for one, _ in pieces), "".join(one for _, one in pieces), finish)), word)


def error_text(body: str) -> str:
    found = _json(body)
    return shown(_text(found, "error", "message") or _text(found, "message") or body, 160)


def _failure(reply: Reply) -> Answer:
    if not reply.status:
        return Answer("silent", "no reply in time" if reply.timed_out else "a closed connection")
    is_fault = reply.status >= 500 and reply.status not in _BUSY_OR_UNSUPPORTED
    return Answer("error" if is_fault else "refused", f"HTTP {reply.status}: {error_text(reply.body)}")


def _kind(said: Answer, word: str, thinks: bool) -> Kind:
    # A sound model may repeat a sentence when it is sampled greedily, or say next to nothing when it is at a loss.
    content, thought = (_REPEATED.sub(_once_if_prose, text[:_LONGEST_READ]) for text in (said.content, said.thought))
    if len((content + thought).strip()) >= _LEAST_JUNK and judge(_body(content, thought, "stop")).kind == "garbled":
        return "garbled"
    if said.mentions(word):
        return "right"
    return "unfinished" if said.finish == "length" and (thinks or said.thinks) else "missed"


def _once_if_prose(repeated: re.Match[str]) -> str:
    return repeated[1] if len(set(re.findall(r"[^\W\d_]{2,}", repeated[1] * 2))) >= 4 else repeated[0]


def _body(content: str, thought: str, finish: str) -> str:
    return json.dumps({"choices": [{"message": {"content": content, "reasoning": thought}, "finish_reason": finish}]})


def _content_and_thought(choice: Any, key: str) -> tuple[str, str]:
    thought = _text(choice, key, "reasoning") or _text(choice, key, "reasoning_content")
    return _text(choice, key, "content") or _text(choice, "text"), thought


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _at(value: Any, *path: str | int) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def _text(value: Any, *path: str | int) -> str:
    found = _at(value, *path)
    return found if isinstance(found, str) else ""
