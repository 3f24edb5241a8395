"""One run of vLLM's own `vllm bench serve`, beside the server."""

import json
import math
import os
import random
from dataclasses import dataclass
from typing import Any

from instinct_serve.arguments import is_on, render
from instinct_serve.diagnosis.logtext import clean_lines, shown
from instinct_serve.errors import Refusal
from instinct_serve.files import source
from instinct_serve.formats.prompts import Prompts
from instinct_serve.models.speed import Workload
from instinct_serve.planning.container import inner_origin
from instinct_serve.serving.checks import served_model
from instinct_serve.serving.http import Server
from instinct_serve.versions import image_version

LONGEST_SECONDS = 3600
MOST_REQUESTS = 100_000
_TOKENIZER_FLAGS = ("--tokenizer", "--tokenizer-mode")
_WARMS_UP_SINCE = (0, 12, 0)
# The benchmark's own test request, a health check and a `status` are nobody's traffic.
_STRAY_REQUESTS = 3
# A model without a chat template refuses to tokenize this.
_A_CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@dataclass(frozen=True)
class Run:
    """A run goes on without its caller, and one with the same `id` finds it."""

    workload: Workload
    rounds: int  # requests for each concurrent stream
    prompts: Prompts | None = None
    id: str = ""
    limit: float = LONGEST_SECONDS

    @property
    def requests(self) -> int:
        return self.workload.concurrency * self.rounds


@dataclass(frozen=True)
class Measured:
    requests: int
    failed: int
    first_token_ms: float
    first_token_p99_ms: float
    tpot_ms: float
    output_tokens_per_s: float
    input_tokens: int  # means, for each request
    output_tokens: int
    others: int  # requests of other clients meanwhile
    seconds: float


def check_run(server: Server, run: Run) -> None:
    if (task := server.plan.spec.task) != "chat":
        message = f"{server.plan.name} serves {task}, and only the speed of chat is measured."
        raise Refusal("wrong_task", message, fix=f"`verify {server.plan.name}` checks its results.")
    length, work = served_model(server)[1], run.workload
    asked = work.output_len + (0 if run.prompts else work.input_len)
    if length and asked > length:
        tokens = work.output_len if run.prompts else f"{work.input_len} + {work.output_len}"
        message = f"{tokens} tokens exceed this endpoint's context of {length}."
        raise Refusal("usage", message, fix="Lower --input-len or --output-len.")
    if run.requests > MOST_REQUESTS:
        raise Refusal("usage", f"A run has at most {MOST_REQUESTS:,} requests.", "Lower --concurrency or --rounds.")


def measure(server: Server, run: Run, wait: float = math.inf) -> Measured | None:
    """None if it is still running after `wait` seconds. Raises `bench_failed`, or `too_slow` past the run's limit."""
    plan, name = server.plan, run.id or os.urandom(6).hex()
    version = image_version(plan.spec.image)
    is_recent = bool(plan.spec.image) and (version is None or version >= _WARMS_UP_SINCE)
    warm_ups = run.workload.concurrency * is_recent
    job = {
        "id": name,
        "address": inner_origin(plan).removeprefix("http://"),
        "words": _words(server, run, name, warm_ups),
        "prompts": _sample(run, server.ask("/tokenize", _A_CHAT).status != 400) if run.prompts else [],
        "replay": source("inside/replay.py") if run.prompts else "",
        "limit": run.limit,
        "wait": max(0, min(wait, run.limit + 30)),
        "keep": bool(run.id),
    }
    try:
        found = _sent(server, job)
    except KeyboardInterrupt:
        cancel(server, name)
        raise
    if found.get("running") and wait < math.inf:
        return None
    if found.get("too_slow"):
        message = f"At concurrency {run.workload.concurrency}, the run was ended after {run.limit:.0f} s."
        raise Refusal("bench_failed", message, "Lower --rounds or the lengths.", too_slow=True)
    try:
        return _read(found, run, warm_ups)
    except (ArithmeticError, KeyError, TypeError, ValueError):
        hint = " Check that the prompts fit its context." * bool(run.prompts)
        raise Refusal(
            "bench_failed",
            f"`vllm bench serve` gave no result at concurrency {run.workload.concurrency}.",
            fix=f"Check the endpoint with `status {plan.name}`. The image needs vLLM 0.9.1 or later.{hint}",
            evidence=[shown(line) for line in clean_lines(found.get("log", ""))[-4:]],
        ) from None


def cancel(server: Server, name: str) -> None:
    _sent(server, {"id": name, "cancel": True, "wait": 5})


def _sent(server: Server, job: dict[str, Any]) -> dict[str, Any]:
    argv = ["python3", "-I", "-S", "-c", source("inside/measure.py")]
    result = server.runtime.exec(server.container, argv, json.dumps(job), job["wait"] + 60)
    return json.loads(result.stdout) if result.ok else {"log": result.stderr}


def _words(server: Server, run: Run, name: str, warm_ups: int) -> list[str]:
    plan, work = server.plan, run.workload
    flags = {
        "--base-url": inner_origin(plan),
        "--model": plan.spec.model,
        "--served-model-name": served_model(server)[0],
        "--dataset-name": "custom" if run.prompts else "random",
        "--num-prompts": run.requests,
        "--max-concurrency": work.concurrency,
        # New prompts or a new salt each time, or the prefix cache would answer for the prefill.
        "--seed": random.randrange(2**31),
    }
    flags |= {"--num-warmups": warm_ups} if warm_ups else {}
    if not run.prompts:
        flags |= {"--random-input-len": work.input_len, "--random-output-len": work.output_len}
    elif warm_ups:
        flags["--extra-body"] = json.dumps({"cache_salt": name})
    words = [*(f"{flag}={value}" for flag, value in flags.items()), *["--ignore-eos"] * (not run.prompts)]
    words += render(argument for argument in plan.spec.arguments if argument.key in _TOKENIZER_FLAGS)
    return [*words, "--disable-tqdm", *["--trust-remote-code"] * is_on(plan.spec.arguments, "--trust-remote-code")]


def _sample(run: Run, chat: bool) -> list[dict[str, Any]]:
    """The same ones each time, from all over the file, so that two runs can be compared."""
    assert run.prompts
    items = random.Random(0).sample(run.prompts.items, min(run.requests, len(run.prompts.items)))
    chosen = (items[at % len(items)] for at in range(run.requests))
    most = run.workload.output_len
    return [{"messages": one.messages, "max_tokens": one.max_tokens or most, "chat": chat} for one in chosen]


def _read(found: dict[str, Any], run: Run, warm_ups: int) -> Measured:
    figures, work = found["figures"], run.workload
    done = figures["completed"]
    if not (done and figures["output_throughput"] > 0):
        raise ValueError
    others = round((found.get("seen") or 0) - run.requests - warm_ups)
    return Measured(
        requests=done,
        failed=run.requests - done,
        first_token_ms=round(figures["median_ttft_ms"], 1),
        first_token_p99_ms=round(figures["p99_ttft_ms"], 1),
        tpot_ms=round(figures["median_tpot_ms"], 2),
        output_tokens_per_s=figures["output_throughput"],
        input_tokens=round(figures["total_input_tokens"] / done) if run.prompts else work.input_len,
        output_tokens=round(figures["total_output_tokens"] / done) if run.prompts else work.output_len,
        others=others if others > _STRAY_REQUESTS else 0,
        seconds=found["seconds"],
    )
