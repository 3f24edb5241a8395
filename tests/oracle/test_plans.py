"""vLLM's own ROCm code judges a fixed set of plans, for gfx942 and gfx950."""

import pytest

from instinct_serve.files import bundled
from instinct_serve.recipes.names import flags_in, names_in
from instinct_serve.versions import parse_version
from models.model_configs import CONFIGS, model_files, write_folder
from oracle.ask import ask
from oracle.install import VERSION
from recipes.support import ROCM, run_plan
from rig.needs import need_rig

pytestmark = [pytest.mark.rig, pytest.mark.vllm]

WIDE = CONFIGS["gqa"] | {"head_dim": 256}
FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}}
SINKS = CONFIGS["gqa"] | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4"},
}
# Each is a config and the arguments of `plan`.
PLANS = {
    "default model": (bundled("checkpoints")["models"]["Qwen/Qwen3.5-9B"]["config"], ()),
    "dense": (CONFIGS["gqa"], ()),
    "dense, FP8, latency": (CONFIGS["gqa"] | FP8, ("--goal", "latency")),
    "experts, throughput": (CONFIGS["moe"], ("--goal", "throughput")),
    "MLA": (CONFIGS["mla"] | {"num_key_value_heads": 16}, ()),
    "sinks": (SINKS, ()),
    "window": (CONFIGS["all-sliding"], ()),
    "two head sizes": (CONFIGS["two-page-sizes"], ()),
    "Mamba hybrid": (CONFIGS["mamba2"], ()),
    "delta net, FP8 cache": (CONFIGS["delta-net"] | {"head_dim": 256}, ("--", "--kv-cache-dtype", "fp8")),
    "heads of 96": (CONFIGS["gqa"] | {"head_dim": 96}, ()),
    "wide heads, no AITER": (WIDE, ("--env", "VLLM_ROCM_USE_AITER=0")),
    "large blocks": (CONFIGS["gqa"], ("--", "--block-size", "128")),
}
# Each is a config, vLLM's arguments, and words of its refusal.
FAULTY = {
    "removed flag": (CONFIGS["gqa"], ["--swap-space", "4"], "--swap-space"),
    "odd TP": (CONFIGS["gqa"], ["--tensor-parallel-size", "3"], "divisible"),
    "backend without sinks": (SINKS, ["--attention-backend", "ROCM_ATTN"], "sinks"),
    "bitsandbytes": (CONFIGS["gqa"] | {"quantization_config": {"quant_method": "bitsandbytes"}}, [], "bitsandbytes"),
}
UNAIDED = "wide heads, left to vLLM"


def planned(folder, gpu, config, args):
    write_folder(folder, model_files(**config))
    plan = run_plan(folder, "--gpu", gpu, "--gpu-count", 4, "--offline", "--image", f"{ROCM}:v{VERSION}", *args)
    assert "error" not in plan, plan
    return {"config": config, "env": plan["env"], "args": plan["vllm_args"]}


@pytest.mark.parametrize("gpu", ["MI300X", "MI355X"])
def test_vllm_accepts_every_plan_and_rejects_the_faulty_ones(gpu, tmp_path):
    need_rig(vllm=True)
    aiter = {"VLLM_ROCM_USE_AITER": "1"}
    plans = {name: planned(tmp_path / str(n), gpu, *case) for n, (name, case) in enumerate(PLANS.items())}
    plans |= {name: {"config": config, "env": aiter, "args": args} for name, (config, args, _) in FAULTY.items()}
    answers = ask(gpu, plans | {UNAIDED: {"config": WIDE, "env": aiter, "args": []}})
    verdicts = answers.verdicts

    assert {name: verdicts[name]["error"] for name in PLANS if verdicts[name]["error"]} == {}
    assert [name for name in PLANS if verdicts[name]["lacks_kernel"] or not verdicts[name]["backends"]] == []
    assert verdicts["dense"]["backends"] == ["RocmAttentionBackend"]
    assert verdicts[UNAIDED]["lacks_kernel"]
    for name, (*_, words) in FAULTY.items():
        assert words in str(verdicts[name]["error"]), name

    # The tables that plans are checked against must be those of this release.
    release = parse_version(VERSION)
    assert names_in("flags", release) <= set(answers.flags)
    assert set(answers.flags) - flags_in(release) == {"-h", "--help"}
    assert {name for names in bundled("removed")["architectures"].values() for name in names} == answers.removed.keys()
