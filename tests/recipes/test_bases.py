"""A folder, a fine-tune or a quantized copy gets its base model's recipe, less what only the original can use."""

import json

import pytest

from instinct_serve.files import bundled
from instinct_serve.hardware import GIB
from instinct_serve.recipes.sync import sync
from models.model_configs import CONFIGS, model_files, write_folder
from planning.ladder_support import FP8, plan, value, why
from recipes.support import MODEL, STABLE, recipe, write_checkout

BASE = "Qwen/Qwen3-32B"
CONFIG = bundled("checkpoints")["models"][BASE]["config"]
THINKS = "<think></think> enable_thinking <tool_call>"
RECIPE = recipe(
    ["--trust-remote-code", "--max-num-seqs", "77", "--moe-backend", "triton"],
    features={
        "reasoning": {"args": ["--reasoning-parser", "qwen3"]},
        "spec_decoding": {"args": ["--speculative-config", '{"method":"mtp","num_speculative_tokens":1}']},
    },
    variants={
        "default": {"precision": "bf16"},
        "fp8": {"precision": "fp8", "model_id": f"{BASE}-FP8", "extra_env": {"FOR_FP8": "1"}},
    },
)


@pytest.fixture
def folder(tmp_path):
    sync(write_checkout(tmp_path / "recipes", {BASE: RECIPE, MODEL: recipe(["--max-num-seqs", "55"])}), STABLE)

    def make(name="checkpoint-500", template=THINKS, config=CONFIG, **changes):
        files = {
            "config.json": json.dumps(config | changes),
            "tokenizer_config.json": json.dumps({"chat_template": template}),
            "model.safetensors": GIB,
        }
        return write_folder(tmp_path / name, files)

    return make


def test_a_folder_gets_the_recipe_of_its_config_and_says_so(folder):
    result = plan("--offline", model=(path := folder(vocab_size=151940)))
    assert (result["model_id"], result["recipe"], value(result, "--max-num-seqs")) == (str(path), BASE, "77")
    assert value(result, "--reasoning-parser") == "qwen3"
    assert any(f"that of {BASE} is used" in warning for warning in result["warnings"])


def test_what_only_the_original_can_use_is_dropped(folder):
    result = plan("--offline", model=folder(template="<tool_call>"))
    for flag in ("--trust-remote-code", "--speculative-config", "--reasoning-parser"):
        assert flag not in result["vllm_args"]
        assert why(result, flag)
    assert "--speculative-config" in plan("--offline", "--enable", "spec_decoding", model=folder())["vllm_args"]


def test_a_quantized_copy_gets_the_variant_of_its_precision(folder):
    same = plan("--offline", model=folder(**FP8))
    assert (same["variant"], same["env"]["FOR_FP8"], value(same, "--moe-backend")) == ("fp8", "1", "triton")
    other = plan("--offline", model=folder(quantization_config={"quant_method": "awq", "bits": 4}))
    assert (other["variant"], other["precision"], value(other, "--moe-backend")) == ("default", "int4", None)


def test_a_name_alone_makes_no_base(folder):
    assert "recipe" not in plan("--offline", model=folder("Qwen3-32B-pruned", num_hidden_layers=40))
    assert "recipe" not in plan("--offline", model=folder("Wren-7B", config=CONFIGS["gqa"]))


def test_a_name_tells_releases_of_the_same_sizes_apart(folder):
    llama = {"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "vocab_size": 128256}
    named = folder("Llama-3.1-70B-Instruct-FP8-ours", **llama)
    saved = folder("out", **llama, _name_or_path="meta-llama/Llama-3.1-70B-Instruct")
    assert {plan("--offline", model=one)["recipe"] for one in (named, saved)} == {"meta-llama/Llama-3.1-70B-Instruct"}
    assert plan("--offline", model=folder(**llama))["recipe"] == "meta-llama/Llama-3.3-70B-Instruct"


def test_any_recipe_is_a_base_once_its_published_config_agrees(folder, hub):
    hub.add_model(MODEL, model_files())
    hub.add_model("lab/Wren-7B-legal", model_files())
    hub.add_model("lab/Wren-7B-distilled", model_files(num_hidden_layers=6))
    assert value(plan(model="lab/Wren-7B-legal"), "--max-num-seqs") == "55"
    assert "recipe" not in plan(model="lab/Wren-7B-distilled")


def test_a_fine_tune_is_never_swapped_for_its_bases_smaller_variant(folder, hub):
    hub.add_model("lab/Qwen3-32B", model_files({"model.safetensors": 200 * GIB}, **CONFIG))
    hub.add_model(f"{BASE}-FP8", model_files({"model.safetensors": 100 * GIB}, **CONFIG, **FP8))
    assert plan(model="lab/Qwen3-32B", gpus=1)["error"]["code"] == "does_not_fit"
