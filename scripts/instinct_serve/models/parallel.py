"""The ways to split a model that vLLM refuses."""

from collections.abc import Iterator

from instinct_serve.models.cache_layout import layout_of
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import Shape, section
from instinct_serve.models.layers import Attention, Mamba
from instinct_serve.models.settings import EngineSettings
from instinct_serve.versions import Version

_VOCABULARY_STEP = 64
# The smallest block to which vLLM can subdivide the scales of experts.
_FINEST_BLOCK = 32


def tp_problem(
    checkpoint: Checkpoint, tp: int, expert_parallel: bool = False, vllm_version: Version | None = None, dp: int = 1
) -> str | None:
    """Why vLLM would refuse this tensor-parallel size, as a sentence. An unknown version gets the strict rules."""
    if expert_parallel and checkpoint.is_dense:
        return "Expert parallelism needs a model with experts."
    subdivides = vllm_version is not None and EngineSettings(vllm_version=vllm_version).has("finer_fp8_blocks")
    problem = _layer_problem(checkpoint.shape, tp) if tp > 1 else None
    return problem or (None if expert_parallel else _width_problem(checkpoint, tp, dp, subdivides))


def split_problem(checkpoint: Checkpoint, settings: EngineSettings) -> str | None:
    problem = tp_problem(checkpoint, settings.tp, settings.expert_parallel, settings.vllm_version, settings.dp)
    return problem or pp_problem(checkpoint, settings.pp)


def _layer_problem(shape: Shape, tp: int) -> str | None:
    for what, count in _divided(shape):
        if count % tp:
            return f"TP {tp} does not divide the model's {count} {what}."
    layout = layout_of(shape, EngineSettings())
    for layer in () if layout.margin else dict.fromkeys(layer for _, layer in layout.layers):
        if isinstance(layer, Attention) and layer.kv_heads % tp and tp % layer.kv_heads:
            return f"TP {tp} is neither a divisor nor a multiple of the model's {layer.kv_heads} KV heads."
        if isinstance(layer, Mamba) and layer.groups > 1 and layer.groups % tp:
            return f"TP {tp} does not divide the model's {layer.groups} Mamba groups."
    return None


def _divided(shape: Shape) -> Iterator[tuple[str, int]]:
    yield "attention heads", shape.heads
    yield "linear-attention key heads", shape.size("linear_num_key_heads")
    yield "linear-attention heads", Shape(section(shape.values, "linear_attn_config")).size("num_heads")
    yield "Mamba heads", shape.size("mamba_num_heads", "mamba_n_heads")
    yield "feed-forward units", shape.size("intermediate_size") if shape.experts <= 1 else 0
    yield "rows of padded vocabulary", -(-shape.size("vocab_size") // _VOCABULARY_STEP) * _VOCABULARY_STEP


def _width_problem(checkpoint: Checkpoint, tp: int, dp: int, subdivides: bool) -> str | None:
    shape, quantization = checkpoint.shape, checkpoint.quantization
    block, width, parts, split, remedy = quantization.block, shape.size("intermediate_size"), tp, f"TP {tp}", ""
    if checkpoint.is_moe:
        # Without expert parallelism vLLM cuts every expert over all ranks, those of the other replicas too.
        width, parts, split = shape.expert_width, tp * dp, split + f" x DP {dp}" * (dp > 1)
        remedy = " Use --enable-expert-parallel, which keeps each expert whole."
        if width % parts:
            return f"{split} does not divide the experts' width of {width}.{remedy}"
        if block and (quantization.precision != "fp8" or (subdivides and quantization.method == "fp8")):
            block = min(block, _FINEST_BLOCK)
    if not block or quantization.precision not in ("fp8", "int4", "int8"):
        return None
    if width % block or width % (parts * block) == 0:
        return None
    return f"{split} cuts a layer of width {width} across its quantization blocks of {block}.{remedy}"


def pp_problem(checkpoint: Checkpoint, pp: int) -> str | None:
    shape = checkpoint.shape
    if pp > 1 and pp > shape.layers:
        return f"PP {pp} is more than the model's {shape.layers} layers."
    if pp > 1 and shape.size("num_kv_shared_layers"):
        return "The model's last layers read the cache of earlier ones, so it cannot be cut into pipeline stages."
    return None
