"""A vLLM --middleware: only /health answers without the key. The built-in check leaves /invocations open."""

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
        if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return bool(self.key) and scheme.lower() == b"bearer" and hmac.compare_digest(given, self.key)
