"""From flags to a request."""

import pytest

from cli.in_process import HARDWARE, done, refused, serve
from instinct_serve.planning.request import check_name, default_name
from recipes.support import run_plan


def plan(line):
    return serve("plan", *HARDWARE, "--gpu-count", 8, *line.split(" "))


@pytest.mark.parametrize(
    "line", ["--tp 2 --port 8100", "-- -tp 2 --port=8100", "--tp 2 -- --tensor_parallel_size 2 --port 8100"]
)
def test_vllms_spelling_of_our_flags_decides_the_layout_and_the_port(line):
    result = done(plan(line))
    assert (result["tensor_parallel_size"], result["gpus"], result["port"]) == (2, [0, 1], 8100)
    assert result["vllm_args"].count("--tensor-parallel-size") == 1 and "--port" not in result["vllm_args"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--tp 2 -- -tp 4", "contradicts"),
        ("--port 8001 -- --port 8002", "contradicts"),
        ("--max-model-len 4096 -- --max-model-len 8192", "contradicts"),
        ("-- -tp 0", "whole number"),
        ("-- --port 70000", "not a port"),
        ("-- --host 0.0.0.0", "--expose"),
        ("-- --model a/b", "first argument"),
        ("-- --nnodes 2", "--host once"),
        ("-- --help", "before `--`"),
        ("-- --served-model-name", "no value"),
        ("-- --tensor-parallel 2", "--tensor-parallel-size"),
        ("-- --gpu-memory-util 0.5", "--gpu-memory-utilization"),
        ("--env HIP_VISIBLE_DEVICES=3", "--gpus"),
        ("--env 1A=b", "NAME=VALUE"),
        ("--env AWS_SECRET_ACCESS_KEY=x", "with no value"),
    ],
)
def test_what_the_plan_could_not_honour_is_refused(line, said):
    assert said in refused(plan(line), "usage")


@pytest.mark.parametrize(("typed", "tokens"), [("32768", 32768), ("32,768", 32768), ("32K", 32768), ("32k", 32000)])
def test_a_length_is_read_as_vllm_reads_it(typed, tokens):
    assert done(plan(f"--max-model-len {typed}"))["max_model_len"] == tokens


@pytest.mark.parametrize("typed", ["4,5", "5,4,", "4-5"])
def test_gpu_lists(typed):
    assert done(plan(f"--gpus {typed} --tp 2"))["gpus"] == [4, 5]


def test_a_variable_that_only_sounds_secret_keeps_its_value():
    assert done(plan("--env BYTES_PER_TOKEN=a=b"))["env"]["BYTES_PER_TOKEN"] == "a=b"


def test_a_relative_cache_is_not_left_for_docker_to_read_as_a_volume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"-v {tmp_path}/models:/root/" in done(plan("--hf-cache models"))["command"]


@pytest.mark.parametrize(
    ("model", "name"),
    [("Qwen/Qwen3.5-9B", "vllm-qwen3.5-9b"), ("/data/My Model_v2/", "vllm-my-model-v2"), ("/模型", "vllm-model")],
)
def test_default_names_are_container_names(model, name):
    assert check_name(default_name(model)) == name


def test_every_middleware_is_kept_and_of_other_flags_the_last():
    raw = "--middleware a.A --max-num-seqs 4 --middleware b.B --max-num-seqs 8 --middleware b.B"
    words = " ".join(run_plan("--gpu", "mi300x", "--offline", "--", *raw.split())["vllm_args"])
    assert [words.count(f"--middleware {name}") for name in ("a.A", "b.B")] == [1, 1]
    assert ("--max-num-seqs 8" in words, "--max-num-seqs 4" in words) == (True, False)
