"""Will it fit: weights, overhead and cache on one GPU."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from instinct_serve.hardware import GIB
from instinct_serve.models import overhead
from instinct_serve.models.cache_layout import Layout, layout_of
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import shape_of, sized_shape
from instinct_serve.models.layers import Attention, Recurrent
from instinct_serve.models.pages import pool_for
from instinct_serve.models.parallel import tp_problem
from instinct_serve.models.settings import (
    LARGE_GPU_GB,
    MEDIUM_GPU_GB,
    EngineSettings,
    default_utilization,
    settings_from,
)
from instinct_serve.models.weights import SIXTEEN_BIT, weights_per_gpu_gb

__all__ = [
    "Capacity",
    "Demand",
    "EngineSettings",
    "Fit",
    "cache_tokens",
    "capacity_of",
    "default_utilization",
    "demand_of",
    "estimate_fit",
    "settings_from",
]

ROOMY_GB, LEAST_GB = 6, 2
# An embedder or a reranker holds an input only while it reads it, and an encoder holds none.
_POOLING_ROOM_GB, _ENCODER_ROOM_GB = (1, 0.25), (0.5, 0.01)
_TP_SIZES = (1, 2, 4, 8, 16, 32, 64)
_LENGTH_STEP = 1024
_MOE_GROWTH = 0.35


@dataclass(frozen=True)
class Demand:
    """What a model's cache needs, whether or not it fits."""

    layout: Layout
    native_max_model_len: int
    max_model_len: int  # as asked, else native
    kv_cache_bytes_per_token: int
    kv_cache_bytes_per_request_per_gpu: int
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Fit:
    """Memory is in GiB on the fullest GPU. A length of 0 means that none fits."""

    verdict: str  # go, tight (graph capture may run out of memory) or no
    weights_fit: bool  # with the overhead
    remaining_for_kv_gb: float  # negative: the shortfall
    recommended_max_model_len: int
    context_limited: bool
    max_seq_len_fp8_kv: int
    min_tp_required: int | None
    vram_gb: float
    weights_per_gpu_gb: float
    overhead_gb: float
    native_max_model_len: int
    max_model_len: int
    full_length_requests: int  # of the recommended length, at once, on all data-parallel replicas together
    kv_cache_tokens: int  # of one replica, as vLLM logs it
    warnings: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "warnings"}


def demand_of(checkpoint: Checkpoint, settings: EngineSettings, vram_gb: float = LARGE_GPU_GB) -> Demand:
    shape = sized_shape(checkpoint.model_id, checkpoint.config, settings.hf_overrides)
    layout = layout_of(shape, settings, checkpoint.draft.shape if checkpoint.draft else None)
    native = shape.native_length(settings.has("yarn_is_scaled_already"))
    length = settings.max_model_len or native
    warnings = [layout.warning] if layout.warning else []
    if length > native and not settings.allow_long:
        warnings.append(f"vLLM refuses a length of {length:,}: the model's own limit is {native:,} tokens.")
    if not layout.layers:
        return Demand(layout, native, length, 0, 0, tuple(warnings))
    if checkpoint.quantization.has_fp8_cache and settings.kv_cache_dtype == "auto":
        warnings.append("The checkpoint asks for an FP8 cache. It is counted in 16 bits; vLLM may hold twice as much.")
    request_bytes = pool_for(layout, settings, vram_gb).request_bytes(length)
    return Demand(layout, native, length, _growth_per_token(checkpoint, settings), request_bytes, tuple(warnings))


def _growth_per_token(checkpoint: Checkpoint, settings: EngineSettings) -> int:
    """Of the whole model in BF16. Local layers stop growing, so they count only where there are no others."""
    plain = EngineSettings()
    layout = layout_of(sized_shape(checkpoint.model_id, checkpoint.config, settings.hf_overrides), plain)
    growing = [layer for _, layer in layout.layers if not isinstance(layer, Recurrent)]
    unbounded = [layer for layer in growing if not (isinstance(layer, Attention) and (layer.window or layer.chunk))]
    return sum(layer.token_bytes(plain) for layer in unbounded or growing)


def cache_tokens(checkpoint: Checkpoint, settings: EngineSettings, cache_bytes: int, vram_gb: float) -> int:
    """What vLLM would log as "GPU KV cache size" for a cache of `cache_bytes` on each GPU."""
    demand = demand_of(checkpoint, settings, vram_gb)
    if not demand.layout.layers:
        return 0
    pool = pool_for(demand.layout, settings, vram_gb)
    length = pool.longest(cache_bytes, demand.max_model_len) if settings.auto_length else demand.max_model_len
    return pool.logged_tokens(cache_bytes, length) if length else 0


@dataclass(frozen=True)
class _Room:
    weights_gb: float
    overhead_gb: float
    cache_gb: float


def _room(checkpoint: Checkpoint, vram_gb: float, settings: EngineSettings, gfx: str | None) -> _Room:
    weights = weights_per_gpu_gb(checkpoint, settings)
    beside = overhead.overhead_gb(checkpoint, weights, settings, gfx)
    left = overhead.budget_gb(vram_gb, settings) - weights - beside
    return _Room(weights, beside, min(left, (settings.kv_cache_memory_bytes or float("inf")) / GIB))


@dataclass(frozen=True)
class Capacity:
    """One GPU's cache, by an estimate that errs on the small side."""

    cache_blocks: int
    cache_tokens: int
    most_requests: int  # of the shortest kind, at once; with room for the estimate to be too high


def capacity_of(checkpoint: Checkpoint, vram_gb: float, settings: EngineSettings, gfx: str | None) -> Capacity | None:
    """None if the cache's layout is unknown, or there is no room for one."""
    demand = demand_of(checkpoint, settings, vram_gb)
    if not demand.layout.layers:
        return None
    pool = pool_for(demand.layout, settings, vram_gb)
    cache_bytes = int(_room(checkpoint, vram_gb, settings, gfx).cache_gb * GIB)
    if pool.margin or not pool.requests(cache_bytes, 1):
        return None
    blocks = cache_bytes // pool.block_bytes
    most = min(pool.requests(cache_bytes, 1), blocks * 3 // 4)
    return Capacity(blocks, pool.logged_tokens(cache_bytes, demand.max_model_len), most)


def _wanted_room(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[float, float]:
    """The GiB that must be left for a roomy fit, and for any."""
    if not settings.pooling:
        return ROOMY_GB, LEAST_GB
    return _ENCODER_ROOM_GB if shape_of(checkpoint.config, settings.hf_overrides).is_encoder else _POOLING_ROOM_GB


def _verdict(cache_gb: float, wanted: tuple[float, float]) -> str:
    return "go" if cache_gb >= wanted[0] else "tight" if cache_gb >= wanted[1] else "no"


def _longest(checkpoint: Checkpoint, vram_gb: float, settings: EngineSettings, gfx: str | None) -> int:
    demand = demand_of(checkpoint, settings, vram_gb)
    longest = limit = overhead.length_limit(shape_of(checkpoint.config, settings.hf_overrides), settings)
    if not demand.layout.layers:
        return limit if _room(checkpoint, vram_gb, settings, gfx).cache_gb > 0 else 0
    # A larger GPU gets a larger default batch, which windows pay for. A size just under such a step is held
    # to what the step allows, so that the answer does not hang on how a device rounds its memory.
    for size in (vram_gb, *(step for step in (MEDIUM_GPU_GB, LARGE_GPU_GB) if step > vram_gb)):
        cache_bytes = int(_room(checkpoint, size, settings, gfx).cache_gb * GIB)
        longest = pool_for(demand.layout, settings, size).longest(cache_bytes, longest)
    return longest if longest == limit or longest < _LENGTH_STEP else longest - longest % _LENGTH_STEP


def _fewest_gpus(checkpoint: Checkpoint, vram_gb: float, settings: EngineSettings, gfx: str | None) -> int | None:
    for tp in _TP_SIZES:
        room = _room(checkpoint, vram_gb, replace(settings, tp=tp), gfx)
        least = min(_wanted_room(checkpoint, settings)[1], (settings.kv_cache_memory_bytes or float("inf")) / GIB)
        if room.cache_gb >= least and not tp_problem(checkpoint, tp, expert_parallel=checkpoint.is_moe):
            return tp
    return None


def estimate_fit(checkpoint: Checkpoint, vram_gb: float, settings: EngineSettings, gfx: str | None = None) -> Fit:
    """`vram_gb` is one device's whole memory. Whether the TP suits the model is for `tp_problem` to say."""
    demand = demand_of(checkpoint, settings, vram_gb)
    room = _room(checkpoint, vram_gb, settings, gfx)
    pool = pool_for(demand.layout, settings, vram_gb) if demand.layout.layers else None
    cache_bytes, wanted = int(room.cache_gb * GIB), _wanted_room(checkpoint, settings)
    length = _longest(checkpoint, vram_gb, settings, gfx)
    warnings = [*demand.warnings, *_budget_warnings(checkpoint, vram_gb, settings, room)]
    verdict = _verdict(room.cache_gb, wanted) if length else "no"
    if settings.kv_cache_memory_bytes and length:
        # The user chose the cache's size, however small; what matters is whether there is room for it.
        verdict = "go" if cache_bytes >= settings.kv_cache_memory_bytes else "no"
    elif pool and verdict != "no" and checkpoint.is_moe and checkpoint.precision in SIXTEEN_BIT:
        left = room.cache_gb - room.weights_gb * _MOE_GROWTH
        if _verdict(left, wanted) != verdict or not pool.requests(int(left * GIB), length):
            warnings.append(
                f"BF16 MoE weights have loaded up to {_MOE_GROWTH:.0%} larger than their files on ROCm. That would "
                f"leave {max(left, 0):.1f} GiB of cache, too little for this plan; more GPUs or FP8 weights avoid it."
            )
    requests = tokens = 0
    if length:
        # With no cache, the batch is what limits the inputs that are read at once.
        requests = (
            pool.requests(cache_bytes, length) if pool else max(1, settings.batch_tokens(vram_gb, length) // length)
        )
        tokens = pool.logged_tokens(cache_bytes, length) if pool else 0
    return Fit(
        verdict=verdict,
        weights_fit=room.cache_gb > 0,
        remaining_for_kv_gb=round(room.cache_gb, 2),
        recommended_max_model_len=length,
        context_limited=length < demand.max_model_len,
        max_seq_len_fp8_kv=_longest(checkpoint, vram_gb, replace(settings, kv_cache_dtype="fp8"), gfx),
        min_tp_required=_fewest_gpus(checkpoint, vram_gb, settings, gfx),
        vram_gb=round(vram_gb, 2),
        weights_per_gpu_gb=round(room.weights_gb, 2),
        overhead_gb=round(room.overhead_gb, 2),
        native_max_model_len=demand.native_max_model_len,
        max_model_len=demand.max_model_len,
        full_length_requests=requests * settings.dp,
        kv_cache_tokens=tokens,
        warnings=tuple(warnings),
    )


def _budget_warnings(checkpoint: Checkpoint, vram_gb: float, settings: EngineSettings, room: _Room) -> Iterator[str]:
    if settings.drafter == "separate" and not checkpoint.draft:
        yield f"The draft model is not sized; {overhead.figure('separate_drafter'):g} GiB a GPU is kept for it."
    if not settings.has("covered_by_start_ups"):
        yield "This vLLM is older than the start-ups behind the overhead figure; it may need up to 10 GiB more."
    if settings.kv_cache_memory_bytes:
        if room.cache_gb * GIB < settings.kv_cache_memory_bytes:
            yield f"--kv-cache-memory-bytes asks for more than the {max(room.cache_gb, 0):.1f} GiB that are left."
    elif (share := settings.gpu_memory_utilization) and not settings.measures_cache:
        graphs_outside = 0 if settings.has("graphs_in_budget") else overhead.graphs_gb(checkpoint.shape, settings)
        if vram_gb * share > overhead.free_at_start_gb(vram_gb, settings):
            yield f"--gpu-memory-utilization {share} asks for more than is usually free at start; vLLM then refuses."
        elif vram_gb * (1 - share) < graphs_outside:
            yield f"This vLLM captures graphs outside --gpu-memory-utilization {share}, which leaves too little room."
