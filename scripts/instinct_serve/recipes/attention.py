"""Name an attention backend where vLLM's own choice has no fast kernel for the model. The facts: attention.json."""

import re
from collections.abc import Mapping
from typing import Any

from instinct_serve.arguments import Argument, Arguments, is_on, value_of
from instinct_serve.files import bundled
from instinct_serve.recipes.json_flags import field_of
from instinct_serve.recipes.traits import ModelTraits, Sizes
from instinct_serve.recipes.workarounds import Situation, covers
from instinct_serve.versions import Version

BACKEND = "--attention-backend"
ORIGIN = "speed: attention"
_DTYPES = {"half": "float16", "float": "float32"}


def attention_backend(
    situation: Situation, arguments: Arguments, env: Mapping[str, str]
) -> tuple[Argument, str] | None:
    """The flag and its reason. None where the choice is made already, is good, or cannot be judged."""
    rules, traits = bundled("attention"), situation.traits
    applies = situation.hardware.gfx in rules["applies"]["gfx"] and covers(rules["applies"], situation.version)
    if not (applies and traits and traits.shape and traits.shape.heads):
        return None
    if _is_vllms_choice(traits, traits.shape, arguments) or _is_left_alone(arguments, env):
        return None
    if set(traits.model_types) & set(rules["sinks"]):
        why = "Upstream's recipes name it for models with attention sinks."
    elif lack := _beyond_the_kernel(traits.shape, arguments):
        why = f"vLLM's default, ROCM_ATTN, has no fast kernel for {lack}."
    else:
        return None
    dtypes = {_dtype(traits, arguments), value_of(arguments, "--kv-cache-dtype") or "auto"}
    usable = (one["name"] for one in rules["backends"] if _can_serve(one, dtypes, env, situation.version))
    name = next(usable, None)
    return (Argument(BACKEND, (name,), ORIGIN), why) if name else None


def _is_vllms_choice(traits: ModelTraits, shape: Sizes, arguments: Arguments) -> bool:
    rules = bundled("attention")
    own = rules["chosen_by_vllm"]
    keys = (key for part in (traits.config, shape.values) for key, value in part.items() if value)
    takes_images = not is_on(arguments, "--language-model-only")
    return (
        any(re.search(own["model_types"], name) for name in traits.model_types)
        or any(re.search(own["config_keys"], key) and "token_index" not in key for key in keys)
        or (traits.config.get("model_type") in rules["image_prefix"] and takes_images)
        or shape.head_dim not in rules["fallback_head_sizes"]
        or shape.size("v_head_dim") not in (0, shape.head_dim)
    )


def _is_left_alone(arguments: Arguments, env: Mapping[str, str]) -> bool:
    rules = bundled("attention")
    given = [one.key for one in arguments if one.key.startswith("--")]
    named = any("backend" in " ".join(one.tokens()) for one in arguments if one.key.startswith("--attention-c"))
    speculates = any(key.startswith(("--speculative-config", "--spec-")) for key in given)
    method = field_of(arguments, "--speculative-config", "method") or value_of(arguments, "--spec-method")
    block = value_of(arguments, "--block-size") or str(rules["block_multiple"])
    return (
        named
        # vLLM's parser takes abbreviations.
        or any(flag.startswith(key) for flag in rules["left_alone"]["flags"] for key in given)
        or any(is_set(env, name) for name in rules["left_alone"]["variables"])
        # A draft model picks its own backend, which must share a cache layout with this one.
        or (speculates and not re.search(rules["speculation_without_a_draft_model"], str(method)))
        or (value_of(arguments, "--kv-cache-dtype") or "auto") not in rules["cache_dtypes"]
        or not re.fullmatch(r"[0-9]{1,6}", block)
        or int(block) % rules["block_multiple"] != 0
    )


def _beyond_the_kernel(shape: Sizes, arguments: Arguments) -> str | None:
    rules = bundled("attention")
    kernel, block = rules["compiled_kernel"], value_of(arguments, "--block-size")
    if shape.head_dim not in kernel["head_sizes"]:
        return f"heads of {shape.head_dim}"
    if _has_recurrent_layers(shape):
        return "the large cache blocks of a hybrid model"
    if block and int(block) not in kernel["block_sizes"]:
        return f"blocks of {block}"
    if _has_window(shape) and not is_on(arguments, "--disable-sliding-window"):
        return "a sliding window"
    if shape.heads > kernel["most_heads_for_a_kv_head"] * shape.kv_heads and not _splits(shape, arguments):
        return f"{shape.heads // shape.kv_heads} heads on one KV head"
    return None


def _has_recurrent_layers(shape: Sizes) -> bool:
    kinds = shape.items("layer_types", "layers_block_type")
    if kinds and all(kind in ("attention", "full_attention", "sliding_attention") for kind in kinds):
        return False
    return any(value and re.search(bundled("attention")["recurrent_keys"], key) for key, value in shape.values.items())


def _has_window(shape: Sizes) -> bool:
    kinds, window = shape.items("layer_types"), shape.size("sliding_window")
    is_used = shape.values.get("use_sliding_window") is not False and (not kinds or "sliding_attention" in kinds)
    return bool(window) and is_used


def _splits(shape: Sizes, arguments: Arguments) -> bool:
    """With more GPUs than KV heads, each GPU has one KV head and only its share of the others."""
    tp = value_of(arguments, "--tensor-parallel-size") or ""
    most: int = bundled("attention")["compiled_kernel"]["most_heads_for_a_kv_head"]
    return tp.isdecimal() and shape.heads <= most * int(tp)


def _dtype(traits: ModelTraits, arguments: Arguments) -> str:
    """Unasked, vLLM narrows a float32 checkpoint to bfloat16."""
    asked = value_of(arguments, "--dtype") or "auto"
    stored = (part.get(key) for part in traits.parts() for key in ("dtype", "torch_dtype"))
    if asked == "auto":
        return "float16" if next(filter(None, stored), None) == "float16" else "bfloat16"
    return _DTYPES.get(asked, asked)


def _can_serve(backend: Mapping[str, Any], dtypes: set[str], env: Mapping[str, str], version: Version | None) -> bool:
    if backend.get("needs_aiter") and not is_set(env, "VLLM_ROCM_USE_AITER"):
        return False
    return not any(covers(lack, version) and dtypes & set(lack["dtypes"]) for lack in backend["lacks"])


def is_set(env: Mapping[str, str], name: str) -> bool:
    return env.get(name, "").lower() in ("1", "true")
