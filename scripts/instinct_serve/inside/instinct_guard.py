"""A vLLM --middleware: only /health and preflights need no key. The built-in check leaves /invocations open."""

import hmac
import os
from typing import Any


class RequireKey:
    def __init__(self, app: Any) -> None:
        self.app = app
        self.key = os.environ.get("VLLM_API_KEY", "").encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self.admits(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            headers = [(b"content-type", b"text/plain"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b"Unauthorized"})

    def admits(self, scope: Any) -> bool:
        sent = dict(scope["headers"])
        if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return True
        if scope.get("method") == "OPTIONS" and {b"origin", b"access-control-request-method"} <= sent.keys():
            return True  # the CORS layer answers these before any route
        scheme, _, token = sent.get(b"authorization", b"").partition(b" ")
        keys = token if scheme.lower() == b"bearer" else b"", sent.get(b"x-api-key", b"")
        if not any(key and hmac.compare_digest(key, self.key) for key in keys):
            return False
        # The built-in check reads only a bearer.
        others = [pair for pair in scope["headers"] if pair[0] != b"authorization"]
        scope["headers"] = [*others, (b"authorization", b"Bearer " + self.key)]
        return True
