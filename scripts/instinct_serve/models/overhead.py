"""What vLLM takes beside weights and cache, and how much of a GPU it lets itself use."""

from instinct_serve.files import bundled
from instinct_serve.hardware import GIB
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import Shape, shape_of
from instinct_serve.models.settings import LARGE_GPU_GB, EngineSettings, default_utilization
from instinct_serve.models.weights import adapter_slots_gb

_MEDIA_SECTIONS = ("vision_config", "audio_config", "vision_encoder", "thinker_config")


def figure(name: str) -> float:
    return float(bundled("memory")["overhead_gb"][name]["value"])


def utilization(settings: EngineSettings) -> float:
    return settings.gpu_memory_utilization or default_utilization(settings)


def free_at_start_gb(vram_gb: float, settings: EngineSettings) -> float:
    return vram_gb - figure("in_use_at_start_parallel" if settings.tp * settings.dp > 1 else "in_use_at_start")


def budget_gb(vram_gb: float, settings: EngineSettings) -> float:
    """The memory that weights, overhead and cache share."""
    if settings.kv_cache_memory_bytes:
        return free_at_start_gb(vram_gb, settings)
    asked = vram_gb * utilization(settings)
    if settings.measures_cache:
        return min(asked, free_at_start_gb(vram_gb, settings) - figure("extensible_margin"))
    return asked


def graphs_gb(shape: Shape, settings: EngineSettings) -> float:
    return 0 if settings.enforce_eager else min(figure("graphs_per_layer") * shape.layers, figure("graphs_at_most"))


def overhead_gb(checkpoint: Checkpoint, weights_gb: float, settings: EngineSettings, gfx: str | None) -> float:
    """Each term is the top of the range that real start-ups showed; data/memory.json has the ranges."""
    shape, ranks = checkpoint.shape, settings.tp * settings.dp
    total = figure("base_tp1" if ranks == 1 else "base_tp2" if ranks == 2 else "base_tp4" if ranks <= 4 else "base_tp8")
    if settings.pooling:
        # It has no sampler, and its batch is counted below. What several GPUs add stays.
        total += figure("base_pooling") - figure("base_tp1")
    if settings.has("graphs_in_budget") or settings.kv_cache_memory_bytes:
        total += graphs_gb(shape, settings)
    if any(checkpoint.config.get(name) for name in _MEDIA_SECTIONS):
        total += figure("media_encoder")
    if checkpoint.is_moe:
        total += figure("moe_per_weight_gb") * weights_gb
        if "mxfp4" in (checkpoint.precision, settings.quantization) and gfx != "gfx950":
            total += figure("mxfp4_emulation")
    if settings.drafter == "separate":
        total += graphs_gb(checkpoint.draft.shape, settings) if checkpoint.draft else figure("separate_drafter")
    total += adapter_slots_gb(shape, settings)
    length = length_limit(shape_of(checkpoint.config, settings.hf_overrides), settings)
    if shape.size("index_topk"):
        total += figure("indexer_per_million_tokens") * length / 10**6
    return total + _larger_batch_gb(shape, length, settings)


def length_limit(shape: Shape, settings: EngineSettings) -> int:
    """The length that was asked for, as far as vLLM accepts it."""
    native = shape.native_length(settings.has("yarn_is_scaled_already"))
    asked = settings.max_model_len or native
    return asked if settings.allow_long else min(asked, native)


def _larger_batch_gb(shape: Shape, length: int, settings: EngineSettings) -> float:
    """The base figures cover a chat model's default batch. Each further token needs room in the widest layer."""
    usual = EngineSettings(vllm_version=settings.vllm_version).batch_tokens(LARGE_GPU_GB, length)
    further_tokens = max(0, settings.batch_tokens(LARGE_GPU_GB, length) - usual)
    if settings.pooling:
        # Most ways to pool need a whole input in one batch.
        further_tokens = max(settings.batch_tokens(LARGE_GPU_GB, length), length)
    width = max(shape.width, shape.active_experts * shape.expert_width)
    items = 3 * width / settings.tp + (4 + shape.active_experts) * shape.hidden
    return further_tokens * items * settings.model_item_bytes / GIB
