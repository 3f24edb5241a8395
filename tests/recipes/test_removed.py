"""What vLLM has removed gets the last image that had it, or a refusal. And MXFP8 is sized as it is loaded."""

import pytest

from instinct_serve import Client, Request
from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.hardware import GIB
from instinct_serve.models.sources import load_checkpoint
from instinct_serve.planning.fit import fitted_again
from models.model_configs import model_files, write_folder
from planning.ladder_support import plan, why
from recipes.support import ROCM, STABLE

BITSANDBYTES = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}


@pytest.fixture
def planned(tmp_path):
    def make(*args, gpu="mi300x", weights=None, **config):
        return plan("--offline", *args, gpu=gpu, model=write_folder(tmp_path, model_files(weights, **config)))

    return make


def test_a_removed_architecture_gets_its_last_release(planned):
    result = planned(architectures=["Plamo2ForCausalLM"])
    assert result["image"] == f"{ROCM}:v0.26.0"
    assert "Plamo2ForCausalLM" in why(result, "image")
    assert planned(architectures=["JambaForCausalLM"])["image"] == STABLE
    assert plan("--offline", model="pfnet/plamo-2-translate")["image"] == f"{ROCM}:v0.26.0"


@pytest.mark.parametrize("tag", ["v0.35.0", "nightly"])
def test_the_users_image_is_refused_and_never_replaced(planned, tag):
    args, jamba = ("--image", f"{ROCM}:{tag}"), {"architectures": ["JambaForCausalLM"]}
    error = planned(*args, **jamba)["error"]
    assert error["code"] == "unsupported_architecture"
    assert f"{ROCM}:v0.34.0" in error["fix"]
    assert planned(*args, "--force", **jamba)["image"] == args[1]
    assert planned(*args, "--", "--model-impl", "transformers", **jamba)["image"] == args[1]


def test_what_no_official_image_runs_is_refused(planned):
    assert planned(architectures=["MllamaForConditionalGeneration"])["error"]["code"] == "unsupported_architecture"
    assert planned(**BITSANDBYTES)["error"]["code"] == "unsupported_quantization"
    assert planned("--", "-q", "bitsandbytes")["error"]["code"] == "unsupported_quantization"
    own_build = planned("--image", "lab/vllm-with-plugins:3", **BITSANDBYTES)
    assert any("may lack" in warning for warning in own_build["warnings"])


def test_mxfp8_is_sized_as_bf16_where_vllm_widens_it(planned):
    model = {"weights": {"model.safetensors": 100 * GIB}, "quantization_config": {"quant_method": "mxfp8"}}
    kept = ("--env", "VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD=0")
    results = planned(**model), planned(*kept, **model), planned(gpu="mi355x", **model)
    assert [(one["weight_memory_gb"], one["tensor_parallel_size"]) for one in results] == [(194, 2), (100, 1), (100, 1)]


def test_the_estimate_and_a_saved_plan_count_the_widened_weights_too(planned, tmp_path):
    saved = tmp_path / "plan.json"
    model = {"weights": {"model.safetensors": 100 * GIB}, "quantization_config": {"quant_method": "mxfp8"}}
    folder = planned("--out", saved, **model)["model_id"]
    with Client() as client:
        found = client.estimate(Request(folder, gpu="mi300x", image=STABLE)).to_dict()
    again, _ = fitted_again(read_plan(saved), load_checkpoint(folder), may_cap=False)
    assert (found["weight_memory_gb"], found["fit"]["verdict"], again.explanation.weight_memory_gb) == (194, "no", 194)
