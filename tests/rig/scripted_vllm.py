#!/usr/bin/python3
"""The `vllm` of the scripted image: it starts at once, logs as vLLM does, and fails on demand.

The variable SCENARIO holds a JSON list of rules (see rig.scripted.scenario). Every rule that applies is carried out,
in order. A rule applies unless one of these keys says otherwise:

    "if", "unless"   A condition or a list of them; "if" needs all, and any one satisfies "unless".
                     "--flag" is present, "--flag=value" has that value (however it was written), "--flag<=N" is present
                     and at most N, "NAME" is set, "NAME=value" has that value.
    "rank"           This --node-rank only.
    "at"             When: "start" (the default), "loading", "compiling", "capturing", "ready" (once the port is open)
                     or "request" (on each completion request, before the answer).

Its actions, in the order in which they happen:

    "print"          A line or a list of lines for the log.
    "sleep"          Seconds.
    "wait_for"       Until this file exists in the container: `docker exec NAME touch FILE` lets it go on.
    "eat_memory"     True: allocate 1 GiB, which ends in exit 137 under `docker update --memory`.
    "hang"           True: say and do nothing more.
    "exit"           Exit with this code. At "request" the caller gets a 500 first, as from a dead engine.
    "answer"         The text of every completion, in place of "The capital of France is Paris."
    "reasoning"      Text that a chat answer thinks first.
    "tool_calls"     False: a tool call comes back as plain text, as with the wrong parser.
    "chat_template"  False: chat requests get a 400, as from a base model.
    "recalls"        True: a prompt that names a secret word gets that word back, and its tokens are counted.
    "long_answer"    The text in place of any other, for a prompt of over 10,000 characters.
    "crowd_answer"   The same for a request that overlaps another. Give the requests time to, with "sleep".
    "adapter_answer" The same for a request that names an adapter.
    "pooling"        "nan", "reversed" or "flat": embeddings and scores go wrong in that way.

    [{"unless": "--enforce-eager", "at": "capturing", "print": "torch.OutOfMemoryError: HIP out of memory.", "exit": 1},
     {"unless": "VLLM_ROCM_USE_AITER=0", "answer": "!!!!!!!!!!!!!!!!"}]

Once it is ready it has a child, the engine. While that is stopped by SIGSTOP, completions wait and /health still
answers; when it dies, so does the server. While /tmp/busy exists, completions wait and the counters of /metrics move.

It honours --host, --port, --served-model-name, --max-model-len, --headless, --api-key and VLLM_API_KEY (which leave
/invocations open, as vLLM's do), and --middleware (ASGI classes only). It exits if the container cannot read a
--chat-template file or an adapter's folder, and serves --lora-modules by name. With --runner pooling it has
/v1/embeddings and /v1/rerank, which go by the words that texts share, and no completions.
"""

import asyncio
import contextlib
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

VERSION = "0.33.0"
PHASES = {
    "start": ["[api_server.py:1] vLLM API server version {version}", "[utils.py:1] non-default args: {flags}"],
    "loading": ["[gpu_model_runner.py:1] Starting to load model {model}..."],
    "compiling": [
        "[default_loader.py:1] Loading weights took 0.10 seconds",
        "[gpu_model_runner.py:1] Model loading took 0.25 GiB memory and 0.2 seconds",
        "[backends.py:1] Dynamo bytecode transform time: 0.10 s",
    ],
    "capturing": [
        "[monitor.py:1] torch.compile took 0.20 s in total",
        "[gpu_worker.py:1] Available KV cache memory: 170.00 GiB",
        "[kv_cache_utils.py:1] GPU KV cache size: 1,392,640 tokens",
        "Capturing CUDA graphs (mixed prefill-decode, PIECEWISE):  50%|#####     | 1/2 [00:00<00:00, 9.00it/s]",
    ],
    "ready": [
        "[core.py:1] init engine (profile, create kv cache, warmup model) took 0.30 seconds",
        "[api_server.py:1] Starting vLLM server on http://{host}:{port}",
        "INFO:     Application startup complete.",
    ],
}
COMPLETIONS = ("/v1/chat/completions", "/v1/completions", "/invocations")
POOLING = ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank")


def read_flags(words):
    flags, name = {}, "model"
    for word in words:
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            flags.setdefault(name, []).extend([value] if equals else [])
        else:
            flags.setdefault(name, []).append(word)
    return flags


def listed(value):
    return value if isinstance(value, list) else [value]


class Load:
    def __init__(self, generates):
        self.generates = generates
        self.engine = subprocess.Popen(["sleep", "999999"])
        self.running, self.finished, self.extra = [], 0, 0

    @contextlib.contextmanager
    def request(self, counts):
        self.running += [1] * counts
        with open(f"/proc/{self.engine.pid}/stat") as state:
            while counts and (os.path.exists("/tmp/busy") or ") T " in os.pread(state.fileno(), 99, 0).decode()):
                time.sleep(0.05)
        try:
            yield
        finally:
            self.finished += counts and self.running.pop()

    def metrics(self):
        self.extra += os.path.exists("/tmp/busy")
        figures = {
            "num_requests_running": len(self.running),
            "num_requests_waiting": 0,
            "kv_cache_usage_perc": 0.25,
            "num_preemptions_total": 0,
            "prompt_tokens_total": self.finished + self.extra,
            "generation_tokens_total": (self.finished + self.extra) * self.generates,
            "request_success_total": self.finished,
        }
        return "".join(f'vllm:{name}{{engine="0"}} {float(value)}\n' for name, value in figures.items())


class Server:
    def __init__(self, words):
        self.flags = read_flags(words)
        self.model = self.flag("model")
        self.names = self.flags.get("--served-model-name") or [self.model]
        self.address = self.flag("--host", "0.0.0.0"), int(self.flag("--port", 8000))
        self.rules = [rule for rule in json.loads(os.environ.get("SCENARIO", "[]")) if self.applies(rule)]
        self.manner = {"answer": "The capital of France is Paris.", "tool_calls": True, "chat_template": True}
        self.exit_code = None
        self.pools = self.flag("--runner") == "pooling"
        self.adapters = dict(map(adapter_of, self.flags.get("--lora-modules", [])))
        self.load = Load(generates=not self.pools)
        self.under_way = []

    def flag(self, name, default=None):
        return (self.flags.get(name) or [default])[-1]

    def holds(self, condition):
        if "<=" in condition:
            name, limit = condition.split("<=")
            return float(self.flag(name, "inf")) <= float(limit)
        name, equals, value = condition.partition("=")
        if name.startswith("-"):
            return self.flag(name) == value if equals else name in self.flags
        return os.environ.get(name) == value if equals else name in os.environ

    def applies(self, rule):
        rank = int(self.flag("--node-rank", 0))
        return (
            rule.get("rank", rank) == rank
            and all(map(self.holds, listed(rule.get("if", []))))
            and not any(map(self.holds, listed(rule.get("unless", []))))
        )

    def enter(self, phase):
        facts = {"version": VERSION, "model": self.model, "host": self.address[0], "port": self.address[1]}
        for line in PHASES.get(phase, []):
            stamp = time.strftime("INFO %m-%d %H:%M:%S ") if line.startswith("[") else ""
            print(f"(APIServer pid=1) {stamp}{line.format(flags=self.flags, **facts)}", flush=True)
        for rule in self.rules:
            if rule.get("at", "start") == phase and self.exit_code is None:
                self.carry_out(rule)
        if phase != "request":
            self.exit_if_dead()

    def carry_out(self, rule):
        for line in listed(rule.get("print", [])):
            print(line, flush=True)
        time.sleep(rule.get("sleep", 0))
        while not os.path.exists(rule.get("wait_for", "/")):
            time.sleep(0.05)
        if rule.get("eat_memory"):
            self.eaten = b"x" * (1 << 30)
        if rule.get("hang"):
            threading.Event().wait()
        self.exit_code = rule.get("exit")
        self.manner |= rule

    def exit_if_dead(self):
        if self.exit_code is not None:
            os._exit(self.exit_code)

    async def app(self, scope, receive, send):
        body = (await receive())["body"]
        if scope["path"] == "/metrics":
            await send({"type": "http.response.start", "status": 200, "headers": []})
            return await send({"type": "http.response.body", "body": self.load.metrics().encode()})
        with self.load.request(scope["path"] in (POOLING if self.pools else COMPLETIONS)):
            return await self.answer(scope, body, send)

    async def answer(self, scope, body, send):
        status, reply = self.route(scope["path"], dict(scope["headers"]), json.loads(body or "{}"))
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": b"" if reply is None else json.dumps(reply).encode()})

    def route(self, path, headers, request):
        key = self.flag("--api-key", os.environ.get("VLLM_API_KEY"))
        if key and path.startswith("/v1") and headers.get(b"authorization") != f"Bearer {key}".encode():
            return 401, {"error": "Unauthorized"}
        if path in (POOLING if self.pools else COMPLETIONS):
            if request.get("model", self.names[0]) not in (*self.names, *self.adapters):
                return error(404, f"The model `{request['model']}` does not exist.")
            return self.pool(request) if self.pools else self.complete(request)
        length = self.flag("--max-model-len", "")
        card = {"object": "model", "root": self.model, "max_model_len": int(length) if length.isdigit() else 8192}
        cards = [{"id": name, **card} for name in self.names]
        cards += [{"id": name, "object": "model", "parent": self.names[0]} for name in self.adapters]
        pages = {
            "/health": None,
            "/version": {"version": VERSION},
            "/v1/models": {"object": "list", "data": cards},
        }
        return (200, pages[path]) if path in pages else (404, {"detail": "Not Found"})

    def pool(self, request):
        self.enter("request")
        fault = self.manner.get("pooling")
        texts = listed(request["input"]) if "input" in request else [request["query"], *request["documents"]]
        vectors = [[None] * 8 if fault == "nan" else vector_of("same" if fault == "flat" else one) for one in texts]
        vectors[0] = [-value for value in vectors[0]] if fault == "reversed" else vectors[0]
        reply = {"model": self.names[0], "usage": {"prompt_tokens": 12, "total_tokens": 12}}
        if "input" in request:
            rows = [{"index": at, "object": "embedding", "embedding": one} for at, one in enumerate(vectors)]
            return 200, {**reply, "object": "list", "data": rows}
        scores = [None if fault == "nan" else sum(map(float.__mul__, vectors[0], one)) for one in vectors[1:]]
        rows = [{"index": at, "relevance_score": score} for at, score in enumerate(scores)]
        return 200, {**reply, "results": sorted(rows, key=lambda row: -(row["relevance_score"] or 0))}

    def complete(self, request):
        answer = self.answer_to(request)
        if self.exit_code is not None:
            return error(500, "EngineCore encountered an issue. See stack trace (above) for the root cause.")
        choice = {"index": 0, "finish_reason": "stop"}
        if "messages" not in request:
            choice["text"] = answer
        elif not self.manner["chat_template"]:
            return error(400, "Default chat template is no longer allowed, so you must provide a chat template.")
        elif request.get("tools") and "--enable-auto-tool-choice" not in self.flags:
            return error(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
        else:
            # One token holds no whole call.
            choice |= self.chat_choice(request.get("tools") if request.get("max_tokens") != 1 else None, answer)
        usage = {"prompt_tokens": 90 if request.get("tools") else 12, "completion_tokens": 8}
        usage["prompt_tokens"] += len(prompt_of(request)) // 4 if self.manner.get("recalls") else 0
        return 200, {"id": "scripted", "model": self.names[0], "choices": [choice], "usage": usage}

    def answer_to(self, request):
        self.under_way.append(request)
        self.enter("request")
        is_crowded, prompt = len(self.under_way) > 1, prompt_of(request)
        self.under_way.remove(request)
        if request.get("model") in self.adapters and "adapter_answer" in self.manner:
            return self.manner["adapter_answer"]
        if is_crowded and "crowd_answer" in self.manner:
            return self.manner["crowd_answer"]
        if len(prompt) > 10_000 and "long_answer" in self.manner:
            return self.manner["long_answer"]
        if self.manner.get("recalls") and (fact := re.search(r"The secret word is (\w+)\.", prompt)):
            return json.dumps({"word": fact[1]}) if "response_format" in request else fact[0]
        return self.manner["answer"]

    def chat_choice(self, tools, answer):
        message = {"role": "assistant", "content": answer, "reasoning": self.manner.get("reasoning")}
        if not tools:
            return {"message": message}
        function = tools[0]["function"]
        arguments = dict.fromkeys(function.get("parameters", {}).get("properties", {}), "Paris")
        call = {"name": function["name"], "arguments": json.dumps(arguments)}
        if not self.manner["tool_calls"]:
            return {"message": {**message, "content": f"<tool_call>{json.dumps(call)}</tool_call>"}}
        calls = [{"id": "call-0", "type": "function", "function": call}]
        return {"message": {**message, "content": None, "tool_calls": calls}, "finish_reason": "tool_calls"}

    def serve(self):
        files = [f"{folder}/adapter_config.json" for folder in self.adapters.values()]
        for path in (*files, *self.flags.get("--chat-template", [])):
            if path.startswith("/") and not path.startswith("/app/") and not os.path.isfile(path):
                sys.exit(f"FileNotFoundError: [Errno 2] No such file or directory: {path!r}")
        for phase in ("start", "loading", "compiling", "capturing"):
            self.enter(phase)
        if "--headless" in self.flags:
            PHASES["ready"] = PHASES["ready"][:1]
        else:
            listener = ThreadingHTTPServer(self.address, Handler)
            listener.vllm, listener.app = self, self.app
            for name in self.flags.get("--middleware", []):
                module, _, member = name.rpartition(".")
                listener.app = getattr(importlib.import_module(module), member)(listener.app)
            threading.Thread(target=listener.serve_forever, daemon=True).start()
        self.enter("ready")
        self.load.engine.wait()
        os._exit(1)


def adapter_of(entry):
    if entry.startswith("{"):
        return json.loads(entry)["name"], json.loads(entry)["path"]
    return entry.split("=", 1)


def vector_of(text):
    places = {zlib.crc32(word.encode()) % 256 for word in re.findall(r"\w+", text.lower())}
    return [(at in places) / max(len(places), 1) ** 0.5 for at in range(256)]


def prompt_of(request):
    return str(request["messages"][-1]["content"] if request.get("messages") else request.get("prompt", ""))


def error(status, message):
    return status, {"error": {"message": message, "code": status}}


class Handler(BaseHTTPRequestHandler):
    """Just enough of an ASGI server for a middleware to run."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        headers = [(name.lower().encode(), value.encode()) for name, value in self.headers.items()]
        scope = {"type": "http", "method": self.command, "path": path, "root_path": "", "headers": headers}
        asyncio.run(self.server.app({**scope, "query_string": query.encode()}, self.receive, self.send))
        self.server.vllm.exit_if_dead()

    do_POST = do_GET

    async def receive(self):
        return {"type": "http.request", "body": self.rfile.read(int(self.headers.get("Content-Length", 0)))}

    async def send(self, message):
        if message["type"] == "http.response.start":
            self.send_response(message["status"])
            self.send_header("Content-Type", "application/json")
            self.end_headers()
        else:
            self.wfile.write(message.get("body", b""))

    def log_request(self, code="-", size="-"):
        print(f'(APIServer pid=1) INFO:     {self.client_address[0]} - "{self.requestline}" {code}', flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if sys.argv[1:2] != ["serve"]:
        sys.exit("The scripted image knows only `vllm serve`.")
    Server(sys.argv[2:]).serve()
