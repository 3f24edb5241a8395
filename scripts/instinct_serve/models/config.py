"""A model's config.json, read as vLLM reads it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled

MAX_LAYERS = 1024
MAX_NESTING = 32
_TEXT_SECTIONS = (
    "thinker_config",
    "text_config",
    "llm_config",
    "language_config",
    "lm_config",
    "transformer_layer_config",
)
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)
_LENGTH_IF_UNSTATED = 2048
_MISTRAL_NAMES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "expert_hidden_dim": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
    "route_every_n": "moe_layer_freq",
    "tied_embeddings": "tie_word_embeddings",
}


class Unreadable(Refusal):
    """The checkpoint may well be servable, but we cannot size it. `config` is what could be read of it."""

    def __init__(self, message: str, fix: str, config: Mapping[str, Any] | None = None) -> None:
        super().__init__("checkpoint_unreadable", message, fix)
        self.config = config or {}


def json_object(text: str) -> dict[str, Any]:
    """Raises ValueError unless `text` is a JSON object of modest depth."""
    too_deep = ValueError(f"it nests deeper than {MAX_NESTING} levels")
    try:
        parsed = json.loads(text.lstrip("\ufeff"))
    except RecursionError:
        raise too_deep from None
    if not isinstance(parsed, dict):
        raise ValueError("it is not a JSON object")
    level: list[Any] = [parsed]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return parsed


def section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    found = values.get(key)
    return found if isinstance(found, Mapping) else {}


def merged(base: Mapping[str, Any], updates: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `updates` laid over it, section by section."""
    return {
        **base,
        **{key: merged(section(base, key), new) if isinstance(new, Mapping) else new for key, new in updates.items()},
    }


def from_mistral_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Give params.json the names of config.json."""
    config = {_MISTRAL_NAMES.get(key, key): value for key, value in {**params, **section(params, "moe")}.items()}
    config.setdefault("max_position_embeddings", 128_000)
    if config.get("kv_lora_rank"):
        config.update(model_type="deepseek_v3", architectures=["MistralLarge3ForCausalLM"])
    else:
        name = "MixtralForCausalLM" if params.get("moe") else "MistralForCausalLM"
        config.update(model_type="mistral", architectures=[name])
    if isinstance(windows := config.get("sliding_window"), list):
        config["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
        config["sliding_window"] = next(filter(None, windows), None)
    if quantization := section(params, "quantization"):
        is_fp8 = "fp8" in str(quantization.get("qformat_weight"))
        config["quantization_config"] = {"quant_method": "fp8"} if is_fp8 else quantization
    return config


@dataclass(frozen=True)
class Shape:
    """The language model's part of a config. A size that is absent or is no positive whole number reads as 0."""

    values: Mapping[str, Any]

    def size(self, *names: str) -> int:
        for name in names:
            value: Any = self.values.get(name)
            if isinstance(value, list) and value and all(type(item) is int for item in value):
                value = max(value)
            if type(value) in (int, float) and 1 <= value < 2**40:
                return int(value)
        return 0

    def items(self, *names: str) -> list[Any]:
        return next((self.values[name] for name in names if isinstance(self.values.get(name), list)), [])

    @property
    def model_type(self) -> str:
        return str(self.values.get("model_type", ""))

    @property
    def layers(self) -> int:
        stated = self.size("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
        return stated or len(self.items("layers_block_type", "layer_types"))

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embd", "d_model", "dim")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "num_heads")

    @property
    def kv_heads(self) -> int:
        names = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num", "num_attention_groups")
        return self.size(*names) or self.heads

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", "attention_head_dim", "kv_channels") or max(1, self.hidden // max(1, self.heads))

    @property
    def experts(self) -> int:
        return self.size("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")

    @property
    def active_experts(self) -> int:
        names = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
        return min(self.size(*names), self.experts)

    @property
    def expert_width(self) -> int:
        return self.size("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")

    @property
    def draft_layers(self) -> int:
        return min(self.size("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"), MAX_LAYERS)

    @property
    def width(self) -> int:
        """Of a dense feed-forward layer."""
        return self.size("intermediate_size") or 4 * self.hidden

    @property
    def is_encoder(self) -> bool:
        both_ways = self.values.get("is_causal") is False or self.values.get("use_bidirectional_attention") is True
        return both_ways or self.model_type in bundled("memory")["encoder_model_types"]

    @property
    def embedding_bytes(self) -> int:
        """One table of the vocabulary, which quantized checkpoints also keep in 16 bits."""
        return 2 * self.size("vocab_size") * self.hidden

    def native_length(self, yarn_is_scaled_already: bool) -> int:
        """The longest --max-model-len that vLLM accepts."""
        stated = min(filter(None, map(self.size, _LENGTH_KEYS)), default=_LENGTH_IF_UNSTATED)
        length = self.size("model_max_length") or stated
        rope = section(self.values, "rope_scaling") or section(self.values, "rope_parameters")
        kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
        is_scaled = kind in ("su", "longrope", "llama3") or ("yarn" in str(kind) and yarn_is_scaled_already)
        if is_scaled or "gemma3" in self.model_type or not isinstance(factor, int | float) or not 1 <= factor < 2**20:
            return length
        if "yarn" in str(kind):
            length = Shape(rope).size("original_max_position_embeddings") or length
        return math.floor(length * factor)


def shape_of(config: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Shape:
    text: Mapping[str, Any] = merged(config, overrides) if overrides else config
    for name in _TEXT_SECTIONS:
        text = section(text, name) or text
    # A multimodal config leaves out each value of its language model that equals the library's default.
    return Shape({**bundled("memory")["config_defaults"].get(str(text.get("model_type")), {}), **text})


def sized_shape(model_id: str, config: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Shape:
    """As `shape_of`, but raises Unreadable unless there is enough to size a cache."""
    shape = shape_of(config, overrides)
    if not (0 < shape.layers <= MAX_LAYERS and shape.hidden):
        raise Unreadable(
            f"The config of {model_id} does not state a hidden size and 1 to {MAX_LAYERS} layers.",
            "Check that it is a language model, and that its config.json and any --hf-overrides are right.",
            config,
        )
    return shape
