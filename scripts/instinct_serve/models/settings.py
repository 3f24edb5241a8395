"""The vLLM flags that change its memory, and the defaults of each version."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from instinct_serve.arguments import Arguments, find, is_on, value_of
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.models.config import MAX_NESTING, Shape, json_object, merged
from instinct_serve.versions import Version, parse_version

# vLLM's default batch size steps up on devices of these many GiB.
MEDIUM_GPU_GB, LARGE_GPU_GB = 70, 160
DEFAULT_LORA_RANK = 16
_SPECULATION_FIELDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class EngineSettings:
    """None means vLLM's default. An unknown version gets the newest rules, with the more careful memory budget."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    dcp: int = 1
    expert_parallel: bool = False
    vllm_version: Version | None = None
    gpu_memory_utilization: float | None = None
    max_model_len: int | None = None
    auto_length: bool = False  # --max-model-len auto: vLLM takes the longest that fits
    allow_long: bool = False  # VLLM_ALLOW_LONG_MAX_MODEL_LEN
    kv_cache_dtype: str = "auto"
    kv_cache_memory_bytes: int | None = None
    max_num_batched_tokens: int | None = None
    prefix_caching: bool | None = None
    block_size: int | None = None
    speculative_config: Mapping[str, Any] = field(default_factory=dict)
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    enforce_eager: bool = False
    async_scheduling: bool | None = None
    chunked_prefill: bool | None = None
    hybrid_manager: bool = True
    extensible_cache: bool | None = None
    for_throughput: bool = False  # --performance-mode throughput doubles the default batch
    mamba_cache_dtype: str = "auto"
    mamba_ssm_cache_dtype: str = "auto"
    mamba_cache_mode: str | None = None
    dtype: str = "auto"
    quantization: str | None = None
    cpu_offload_gb: float = 0
    pooling: bool = False  # it embeds or scores, and generates nothing
    lora_slots: int = 0  # adapters on the GPU at once
    lora_rank: int = DEFAULT_LORA_RANK

    def has(self, behaviour: str) -> bool:
        """Whether this version of vLLM has a behaviour that data/memory.json dates."""
        first = parse_version(bundled("memory")["since"][behaviour])
        return self.vllm_version is None or first is None or self.vllm_version >= first

    @property
    def measures_cache(self) -> bool:
        """The extensible cache is sized from what is free after warm-up."""
        is_possible = self.vllm_version is not None and self.has("extensible_cache") and not self.kv_cache_memory_bytes
        return is_possible and self.extensible_cache is not False

    @property
    def model_item_bytes(self) -> int:
        return 4 if self.dtype in ("float32", "float") else 2

    @property
    def cache_item_bytes(self) -> int:
        """Formats narrower than a byte count as one, which also covers their scales."""
        if self.kv_cache_dtype == "auto":
            return self.model_item_bytes
        return 2 if self.kv_cache_dtype in ("float16", "bfloat16") else 1

    @property
    def speculative_tokens(self) -> int:
        return Shape(self.speculative_config).size("num_speculative_tokens") or int(bool(self.speculative_config))

    @property
    def drafter(self) -> str | None:
        """`own` for draft layers inside the checkpoint, `separate` for a second checkpoint, else None."""
        method, model = str(self.speculative_config.get("method", "")), self.speculative_config.get("model")
        if not self.speculative_config or method.startswith(("ngram", "suffix")) or model in ("ngram", "[ngram]"):
            return None
        return "separate" if model and "mtp" not in method else "own"

    def batch_tokens(self, vram_gb: float, length: int) -> int:
        if self.max_num_batched_tokens:
            return self.max_num_batched_tokens
        is_large = vram_gb >= LARGE_GPU_GB and self.has("large_batches")
        batch = (16384 if is_large else 8192 if vram_gb >= MEDIUM_GPU_GB else 2048) * (2 if self.for_throughput else 1)
        return max(batch, length) if self.chunked_prefill is False else batch

    def default_sequences(self, vram_gb: float) -> int:
        """--max-num-seqs where it is not given."""
        sequences = (1024 if vram_gb >= MEDIUM_GPU_GB else 256) * (2 if self.for_throughput else 1)
        return min(sequences, self.max_num_batched_tokens or sequences)

    def tokens_in_flight(self, vram_gb: float, length: int) -> int:
        batches = self.pp + (self.async_scheduling is not False) if self.has("batches_in_flight") else 1
        return batches * self.batch_tokens(vram_gb, length)


def default_utilization(settings: EngineSettings) -> float:
    return 1.0 if settings.measures_cache else 0.92 if settings.has("utilization_92") else 0.9


def settings_from(
    arguments: Arguments, vllm_version: Version | None, env: Mapping[str, str] | None = None
) -> EngineSettings:
    """Read vLLM's flags and environment. Raises the Refusal `usage` for a value that vLLM would not take."""
    auto_length = (value_of(arguments, "--max-model-len") or "").strip().lower() in ("auto", "-1")
    return EngineSettings(
        tp=_count(arguments, "--tensor-parallel-size") or 1,
        pp=_count(arguments, "--pipeline-parallel-size") or 1,
        dp=_count(arguments, "--data-parallel-size") or 1,
        dcp=_count(arguments, "--decode-context-parallel-size") or 1,
        expert_parallel=is_on(arguments, "--enable-expert-parallel"),
        vllm_version=vllm_version,
        gpu_memory_utilization=_number(arguments, "--gpu-memory-utilization", 0.001, 1),
        max_model_len=None if auto_length else _count(arguments, "--max-model-len"),
        auto_length=auto_length,
        allow_long=(env or {}).get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true"),
        kv_cache_dtype=_cache_dtype(arguments),
        kv_cache_memory_bytes=_count(arguments, "--kv-cache-memory-bytes") or _count(arguments, "--kv-cache-memory"),
        max_num_batched_tokens=_count(arguments, "--max-num-batched-tokens"),
        prefix_caching=_switch(arguments, "--enable-prefix-caching"),
        block_size=_count(arguments, "--block-size"),
        speculative_config=speculation_of(arguments),
        hf_overrides=json_flag(arguments, "--hf-overrides"),
        enforce_eager=is_on(arguments, "--enforce-eager"),
        async_scheduling=_switch(arguments, "--async-scheduling"),
        chunked_prefill=_switch(arguments, "--enable-chunked-prefill"),
        hybrid_manager=not is_on(arguments, "--disable-hybrid-kv-cache-manager"),
        extensible_cache=_switch(arguments, "--enable-extensible-kv-cache"),
        for_throughput=value_of(arguments, "--performance-mode") == "throughput",
        mamba_cache_dtype=value_of(arguments, "--mamba-cache-dtype") or "auto",
        mamba_ssm_cache_dtype=value_of(arguments, "--mamba-ssm-cache-dtype") or "auto",
        mamba_cache_mode=value_of(arguments, "--mamba-cache-mode"),
        dtype=value_of(arguments, "--dtype") or "auto",
        quantization=value_of(arguments, "--quantization"),
        cpu_offload_gb=_number(arguments, "--cpu-offload-gb", 0, 100_000) or 0,
        pooling=is_pooling(arguments),
        lora_slots=(_count(arguments, "--max-loras") or 1) * is_on(arguments, "--enable-lora"),
        lora_rank=_count(arguments, "--max-lora-rank") or DEFAULT_LORA_RANK,
    )


def is_pooling(arguments: Arguments) -> bool:
    return value_of(arguments, "--runner") == "pooling" or value_of(arguments, "--convert") in ("embed", "classify")


def speculation_of(arguments: Arguments) -> dict[str, Any]:
    """--speculative-config, with the fields that have flags of their own."""
    own = {name: text for flag, name in _SPECULATION_FIELDS.items() if (text := value_of(arguments, flag))}
    return json_flag(arguments, "--speculative-config") | {
        name: int(text) if re.fullmatch(r"[0-9]{1,9}", text) else text for name, text in own.items()
    }


def _bad(flag: str, text: str, wanted: str) -> Refusal:
    return Refusal("usage", f"vLLM cannot take {text[:80]!r} for {flag}.", f"Give {flag} {wanted}.")


def _text(arguments: Arguments, flag: str) -> str | None:
    argument = find(arguments, flag)
    return " ".join(argument.values).strip() if argument else None


def _switch(arguments: Arguments, flag: str) -> bool | None:
    return is_on(arguments, flag) if find(arguments, flag) else None


def _count(arguments: Arguments, flag: str) -> int | None:
    if (text := _text(arguments, flag)) is None:
        return None
    match = re.fullmatch(r"([0-9]{1,15})([KMGT]?)|([0-9]{1,15}(?:\.[0-9]+)?)([kmgt])", text.replace("_", ""))
    count = int(float(match[1] or match[3]) * _SUFFIXES[match[2] or match[4] or ""]) if match else 0
    if count < 1:
        raise _bad(flag, text, "a whole number of 1 or more (32k is 32,000 and 32K is 32,768)")
    return count


def _number(arguments: Arguments, flag: str, least: float, most: float) -> float | None:
    if (text := _text(arguments, flag)) is None:
        return None
    with contextlib.suppress(ValueError):
        if least <= float(text) <= most:
            return float(text)
    raise _bad(flag, text, f"a number from {least} to {most}")


def _cache_dtype(arguments: Arguments) -> str:
    text = _text(arguments, "--kv-cache-dtype")
    # Each release adds quantized formats, so those are told by their family and not by a list.
    if text is not None and not re.fullmatch(r"auto|b?float16|(fp8|int[48]|nvfp4|mxfp4|\w+quant|octave)(_\w+)?", text):
        raise _bad("--kv-cache-dtype", text, "auto, bfloat16, fp8 or another of vLLM's cache formats, in lower case")
    return text or "auto"


def json_flag(arguments: Arguments, flag: str) -> dict[str, Any]:
    """Join `--flag '{"a": 1}'` and `--flag.b.c 2`."""
    joined: dict[str, Any] = {}
    for argument in arguments:
        name, *path = argument.key.split(".")
        if name != flag:
            continue
        text = " ".join(argument.values)
        try:
            if len(path) > MAX_NESTING:
                raise ValueError(f"it nests deeper than {MAX_NESTING} levels")
            value = _json_or_text(text) if path else json_object(text)
        except ValueError as error:
            raise _bad(flag, text, f"a JSON object in single quotes ({error})") from None
        for key in reversed(path):
            value = {key: value}
        joined = merged(joined, value)
    return joined


def _json_or_text(text: str) -> Any:
    try:
        return json_object(f'{{"value": {text}}}')["value"]
    except json.JSONDecodeError:
        return text
