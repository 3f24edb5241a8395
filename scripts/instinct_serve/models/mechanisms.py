"""The parts of a model that decide which of vLLM's kernels it needs, read from its config."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instinct_serve.files import bundled
from instinct_serve.models.cache_layout import layout_of
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import Shape, section, shape_of
from instinct_serve.models.layers import Attention, Recurrent
from instinct_serve.models.settings import EngineSettings
from instinct_serve.models.weights import SIXTEEN_BIT

_LEFT_OUT = ("ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert")


@dataclass(frozen=True)
class Mechanisms:
    """None is what the config does not tell. Sizes are those of one GPU's share."""

    architecture: str  # the config's class names and model types, with spaces between
    attention: str  # ordinary, mla, sparse_mla, compressed, block_sparse or other
    pooled_indexer: bool
    rope_head_size: int
    head_size: int | None  # the largest
    heads_per_gpu: int | None
    kv_heads_per_gpu: int | None
    sliding_window: bool
    sinks: bool
    hybrid: bool  # has layers with a recurrent state
    hidden_size: int
    experts: int
    experts_per_gpu: int
    expert_width: int | None
    activation: str
    dtype: str
    precision: str | None
    quantizer: str
    scales: str  # of quantized weights: block, channel or tensor
    cache_scales: bool  # the checkpoint brings its own for an FP8 cache
    shared_experts: bool
    unquantized_shared_experts: bool


def mechanisms_of(checkpoint: Checkpoint, engine: EngineSettings) -> Mechanisms:
    config, shape = checkpoint.config, shape_of(checkpoint.config, engine.hf_overrides)
    names = " ".join([*checkpoint.architectures, str(config.get("model_type", "")), shape.model_type])
    stated = section(config, "quantization_config") or section(shape.values, "quantization_config")
    has_window, is_hybrid = _window_and_state(shape, engine)
    # vLLM cuts the experts over the data-parallel replicas too.
    ranks = engine.tp * engine.dp
    width = shape.expert_width // (1 if engine.expert_parallel else ranks)
    dtype = engine.dtype if engine.dtype != "auto" else _stated_dtype(config, shape)
    return Mechanisms(
        architecture=names,
        attention=_attention(shape, names),
        pooled_indexer=shape.size("index_kpool") > 1,
        rope_head_size=shape.size("qk_rope_head_dim"),
        head_size=_head_size(shape),
        heads_per_gpu=shape.heads // engine.tp or None,
        kv_heads_per_gpu=max(1, shape.kv_heads // engine.tp) if shape.kv_heads else None,
        sliding_window=has_window,
        sinks=_is_named("sinks", names) or any("sink" in key and on is True for key, on in shape.values.items()),
        hybrid=is_hybrid,
        hidden_size=shape.hidden,
        experts=shape.experts if shape.experts > 1 else 0,
        experts_per_gpu=shape.experts // (ranks if engine.expert_parallel else 1),
        expert_width=width if shape.experts > 1 and width else None,
        activation=_activation(shape),
        dtype="float16" if dtype == "half" else dtype,
        precision=_precision(checkpoint, engine),
        quantizer=checkpoint.quantization.method,
        scales=_scales(checkpoint, stated),
        cache_scales=checkpoint.quantization.has_fp8_cache,
        shared_experts=bool(shape.size("n_shared_experts", "num_shared_experts", "shared_expert_intermediate_size")),
        unquantized_shared_experts=any(
            re.search(r"shared_experts?(?!s?_gate)", str(name)) for name in Shape(stated).items(*_LEFT_OUT)
        ),
    )


def _is_named(trait: str, names: str) -> bool:
    """For what vLLM's code for an architecture does, and its config may leave unsaid."""
    return re.search(bundled("known_faults")["architectures_with"][trait], names) is not None


def _attention(shape: Shape, names: str) -> str:
    if shape.items("compress_ratios") or _is_named("compressed", names):
        return "compressed"
    if _is_named("block_sparse", names):
        return "block_sparse"
    if shape.size("kv_lora_rank"):
        is_latent = shape.model_type in bundled("memory")["latent_model_types"]
        return "sparse_mla" if shape.size("index_topk") else "mla" if is_latent else "other"
    is_sparse = any(value and re.match("index(er)?_|sparse_att", key) for key, value in shape.values.items())
    return "ordinary" if shape.heads and not is_sparse else "other"


def _head_size(shape: Shape) -> int | None:
    # An architecture that we do not know may state its head size under a name of its own.
    if shape.size("head_dim") or shape.model_type in bundled("memory")["known_model_types"]:
        return max(shape.head_dim, shape.size("global_head_dim"))
    return None


def _window_and_state(shape: Shape, engine: EngineSettings) -> tuple[bool, bool]:
    layout = layout_of(shape, engine)
    if layout.margin:  # its layers are a ceiling, and not the model's own
        has_window = bool(shape.size("sliding_window")) and shape.values.get("use_sliding_window") is not False
        return has_window, any(value and re.match("linear_|mamba_|ssm_", key) for key, value in shape.values.items())
    layers = [layer for _, layer in layout.layers]
    has_window = any(isinstance(layer, Attention) and layer.window for layer in layers)
    return has_window, any(isinstance(layer, Recurrent) for layer in layers)


def _activation(shape: Shape) -> str:
    if any(shape.items("swiglu_limits")):
        return "swiglustep"
    return str(next(filter(None, map(shape.values.get, ("mlp_hidden_act", "hidden_activation", "hidden_act"))), ""))


def _stated_dtype(config: Mapping[str, Any], shape: Shape) -> str:
    stated = (part.get(key) for part in (config, shape.values) for key in ("dtype", "torch_dtype"))
    return str(next(filter(None, stated), ""))


def _precision(checkpoint: Checkpoint, engine: EngineSettings) -> str | None:
    if checkpoint.precision not in SIXTEEN_BIT:
        return checkpoint.precision
    if engine.quantization:  # done while the weights load
        return "fp8" if engine.quantization.startswith("fp8") else None
    return checkpoint.precision


def _scales(checkpoint: Checkpoint, stated: Mapping[str, Any]) -> str:
    if checkpoint.quantization.block:
        return "block"
    text = json.dumps(stated).lower()
    return "block" if re.search(r'block"|_pb_', text) else "channel" if re.search(r'channel["_]', text) else "tensor"
