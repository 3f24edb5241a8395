"""Turn a model's name, as people type or paste it, into a Hub id or a folder."""

import os
import re
from urllib.parse import unquote, urlsplit

from instinct_serve.errors import Refusal

DEFAULT_MODEL = "Qwen/Qwen3.5-9B"
_LONGEST = 1024
_PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "blog", "docs")
# Spaces, quotes and the invisible characters that come along when a name is copied from a page.
_WRAPPING = " \t\r\n\u00a0\u200b\ufeff\"'`<>\u2018\u2019\u201c\u201d"
_FIX = f"Give a Hub id such as {DEFAULT_MODEL}, its URL, or a folder that starts with /, ./ or ~."
_PUBLISHERS_SUFFIXES = ("FP8", "GPTQ-Int4", "AWQ")
_AMD_SUFFIXES = ("FP8-KV", "MXFP4")
_PRECISION_SUFFIX = re.compile(r"-(BF16|FP16|FP8(-KV|-dynamic)?|GPTQ-Int[48]|AWQ|(MX|NV)FP4)$", re.IGNORECASE)


def is_folder(model: str) -> bool:
    return model in (".", "..") or model.startswith(("/", "./", "../", "~"))


def is_hub_id(text: str) -> bool:
    return bool(re.fullmatch(f"{_PART}/{_PART}", text)) and "--" not in text and ".." not in text


def normalize_model(text: str) -> str:
    """A Hub id (in the case typed: the Hub and the cache settle that), or a folder as typed."""
    model = text.strip(_WRAPPING)
    if not model:
        raise Refusal("usage", "The model's name is empty.", _FIX)
    if len(model) > _LONGEST:
        raise Refusal("usage", f"The model's name is longer than {_LONGEST} characters.", _FIX)
    if model.startswith("-") or not model.isprintable():
        raise Refusal("usage", f"{model!r} starts with a dash or holds a control character.", _FIX)
    if is_folder(model):
        return model
    model_id = re.sub(r"\s*/\s*", "/", _from_url(model)).rstrip("/").removesuffix(".git")
    if not is_hub_id(model_id):
        raise Refusal("model_not_found", f"{model_id!r} is not a Hub id of the form publisher/name.", _FIX)
    return model_id


def quantized_ids(model_id: str) -> tuple[str, ...]:
    """Ids under which quantized copies are usually published: the same publisher's first, then AMD's."""
    if not is_hub_id(model_id):
        return ()
    publisher, _, name = model_id.partition("/")
    base = _PRECISION_SUFFIX.sub("", name)
    own = [f"{publisher}/{base}-{suffix}" for suffix in _PUBLISHERS_SUFFIXES]
    amd = [f"amd/{base.removeprefix('Meta-')}-{suffix}" for suffix in _AMD_SUFFIXES]
    return tuple(found for found in (*own, *amd) if found.lower() != model_id.lower() and is_hub_id(found))


def _from_url(model: str) -> str:
    if model.lower().startswith("hf://"):
        return model[len("hf://") :].removeprefix("models/")
    if "://" not in model and model.partition("/")[0].lower() not in _HUB_HOSTS:
        return model
    try:
        url = urlsplit(model if "://" in model else f"https://{model}")
        host, mirror = url.hostname, urlsplit(os.environ.get("HF_ENDPOINT", "")).hostname
    except ValueError:
        raise Refusal("usage", "The model's URL is malformed.", _FIX) from None
    if not host or host not in (*_HUB_HOSTS, mirror):
        # Only the host is repeated: a URL may hold a password.
        raise Refusal("usage", f"{host or 'That URL'} is not the Hugging Face Hub.", _FIX)
    parts = [unquote(part) for part in url.path.split("/") if part]
    if parts and parts[0] in _NOT_MODELS:
        raise Refusal("model_not_found", f"That URL leads to the Hub's {parts[0]}, not to a model.", _FIX)
    return "/".join(parts[:2])
