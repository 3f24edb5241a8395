"""Put questions to one endpoint: in the form that it takes, with room to think, and within a deadline."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from instinct_serve.serving.http import Reply, Server
from instinct_serve.serving.verify.prompts import Recall
from instinct_serve.serving.verify.replies import Answer, read

REQUEST_SECONDS = 300
_ANSWER_TOKENS = 48
_THINKING_TOKENS = 4096


class Unanswered(Exception):
    """The server has not answered yet. The first request may compile kernels for minutes."""


@dataclass(frozen=True)
class Interview:
    server: Server
    served: str
    context: int | None
    chat: bool
    first: Reply  # to the question with a known answer; an embedder or a reranker has several of its own
    end: float = math.inf  # by time.monotonic; a request that outlasts it raises Unanswered
    thinking_tokens: int = _THINKING_TOKENS

    @property
    def task(self) -> str:
        return self.server.plan.spec.task

    @property
    def plain(self) -> Answer:
        return read(self.first, "Paris")

    @property
    def thinks(self) -> bool:
        # Without a reasoning parser, a thought that was cut short may show no tag.
        return self.chat and (self.plain.thinks or self.plain.finish == "length")

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.chat else "/v1/completions"

    def room(self, thinking: bool = False) -> int:
        tokens = self.thinking_tokens if thinking or self.thinks else _ANSWER_TOKENS
        return min(tokens, max(1, self.context // 4)) if self.context else tokens

    def body(self, prompt: Recall | list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        content = prompt.text(self.chat) if isinstance(prompt, Recall) else prompt
        asked = {"messages": [{"role": "user", "content": content}]} if self.chat else {"prompt": content}
        # With a new salt the prefix cache cannot answer for the prefill.
        settings = {"temperature": 0, "max_tokens": self.room(), "cache_salt": os.urandom(16).hex()}
        return {"model": self.served, **asked, **settings, **more}

    def send(self, body: dict[str, Any], seconds: float = REQUEST_SECONDS) -> Reply:
        return self._in_time([self.server.ask(self.path, body, timeout=self._left(seconds))])[0]

    def send_together(self, path: str, bodies: Sequence[Any], seconds: float = REQUEST_SECONDS) -> list[Reply]:
        return self._in_time(self.server.ask_together(path, bodies, self._left(seconds)))

    def ask(self, prompt: Recall | list[dict[str, Any]], word: str, **more: Any) -> Answer:
        said = read(self.send(self.body(prompt, **more)), word, self.thinks)
        if said.kind == "unfinished" and not self.thinks:
            # Some models think only about some questions. A long prompt may leave less room than we would give.
            room = min(self.room(thinking=True), (self.context or math.inf) - said.tokens)
            again = read(self.send(self.body(prompt, **more, max_tokens=int(room))), word, thinks=True)
            return said if again.kind == "refused" else again
        return said

    def recall(self, prompt: Recall) -> Answer:
        return self.ask(prompt, prompt.word)

    def recall_together(self, prompts: Sequence[Recall], thinking: bool = False) -> list[Answer]:
        bodies = [self.body(prompt, max_tokens=self.room(thinking)) for prompt in prompts]
        replies = self.send_together(self.path, bodies)
        answers = [read(reply, one.word, self.thinks) for reply, one in zip(replies, prompts, strict=True)]
        if any(said.kind == "unfinished" for said in answers) and not (thinking or self.thinks):
            return self.recall_together(prompts, thinking=True)
        return answers

    def _left(self, seconds: float) -> float:
        if (left := self.end - time.monotonic()) <= 0:
            raise Unanswered
        return min(seconds, left)

    def _in_time(self, replies: list[Reply]) -> list[Reply]:
        if any(reply.timed_out for reply in replies) and time.monotonic() >= self.end:
            raise Unanswered
        return replies
