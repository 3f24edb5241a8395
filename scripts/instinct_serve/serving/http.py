"""Speak HTTP to an endpoint from its own host: through the published port, or with no Python there, from inside."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from instinct_serve.files import source
from instinct_serve.planning.container import host_origin, inner_origin
from instinct_serve.planning.plan import Plan
from instinct_serve.runtimes.seam import Runtime
from instinct_serve.shell import TIMED_OUT


@dataclass(frozen=True)
class Reply:
    status: int = 0  # 0 when there was none
    body: str = ""
    timed_out: bool = False


@dataclass(frozen=True)
class Server:
    runtime: Runtime
    plan: Plan
    container: str
    key: str | None = None

    def becomes_healthy(self, patience: float) -> bool:
        return self.ask("/health", timeout=5, patience=patience).status == 200

    def ask(self, path: str, body: Any = None, timeout: float = 30, patience: float = 0) -> Reply:
        """GET, or POST when there is a body. It is repeated for `patience` seconds, until it gets a 200."""
        return self._send(path, [body], timeout, patience)[0]

    def ask_together(self, path: str, bodies: Sequence[Any], timeout: float) -> list[Reply]:
        """POST them all at once. The host's shell runs one command at a time, so one client there sends them."""
        return self._send(path, bodies, timeout, 0)

    def _send(self, path: str, bodies: Sequence[Any], timeout: float, patience: float) -> list[Reply]:
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {self.key}"} if self.key else {})}
        request = {"path": path, "headers": headers, "timeout": timeout, "patience": patience}
        stdin = json.dumps([request | {"body": body and json.dumps(body)} for body in bodies])
        seconds = timeout + patience + 10
        client = ["python3", "-I", "-S", "-c", source("inside/ask.py")]
        outer, inner = (origin(self.plan).removeprefix("http://") for origin in (host_origin, inner_origin))
        result = self.runtime.shell.run([*client, outer], stdin=stdin, timeout=seconds)
        if result.code not in (0, TIMED_OUT):
            result = self.runtime.exec(self.container, [*client, inner], stdin, seconds)
        if not result.ok:
            return [Reply(timed_out=result.code == TIMED_OUT)] * len(bodies)
        return [Reply(**reply) for reply in json.loads(result.stdout)]
