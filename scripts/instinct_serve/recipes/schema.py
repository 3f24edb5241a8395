"""Reduce a recipe, which is outside input, to the fields that we read, each of a known type."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MAX_TEXT = 8192
MAX_ITEMS = 256
_ANY_NAME = re.compile(r"\w[\w./+-]{0,63}", re.ASCII)
_INSTINCT = re.compile(r"amd|default|mi\d{3}[a-z]?")
_MODEL_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


class BadRecipe(ValueError):
    """The text says what is wrong with it."""


@dataclass(frozen=True)
class _Table:
    """A mapping with keys of the author's choice. With `only`, other keys are left out."""

    entry: Any
    only: re.Pattern[str] | None = None


@dataclass(frozen=True)
class _Either:
    plain: Callable[[Any], Any]
    table: Any


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise BadRecipe("is not text")
    text = str(value).strip()
    if len(text) > MAX_TEXT or _CONTROL.search(text):
        raise BadRecipe(f"has a control character or more than {MAX_TEXT} characters")
    return text


def _name(value: Any) -> str:
    if not _ANY_NAME.fullmatch(_text(value)):
        raise BadRecipe("is not a short name")
    return _text(value)


def _keyword(value: Any) -> str:
    """Compared with known words and shown in plans, so it is kept short."""
    return _text(value).lower()[:40]


def _summary(value: Any) -> str:
    return _CONTROL.sub(" ", value[:300]).strip() if isinstance(value, str) else ""


def _figure(value: Any) -> str:
    """Only `models` shows it, so one in an unknown shape is no reason to skip the recipe."""
    return _summary(str(value)[:12]) if isinstance(value, str | int) else ""


def _model_id(value: Any) -> str:
    if not is_model_id(_text(value)):
        raise BadRecipe("is not a Hub id")
    return _text(value)


def _number(value: Any) -> float:
    """Cut to two decimals, so that JSON writes it in a form that reads back the same."""
    match = re.fullmatch(r"(\d{1,6}(\.\d\d?)?)(?(2)\d*)", _text(value), re.ASCII)
    if not match:
        raise BadRecipe("is not a number")
    return float(match[1]) if match[2] else int(match[1])


def _truth(value: Any) -> bool:
    return _text(value).lower() in ("true", "yes", "on")


def _dependencies(value: Any) -> list[dict[str, Any]]:
    """They only feed a warning, so one in an unknown shape is no reason to skip the recipe."""
    entries = [entry for entry in value[:MAX_ITEMS] if isinstance(entry, dict)] if isinstance(value, list) else []
    return [
        {"command": _summary(entry.get("command")), "optional": _truth(str(entry.get("optional"))[:5])}
        for entry in entries
        if "amd" in str(entry.get("brand") or "amd").lower()
    ]


def _by_gpu(entry: Any) -> _Table:
    return _Table(entry, only=_INSTINCT)


_ARGS = [_text]
_ENV = _Table(_text)
_TP = _Either(_number, _by_gpu(_number))
_IMAGE = _Either(_text, _by_gpu(_text))
_FLOORS = _Either(_number, _Table(_number))
_OVERRIDES = _by_gpu({"extra_args": _ARGS, "extra_env": _ENV, "docker_image": _text})
_SETTINGS = {"args": _ARGS, "env": _ENV}
_SWITCH = _SETTINGS | {"hardware": _by_gpu(_keyword), "hardware_overrides": _by_gpu(_SETTINGS)}
_RECIPE = {
    "meta": {"tasks": [_keyword], "description": _summary, "hardware": _by_gpu(_keyword)},
    "model": {
        "model_id": _model_id,
        "architecture": _keyword,
        "parameter_count": _figure,
        "active_parameters": _figure,
        "context_length": _figure,
        "min_vllm_version": _keyword,
        "nightly_required": _truth,
        "docker_image": _IMAGE,
        "base_args": _ARGS,
        "base_env": _ENV,
    },
    "variants": _Table(
        {
            "model_id": _model_id,
            "precision": _keyword,
            "precision_hardware": {"brand": _keyword, "generation": _keyword},
            "supported_hardware": [_keyword],
            "vram_minimum_gb": _number,
            "min_vllm_version": _keyword,
            "nightly_required": _truth,
            "docker_image": _IMAGE,
            "tp": _TP,
            "extra_args": _ARGS,
            "extra_env": _ENV,
            "hardware_overrides": _OVERRIDES,
            "default_modes": _Table(_name),
        }
    ),
    "features": _Table(
        _SWITCH | {"strategies": [_name], "default_mode": _name, "modes": _Table(_SWITCH | {"variants": [_name]})}
    ),
    "opt_in_features": [_name],
    "hardware_opt_in_features": _by_gpu([_name]),
    "hardware_overrides": _OVERRIDES,
    "compatible_strategies": [_name],
    "strategy_hardware": _Table(_by_gpu(_keyword)),
    "strategy_min_gpus": _Either(_number, _Table(_FLOORS)),
    "strategy_overrides": _Table(
        {
            "tp": _TP,
            "extra_args": _ARGS,
            "vllm_args": _ARGS,
            "extra_env": _ENV,
            "env": _ENV,
            "hardware_overrides": _OVERRIDES,
        },
        only=re.compile(r"(single|multi)_node_\w{1,16}"),
    ),
    "dependencies": _dependencies,
}


def is_model_id(text: str) -> bool:
    return _MODEL_ID.fullmatch(text) is not None and ".." not in text


def clean_recipe(document: Any, recipe_id: str) -> dict[str, Any]:
    """The result has `model.model_id` and at least one variant. Cleaning it again changes nothing."""
    if not is_model_id(recipe_id):
        raise BadRecipe("its name is not a Hub id")
    if not isinstance(document, dict) or not isinstance(document.get("model"), dict):
        raise BadRecipe("it has no `model` section")
    recipe: dict[str, Any] = _clean({"meta": document.get("meta"), "model": {}}, _RECIPE, "")
    try:
        recipe = _clean(document, _RECIPE, "")
    except BadRecipe:
        # Recipes for vLLM-Omni follow other rules, and their tasks are all that is needed to refuse them.
        if "omni" not in recipe.get("meta", {}).get("tasks", ()):
            raise
    recipe["model"].setdefault("model_id", recipe_id)
    recipe["variants"] = recipe.get("variants") or {"default": {}}
    return recipe


def _clean(value: Any, shape: Any, path: str) -> Any:
    if isinstance(shape, _Either):
        shape = shape.table if isinstance(value, dict) else shape.plain
    if callable(shape):
        try:
            return shape(value)
        except BadRecipe as error:
            raise BadRecipe(f"{path[1:]} {error}") from None
    if isinstance(shape, list):
        if not isinstance(value, list) or len(value) > MAX_ITEMS:
            raise BadRecipe(f"{path[1:]} is not a list of at most {MAX_ITEMS} entries")
        return [_clean(item, shape[0], path) for item in value if item is not None]
    if value == []:
        return {}
    if not isinstance(value, dict) or len(value) > MAX_ITEMS:
        raise BadRecipe(f"{path[1:] or 'it'} is not a mapping of at most {MAX_ITEMS} entries")
    given = [(key, item) for key, item in value.items() if item is not None]
    if isinstance(shape, dict):
        return {key: _clean(item, shape[key], f"{path}.{key}") for key, item in given if key in shape}
    return {
        _clean(key, _name, f".a key of {path[1:]}"): _clean(item, shape.entry, f"{path}.{key}")
        for key, item in given
        if shape.only is None or shape.only.fullmatch(str(key))
    }
