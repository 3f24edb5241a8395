"""--goal chooses the layout, and takes settings that were benchmarked."""

import pytest

from instinct_serve.planning.fault_rules import rules
from planning.ladder_support import BLOCK_FP8, EXPERTS, MXFP4, NATIVE, Shelf, layout_of, plan, value, why
from recipes.support import ROCM, recipe

BACKEND, FLASH = "--attention-backend", "ROCM_AITER_FA"
FUSED = "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"


@pytest.fixture
def shelf(hub, tmp_path):
    return Shelf(hub, tmp_path)


@pytest.mark.parametrize(("gpus", "tp"), [(1, 1), (6, 4), (8, 8), (64, 8)])
def test_latency_takes_the_widest_tp_of_one_board(shelf, gpus, tp):
    shelf.checkpoint(16)
    planned = plan("--goal", "latency", gpus=gpus)
    assert (layout_of(planned), value(planned, "--max-num-batched-tokens")) == ((tp, 1, 1), "8192")
    assert f"TP {tp} for --goal latency" in why(planned, "--tensor-parallel-size")


@pytest.mark.parametrize(
    ("weights_gb", "gpus", "tp", "dp"), [(16, 8, 1, 8), (16, 7, 1, 7), (140, 8, 2, 4), (400, 8, 4, 2), (700, 8, 8, 1)]
)
def test_throughput_takes_replicas_that_hold_the_whole_context(shelf, weights_gb, gpus, tp, dp):
    shelf.checkpoint(weights_gb)
    planned = plan("--goal", "throughput", gpus=gpus)
    assert (layout_of(planned), len(planned["gpus"]), planned["max_model_len"]) == ((tp, 1, dp), tp * dp, NATIVE)
    assert ("no second replica" in why(planned, "--data-parallel-size")) == (dp == 1)


@pytest.mark.parametrize(
    ("args", "layout"),
    [
        (("--goal", "throughput", "--tp", 4), (4, 1, 2)),
        (("--goal", "throughput", "--", "-dp", 2), (1, 1, 2)),
        (("--goal", "latency", "--tp", 2), (2, 1, 1)),
    ],
)
def test_the_users_sizes_beat_the_goal(shelf, args, layout):
    shelf.checkpoint(16)
    assert layout_of(plan(*args)) == layout


@pytest.mark.parametrize(
    ("config", "tag", "gpus", "dp"), [({}, "v0.33.0", 7, 6), (BLOCK_FP8, "v0.28.0", 8, 6), (BLOCK_FP8, "v0.33.0", 8, 8)]
)
def test_replicas_must_divide_the_experts(shelf, config, tag, gpus, dp):
    shelf.checkpoint(30, **EXPERTS, **config)
    assert layout_of(plan("--goal", "throughput", "--image", f"{ROCM}:{tag}", gpus=gpus)) == (1, 1, dp)


def test_expert_parallelism_is_taken_only_for_the_architecture_that_gained_from_it(shelf):
    shelf.checkpoint(30, **EXPERTS)
    shelf.recipe(recipe(compatible_strategies=["single_node_tp", "single_node_dep"]))
    assert "--enable-expert-parallel" not in plan("--goal", "throughput")["vllm_args"]
    shelf.checkpoint(30, **EXPERTS | {"model_type": "minimax_m2"})
    planned = plan("--goal", "throughput", gpus=7)
    assert (layout_of(planned), bool(why(planned, "--enable-expert-parallel"))) == ((1, 1, 7), True)
    assert "--enable-expert-parallel" not in plan("--goal", "latency")["vllm_args"]


def test_an_unread_model_that_may_have_experts_gets_a_power_of_two(shelf):
    assert layout_of(plan("--goal", "throughput", "--offline", gpus=7)) == (1, 1, 4)


def test_across_nodes_it_says_that_the_layout_stays(shelf):
    shelf.checkpoint(1400)
    assert "stays TP 8 x PP 2" in why(plan("--goal", "throughput", "--nodes", 2), "--goal")


def test_capacity_counts_the_replicas(shelf):
    shelf.checkpoint(16)
    one, four = (plan("--tp", 1, "--", "-dp", dp)["fit"]["full_length_requests"] for dp in (1, 4))
    assert (one, four) == (3, 12)


@pytest.mark.parametrize(
    ("config", "flags", "gpu", "taken"),
    [
        ({}, ["--goal", "throughput"], "mi300x", True),
        (EXPERTS, ["--goal", "latency"], "mi355x", True),
        ({}, [], "mi300x", False),
        ({}, ["--goal", "latency"], "mi300x", False),
        ({}, ["--goal", "throughput"], "mi355x", False),
        ({}, ["--goal", "throughput"], "mi250", False),
        ({"head_dim": 64}, ["--goal", "throughput"], "mi300x", False),
        ({"sliding_window": 4096, "model_type": "mistral"}, ["--goal", "throughput"], "mi300x", False),
        ({}, ["--goal", "throughput", "--image", f"{ROCM}:v0.18.0"], "mi300x", False),
        ({}, ["--goal", "throughput", "--env", "VLLM_ROCM_USE_AITER=0"], "mi300x", False),
        ({}, ["--goal", "throughput", "--", BACKEND, "ROCM_ATTN"], "mi300x", False),
    ],
)
def test_a_benchmarked_backend_is_taken_only_within_its_evidence(shelf, config, flags, gpu, taken):
    shelf.checkpoint(16, **config)
    planned = plan("--explain", *flags, gpu=gpu, gpus=1)
    assert (value(planned, BACKEND) == FLASH) == taken
    assert planned["origins"].get(BACKEND, "").startswith("speed: benchmarked, https://") == taken


def test_a_benchmarked_setting_that_meets_a_known_fault_is_left_out(shelf):
    shelf.checkpoint(16)
    fusion = ("--", "-cc", '{"pass_config": {"fuse_qk_norm_rope_kvcache": true}}')
    span = next(one for one in rules() if one.id == "rope-cache-fusion").since
    image = ("--image", f"{ROCM}:v{'.'.join(map(str, span))}", "--goal", "throughput")
    assert (value(plan(*image), BACKEND), value(plan(*image, *fusion), BACKEND)) == (FLASH, None)


def test_the_other_benchmarked_settings(shelf):
    shelf.checkpoint(16)
    old, new = (plan("--goal", "throughput", "--image", f"{ROCM}:{tag}", gpus=1) for tag in ("v0.13.0", "v0.14.0"))
    assert ["--async-scheduling" in one["vllm_args"] for one in (old, new)] == [True, False]

    shelf.checkpoint(60, **EXPERTS | {"model_type": "gpt_oss", "head_dim": 64})
    assert [value(plan(*goal), "--block-size") for goal in (["--goal", "latency"], [])] == ["64", None]

    shelf.checkpoint(60, **EXPERTS | MXFP4 | {"model_type": "kimi_k2", "n_shared_experts": 1})
    assert [plan("--goal", "latency", gpu=gpu)["env"].get(FUSED) for gpu in ("mi355x", "mi300x")] == ["1", None]
