"""A small server that streams one answer in each of the three APIs that coding clients speak."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Seen(NamedTuple):
    method: str
    path: str  # a whole URL, if the server was taken for a proxy
    authorization: str | None
    body: str


class ModelServer:
    """Listens on the loopback of `host`, or of this machine. `seen` lists every request."""

    def __init__(self, answer: str, host=None):
        def listen():
            return ThreadingHTTPServer(("127.0.0.1", 0), _Handler)

        self.answer, self.seen = answer, []
        self._server = host.machine.within("net", listen) if host else listen()
        self._server.owner = self
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def asked(self, text: str) -> list[Seen]:
        return [request for request in self.seen if text in request.body]

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _chat(text):
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    yield chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": text}}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}


def _messages(text):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
    yield {"type": "message_stop"}


def _responses(text):
    item = {"id": "1", "type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    yield {"type": "response.created", "response": {"id": "1"}}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    yield {"type": "response.completed", "response": {"id": "1"}}


_APIS = {"/chat/completions": _chat, "/messages": _messages, "/responses": _responses}


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        owner, path = self.server.owner, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace")
        owner.seen.append(Seen(self.command, path, self.headers.get("Authorization"), body))
        api = next((events for ending, events in _APIS.items() if path.endswith(ending)), None)
        self.send_response(200 if api else 404)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in api(owner.answer) if api else ():
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    do_GET = do_HEAD = do_CONNECT = do_POST

    def log_message(self, *_):
        pass
