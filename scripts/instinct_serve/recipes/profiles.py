"""Our own short profiles (`legacy_models`), in the shape of recipes."""

from collections.abc import Mapping
from typing import Any

from instinct_serve.files import bundled

_FIGURES = ("parameter_count", "active_parameters", "context_length")


def profile_of(model_id: str | None) -> Mapping[str, Any]:
    """Empty if there is none."""
    profiles = bundled("gpu_overrides")["legacy_models"]
    return next((profile for name, profile in profiles.items() if name.lower() == (model_id or "").lower()), {})


def profile_recipes() -> dict[str, Mapping[str, Any]]:
    return {name: _as_recipe(name, profile) for name, profile in bundled("gpu_overrides")["legacy_models"].items()}


def _as_recipe(model_id: str, profile: Mapping[str, Any]) -> Mapping[str, Any]:
    features = {}
    if parser := profile.get("tool_parser"):
        features["tool_calling"] = {"args": ["--enable-auto-tool-choice", "--tool-call-parser", parser]}
    if parser := profile.get("reasoning_parser"):
        features["reasoning"] = {"args": ["--reasoning-parser", parser]}
    return {
        "meta": {"tasks": ["text"]},
        "model": {
            "model_id": model_id,
            "architecture": "moe" if profile.get("moe") else "dense",
            "min_vllm_version": profile["min_vllm_version"],
            **{key: str(profile[key]) for key in _FIGURES if key in profile},
            "base_args": profile.get("args", []),
        },
        "variants": {"default": {"precision": profile["precision"], "vram_minimum_gb": profile["vram_minimum_gb"]}},
        "features": features,
    }
