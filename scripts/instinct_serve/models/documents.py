"""Read a checkpoint's small files: its config and its tokenizer's."""

from collections.abc import Collection, Mapping
from typing import Any

from instinct_serve.errors import Refusal
from instinct_serve.models.config import Shape, Unreadable, from_mistral_params, json_object, section, sized_shape

MAX_BYTES = 8 * 2**20
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
SENTENCE_CONFIG = "sentence_bert_config.json"


def parse_config(model_id: str, name: str, text: str) -> dict[str, Any]:
    try:
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        config = json_object(text)
    except ValueError as error:
        fix = f"Check that {name} is whole and readable, or download it again."
        raise Unreadable(f"The {name} of {model_id} cannot be read: {error}.", fix) from None
    config = from_mistral_params(config) if name == "params.json" else config
    sized_shape(model_id, config)
    return config


def parse_adapter_config(model_id: str, text: str) -> dict[str, Any]:
    try:
        return json_object(text)
    except ValueError as error:
        message = f"The adapter_config.json of {model_id} cannot be read: {error}."
        raise Refusal("bad_adapter", message, "Save the adapter again, or download it again.") from None


def optional_json(text: str | None) -> dict[str, Any] | None:
    try:
        return json_object(text or "")
    except ValueError:
        return None


def special_tokens(tokenizer: Mapping[str, Any] | None) -> frozenset[str] | None:
    """None where tokenizer_config.json leaves the list to tokenizer.json."""
    added = section(tokenizer or {}, "added_tokens_decoder")
    return frozenset(str(section(added, key).get("content")) for key in added) or None


def chat_template(names: Collection[str], texts: Mapping[str, str], tokenizer: Mapping[str, Any] | None) -> str | None:
    """`texts` holds the template files that were read. "" means that the checkpoint has no template."""
    if "chat_template.jinja" in names:
        return texts.get("chat_template.jinja")
    for holder in (tokenizer or {}, optional_json(texts.get("chat_template.json")) or {}):
        if isinstance(template := holder.get("chat_template"), str) and template:
            return template
        if named := [entry for entry in Shape(holder).items("chat_template") if isinstance(entry, dict)]:
            return "\n".join(str(entry.get("template", "")) for entry in named)
    # Mistral's tokenizers carry their template in code.
    may_lie_elsewhere = "chat_template.json" in names or any(name.startswith("tekken") for name in names)
    return None if tokenizer is None or may_lie_elsewhere else ""


def with_quantizer(config: dict[str, Any], text: str | None) -> dict[str, Any]:
    """Older ModelOpt checkpoints state their precision only in hf_quant_config.json."""
    stated = optional_json(text)
    return {**config, "quantization_config": stated} if stated and not config.get("quantization_config") else config


def with_input_limit(
    config: dict[str, Any], sentence_config: str | None, tokenizer: Mapping[str, Any] | None
) -> dict[str, Any]:
    """vLLM takes an embedder's or a reranker's longest input from these files, where they state one."""
    limit = Shape(optional_json(sentence_config) or {}).size("max_seq_length")
    if not limit and config.get("position_embedding_type") == "absolute":
        limit = min(Shape(tokenizer or {}).size("model_max_length"), Shape(config).size("max_position_embeddings"))
    return {**config, "model_max_length": limit} if limit else config
