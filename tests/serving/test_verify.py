"""The checks, through the real HTTP client, against loopback servers that are sound, weak or broken in one way."""

import base64
import json
import re
import struct
import threading
import time
import zlib
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from instinct_serve.arguments import parse_arguments
from instinct_serve.hardware import named_hardware
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target
from instinct_serve.planning.plan import Node, Placement, Plan, ServerSpec
from instinct_serve.serving.checks import check, first_question
from instinct_serve.serving.http import Server
from instinct_serve.serving.verify.interview import Unanswered
from instinct_serve.serving.verify.long_context import chunk_size
from instinct_serve.serving.verify.prompts import Recall, words
from instinct_serve.serving.verify.results import deep_checks_for
from instinct_serve.serving.verify.run import verify

ALL = ["answer", "streaming", "tool_call", "concurrent", "structured_output", "image", "long_context"]
JUNK = "!" * 48
LOST = "I could not find that in the text."
SCHEDULER_LINE = "Chunked prefill is enabled with max_num_batched_tokens=8192."
ENGINE_LINE = "Initializing a V1 LLM engine (v0.35.0) with config: {'compile_ranges_endpoints': [512, 2048], 'a': 9999}"


@dataclass
class Asked:
    body: dict
    text: str
    tokens: int
    crowded: bool = False

    @property
    def long(self):
        return self.tokens > 4096

    @property
    def word(self):
        found = re.search(r"secret word is (\w+)\.", self.text)
        return found and found[1]

    @property
    def near(self):
        return f"is {self.word}." in self.text[-100:]

    @property
    def image(self):
        found = re.search(r"base64,([\w+/=]+)", self.text)
        return found and base64.b64decode(found[1])


@dataclass
class Model:
    """Sound, except where `fault(asked)` gives a text, an (HTTP status, message), or a whole body in bytes."""

    fault: object = lambda asked: None
    context: int = 32768
    thought_tokens: object = lambda asked: 0
    asked: list = field(default_factory=list)
    under_way: int = 0

    def reply(self, body):
        text = str(body["messages"][0]["content"] if "messages" in body else body["prompt"])
        asked = Asked(body, text, 20 + len(text) // 3 + 50 * ("tools" in body))
        if asked.tokens + body.get("max_tokens", 0) > self.context:
            return 400, error("This model's maximum context length is less.")
        self.asked.append(asked)
        self.under_way += 1
        time.sleep(0.05 if asked.word else 0)
        asked.crowded, self.under_way = self.under_way > 1, self.under_way - 1
        wrong = self.fault(asked)
        if isinstance(wrong, tuple | bytes):
            return (200, wrong) if isinstance(wrong, bytes) else (wrong[0], error(wrong[1]))
        message, finish = self.message(asked) if wrong is None else {"content": wrong}, "stop"
        if thought := self.thought_tokens(asked):
            message["reasoning"] = "Let me work out what the user wants here."
            if thought > body.get("max_tokens", self.context):
                message, finish = {"reasoning": message["reasoning"]}, "length"
        if body.get("stream"):
            return 200, events({"delta": message}, {"delta": {}, "finish_reason": finish}) + b"data: [DONE]\n\n"
        choice = {"message": message} if "messages" in body else {"text": message["content"]}
        reply = {"choices": [choice | {"finish_reason": finish}], "usage": {"prompt_tokens": asked.tokens}}
        return 200, json.dumps(reply).encode()

    def message(self, asked):
        if "tools" in asked.body:
            return {"tool_calls": [{"function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}]}
        if png := asked.image:
            at = png.index(b"IDAT")
            pixels = zlib.decompress(png[at + 4 : at + 4 + struct.unpack(">I", png[at - 4 : at])[0]])
            return {"content": "It is red." if pixels[1] else "It is blue."}
        if "response_format" in asked.body:
            return {"content": json.dumps({"word": asked.word})}
        return {"content": f"It is {asked.word or 'Paris'}."}


def error(message):
    return json.dumps({"error": {"message": message}}).encode()


def events(*choices):
    return b"".join(b"data: %s\n\n" % json.dumps({"choices": [choice]}).encode() for choice in choices)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, json.dumps({"data": [{"id": "m", "max_model_len": self.server.model.context}]}).encode())

    def do_POST(self):
        self.send(*self.server.model.reply(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    def send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 32

    def handle_error(self, *_):
        """A client that has given up."""


@dataclass
class LoggingRuntime:
    shell: object

    def search_log(self, container, pattern):
        return [ENGINE_LINE] if re.search(pattern, ENGINE_LINE) else []


def plan_with(*flags, port=8000):
    spec = ServerSpec("acme/m", "image", parse_arguments(flags, "user"))
    return Plan(spec, Placement("chat", named_hardware("mi300x"), (Node((0,)),), port))


@pytest.fixture
def serving():
    with ExitStack() as cleanup:

        def start(model, flags=("--enable-auto-tool-choice",)):
            listener = cleanup.enter_context(Listener(("127.0.0.1", 0), Handler))
            listener.model = model
            threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
            cleanup.callback(listener.shutdown)
            shell = cleanup.enter_context(closing(Connections())).to(Target())
            return Server(LoggingRuntime(shell), plan_with(*flags, port=listener.server_port), "container")

        yield start


@pytest.fixture
def verified(serving):
    def run(model, quick=False, **options):
        result = verify(first_question(serving(model, **options), 30)[0], quick)
        assert len(json.dumps(result)) < 4096
        assert ("error" in result) == ("fail" in not_passed(result).values())
        return result

    return run


def not_passed(result):
    return {one["check"]: one["verdict"] for one in result["checks"] if one["verdict"] != "pass"}


def detail(result, name):
    return next(one["detail"] for one in result["checks"] if one["check"] == name)


def when(condition, outcome):
    return lambda asked: outcome if condition(asked) else None


def once(condition, outcome):
    left = [outcome]
    return lambda asked: left.pop() if condition(asked) and left else None


def streamed(asked):
    return asked.body.get("stream")


def with_schema(asked):
    return "response_format" in asked.body


def with_tools(asked):
    return "tools" in asked.body


def test_a_sound_server_passes_all_across_three_of_its_own_chunks(verified):
    model = Model()
    result = verified(model)
    assert ([one["check"] for one in result["checks"]], not_passed(result)) == (ALL, {})
    (long,) = [asked for asked in model.asked if asked.long]
    assert 3 * 2048 <= long.tokens == result["verified_tokens"] < 3.2 * 2048
    assert long.text.index(long.word) < 50 and "chunks of 2,048" in detail(result, "long_context")
    salts = [asked.body["cache_salt"] for asked in model.asked if asked.word]
    assert len(set(salts)) == len(salts)


def test_quick_asks_only_short_questions_one_at_a_time(verified):
    model = Model()
    assert [one["check"] for one in verified(model, quick=True)["checks"]] == ALL[:3]
    assert len(model.asked) == 3


@pytest.mark.parametrize("context", [512, 4096])
def test_a_context_too_short_for_three_chunks_is_filled_and_said_to_be(verified, context):
    result = verified(Model(context=context))
    assert "too short for 3 chunks" in detail(result, "long_context")
    assert 0.8 * context < result["verified_tokens"] < context


BROKEN = {
    "junk at length": (when(lambda a: a.long, JUNK), "long_context", "garbled_output"),
    "a stutter at length": (when(lambda a: a.long, "the " * 40), "long_context", "garbled_output"),
    "digits at length": (when(lambda a: a.long, "1.2.3 4 5.6 " * 6), "long_context", "garbled_output"),
    "blind at length": (when(lambda a: a.long, LOST), "long_context", "garbled_output"),
    "mute at length": (when(lambda a: a.long, ""), "long_context", "garbled_output"),
    "500 at length": (when(lambda a: a.long, (500, "no")), "long_context", "check_failed"),
    "junk in a crowd": (when(lambda a: a.crowded, JUNK), "concurrent", "garbled_output"),
    "lost in a crowd": (when(lambda a: a.crowded, LOST), "concurrent", "garbled_output"),
    "another's answer": (
        when(lambda a: a.crowded and a.word in words()[1:4], f"It is {words()[0]}."),
        "concurrent",
        "garbled_output",
    ),
    "a stream that breaks off": (when(streamed, events({"delta": {"content": "It"}})), "streaming", "check_failed"),
    "an error in a stream": (
        when(streamed, b"data: %s\n\ndata: [DONE]\n\n" % error("no")),
        "streaming",
        "check_failed",
    ),
    "junk in a stream": (when(streamed, JUNK), "streaming", "garbled_output"),
    "a schema ignored": (when(with_schema, "It is walrus."), "structured_output", "check_failed"),
    "the wrong parser": (
        when(with_tools, '<tool_call>{"name": "get_weather", "arguments": {"city": "Paris"}}</tool_call>'),
        "tool_call",
        "check_failed",
    ),
    "junk for images": (when(lambda a: a.image, JUNK), "image", "garbled_output"),
}


@pytest.mark.parametrize(("fault", "name", "code"), BROKEN.values(), ids=BROKEN)
def test_one_fault_fails_its_own_check_and_no_other(verified, fault, name, code):
    result = verified(Model(fault))
    assert (not_passed(result), result["error"]["code"]) == ({name: "fail"}, code)
    assert name != "long_context" or result["verified_tokens"] < 4096


WEAK = {
    "misses a distant fact": (when(lambda a: a.long and not a.near, LOST), ["long_context"]),
    "is lost well within a chunk": (when(lambda a: a.tokens > 1500, LOST), ["long_context"]),
    "loops at length": (when(lambda a: a.long and not a.near, "The baker went to the mill. " * 9), ["long_context"]),
    "never recalls": (when(lambda a: a.word, LOST), ["concurrent", "structured_output", "long_context"]),
    "garbles the control too": (when(lambda a: a.word, JUNK), ["concurrent", "structured_output", "long_context"]),
    "is tipped by a batch": (when(lambda a: a.crowded and a.word in words()[:2], LOST), ["concurrent"]),
    "junk once at length": (once(lambda a: a.long, JUNK), ["long_context"]),
    "junk once in a crowd": (once(lambda a: a.crowded, JUNK), ["concurrent"]),
    "is busy": (when(lambda a: a.crowded, (429, "later")), ["concurrent"]),
    "makes no call": (when(with_tools, "I would call get_weather."), ["tool_call"]),
    "writes a broken call": (when(with_tools, '<tool_call>{"name": "get_weather", city}</tool_call>'), ["tool_call"]),
    "is colour-blind": (when(lambda a: a.image, "It is grey."), ["image"]),
}


@pytest.mark.parametrize(("fault", "names"), WEAK.values(), ids=WEAK)
def test_a_weak_model_or_a_single_slip_is_inconclusive(verified, fault, names):
    assert not_passed(verified(Model(fault))) == dict.fromkeys(names, "inconclusive")


@pytest.mark.parametrize("thinks", [lambda a: 300, lambda a: 1500 * bool(a.word)], ids=["always", "sometimes"])
def test_a_reasoning_model_gets_room_to_think(verified, thinks):
    assert not_passed(verified(Model(thought_tokens=thinks))) == {}


def test_a_thought_that_never_ends_is_no_evidence(verified):
    result = verified(Model(thought_tokens=lambda a: 9999 if a.long or a.crowded else 10))
    assert not_passed(result) == {"concurrent": "inconclusive", "long_context": "inconclusive"}


def test_a_base_model_is_asked_to_continue_a_text(verified):
    result = verified(Model(when(lambda a: "messages" in a.body, (400, "You must provide a chat template."))))
    assert not_passed(result) == {"tool_call": "inconclusive"}


def test_a_text_model_has_no_image_check(verified):
    result = verified(Model(when(lambda a: a.image, (400, "m is not a multimodal model"))))
    assert [one["check"] for one in result["checks"]] == [name for name in ALL if name != "image"]


def test_a_server_that_dies_fails_the_check_that_ended_it_and_is_asked_no_more(verified):
    model = Model()
    model.fault = lambda _: (500, "dead") if any(map(with_schema, model.asked)) else None
    result = verified(model)
    assert not_passed(result) == {"structured_output": "fail", "long_context": "inconclusive"}
    assert not any(asked.long for asked in model.asked)


@pytest.mark.parametrize(
    ("flags", "logged", "expected"),
    [
        (["--max-num-batched-tokens", "1024"], [ENGINE_LINE], (2048, True)),
        (["--max-num-batched-tokens", "1k"], [SCHEDULER_LINE], (1000, True)),
        ([], [SCHEDULER_LINE], (8192, True)),
        ([], [], (16384, False)),
    ],
)
def test_the_chunk_is_the_engines_own_or_is_said_to_be_a_guess(flags, logged, expected):
    assert chunk_size(plan_with(*flags), logged, 131072) == expected


def test_no_planted_word_is_in_the_filler():
    assert not [word for word in words() if word in Recall("x", 2000).text(chat=True).lower()]


def test_known_faults_choose_the_deep_checks():
    assert deep_checks_for([]) == deep_checks_for(["slow", "hang"]) == ()
    assert deep_checks_for(["slow", "wrong_at_long_context"]) == ("long_context",)
    assert deep_checks_for(["wrong_at_long_context", "wrong_answers"]) == ("concurrent", "long_context")


def test_up_goes_deep_only_when_told_and_then_junk_is_garbled_output(serving):
    server = serving(Model(when(lambda a: a.long, JUNK)))
    assert [one["check"] for one in check(server, 30)["checks"]] == ALL[:3]
    found = check(server, 30, ["long_context"], 30)
    assert (found.cause, found.evidence) == ("garbled_output", (JUNK,))


def test_up_warns_of_a_broken_stream_and_of_a_fault_that_it_could_not_rule_out(serving):
    model = Model(lambda a: (500, "no") if streamed(a) else LOST if a.word else None)
    streams, unsure = check(serving(model), 30, ["long_context"], 30)["warnings"]
    assert "streamed request failed" in streams and "not ruled out" in unsure


def test_a_deep_check_that_outlasts_the_wait_has_no_verdict(serving):
    server = serving(Model(lambda a: time.sleep(5) if a.long else None))
    with pytest.raises(Unanswered):
        check(server, 30, ["long_context"], 2)
