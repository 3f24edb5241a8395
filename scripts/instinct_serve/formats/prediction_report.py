"""Our predictions beside what one endpoint did, as Markdown that is safe to publish.

Only numbers, and names that are known to be public, get in. So nothing depends on recognising a secret.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instinct_serve import __version__
from instinct_serve.diagnosis.phases import LoggedCache
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.planning.plan import Plan

REPORT_FORMAT = 1
_MASK = "***"
_PUBLIC_IMAGE = re.compile(r"(?:docker\.io/)?(?:vllm|rocm)/[\w.-]+(?::[\w.-]+)?(?:@sha256:\w+)?")
_SWITCHES = re.compile(r"(?:VLLM|AITER|HSA|HIP|NCCL|RCCL|PYTORCH|TORCH)_(?!\w*(?:KEY|TOKEN$|SECRET|PASS|PORT|ID$))\w+")
_SETTING = re.compile(r"(?i)\d{1,3}|true|false|none|fp\d{1,2}|int\d")
_NUMBER = re.compile(r"(?i)\d{1,12}(?:\.\d{1,6})?[kmg]?|auto")
_SIZES = re.compile(r"--(?:max-[\w-]+|[\w-]+-parallel-size|block-size|gpu-memory-utilization|kv-cache-memory-bytes)")
_CHOICES = ("--dtype", "--kv-cache-dtype", "--quantization", "--attention-backend", "--moe-backend", "--linear-backend")
_WORD = re.compile(r"[\w.+-]{1,60}")


@dataclass(frozen=True)
class Observed:
    """What the server's log and its host say. None is not known."""

    checkpoint: Checkpoint | None
    is_public: bool  # the model has a recipe or a profile
    vllm_version: str | None
    weights_gb: float | None
    cache: LoggedCache


def prediction_report(plan: Plan, seen: Observed, bench: Mapping[str, Any]) -> str:
    parts = [
        f"# Predictions against one run (report format {REPORT_FORMAT})",
        "\n".join(f"- {name}: {value}" for name, value in _setup(plan, seen) if value),
        "## Memory of one GPU",
        _table(("", "Predicted", "vLLM's log", "Log over predicted"), _memory(plan, seen)),
        f"## Speed: {bench['input_tokens']} tokens in, {bench['output_tokens']} out",
        _table(("At once", "Predicted tokens/s", "Measured", "Verdict", "ms a token", "Failed"), _speed(bench)),
        "\n".join(f"- {note}" for note in _notes(plan, bench)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _setup(plan: Plan, seen: Observed) -> Iterator[tuple[str, object]]:
    spec, hardware, checkpoint = plan.spec, plan.placement.hardware, seen.checkpoint
    gpus = sum(len(node.gpus) for node in plan.nodes)
    yield "instinct-serve", __version__
    yield "GPUs", f"{gpus} x {hardware.product} ({hardware.gfx}), {hardware.vram_gb:.2f} GiB each"
    yield "Nodes", plan.is_group and len(plan.nodes)
    yield "Slice", spec.memory_gb and f"{spec.memory_gb:g} GiB"
    yield "Image", spec.image and (spec.image if _PUBLIC_IMAGE.fullmatch(spec.image) else _MASK)
    yield "vLLM", seen.vllm_version and seen.vllm_version.partition("+")[0]  # a local version may name its builder
    yield "Model", spec.model if seen.is_public else _MASK
    if checkpoint:
        shape = checkpoint.shape
        # A type that needs remote code may be the user's own.
        kind = shape.model_type if seen.is_public or not checkpoint.needs_remote_code else ""
        experts = f", {shape.active_experts} of {shape.experts} experts" if checkpoint.is_moe else ""
        yield "Shape", f"{_word(kind)}, {shape.layers} layers of {shape.hidden}{experts}"
        yield "Checkpoint", f"{_word(checkpoint.precision)}, {checkpoint.weight_bytes:,} bytes"
    yield "Flags", " ".join(f"`{flag}`" for flag in _flags(plan))
    switches = ((name, value) for name, value in spec.env.items() if _SWITCHES.fullmatch(name))
    yield "Variables", " ".join(f"`{name}={value if _SETTING.fullmatch(value) else _MASK}`" for name, value in switches)


def _flags(plan: Plan) -> Iterator[str]:
    for argument in plan.spec.arguments:
        flag = (argument.key if argument.values else argument.flag).partition(".")[0]
        allowed = _NUMBER if _SIZES.fullmatch(flag) else _WORD if flag in _CHOICES else None
        yield " ".join([flag, *(one if allowed and allowed.fullmatch(one) else _MASK for one in argument.values)])


def _word(text: str) -> str:
    return text if _WORD.fullmatch(text) else _MASK


def _memory(plan: Plan, seen: Observed) -> Iterator[Sequence[object]]:
    fit = plan.explanation.fit or {}
    for name, key, logged, style in (
        ("Weights, GiB", "weights_per_gpu_gb", seen.weights_gb, ".2f"),
        ("KV cache, GiB", "remaining_for_kv_gb", seen.cache.gb, ".2f"),
        ("KV cache, tokens", "kv_cache_tokens", seen.cache.tokens, ","),
    ):
        predicted = fit.get(key)
        ratio = f"{logged / predicted:.3f}" if logged and predicted else None
        yield name, *(None if figure is None else format(figure, style) for figure in (predicted, logged)), ratio


def _speed(bench: Mapping[str, Any]) -> Iterator[Sequence[object]]:
    for level in bench["levels"]:
        predicted = level["predicted_range"] and "{:,g} to {:,g}".format(*level["predicted_range"])
        measured = f"{level['output_tokens_per_s']:,g}"
        yield level["concurrency"], predicted, measured, level["verdict"], level["time_per_token_ms"], level["failed"]


def _notes(plan: Plan, bench: Mapping[str, Any]) -> Iterator[str]:
    if not plan.explanation.fit:
        yield "No memory was predicted: the checkpoint could not be read, or the launch's record is on another machine."
    yield from (f"Slow fallback: {one['name']}." for one in bench.get("slow_fallbacks", ()))
    yield from bench["warnings"]


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(headers, *cells, strict=True)]
    lines = (headers, ["-" * width for width in widths], *cells)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
