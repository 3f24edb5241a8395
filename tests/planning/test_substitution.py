"""Quantized checkpoints stand in for one that does not fit: in order, estimated, and shown."""

import pytest

from instinct_serve.models import hub as hub_client
from planning.ladder_support import AWQ, FP8, MXFP4, NATIVE, Shelf, layout_of, plan, refusal, value, warned, why
from recipes.support import MODEL, recipe

RECIPES_FP8, RECIPES_AWQ = "others/Wren-7B-FP8-dynamic", "others/Wren-7B-AWQ"
VARIANTS = {
    "default": {"precision": "bf16", "vram_minimum_gb": 300},
    "awq": {"model_id": RECIPES_AWQ, "precision": "int4", "vram_minimum_gb": 80},
    "fp8": {"model_id": RECIPES_FP8, "precision": "fp8", "vram_minimum_gb": 150, "extra_args": ["--seed", "7"]},
    "small": {"model_id": "acme/Wren-1B-FP8", "precision": "fp8", "vram_minimum_gb": 2},
}
IN_ORDER = {
    RECIPES_FP8: FP8,
    f"{MODEL}-FP8": FP8,
    "amd/Wren-7B-FP8-KV": FP8,
    RECIPES_AWQ: AWQ,
    f"{MODEL}-AWQ": AWQ,
    "amd/Wren-7B-MXFP4": MXFP4,
}


@pytest.fixture
def shelf(hub, tmp_path):
    shelf = Shelf(hub, tmp_path)
    shelf.recipe(recipe(variants=VARIANTS))
    shelf.checkpoint(250)
    shelf.checkpoint(1, "acme/Wren-1B-FP8", **FP8)
    return shelf


def publish(shelf, too_large=0):
    """The first `too_large` of them do not fit, whatever the recipe says."""
    for place, (name, config) in enumerate(IN_ORDER.items()):
        shelf.checkpoint(200 if place < too_large else 100, name, **config)


def test_more_gpus_come_before_fewer_bits(shelf):
    publish(shelf)
    planned = plan()
    assert (planned["model_id"], layout_of(planned), why(planned, "model_id")) == (MODEL, (2, 1, 1), None)


@pytest.mark.parametrize("place", range(len(IN_ORDER)))
def test_native_precision_first_then_recipe_publisher_and_amd(shelf, place):
    publish(shelf, too_large=place)
    planned, expected = plan(gpus=1), list(IN_ORDER)[place]
    assert (planned["model_id"], planned["weight_memory_gb"]) == (expected, 100)
    assert warned(planned, "emulated") == (IN_ORDER[expected] is not FP8)


def test_mxfp4_comes_before_int4_where_it_is_native(shelf):
    shelf.checkpoint(400)
    for name in (RECIPES_AWQ, "amd/Wren-7B-MXFP4"):
        shelf.checkpoint(100, name, **IN_ORDER[name])
    assert plan(gpus=1, gpu="mi355x")["model_id"] == "amd/Wren-7B-MXFP4"


def test_the_substitution_is_shown_with_the_way_back(shelf):
    publish(shelf)
    planned = plan(gpus=1)
    reason = why(planned, "model_id")
    assert f"{RECIPES_FP8} (fp8) stands in for {MODEL}" in reason and "The original fits on 2 MI300X" in reason
    assert (planned["variant"], planned["precision"], value(planned, "--seed")) == ("fp8", "fp8", "7")
    assert MODEL in planned["precision_reason"]


def test_a_refusal_lists_all_that_was_tried(shelf):
    publish(shelf, too_large=len(IN_ORDER))
    shelf.checkpoint(100, RECIPES_FP8, gated=True, **FP8)
    tried = {one["model_id"]: one["why"] for one in plan(gpus=1)["tried"]}
    assert list(tried) == [MODEL, *IN_ORDER]
    assert "gated" in tried[RECIPES_FP8] and "200.0 GiB for weights" in tried[RECIPES_AWQ]


@pytest.mark.parametrize("args", [("--variant", "default"), ("--", "--revision", "main")])
def test_a_checkpoint_that_was_named_exactly_stays(shelf, args):
    publish(shelf)
    assert [one["model_id"] for one in plan(*args, gpus=1)["tried"]] == [MODEL]


def test_the_users_context_is_no_reason_to_substitute(shelf):
    publish(shelf)
    shelf.checkpoint(150)
    text = refusal(plan("--max-model-len", NATIVE, gpus=1), "does_not_fit")
    assert f"{RECIPES_FP8} (fp8) would hold the whole context" in text


def test_a_substitute_must_hold_the_users_context(shelf):
    publish(shelf)
    shelf.checkpoint(150, RECIPES_FP8, **FP8)
    assert plan("--max-model-len", NATIVE, gpus=1)["model_id"] == f"{MODEL}-FP8"


def test_what_cannot_be_estimated_is_only_suggested(shelf):
    assert "--variant fp8 should fit" in refusal(plan("--offline", gpus=1), "does_not_fit")
    assert "--variant" not in refusal(plan("--offline", gpus=1, gpu="mi210"), "does_not_fit")


def test_a_copy_does_not_inherit_the_recipes_quantization(shelf):
    shelf.checkpoint(400)
    shelf.checkpoint(100, f"{MODEL}-AWQ", **AWQ)
    shelf.recipe(recipe(args=["--quantization", "fp8", "--seed", "7"]))
    planned = plan(gpus=1)
    assert (planned["model_id"], value(planned, "--seed")) == (f"{MODEL}-AWQ", "7")
    assert (value(planned, "--quantization"), bool(why(planned, "--quantization"))) == (None, True)


def test_a_checkpoint_that_could_not_be_looked_up_is_not_said_to_be_absent(shelf, hub, monkeypatch):
    monkeypatch.setattr(hub_client, "RETRY_SECONDS", 0)
    shelf.checkpoint(300)
    shelf.checkpoint(100, f"{MODEL}-FP8", **FP8)
    hub.fail_with(429, times=2, path=f"{MODEL}-FP8")
    result = plan(gpus=1)
    assert "not all could be looked up" in refusal(result, "does_not_fit")
    assert result["tried"][-1:] == [{"model_id": f"{MODEL}-FP8", "why": "it is not known whether it exists"}]
    assert plan(gpus=1)["model_id"] == f"{MODEL}-FP8"
