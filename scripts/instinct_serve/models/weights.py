"""How much of the weights each GPU holds."""

import math
import re

from instinct_serve.hardware import GIB
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import Shape
from instinct_serve.models.settings import EngineSettings

SIXTEEN_BIT = ("bf16", "fp16")
_BITS_WITH_SCALES = {"mxfp4": 4.25, "nvfp4": 4.5, "mxfp8": 8.25}
_MOST_IN_EXPERTS = 0.985


def expert_layers(shape: Shape) -> int:
    if isinstance(letters := shape.values.get("hybrid_override_pattern"), str):
        return letters.count("E")
    if stated := shape.items("layers_block_type").count("moe") or shape.items("mlp_layer_types").count("sparse"):
        return stated
    period = shape.size("interleave_moe_layer_step", "decoder_sparse_step", "expert_layer_period", "moe_layer_freq")
    return max(0, shape.layers - shape.size("first_k_dense_replace", "num_dense_layers")) // (period or 1)


def expert_layer_bytes(checkpoint: Checkpoint) -> float:
    """The routed experts of one layer, from the config: the Hub does not give sizes by tensor."""
    shape = checkpoint.shape
    if not checkpoint.is_moe:
        return 0
    matrices = 2 if shape.model_type == "nemotron_h" else 3
    width = shape.size("moe_latent_size", "routed_expert_hidden_size") or shape.hidden
    digits = re.search(r"\d{1,2}", checkpoint.precision)
    bits = _BITS_WITH_SCALES.get(checkpoint.precision, int(digits[0]) if digits else 4)
    if checkpoint.precision.startswith("int") and checkpoint.quantization.block:
        bits += 16 / checkpoint.quantization.block
    by_config = shape.experts * matrices * width * shape.expert_width * bits / 8
    return min(by_config, checkpoint.weight_bytes * _MOST_IN_EXPERTS / max(1, expert_layers(shape)))


def weights_per_gpu_gb(checkpoint: Checkpoint, settings: EngineSettings) -> float:
    """On the fullest GPU. Data parallelism copies all but the experts, which it spreads."""
    shape = checkpoint.shape
    experts = expert_layer_bytes(checkpoint) * expert_layers(shape)
    held = checkpoint.weight_bytes - experts + experts / settings.dp
    if checkpoint.precision in SIXTEEN_BIT:
        if "fp8" in (settings.quantization or ""):
            held = min(held, held / 2 + shape.embedding_bytes)
        held *= settings.model_item_bytes / 2
    elif checkpoint.precision == "fp32" and settings.pooling and settings.model_item_bytes == 2:
        # vLLM narrows them. Some configs say float32 of files that are in 16 bits, hence the floor.
        floor = shape.embedding_bytes + 2 * shape.layers * shape.hidden * (4 * shape.hidden + 3 * shape.width)
        held = max(held / 2, min(held, floor))
    if settings.pp > 1:
        held = min(held, held * math.ceil(shape.layers / settings.pp) / max(1, shape.layers) + shape.embedding_bytes)
    return max(0, held / settings.tp / GIB - settings.cpu_offload_gb) + _draft_gb(checkpoint, settings)


def _draft_gb(checkpoint: Checkpoint, settings: EngineSettings) -> float:
    if not checkpoint.draft:
        return 0
    tp = Shape(settings.speculative_config).size("draft_tensor_parallel_size") or settings.tp
    return checkpoint.draft.weight_bytes / tp / GIB


def adapter_slots_gb(shape: Shape, settings: EngineSettings) -> float:
    """vLLM sets aside two matrices of the largest rank for each slot and linear layer, whatever an adapter holds.

    Of each pair only one is split over the GPUs, so both are counted whole.
    """
    attention = 4 * shape.hidden + 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    sparse = expert_layers(shape) if shape.experts > 1 else 0
    rows = shape.layers * (attention + 3 * (shape.hidden + shape.width))
    rows += sparse * shape.experts * 3 * (shape.hidden + shape.expert_width)
    rows += 2 * (shape.size("vocab_size") + shape.hidden)
    return settings.lora_slots * settings.lora_rank * rows * settings.model_item_bytes / settings.pp / GIB
