"""Read from a config which layers keep what."""

import re
from collections import Counter
from dataclasses import dataclass

from instinct_serve.files import bundled
from instinct_serve.models.config import Shape, section
from instinct_serve.models.layers import (
    Attention,
    GatedDeltaNet,
    KimiDeltaAttention,
    LatentAttention,
    Layer,
    Mamba,
    Recurrent,
    ShortConvolution,
)
from instinct_serve.models.settings import EngineSettings

_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
# Keys that betray a cache of some other kind in a model type that data/memory.json does not list.
_SIGNS = re.compile(r"mamba|ssm|linear_|conv|recurrent|hybrid|compress_r|index|sparse_att|swa_|cross_att|layer_group")
_UNKNOWN_WINDOW = 1024
_UNKNOWN_MARGIN = 1.25


@dataclass(frozen=True)
class Layout:
    layers: tuple[tuple[int, Layer], ...]  # with its depth, which places it in a pipeline stage
    depth: int
    margin: float | None = None  # set for a ceiling: the layers are then summed, not paged
    warning: str | None = None

    def describe(self) -> str:
        if not self.layers:
            return "none (an encoder)"
        if self.margin:
            return "unknown (upper figure)"
        return ", ".join(f"{count} {name}" for name, count in Counter(layer.name for _, layer in self.layers).items())


class _NotUnderstood(Exception):
    """Carries the reason."""


def layout_of(shape: Shape, settings: EngineSettings, draft: Shape | None = None) -> Layout:
    if settings.pooling and shape.is_encoder:
        return Layout((), shape.layers)
    is_listed = shape.model_type in bundled("memory")["known_model_types"]
    try:
        if not is_listed and (signs := [key for key, value in shape.values.items() if value and _is_sign(key)]):
            raise _NotUnderstood(f"its config has {signs[0][:40]}")
        layers = [
            (depth, layer) for depth, kind in enumerate(_kinds(shape)) for layer in _layers_at(shape, depth, kind)
        ]
        if not layers:
            raise _NotUnderstood("no layer seems to keep a cache")
    except _NotUnderstood as reason:
        warning = (
            f"The cache layout of model type {shape.model_type[:40]!r} is unknown ({reason}). "
            "The cache figures are an upper estimate: vLLM will probably hold more tokens."
        )
        return Layout(_ceiling(shape, settings), shape.layers, _UNKNOWN_MARGIN, warning)
    layers += [(shape.layers - 1, layer) for layer in _draft_layers(shape, settings, draft)]
    doubt = (
        f"Model type {shape.model_type[:40]!r} is unknown. Its config shows only ordinary attention, "
        "so the cache is sized as that; compare it with the figure that vLLM logs."
    )
    return Layout(tuple(layers), shape.layers, warning=None if is_listed else doubt)


def _is_sign(key: str) -> bool:
    return bool(_SIGNS.search(key)) and not key.endswith(("token_index", "ignore_index"))


def _kinds(shape: Shape) -> list[str]:
    """One name for each layer. Every family states the pattern in its own way."""
    stated = [str(kind) for kind in shape.items("layer_types", "layers_block_type")]
    if isinstance(letters := shape.values.get("hybrid_override_pattern"), str) and not stated:
        stated = [_NEMOTRON_LETTERS.get(letter, letter) for letter in letters]
    depths = range(shape.layers)
    if stated:
        kinds = [stated[depth % len(stated)] for depth in depths]
    elif delta_layers := Shape(section(shape.values, "linear_attn_config")).items("kda_layers"):
        kinds = ["linear_attention" if depth + 1 in delta_layers else "attention" for depth in depths]
    elif period := shape.size("attn_layer_period"):
        kinds = ["attention" if depth % period == shape.size("attn_layer_offset") else "mamba" for depth in depths]
    elif shape.size("linear_num_value_heads"):
        kinds = _all_but_each(shape.size("full_attention_interval") or 4, "linear_attention", shape)
    elif shape.size("attention_chunk_size"):
        rotary = shape.items("no_rope_layers")[: shape.layers]
        kinds = ["chunked_attention" if uses_rope else "attention" for uses_rope in rotary]
        kinds = kinds or _all_but_each(shape.size("no_rope_layer_interval") or 4, "chunked_attention", shape)
    elif period := shape.size("sliding_window_pattern", "_sliding_window_pattern"):
        kinds = _all_but_each(period, "sliding_attention", shape)
    elif shape.size("conv_L_cache"):
        kinds = ["attention" if depth in shape.items("full_attn_idxs") else "conv" for depth in depths]
    else:
        kinds = [bundled("memory")["layer_kind_by_model_type"].get(shape.model_type, "attention")] * shape.layers
    # The last layers of some Gemma models read the cache of earlier ones.
    return kinds[: max(1, shape.layers - shape.size("num_kv_shared_layers"))]


def _all_but_each(period: int, kind: str, shape: Shape) -> list[str]:
    return [kind if (depth + 1) % period else "attention" for depth in range(shape.layers)]


def _layers_at(shape: Shape, depth: int, kind: str) -> list[Layer]:
    if kind in ("mlp", "moe"):
        return []
    if kind in ("attention", "full_attention", "deepseek_sparse_attention"):
        return _full_attention(shape, depth)
    if kind in ("sliding_attention", "chunked_attention") and not shape.size("kv_lora_rank"):
        has_window = kind == "sliding_attention" and shape.values.get("use_sliding_window") is not False
        window = shape.size("sliding_window") if has_window else 0
        chunk = shape.size("attention_chunk_size") if kind == "chunked_attention" else 0
        return [Attention(_needed(shape.kv_heads), shape.head_dim, window, chunk)]
    if kind in ("mamba", "linear_attention", "conv"):
        return [_recurrent(shape)]
    if kind == "attention_and_mamba":
        return [*_full_attention(shape, depth), _recurrent(shape)]
    raise _NotUnderstood(f"it has {kind[:40]!r} layers")


def _needed(size: int) -> int:
    if not size:
        raise _NotUnderstood("its config lacks a size")
    return size


def _full_attention(shape: Shape, depth: int) -> list[Layer]:
    if shape.size("kv_lora_rank"):
        if not _has_latent_cache(shape):
            raise _NotUnderstood("vLLM may expand its latent attention")
        return [LatentAttention(_latent_size(shape), shape.size("index_head_dim") if _has_indexer(shape, depth) else 0)]
    if blocks := shape.items("block_configs"):
        block = blocks[depth % len(blocks)]
        attention = block.get("attention") if isinstance(block, dict) else None
        if not isinstance(attention, dict):
            raise _NotUnderstood("its block_configs describe no attention")
        if attention.get("no_op") or attention.get("replace_with_linear"):
            return []
        return [Attention(_needed(shape.heads // _needed(Shape(attention).size("n_heads_in_group"))), shape.head_dim)]
    global_heads = shape.size("num_global_key_value_heads") if shape.values.get("attention_k_eq_v") else 0
    return [Attention(_needed(global_heads or shape.kv_heads), shape.size("global_head_dim") or shape.head_dim)]


def _has_latent_cache(shape: Shape) -> bool:
    return shape.model_type in bundled("memory")["latent_model_types"]


def _latent_size(shape: Shape) -> int:
    return shape.size("kv_lora_rank") + shape.size("qk_rope_head_dim")


def _has_indexer(shape: Shape, depth: int) -> bool:
    if depth >= shape.layers:
        return True
    pattern = shape.items("indexer_types") or shape.values.get("index_topk_pattern")
    if isinstance(pattern, list | str) and depth < len(pattern):
        return pattern[depth] not in ("shared", "S")
    offset = shape.size("index_skip_topk_offset") if "index_skip_topk_offset" in shape.values else 2
    return max(depth - offset + 1, 0) % (shape.size("index_topk_freq") or 1) == 0


def _recurrent(shape: Shape) -> Recurrent:
    dtype = str(shape.values.get("mamba_ssm_cache_dtype") or shape.values.get("mamba_ssm_dtype"))
    if shape.size("linear_num_value_heads"):
        names = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
        sizes = (_needed(shape.size(f"linear_{name}")) for name in names)
        return GatedDeltaNet(_needed(shape.size("linear_conv_kernel_dim")), dtype, *sizes)
    if (delta := Shape(section(shape.values, "linear_attn_config"))).values:
        heads, head_dim = _needed(delta.size("num_heads")), _needed(delta.size("head_dim"))
        return KimiDeltaAttention(_needed(delta.size("short_conv_kernel_size")), "float32", heads, head_dim)
    if kernel := shape.size("conv_L_cache"):
        return ShortConvolution(kernel, dtype, shape.size("conv_dim") or shape.hidden)
    inner_size = shape.size("mamba_d_ssm") or shape.size("mamba_num_heads") * shape.size("mamba_head_dim")
    return Mamba(
        _needed(shape.size("mamba_d_conv", "conv_kernel")),
        dtype,
        _needed(inner_size or shape.size("mamba_expand", "expand") * shape.hidden),
        _needed(shape.size("mamba_d_state", "ssm_state_size", "state_size")),
        shape.size("mamba_n_groups", "n_groups"),
    )


def _draft_layers(shape: Shape, settings: EngineSettings, draft: Shape | None) -> list[Layer]:
    """Where a separate drafter's config was not read: most have one layer like the target's."""
    if draft and draft.heads:
        is_latent = draft.size("kv_lora_rank") and _has_latent_cache(draft)
        return [
            LatentAttention(_latent_size(draft)) if is_latent else Attention(draft.kv_heads, draft.head_dim)
        ] * draft.layers
    if not settings.drafter or not shape.heads:
        return []
    count = (shape.draft_layers if settings.drafter == "own" else 0) or 1
    if _has_latent_cache(shape) and shape.size("kv_lora_rank"):
        return _full_attention(shape, shape.layers) * count
    return [Attention(shape.kv_heads, shape.head_dim)] * count


def _ceiling(shape: Shape, settings: EngineSettings) -> tuple[tuple[int, Layer], ...]:
    """Every layer keeps every token at the widest size in the config, and a state for the tokens in flight."""
    if ratios := shape.items("compress_ratios"):
        return _compressed_ceiling(shape, ratios, settings)

    def widest(pattern: str) -> int:
        return max((shape.size(key) for key in shape.values if re.search(pattern, key)), default=0)

    kv_heads = max(shape.kv_heads, widest("key_value_heads|kv_heads"), 1)
    head_dim = max(shape.head_dim, widest("head_dim"), shape.size("qk_nope_head_dim") + shape.size("qk_rope_head_dim"))
    tokens: Layer = Attention(kv_heads, head_dim)
    if shape.size("kv_lora_rank") and _has_latent_cache(shape):
        tokens = LatentAttention(_latent_size(shape), shape.size("index_head_dim"))
    # Two hidden vectors in 16 bits, whatever the cache's format, divided over the GPUs.
    recent = Attention(1, max(1, 2 * shape.hidden // (settings.tp * settings.cache_item_bytes)), _UNKNOWN_WINDOW)
    return tuple((depth, layer) for depth in range(shape.layers) for layer in (tokens, recent))


def _compressed_ceiling(shape: Shape, ratios: list[object], settings: EngineSettings) -> tuple[tuple[int, Layer], ...]:
    """DeepSeek-V4 keeps one entry for every few tokens, and a window and FP32 compressor states beside them."""
    layers: list[tuple[int, Layer]] = []
    entry = shape.head_dim + shape.size("qk_rope_head_dim") + 8
    for depth in range(shape.layers):
        ratio = Shape({"ratio": ratios[depth % len(ratios)]}).size("ratio")
        index_dim = shape.size("index_head_dim") if ratio <= 4 else 0
        # Keys and scores, of two overlapping spans where the ratio is small.
        state_bytes = 2 * (2 if ratio <= 4 else 1) * (shape.head_dim + index_dim) * 4 if ratio > 1 else 0
        recent = entry + state_bytes // settings.cache_item_bytes
        layers.append((depth, Attention(1, recent // 2 + 1, window=max(shape.size("sliding_window"), ratio, 1))))
        if ratio:
            layers.append((depth, LatentAttention((entry + index_dim) // ratio + 1)))
    return tuple(layers)
