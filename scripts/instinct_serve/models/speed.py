"""Predict decoding speed: the work at peak rates, scaled by the constants in data/speed.json. See docs/speed.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hardware import GIB
from instinct_serve.models.pages import pool_for
from instinct_serve.models.speed_work import Work

MOST_CONCURRENCY, MOST_TOKENS = 10**6, 2**24


@dataclass(frozen=True)
class Workload:
    """`concurrency` requests at once, each followed by the next as soon as it ends."""

    concurrency: int
    input_len: int = 1024
    output_len: int = 1024

    def __post_init__(self) -> None:
        for name, most in (("concurrency", MOST_CONCURRENCY), ("input_len", MOST_TOKENS), ("output_len", MOST_TOKENS)):
            if type(value := getattr(self, name)) is not int or not 1 <= value <= most:
                fix = f"Give a whole number from 1 to {most:,}."
                raise Refusal("usage", f"--{name.replace('_', '-')} is {value!r:.40}.", fix)

    @property
    def length(self) -> int:
        return self.input_len + self.output_len


@dataclass(frozen=True)
class Speed:
    """Throughput is that of all replicas together. A range is (low, high)."""

    tpot_ms: float
    output_tokens_per_s: float
    output_tokens_per_s_range: tuple[float, float]
    tpot_ms_range: tuple[float, float] = (0, math.inf)
    most_requests: int | None = None  # that run at once, on all replicas; any others wait
    calibrated: bool = False
    doubts: tuple[str, ...] = ()  # sentences: why the range is wide


def requests_held(work: Work, workload: Workload, cache_gb: float, vram_gb: float) -> int:
    """By one replica's cache, each at its last token. While a request decodes, a window holds no prompt in flight."""
    pool = pool_for(work.layout, replace(work.engine, max_num_batched_tokens=1, chunked_prefill=None), vram_gb)
    return pool.requests(int(cache_gb * GIB), workload.length)


def timed(
    work: Work, workload: Workload, most_each: int | None = None, constants: Mapping[str, float] | None = None
) -> tuple[float, float]:
    """The ms for each output token of a request, and output tokens a second. A replica runs `most_each` at most."""
    fitted, replicas = constants or bundled("speed")["constants"], work.engine.dp
    running = min(workload.concurrency, most_each * replicas if most_each else math.inf)
    batch = max(1, running / replicas)
    token = _token_ms(work, fitted)
    step = (
        _weights_ms(work, running, fitted)
        + _layers_ms(work, fitted)
        + batch * (token + fitted["cache_read"] * work.cache_read_ms(workload.input_len + workload.output_len / 2))
    )
    prompt = workload.input_len * (token + fitted["attention_math"] * work.attention_math_ms(workload.input_len / 2))
    # Replicas that share experts step together, so each also waits through the others' prompts.
    prompts = running if work.expert_layers else batch
    stall = prompt / workload.output_len
    slowdown = fitted["compressed_attention"] if work.slow_kernel == "compressed_attention" else 1
    tpot_ms = slowdown * (step + fitted["prompts_met"] * (prompts - 1) * stall)
    return tpot_ms, 1000 * fitted["busy_share"] * running / (slowdown * (step + prompts * stall))


def _weights_ms(work: Work, running: float, fitted: Mapping[str, float]) -> float:
    touched = 1 - (1 - work.shape.active_experts / max(1, work.shape.experts)) ** running
    shared = fitted["dense_int4" if work.slow_kernel == "dense_int4" else "shared_read"] * work.shared_read_ms
    experts = fitted["int4_experts" if work.slow_kernel == "int4_experts" else "expert_read"] * work.expert_read_ms
    return float(shared + experts * touched)


def _layers_ms(work: Work, fitted: Mapping[str, float]) -> float:
    """Kernel launches and waits, which no wider layout shortens."""
    each = (
        fitted["layer_ms"]
        + fitted["all_reduce_ms"] * _is_split(work)
        + fitted["quantize_ms"] * work.quantizes_activations
        + fitted["latent_attention_ms"] * bool(work.shape.size("kv_lora_rank"))
        + fitted["sparse_attention_ms"] * work.is_sparse
    )
    return work.shape.layers * each + work.expert_layers * fitted["routing_ms"]


def _token_ms(work: Work, fitted: Mapping[str, float]) -> float:
    exchanged = work.shape.layers * work.shape.hidden * _is_split(work)
    math_ms = fitted["shared_math"] * work.shared_math_ms + fitted["expert_math"] * work.expert_math_ms
    return math_ms + fitted["exchange_ns"] * exchanged / 1e6


def _is_split(work: Work) -> bool:
    return work.engine.tp > 1 or (work.engine.dp > 1 and work.expert_layers > 0)
