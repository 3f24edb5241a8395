"""Against public start-ups of real vLLM, and every config kept with them."""

import json
from pathlib import Path

import pytest

from instinct_serve.hardware import GIB
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.fit import EngineSettings, cache_tokens, estimate_fit
from instinct_serve.versions import parse_version

CORPUS = Path(__file__).resolve().parents[3] / "shared" / "corpus"
pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason="needs the public data in ../shared")


def checkpoint_of(name):
    return Checkpoint(name, None, "hub", json.loads((CORPUS / "configs" / name).read_text()), GIB)


def test_every_config_gets_an_answer_and_chat_models_a_known_layout():
    index = json.loads((CORPUS / "configs" / "INDEX.json").read_text())
    fits = {name: estimate_fit(checkpoint_of(name), 192, EngineSettings()) for name in index}
    assert all(fit.recommended_max_model_len for fit in fits.values())
    doubted = [name for name, fit in fits.items() if "unknown" in " ".join(fit.warnings)]
    kinds = {index[name].get("layout") or checkpoint_of(name).config["model_type"] for name in doubted}
    assert kinds == {"compressed-mla", "encoder-decoder", "encoder-reranker", "deepseek_v4", "minimax_m3"}


def test_logged_token_counts():
    errors = []
    for seen in json.loads((CORPUS / "startups.json").read_text()):
        if not all(seen.get(key) for key in ("config", "available_kv_gib", "kv_tokens")):
            continue
        flags = seen.get("flags", "")
        settings = EngineSettings(
            tp=seen.get("tp", 1),
            pp=seen.get("pp", 1),
            dcp=8 if "decode-context-parallel-size 8" in flags else 1,
            vllm_version=parse_version(seen.get("vllm_version", "")),
            max_model_len=seen.get("max_model_len", 8192),
            kv_cache_dtype=seen.get("kv_cache_dtype", "auto"),
            prefix_caching=seen.get("prefix_caching"),
            max_num_batched_tokens=seen.get("max_num_batched_tokens"),
            mamba_ssm_cache_dtype="float16" if "mamba-ssm-cache-dtype float16" in flags else "auto",
        )
        tokens = cache_tokens(checkpoint_of(seen["config"]), settings, int(seen["available_kv_gib"] * GIB), 141)
        errors.append(abs(tokens / seen["kv_tokens"] - 1))
    print(f"{len(errors)} start-ups, {sum(error <= 0.01 for error in errors)} within 1%, worst {max(errors):.1%}")
    assert max(errors) < 0.025
    assert sum(error <= 0.01 for error in errors) > 0.9 * len(errors)
