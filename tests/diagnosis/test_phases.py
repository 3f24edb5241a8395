import re

import pytest

from instinct_serve.arguments import parse_arguments
from instinct_serve.diagnosis.fallbacks import FALLBACK_LINES, slow_fallbacks
from instinct_serve.diagnosis.phases import (
    CACHE_LINES,
    LoggedCache,
    activity_mark,
    logged_cache,
    read_phase,
    stall_seconds,
)

INFO = "(Worker pid=7) INFO 01-02 03:04:05 [core.py:1] "
BATON = "[aiter] waiting for baton release at /aiter/jit/build/lock_module_rmsnorm"
NOTICE = f"{INFO}No available shared memory broadcast block found in 60 seconds."
HEARTBEATS = [BATON, NOTICE, 'INFO:     127.0.0.1:4 - "GET /health HTTP/1.1" 200 OK', ""]
A_START = [
    (f"{INFO}Resolved architecture: LlamaForCausalLM", "starting", None),
    ("model-00001-of-00002.safetensors:  12%|#    | 1G/8G [00:10<01:10, 99MB/s]", "downloading", 0.12),
    ("Loading safetensors checkpoint shards:  50% Completed | 1/2 [00:02<00:02,  2.0s/it]", "loading", 0.5),
    (f"{INFO}Dynamo bytecode transform time: 9.10 s", "compiling", None),
    ("Capturing CUDA graphs (decode, FULL):  25%|##   | 5/20 [00:01<00:03,  5it/s]", "capturing", 0.25),
    (f"{INFO}Graph capturing finished in 20 secs, took 0.50 GiB", "warming up", None),
]
AITER_ON = {"VLLM_ROCM_USE_AITER": "1"}


def test_phases_and_marks_follow_a_start():
    log, marks = [], set()
    for line, name, fraction in A_START:
        log += [line, NOTICE]
        assert (read_phase(log).name, read_phase(log).fraction) == (name, fraction)
        marks.add(activity_mark(log))
    assert len(marks) == len(A_START)


def test_heartbeats_and_a_redrawn_bar_are_no_progress():
    bar = "Fetching 9 files:  11%|#   | 1/9 [00:{}<01:10, 9s/it]"
    assert activity_mark([bar.format(10)]) == activity_mark([bar.format(10), bar.format(40), *HEARTBEATS]) != ""
    assert activity_mark(HEARTBEATS) == ""


def test_a_lock_wait_is_given_less_time_only_while_it_lasts():
    usual = stall_seconds("compiling", [NOTICE])
    assert stall_seconds("compiling", [BATON, NOTICE]) < usual / 5
    assert stall_seconds("compiling", [BATON, "[aiter] finish build [module_rmsnorm]"]) == usual
    assert stall_seconds("pulling", []) > 0


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["the rest of the memory reserved for KV Cache is 21.20GiB."], LoggedCache(21.2, None)),
        (["Available KV cache memory: 141.96 GiB", "GPU KV cache size: 775,280 tokens"], LoggedCache(141.96, 775280)),
        (
            [
                "Available KV cache memory: 150.0 GiB",
                "Memory after warmup: 99.0 GiB free, 2.0 GiB committed to the KV cache, 3.0 GiB kept for transient "
                "activations (1.0 GiB allocated at peak); 900 KV cache blocks (140.5 GiB) fit within the requested",
                "GPU KV cache size: 14,400 tokens, Maximum concurrency for 4,096 tokens per request: 3.52x",
            ],
            LoggedCache(140.5, 14400),
        ),
        (["Explicitly set (1.0/23.54) GiB for KV cache on node 0."], LoggedCache(1.0, None)),
        (["Loading weights took 3 seconds"], LoggedCache(None, None)),
    ],
)
def test_the_cache_across_versions(lines, expected):
    assert logged_cache([INFO + line for line in lines if re.search(CACHE_LINES, line)]) == expected


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("Using OCP_MXQuantizationEmulationTritonExperts MOE backend.", "emulated_precision"),
        ("Simulated weight dequantization and activation QDQ will be used", "emulated_precision"),
        ("Enforce eager set, disabling torch.compile and CUDAGraphs.", "eager_mode"),
        ("Using default MoE config. Performance might be sub-optimal!", "untuned_moe_config"),
        ("AITER has no tuned config for 4 GEMM shapes", "untuned_gemm_config"),
    ],
)
def test_slow_fallbacks_in_the_log(line, name):
    assert re.search(FALLBACK_LINES, line)
    assert [(found.name, found.evidence) for found in slow_fallbacks([INFO + line], AITER_ON, ())] == [(name, line)]


def test_slow_fallbacks_in_the_settings():
    eager = parse_arguments(["--enforce-eager"], "user")
    assert [found.name for found in slow_fallbacks([], {}, eager)] == ["aiter_off", "eager_mode"]
    assert slow_fallbacks([f"{INFO}config: enforce_eager=False"], AITER_ON, ()) == ()


def test_a_slice_that_waits_for_its_turn_has_not_stalled():
    log = [f"Waiting for its turn on the GPU: {minutes} min" for minutes in range(20)]
    assert (read_phase(log).name, read_phase([*log, "The GPU is ready for it"]).name) == ("waiting", "starting")
    assert len({activity_mark(log[:count]) for count in range(21)}) == 21
