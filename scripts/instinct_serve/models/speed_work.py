"""What one GPU must read and compute to serve a model, and how long that takes at the GPU's peak rates."""

import re
from collections import Counter
from dataclasses import dataclass

from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.models.bandwidth import weights_read
from instinct_serve.models.cache_layout import Layout, layout_of
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import MAX_LAYERS, Shape, section, shape_of
from instinct_serve.models.layers import Attention, LatentAttention, Layer, Recurrent
from instinct_serve.models.settings import EngineSettings
from instinct_serve.models.weights import SIXTEEN_BIT, expert_layers
from instinct_serve.versions import parse_version

# The tokens that sparse attention picks, where the config does not say.
_PICKED_TOKENS = 2048


@dataclass(frozen=True)
class Work:
    """Times are in ms at the peak rates, for one GPU of one replica."""

    engine: EngineSettings
    shape: Shape
    layout: Layout
    layers: tuple[tuple[Layer, int], ...]  # each kind that a step reads, and how many there are
    bytes_per_ms: float
    flops_per_ms: float  # in 16 bits
    shared_read_ms: float
    expert_read_ms: float  # of all its routed experts
    shared_math_ms: float  # for each token
    expert_math_ms: float
    expert_layers: int
    quantizes_activations: bool
    slow_kernel: str | None  # a name under `constants` in data/speed.json
    doubts: tuple[str, ...]  # names under `doubts` there

    @property
    def is_sparse(self) -> bool:
        return _is_sparse(self.shape)

    def cache_read_ms(self, context: float) -> float:
        """For one request's next token."""
        return sum(count * self._read(layer, context) for layer, count in self.layers) / self.bytes_per_ms

    def attention_math_ms(self, context: float) -> float:
        """For one token of a prompt, with `context` tokens before it."""
        attending = ((one, count) for one, count in self.layers if not isinstance(one, Recurrent))
        seen = sum(count * min(self._span(layer, context), self._picked(context)) for layer, count in attending)
        return 4 * self.shape.heads * self.shape.head_dim * seen / self.engine.tp / self.flops_per_ms

    def _read(self, layer: Layer, context: float) -> float:
        if isinstance(layer, Recurrent):
            return 2 * layer.state_bytes(self.engine)  # it is written back too
        if isinstance(layer, LatentAttention):
            return layer.latent_size * self.engine.cache_item_bytes * self._picked(context) + layer.index_dim * context
        return layer.token_bytes(self.engine) * self._span(layer, context)

    def _picked(self, context: float) -> float:
        return min(context, self.shape.size("index_topk") or _PICKED_TOKENS) if self.is_sparse else context

    @staticmethod
    def _span(layer: Layer, context: float) -> float:
        return min(context, layer.window or layer.chunk or context) if isinstance(layer, Attention) else context


def work_of(checkpoint: Checkpoint, hardware: Hardware, engine: EngineSettings) -> Work | None:
    """None where the GPU's rates or the model's active weights are unknown, and for pipeline stages."""
    shape, read = shape_of(checkpoint.config, engine.hf_overrides), weights_read(checkpoint)
    card, peak = bundled("gpus")["products"].get(hardware.product), bundled("speed")["tflops"].get(hardware.product)
    is_sized = 0 < shape.layers <= MAX_LAYERS and shape.hidden and (checkpoint.is_moe or checkpoint.is_dense)
    if not (read and is_sized and peak and card and card["bandwidth_gb_s"]) or engine.pp > 1:
        return None
    share = min(1, hardware.vram_gb / card["vram_gb"])  # of a partition
    bytes_per_ms, flops_per_ms = card["bandwidth_gb_s"] * 1e6 * share, peak * 1e9 * share
    (shared, experts), precision = read, checkpoint.precision
    if precision in SIXTEEN_BIT and "fp8" in (engine.quantization or ""):
        shared, experts, precision = shared / 2, experts / 2, "fp8"
    is_native = precision in bundled("speed")["twice_the_rate"].get(hardware.gfx, ())
    narrow_rate, item = flops_per_ms * (2 if is_native else 1), item_bytes(precision)
    if checkpoint.is_moe:
        # Where the experts have 4 bits, publishers keep the rest in 16, or in 8 if the method is FP8.
        shared_item = 1 if item == 1 or checkpoint.quantization.method == "fp8" else max(2, item)
        shared_math = 2 * shared / shared_item / flops_per_ms
    else:
        shared_math = 2 * shared / item / narrow_rate
    active = experts * shape.active_experts / max(1, shape.experts)
    layout, slow_kernel = layout_of(shape, engine), _slow_kernel(checkpoint, shape, hardware)
    doubts = {
        slow_kernel or "": slow_kernel,
        "sparse_attention": _is_sparse(shape) and not slow_kernel,
        "other_layers": (layout.margin and not _is_sparse(shape)) or _has_states(layout),
        "other_precision": precision not in bundled("speed")["measured"]["precisions"] and not slow_kernel,
        "other_gpu": hardware.product not in bundled("speed")["measured"]["products"] or share < 0.95,
        "old_vllm": _is_old(engine),
        "experts_over_replicas": checkpoint.is_moe and engine.dp > 1,
    }
    return Work(
        engine=engine,
        shape=shape,
        layout=layout,
        layers=_layers_read(layout),
        bytes_per_ms=bytes_per_ms,
        flops_per_ms=flops_per_ms,
        shared_read_ms=shared / engine.tp / bytes_per_ms,
        # vLLM cuts the experts over the data-parallel replicas too.
        expert_read_ms=experts / engine.tp / engine.dp / bytes_per_ms,
        shared_math_ms=shared_math / engine.tp,
        expert_math_ms=2 * active / item / narrow_rate / engine.tp,
        expert_layers=expert_layers(shape) if checkpoint.is_moe else 0,
        quantizes_activations=is_native and not checkpoint.is_moe,
        slow_kernel=slow_kernel,
        doubts=tuple(name for name, holds in doubts.items() if holds),
    )


def _layers_read(layout: Layout) -> tuple[tuple[Layer, int], ...]:
    """The windows in an upper estimate of the cache are room that is kept, and no attention."""
    counts = Counter(layer for _, layer in layout.layers)
    return tuple(pair for pair in counts.items() if not (layout.margin and getattr(pair[0], "window", 0)))


def item_bytes(precision: str) -> float:
    digits = re.search(r"[1-9]\d?", precision)
    bits = int(digits[0]) if digits else 4
    return (bits + 0.25 if bits < 8 else bits) / 8  # with the scales


def _is_sparse(shape: Shape) -> bool:
    return bool(shape.size("index_topk") or section(shape.values, "sparse_attention_config"))


def _has_states(layout: Layout) -> bool:
    return any(isinstance(layer, Recurrent) for _, layer in layout.layers)


def _is_old(engine: EngineSettings) -> bool:
    oldest = parse_version(bundled("speed")["measured"]["vllm_since"])
    return bool(engine.vllm_version and oldest and engine.vllm_version < oldest)


def _slow_kernel(checkpoint: Checkpoint, shape: Shape, hardware: Hardware) -> str | None:
    if checkpoint.precision == "int4" and not checkpoint.is_moe:
        return "dense_int4"
    if checkpoint.precision == "int4" and hardware.gfx != "gfx950":
        return "int4_experts"
    return "compressed_attention" if shape.items("compress_ratios") else None
