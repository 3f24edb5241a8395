"""The attention backend follows from the model's sizes and the other settings, and yields to any that is named."""

import pytest

from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.planning.layout_fit import traits_of
from models.model_configs import CONFIGS
from recipes.support import MODEL, ROCM, changed, flags, recipe, run_plan, settings_of

BACKEND, UNIFIED, TRITON = "--attention-backend", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"
WIDE = CONFIGS["gqa"] | {"head_dim": 256}
MANY_HEADS = CONFIGS["gqa"] | {"num_attention_heads": 64, "num_key_value_heads": 2}
IMAGES = {"model_type": "gemma3", "text_config": CONFIGS["padded-groups"]}


def settings(config, document=None, **options):
    return settings_of(document, traits=traits_of(Checkpoint(MODEL, None, "hub", config, 1)), **options)


@pytest.mark.parametrize(
    ("config", "options", "backend"),
    [
        (CONFIGS["gqa"], {}, None),
        (WIDE, {}, UNIFIED),
        (WIDE, {"gpu": "mi355x"}, UNIFIED),
        (WIDE | {"head_dim": 96}, {}, UNIFIED),
        (WIDE | {"head_dim": 512}, {}, None),
        (WIDE | {"v_head_dim": 128}, {}, None),
        (WIDE | {"is_encoder_decoder": True}, {}, None),
        (CONFIGS["mamba2"], {}, UNIFIED),
        (CONFIGS["mamba2-one-group"] | {"layer_types": ["attention"] * 12}, {}, None),
        (CONFIGS["all-sliding"], {}, UNIFIED),
        (CONFIGS["all-sliding"] | {"use_sliding_window": False}, {}, None),
        (CONFIGS["mla"] | {"head_dim": 192}, {}, None),
        (CONFIGS["two-page-sizes"], {}, None),
        (CONFIGS["gqa"] | {"model_type": "gpt_oss"}, {}, UNIFIED),
        (IMAGES, {}, None),
        (IMAGES, {"user": ["--language-model-only"]}, UNIFIED),
        (MANY_HEADS, {"tp": 2}, UNIFIED),
        (MANY_HEADS, {"tp": 4}, None),
        (CONFIGS["gqa"], {"user": ["--block-size", "128"]}, UNIFIED),
        (WIDE, {"user": ["--block-size", "8"]}, None),
        (WIDE, {"gpu": "mi250"}, None),
        (WIDE, {"image": f"{ROCM}:v0.18.1"}, None),
        (WIDE, {"user_env": {"VLLM_ROCM_USE_AITER": "0"}}, TRITON),
        (WIDE, {"user": ["--dtype", "float32"]}, TRITON),
        (WIDE, {"user": ["--dtype", "half"]}, UNIFIED),
        (WIDE, {"user": ["--dtype", "half"], "image": f"{ROCM}:v0.25.1"}, TRITON),
        (WIDE, {"user": ["--kv-cache-dtype", "turboquant_k8v4"]}, None),
        (WIDE, {"user": ["--speculative-config", '{"method": "mtp"}']}, UNIFIED),
        (WIDE, {"user": ["-sc.method", "dflash"]}, None),
        (WIDE, {"user": ["-ac.backend", "ROCM_ATTN"]}, None),
        (WIDE, {"user": ["--attention-config", '{"backend": "ROCM_ATTN"}']}, None),
        (WIDE, {"user": ["--attention-back", "ROCM_ATTN"]}, None),
    ],
)
def test_the_backend_follows_the_rule(config, options, backend):
    result = settings(config, **options)
    assert flags(result).get(BACKEND) == backend
    assert (BACKEND in changed(result)) == (backend is not None)


def test_a_named_backend_stays():
    assert flags(settings(WIDE, user=[BACKEND, "ROCM_ATTN"]))[BACKEND] == "ROCM_ATTN"
    assert flags(settings(WIDE, recipe([BACKEND, "ROCM_AITER_FA"])))[BACKEND] == "ROCM_AITER_FA"
    assert flags(settings(WIDE, recipe([BACKEND, "FLASHINFER"])))[BACKEND] == UNIFIED


def test_our_speed_settings_are_marked_for_a_retry_to_drop():
    plan = run_plan("--gpu", "mi300x", "--gpu-count", 2, "--offline", "--goal", "latency", "--explain")
    marked = {name for name, origin in plan["origins"].items() if origin.startswith("speed")}
    assert marked == {BACKEND, "NCCL_MIN_NCHANNELS"}
