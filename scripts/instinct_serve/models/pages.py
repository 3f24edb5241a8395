"""How vLLM cuts its cache into blocks, and how many of them one request holds."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from instinct_serve.models.cache_layout import Layout
from instinct_serve.models.layers import Attention, LatentAttention, Layer, Mamba, Recurrent
from instinct_serve.models.settings import EngineSettings

_LATENT_ALIGNMENT = 128
_CEILING_BLOCK_BYTES = 2**16


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class Group:
    """Layers that share a block table. `pages` holds each one's pipeline stage and its bytes in a block."""

    layer: Layer
    block_tokens: int
    pages: tuple[tuple[int, int], ...]

    @property
    def fullest_stage(self) -> int:
        held: dict[int, int] = defaultdict(int)
        for stage, page in self.pages:
            held[stage] += page
        return max(held.values())


@dataclass(frozen=True)
class Pool:
    """One GPU's cache: equal blocks, on which all groups draw."""

    groups: tuple[Group, ...]
    block_bytes: int
    settings: EngineSettings
    vram_gb: float
    margin: float | None = None

    def request_blocks(self, length: int) -> int:
        if not self.margin:
            return sum(self._blocks(group, length) for group in self.groups)
        held = sum(self._blocks(group, length) * group.fullest_stage for group in self.groups)
        return math.ceil(held * self.margin / self.block_bytes)

    def request_bytes(self, length: int) -> int:
        return self.request_blocks(length) * self.block_bytes

    def requests(self, cache_bytes: int, length: int) -> int:
        """vLLM keeps one block back, as the stand-in for those that a window has dropped."""
        return max(0, cache_bytes // self.block_bytes - 1) // self.request_blocks(length)

    def longest(self, cache_bytes: int, limit: int) -> int:
        low, high = 0, limit
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.requests(cache_bytes, middle) else (low, middle - 1)
        return low

    def logged_tokens(self, cache_bytes: int, length: int) -> int:
        """The figure in "GPU KV cache size", whose meaning changed between versions."""
        blocks = max(0, cache_bytes) // self.block_bytes
        if self.margin or self.settings.has("tokens_from_concurrency"):
            return blocks * length // self.request_blocks(length)
        return blocks // len(self.groups) * min(group.block_tokens for group in self.groups) * self.settings.dcp

    def _blocks(self, group: Group, length: int) -> int:
        layer, in_flight = group.layer, self.settings.tokens_in_flight(self.vram_gb, length)
        if isinstance(layer, Recurrent):
            return _state_blocks(layer, ceil_div(length, group.block_tokens), self.settings)
        if isinstance(layer, Attention) and layer.window:
            # A window seldom starts at a block's first token.
            return ceil_div(min(layer.window - 1 + in_flight, length), group.block_tokens) + 1
        if isinstance(layer, Attention) and layer.chunk:
            return ceil_div(min(layer.chunk + in_flight, length), group.block_tokens)
        return ceil_div(length, group.block_tokens * self.settings.dcp)


def _state_blocks(layer: Recurrent, blocks_of_tokens: int, settings: EngineSettings) -> int:
    caches_prefixes = settings.prefix_caching
    if not (settings.has("hybrid_prefix_caching") if caches_prefixes is None else caches_prefixes):
        return 1 + settings.speculative_tokens
    keeps_all_by_default = isinstance(layer, Mamba) and not settings.has("aligned_mamba_states")
    if settings.mamba_cache_mode == "all" or (keeps_all_by_default and settings.mamba_cache_mode != "align"):
        return blocks_of_tokens + settings.speculative_tokens
    return 2 + settings.speculative_tokens + settings.has(layer.snapshots)


def pool_for(layout: Layout, settings: EngineSettings, vram_gb: float) -> Pool:
    layers = _as_managed(layout, settings)
    block_tokens = _block_tokens([layer for _, layer in layers], settings)
    kinds: dict[object, list[tuple[int, Layer]]] = defaultdict(list)
    for depth, layer in layers:
        kinds[_kind(layer)].append((_stage(depth, layout.depth, settings.pp), layer))
    if len(kinds) == 1 or layout.margin:
        groups = [_one_group(members, block_tokens, settings) for members in kinds.values()]
    else:
        groups = _equal_groups([member for members in kinds.values() for member in members], block_tokens, settings)
    block_bytes = _CEILING_BLOCK_BYTES if layout.margin else max(group.fullest_stage for group in groups)
    return Pool(tuple(groups), block_bytes, settings, vram_gb, layout.margin)


def _as_managed(layout: Layout, settings: EngineSettings) -> list[tuple[int, Layer]]:
    """Without the hybrid manager, local layers beside full ones keep every token too."""
    is_chunked = any(isinstance(layer, Attention) and layer.chunk for _, layer in layout.layers)
    is_managed = settings.hybrid_manager and (not is_chunked or settings.has("chunked_groups"))
    if is_managed or layout.margin or len({_kind(layer) for _, layer in layout.layers}) == 1:
        return list(layout.layers)
    return [
        (depth, replace(layer, window=0, chunk=0) if isinstance(layer, Attention) else layer)
        for depth, layer in layout.layers
    ]


def _kind(layer: Layer) -> object:
    if isinstance(layer, Recurrent):
        return layer
    return (layer.window, layer.chunk) if isinstance(layer, Attention) else (0, 0)


def _stage(depth: int, layers: int, stages: int) -> int:
    """Left-over layers go to the stages just before the last, which also holds the output head."""
    share, left_over = divmod(layers, stages)
    for stage in range(min(stages, layers + 1)):
        depth -= share + (stages - 1 - left_over <= stage < stages - 1)
        if depth < 0:
            return stage
    return stages - 1


def _block_tokens(layers: list[Layer], settings: EngineSettings) -> int:
    """In a hybrid model the block grows until a page of attention can hold one state."""
    block_tokens = settings.block_size or (64 if settings.has("blocks_of_64") else 16)
    states = [layer.state_bytes(settings) for layer in layers if isinstance(layer, Recurrent)]
    tokens = [layer.token_bytes(settings) for layer in layers if not isinstance(layer, Recurrent)]
    if not (states and tokens):
        return block_tokens
    has_latent = any(isinstance(layer, LatentAttention) for layer in layers)
    step = max(block_tokens, _LATENT_ALIGNMENT if has_latent else 16)
    return step * ceil_div(max(states), step * max(tokens))


def _page(layer: Layer, block_tokens: int, settings: EngineSettings) -> int:
    return layer.state_bytes(settings) if isinstance(layer, Recurrent) else block_tokens * layer.token_bytes(settings)


def _one_group(members: list[tuple[int, Layer]], block_tokens: int, settings: EngineSettings) -> Group:
    pages = tuple((stage, _page(layer, block_tokens, settings)) for stage, layer in members)
    return Group(members[0][1], block_tokens, pages)


def _equal_groups(layers: list[tuple[int, Layer]], block_tokens: int, settings: EngineSettings) -> list[Group]:
    """Make all pages as large as the largest, then deal each kind of layer into groups of one size."""
    page = max(_page(layer, block_tokens, settings) for _, layer in layers)
    kinds: dict[tuple[object, int], list[tuple[int, Layer]]] = defaultdict(list)
    for stage, layer in layers:
        times, rest = divmod(page, _page(layer, block_tokens, settings))
        is_padded = rest or isinstance(layer, Recurrent)
        kinds[_kind(layer), block_tokens * (1 if is_padded else times)].append((stage, layer))
    fewest, most = min(map(len, kinds.values())), max(map(len, kinds.values()))
    nearly_equal = 1.5 if settings.has("group_ratio_150") else 1.25 if settings.has("group_ratio_125") else 1
    size = most if most < fewest * nearly_equal else fewest
    return [
        Group(members[0][1], tokens, tuple((stage, page) for stage, _ in members[first::count]))
        for (_, tokens), members in kinds.items()
        for count in [ceil_div(len(members), size)]
        for first in range(count)
    ]
