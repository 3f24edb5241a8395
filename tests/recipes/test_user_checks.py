"""The user's own flags and variables get a warning, and stay as they are."""

import pytest

from recipes.support import ROCM, changed, flags, recipe, settings_of, words


def warnings_of(given, tag):
    env = dict([given.split("=")]) if not given.startswith("-") else {}
    user = [] if env else given.split(" ")
    settings = settings_of(recipe(), image=f"{ROCM}:{tag}", user=user, user_env=env)
    assert env.items() <= settings.env.items()
    assert set(user) <= set(words(settings))
    return settings.warnings


@pytest.mark.parametrize(
    ("given", "tag", "told"),
    [
        ("--swap-space 16", "v0.33.0", "no longer has your --swap-space"),
        ("--disable-log-requests", "v0.20.0", "--enable-log-requests"),
        ("--guided-decoding-backend xgrammar", "v0.33.0", "--structured-outputs-config"),
        ("--mamba-cache-mode align", "v0.35.0", "no longer has"),
        ("--language-model-only", "v0.14.0", "lacks your --language-model-only"),
        ("--max-num-seq-s 4", "v0.33.0", "Did you mean --max-num-seqs?"),
        ("--enable-prefix-cashing", "nightly", "may. Did you mean --enable-prefix-caching?"),
        ("--brand-new-thing", "v0.40.0", "vLLM 0.35.0 does not know your --brand-new-thing; this image's release may."),
        ("--enable-log", "v0.33.0", "Write it in full"),
        ("-cc.use_cudagraph false", "v0.33.0", "cudagraph_mode"),
        ("--attention-backend ROCM_AITER_UNIFIED", "v0.33.0", "Did you mean ROCM_AITER_UNIFIED_ATTN?"),
        ("--tool-call-parser qwen3-coder", "v0.33.0", "Did you mean qwen3_coder?"),
        ("--attention-backend FLASHINFER", "v0.33.0", "NVIDIA"),
        ('--kernel-config {"moe_backend":"flashinfer_cutlass"}', "v0.33.0", "NVIDIA"),
        ("--allowed-local-media-path /", "v0.33.0", "the whole container"),
        ("--allowed-local /data", "v0.33.0", "read files"),
        ("--load-format dummy", "v0.33.0", "random weights"),
        ("VLLM_ATTENTION_BACKEND=TRITON_ATTN", "v0.33.0", "Use --attention-backend"),
        ("VLLM_USE_V1=1", "v0.33.0", "no longer has"),
        ("VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION=1", "v0.33.0", "does not heed"),
        ("VLLM_ROCM_USE_AITTER=1", "v0.33.0", "Did you mean VLLM_ROCM_USE_AITER?"),
        ("VLM_ROCM_USE_AITER=1", "v0.33.0", "Did you mean VLLM_ROCM_USE_AITER?"),
        ("VLLM_USE_DEEP_GEMM=1", "v0.33.0", "NVIDIA"),
        ("VLLM_USE_FASTOKENS=1", "v0.35.0", "package"),
        ("VLLM_SERVER_DEV_MODE=1", "v0.33.0", "every client"),
    ],
)
def test_a_fault_is_named_once(given, tag, told):
    (warning,) = warnings_of(given, tag)
    assert told in warning


@pytest.mark.parametrize(
    ("given", "tag"),
    [
        ("--swap-space 16", "v0.17.1"),
        ("--disable-log-requests", "v0.33.0"),
        ("--disable-prefix-caching", "v0.35.0"),
        ("--no-enable-prefix-caching", "v0.33.0"),
        ("--enforce-eag", "v0.33.0"),
        ("-O3", "v0.33.0"),
        ("-cc.cudagraph_mode PIECEWISE", "v0.33.0"),
        ("--attention-backend triton_attn", "v0.33.0"),
        ("--mm-encoder-attn-backend FLASH_ATTN", "v0.33.0"),
        ("--tool-parser-plugin own.py --tool-call-parser own", "v0.33.0"),
        ("--no-enable-mm-embeds", "v0.33.0"),
        ("--some-old-flag", "v0.9.0"),
        ("VLLM_ATTENTION_BACKEND=TRITON_ATTN", "v0.14.1"),
        ("VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION=1", "v0.18.1"),
        ("VLLM_USE_DEEP_GEMM=0", "v0.33.0"),
        ("VLLM_SERVER_DEV_MODE=0", "v0.33.0"),
        ("NCCL_DEBUG=INFO", "v0.33.0"),
    ],
)
def test_a_sound_setting_gets_no_warning(given, tag):
    assert warnings_of(given, tag) == ()


@pytest.mark.parametrize(("tag", "stays"), [("v0.34.0", True), ("v0.35.0", False), ("nightly", False), ("wren", True)])
def test_a_recipes_flag_goes_with_the_release_that_removed_it(tag, stays):
    settings = settings_of(recipe(["--mamba-cache-mode", "align"]), image=f"{ROCM}:{tag}")
    assert ("--mamba-cache-mode" in flags(settings)) == stays != ("--mamba-cache-mode" in changed(settings))


def test_a_recipe_loses_a_package_that_the_image_lacks_and_an_examples_limit_of_one_request():
    limits = ["--max-num-seqs", "1", "--max-num-batched-tokens", "1024"]
    settings = settings_of(recipe(limits, {"VLLM_USE_FASTOKENS": "1"}))
    dropped = {*limits[::2], "VLLM_USE_FASTOKENS"}
    assert dropped <= changed(settings)
    assert not dropped & {*flags(settings), *settings.env}
    for_amd = settings_of(recipe(hardware_overrides={"amd": {"extra_args": limits}}))
    assert flags(for_amd)["--max-num-seqs"] == "1"
