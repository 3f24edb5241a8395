"""Pick, from a repository's or folder's files, those that vLLM loads."""

import fnmatch
import re
import shlex
from collections.abc import Collection, Iterable, Mapping

from instinct_serve.errors import Refusal
from instinct_serve.models.config import Unreadable

# In vLLM's order of preference, each with the index that names its shards.
_FORMATS = (
    ("consolidated*.safetensors", "consolidated.safetensors.index.json"),
    ("*.safetensors", "model.safetensors.index.json"),
    ("*.bin", "pytorch_model.bin.index.json"),
    ("*.pt", ""),
)
INDEXES = tuple(index for _, index in _FORMATS if index)
_NOT_WEIGHTS = ("training_args.bin", "optimizer.*", "scheduler.*", "scaler.*", "adapter_model.*", "openvino_*")
_VOCABULARIES = ("tokenizer.json", "tekken*.json", "vocab.*", "*.model", "*.model.v*", "*.tiktoken", "tokenizer.jsonl")
# Sentence Transformers keeps its pooling and its projections in numbered folders.
_MODULES = ("[0-9]_*/config.json", "[0-9]_*/model.safetensors", "[0-9]_*/pytorch_model.bin")
_COMPANIONS = (
    "*.json",
    "*.jinja",
    "*.py",
    "merges.txt",
    "additional_chat_templates/*.jinja",
    *_VOCABULARIES,
    *_MODULES,
)
_NOT_COMPANIONS = ("*.index.json", "trainer_state.json", "*_results.json")
ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_SHARD = re.compile(r"(.*?)[-_](\d+)-of-(\d+)\.\w+")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def weight_candidates(names: Collection[str]) -> tuple[list[str], str | None]:
    """The files of the format that vLLM prefers, and that format's index if there is one."""
    for pattern, index in _FORMATS:
        found = sorted(name for name in names if _matches(name, [pattern]) and not _matches(name, _NOT_WEIGHTS))
        if found or index in names:
            return found, index if index in names else None
    return [], None


def is_one_series(weights: Collection[str]) -> bool:
    """True when the index could name nothing else, so that it need not be read."""
    return len({(shard[1], shard[3]) if (shard := _SHARD.fullmatch(name)) else name for name in weights}) == 1


def missing_shards(weights: Collection[str]) -> int:
    """By the "-of-N" in their names."""
    totals = [int(shard[3][:9]) for name in weights if (shard := _SHARD.fullmatch(name))]
    return max(0, max(totals, default=0) - len(totals))


def needed_files(sizes: Mapping[str, int], weights: Collection[str]) -> tuple[tuple[str, int], ...]:
    companions = [name for name in sizes if _matches(name, _COMPANIONS) and not _matches(name, _NOT_COMPANIONS)]
    index = weight_candidates(sizes)[1]
    return tuple((name, sizes[name]) for name in sorted({*weights, *companions, *([index] if index else [])}))


def has_vocabulary(names: Iterable[str]) -> bool:
    return any(_matches(name, _VOCABULARIES) for name in names)


def config_name(names: Collection[str]) -> str | None:
    return next((name for name in ("config.json", "params.json") if name in names), None)


def is_adapter(names: Collection[str]) -> bool:
    return ADAPTER_CONFIG in names and not any(weight_candidates(names))


def adapter_weights(model_id: str, sizes: Mapping[str, int]) -> str:
    """The file that vLLM loads. Raises a Refusal if the files are no adapter."""
    weights = next((name for name in _ADAPTER_WEIGHTS if sizes.get(name)), None)
    if weights and ADAPTER_CONFIG in sizes:
        return weights
    lacking = _ADAPTER_WEIGHTS[0] if ADAPTER_CONFIG in sizes else ADAPTER_CONFIG
    fix = "Name the folder or repository that PEFT saved."
    if config_name(sizes):
        fix = "It holds a whole model, so name it as the model and leave out --lora."
    raise Refusal("bad_adapter", f"{model_id} is no LoRA adapter: it has no {lacking}.", fix)


def adapter_refusal(model_id: str, base: object) -> Refusal:
    named = str(base)[:200] if base else "its base model"
    return Refusal(
        "not_a_chat_model",
        f"{model_id} holds only an adapter for {named}, not a whole model.",
        f"Serve {named} and add: --lora {shlex.quote(f'adapter={model_id}')}",
    )


def require_model(model_id: str, names: Collection[str]) -> str:
    """The config's file name. Raises a Refusal that says what the files are instead, if they are no model."""
    has_weights = any(weight_candidates(names))
    if not has_weights and any(name.lower().endswith(".gguf") for name in names):
        raise Refusal(
            "unsupported_quantization",
            f"{model_id} holds only GGUF files, which are made for llama.cpp.",
            "Serve the safetensors checkpoint that it was made from, or an FP8, AWQ or GPTQ one.",
        )
    config = config_name(names)
    if not config and "model_index.json" in names:
        fix = "Name a language model; the `models` command lists some."
        raise Refusal("not_a_chat_model", f"{model_id} is a diffusion pipeline, not a chat model.", fix)
    if not config or not has_weights:
        lacking = "weights in safetensors or PyTorch format" if config else "config.json or params.json"
        raise Unreadable(f"{model_id} has no {lacking}.", "Name the repository or folder that holds the whole model.")
    return config
