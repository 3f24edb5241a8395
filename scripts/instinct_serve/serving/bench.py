"""Measure an endpoint with vLLM's own `vllm bench serve`, run inside its container."""

import json
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from instinct_serve.arguments import is_on, render
from instinct_serve.diagnosis.fallbacks import FALLBACK_LINES, slow_fallbacks
from instinct_serve.diagnosis.logtext import clean_lines, shown
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.planning.container import inner_origin
from instinct_serve.planning.plan import Plan
from instinct_serve.progress import report
from instinct_serve.serving.checks import served_model
from instinct_serve.serving.http import Server

# A healthy decode reaches a good part of peak bandwidth; an order of magnitude below it, something is off.
FAR_BELOW = 0.15
_SECONDS_FOR_A_LEVEL = 3600
_RESULT = "instinct-bench-result"
# The key is read from the container's own environment, so it crosses no command line.
_SCRIPT = f"""file=/tmp/{_RESULT}-$$.json
OPENAI_API_KEY=$VLLM_API_KEY vllm bench serve --save-result --result-filename "$file" "$@" 2>&1 || exit
printf '\\n{_RESULT} '
exec python3 -c 'import os, sys; print(open(sys.argv[1]).read()); os.remove(sys.argv[1])' "$file"
"""
_TOKENIZER_FLAGS = ("--tokenizer", "--tokenizer-mode")


@dataclass(frozen=True)
class Load:
    concurrencies: Sequence[int]
    input_tokens: int
    output_tokens: int
    rounds: int  # requests for each concurrent stream


def bench(server: Server, load: Load) -> dict[str, Any]:
    served, length = served_model(server)
    if length and load.input_tokens + load.output_tokens > length:
        message = f"{load.input_tokens} + {load.output_tokens} tokens exceed this endpoint's context of {length}."
        raise Refusal("usage", message, fix="Lower --input-len or --output-len.")
    levels = []
    for done, concurrency in enumerate(load.concurrencies):
        report(f"{concurrency} at once", task="measuring", fraction=done / len(load.concurrencies))
        levels.append(_measure(server, served, load, concurrency))
    single = next((level["time_per_token_ms"] for level in levels if level["concurrency"] == 1), None)
    speed = single_stream(server.plan, single)
    result = {"input_tokens": load.input_tokens, "output_tokens": load.output_tokens, "levels": levels, **speed}
    share = speed["share_of_limit"]
    # A launch known only by its labels has no arguments to judge.
    if server.plan.spec.image and (share is None or share < FAR_BELOW):
        found = slow_fallbacks(
            server.runtime.search_log(server.container, FALLBACK_LINES),
            server.plan.spec.env,
            server.plan.spec.arguments,
        )
        result["slow_fallbacks"] = [asdict(fallback) for fallback in found]
    return result


def single_stream(plan: Plan, time_per_token_ms: float | None) -> dict[str, float | None]:
    """Each token reads the active weights once. Tensor ranks read at the same time; pipeline stages take turns."""
    hardware, traffic = plan.placement.hardware, plan.explanation.bytes_read_per_token
    bandwidth = bundled("gpus")["products"].get(hardware.product, {})
    limit = None
    if bandwidth.get("bandwidth_gb_s") and traffic:
        share_of_card = min(1, hardware.vram_gb / bandwidth["vram_gb"])
        limit = bandwidth["bandwidth_gb_s"] * 1e9 * share_of_card * plan.spec.tp / traffic
    speed = 1000 / time_per_token_ms if time_per_token_ms else None
    return {
        "single_stream_tokens_per_s": speed and round(speed, 1),
        "bandwidth_limit_tokens_per_s": limit and round(limit, 1),
        "share_of_limit": round(speed / limit, 4) if speed and limit else None,
    }


def _measure(server: Server, served: str, load: Load, concurrency: int) -> dict[str, Any]:
    plan, requests = server.plan, concurrency * load.rounds
    flags = {
        "--base-url": inner_origin(plan),
        "--model": plan.spec.model,
        "--served-model-name": served,
        "--dataset-name": "random",
        "--random-input-len": load.input_tokens,
        "--random-output-len": load.output_tokens,
        "--num-prompts": requests,
        "--max-concurrency": concurrency,
    }
    words = [f"{flag}={value}" for flag, value in flags.items()]
    # New prompts each time, or the prefix cache would answer for the prefill.
    words += [f"--seed={random.randrange(2**31)}", "--ignore-eos", "--disable-tqdm"]
    words += render(argument for argument in plan.spec.arguments if argument.key in _TOKENIZER_FLAGS)
    words += ["--trust-remote-code"] if is_on(plan.spec.arguments, "--trust-remote-code") else []
    result = server.runtime.exec(server.container, ["sh", "-c", _SCRIPT, "sh", *words], timeout=_SECONDS_FOR_A_LEVEL)
    said, _, figures = result.stdout.rpartition(f"\n{_RESULT} ")
    try:
        found = json.loads(figures)
        if not found["completed"]:
            raise ValueError
        return {
            "concurrency": concurrency,
            "requests": found["completed"],
            "failed": requests - found["completed"],
            "time_to_first_token_ms": round(found["median_ttft_ms"], 1),
            "time_to_first_token_p99_ms": round(found["p99_ttft_ms"], 1),
            "time_per_token_ms": round(found["median_tpot_ms"], 2),
            "output_tokens_per_s": round(found["output_throughput"], 1),
        }
    except (ValueError, KeyError, TypeError):
        raise Refusal(
            "bench_failed",
            f"`vllm bench serve` gave no result at concurrency {concurrency}.",
            fix=f"Check the endpoint with `status {plan.name}`. The image needs vLLM 0.9 or later.",
            evidence=[shown(line) for line in clean_lines((said or figures) + result.stderr)[-4:]],
        ) from None
