"""`bench --report`: the figures that it compares, and what it keeps to itself."""

import re

import pytest

from cli.in_process import refused, serve
from instinct_serve.arguments import parse_arguments
from instinct_serve.diagnosis.phases import LoggedCache
from instinct_serve.formats.prediction_report import Observed, prediction_report
from instinct_serve.hardware import named_hardware
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.planning.plan import Explanation, Node, Placement, Plan, ServerSpec
from rig import scripted
from serving.support import NAME, User
from tuning.support import IMAGE, LOAD, add_image

LEVEL = {"concurrency": 8, "output_tokens_per_s": 1200.5, "time_per_token_ms": 6.5, "failed": 0}
BENCH = {"input_tokens": 512, "output_tokens": 128, "warnings": []}
BENCH |= {"levels": [LEVEL | {"predicted_range": [700, 1400], "verdict": "within"}]}
FIT = {"weights_per_gpu_gb": 20.0, "remaining_for_kv_gb": 100.0, "kv_cache_tokens": 800_000}


def report(model, image, words=(), env=None, public=False, fit=FIT, **config):
    spec = ServerSpec(model, image, parse_arguments(words, "user"), env or {})
    plan = Plan(spec, Placement("vllm-zebra", named_hardware("mi300x"), (Node((2, 3)),)), Explanation(fit=fit))
    checkpoint = Checkpoint(model, None, "folder", scripted.CONFIG | config, 2**30)
    seen = Observed(checkpoint, public, "0.33.0+zebra1", 21.0, LoggedCache(110.0, None))
    return prediction_report(plan, seen, BENCH)


def rows(text):
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|"))
    return {name: rest for name, *rest in cells}


def test_it_sets_each_prediction_beside_what_was_seen():
    words = ["-tp", "2", "--kv-cache-dtype", "fp8", "--no-enable-prefix-caching"]
    text = report("Qwen/Qwen3-8B", "vllm/vllm-openai-rocm:v0.33.0", words, {"VLLM_ROCM_USE_AITER": "1"}, public=True)
    assert rows(text)["Weights, GiB"] == ["20.00", "21.00", "1.050"]
    assert rows(text)["KV cache, GiB"] == ["100.00", "110.00", "1.100"]
    assert rows(text)["KV cache, tokens"] == ["800,000", "-", "-"]
    assert rows(text)["8"] == ["700 to 1,400", "1,200.5", "within", "6.5", "0"]
    for said in (
        "2 x MI300X",
        "Qwen/Qwen3-8B",
        "rocm:v0.33.0",
        "size 2` `--kv-cache-dtype fp8` `--no-enable",
        "AITER=1",
    ):
        assert said in text


@pytest.mark.parametrize("model", ["zebra/Chat", "/data/zebra"])
def test_nothing_of_the_users_own_gets_in(model):
    words = ["--served-model-name", "zebra", "--api-key", "735911", "--lora-modules", "a=/zebra", "b=zebra/b"]
    words += ["-sc", '{"model": "zebra/draft"}', "--hf-overrides.zebra", "1", "--max-model-len", "zebra"]
    env = {"ZEBRA": "1", "VLLM_HOST_IP": "10.7.35.911", "NCCL_SOCKET_IFNAME": "zebra0", "VLLM_API_KEY": "735"}
    text = report(model, "zebra.example/vllm:v1", words, env, model_type="zebra", auto_map={"AutoConfig": "z.Z"})
    assert not re.search(r"(?i)zebra|735|911", text) and "4 layers of 1024" in text


def test_it_says_when_nothing_was_predicted():
    assert "No memory was predicted" in report("a/b", "", fit=None)


def test_a_file_of_prompts_has_no_prediction(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('"Hello"\n')
    assert "random" in refused(serve("bench", NAME, "--prompts", tmp_path / "prompts.jsonl", "--report", "-"), "usage")


def test_on_a_host(gpu_host, tmp_path):
    add_image(gpu_host, tmp_path)
    user = User(gpu_host, "openssh").with_cached_model()
    up = user.up("--expose", rules=[{"speeds": [100]}], image=IMAGE)
    result = user.run("bench", NAME, *LOAD, "--report", tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert text == result["report"] and rows(text)["Weights, GiB"][1] == "0.25"
    assert rows(text)["KV cache, GiB"][:2] == [f"{up['kv_cache']['predicted_gb']:.2f}", "170.00"]
    assert rows(text)["4"][1:3] == ["100", result["levels"][0]["verdict"]]
    assert not [
        word for word in (up["api_key"], "acme", "tiny", "rig/", gpu_host.address) if word.lower() in text.lower()
    ]

    lost = user.run("bench", NAME, *LOAD, "--report", tmp_path)
    assert "cannot be written" in lost["warnings"][-1] and lost["report"]
