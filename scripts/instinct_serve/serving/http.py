"""Speak HTTP to an endpoint from its own host: through the published port, or with no Python there, from inside."""

import json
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
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {self.key}"} if self.key else {})}
        request = {"path": path, "body": body and json.dumps(body), "headers": headers}
        stdin, seconds = json.dumps(request | {"timeout": timeout, "patience": patience}), timeout + patience + 10
        client = ["python3", "-I", "-S", "-c", source("inside/ask.py")]
        outer, inner = (origin(self.plan).removeprefix("http://") for origin in (host_origin, inner_origin))
        result = self.runtime.shell.run([*client, outer], stdin=stdin, timeout=seconds)
        if result.code not in (0, TIMED_OUT):
            result = self.runtime.exec(self.container, [*client, inner], stdin, seconds)
        return Reply(**json.loads(result.stdout)) if result.ok else Reply(timed_out=result.code == TIMED_OUT)
