"""The `models` command."""

import subprocess

import pytest

from instinct_serve.recipes.sync import sync
from recipes.support import MODEL, STABLE, recipe, write_checkout
from rig.cli import run_script, script_argv

FIGURES = ("parameters_b", "context_length", "tool_calling", "rough_tokens_per_s")


@pytest.fixture(autouse=True)
def synced(isolated, tmp_path):
    variants = {
        "default": {"precision": "bf16", "vram_minimum_gb": 300},
        "fp8": {"model_id": f"{MODEL}-FP8", "precision": "fp8", "vram_minimum_gb": 150},
    }
    recipes = {
        MODEL: recipe(variants=variants, meta={"tasks": ["text"], "hardware": {"mi300x": "verified"}}),
        "acme/Wren-Voice": recipe(meta={"tasks": ["omni"]}),
        "acme/Wren-Huge": recipe(variants={"default": {"precision": "fp8", "vram_minimum_gb": 5000}}),
        "acme/Wren-Next": recipe(model={"min_vllm_version": "nightly"}),
        **{f"acme/Filler-With-A-Long-Name-{number}B-Instruct": recipe() for number in range(60)},
    }
    sync(write_checkout(tmp_path, recipes), STABLE)


def models(*args):
    return run_script("serve", "models", "--offline", *args)


def placed(listed):
    return [{key: value for key, value in model.items() if key not in FIGURES} for model in listed["models"]]


def test_it_shows_size_context_tools_and_speed_and_leaves_open_what_is_not_stated(tmp_path):
    sized = {"architecture": "dense", "parameter_count": "7.5B", "active_parameters": "7.5B", "context_length": 32768}
    variants = {"default": {"vram_minimum_gb": 20}, "small": {"model_id": "acme/Wren-1B", "vram_minimum_gb": 3}}
    variants = {name: variant | {"precision": "bf16"} for name, variant in variants.items()}
    odd = {"architecture": "moe", "parameter_count": "1.2T", "active_parameters": "16 experts", "context_length": [1]}
    recipes = {
        MODEL: recipe(model=sized, variants=variants, features={"tool_calling": {"args": ["--tool-call-parser", "x"]}}),
        "acme/Wren-Odd": recipe(model=odd, features={}),
        "acme/Wren-Scout-17B-16E": recipe(model={"architecture": "moe"}, features={}),
    }
    sync(write_checkout(tmp_path / "sizes", recipes), STABLE)
    small, usual, unsure, scout = (
        [one[key] for key in FIGURES] for one in models("wren", "--gpu", "mi300x").json["models"]
    )
    assert (small[:3], usual[:3]) == ([1, None, True], [7.5, 32768, True])
    assert (unsure, scout) == ([1200, None, None, None], [None] * 4)
    assert 100 < usual[3] < 5300 / 15 < small[3]  # 5,300 GB a second, and 15 GB to read for each token
    shown = [line.split() for line in models("wren", "--gpu", "mi300x", "--format", "text").stdout.splitlines()]
    assert [MODEL, "7.5B", "bf16", "1", "32K", "yes", str(usual[3])] in shown
    assert ["acme/Wren-Odd", "1.2T", "bf16", "1", "?", "?", "?"] in shown


def test_it_lists_the_variant_that_fits():
    one = models("wren", "--gpu", "MI300X").json
    assert placed(one) == [
        {"model_id": f"{MODEL}-FP8", "precision": "fp8", "gpus": 1, "verified": True},
        {"model_id": "acme/Wren-Next", "precision": "bf16", "gpus": 1, "verified": False, "needs_nightly": True},
    ]
    assert (one["too_large_count"], f"plan {MODEL}-FP8 --gpu mi300x" in one["next"]) == (1, True)
    eight = models("wren 7b", "--gpu", "mi325x", "--gpu-count", 8).json
    assert placed(eight) == [{"model_id": MODEL, "precision": "bf16", "gpus": 2, "verified": False}]


def test_the_json_stays_short_and_says_how_to_see_the_rest():
    short, whole = models("--gpu", "mi300x"), models("--gpu", "mi300x", "--all").json
    assert len(short.stdout) < 4608
    assert short.json["more"].startswith(f"{len(whole['models']) - len(short.json['models'])} more")


def test_a_near_miss_gets_suggestions():
    assert "Qwen/Qwen3.5-9B" in models("qwen3.5-9c", "--gpu", "mi300x", "--format", "text").stdout


@pytest.mark.parametrize("args", [["--gpu", "h100"], ["--gpu-count", 2], ["--gpu", "mi300x", "--gpu-count", 0]])
def test_bad_hardware_is_a_usage_error(args):
    assert models(*args).code == 2


def test_offline_needs_only_the_standard_library(monkeypatch):
    monkeypatch.setenv("INSTINCT_NO_INSTALL", "1")
    python, *rest = script_argv("serve", "models", "wren", "--gpu", "mi300x", "--offline")
    assert MODEL in subprocess.run([python, "-S", *rest], capture_output=True, text=True, check=True).stdout


def test_without_gpu_it_reads_the_host(gpu_host):
    listed = gpu_host.run_script("serve", "models", "wren-7b", "--offline", via="openssh").json
    assert (listed["product"], listed["gpu_count"], listed["models"][0]["model_id"]) == ("MI300X", 8, MODEL)
    assert "--host" in listed["next"]


def test_variants_are_listed_where_they_are_other_models_or_asked_for(tmp_path):
    variants = {"default": {}, "fp8": {"model_id": f"{MODEL}-FP8"}, "small": {"model_id": "acme/Wren-1B"}}
    sync(write_checkout(tmp_path / "sizes", {MODEL: recipe(variants=variants)}), STABLE)
    for text, listed in {"wren": ["acme/Wren-1B", MODEL], "wren fp8": [f"{MODEL}-FP8"]}.items():
        assert [model["model_id"] for model in models(text, "--gpu", "mi300x").json["models"]] == listed
