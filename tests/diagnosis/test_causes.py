import json
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instinct_serve.diagnosis.causes import Circumstances, diagnose, garbled
from instinct_serve.diagnosis.entries import pattern
from instinct_serve.diagnosis.logtext import clean_lines
from instinct_serve.files import bundled

CORPUS = Path(__file__).resolve().parents[3] / "shared/corpus/cases"
INFO = "(EngineCore pid=7) INFO 01-02 03:04:05 [core.py:1] "
WARNING = "(EngineCore pid=7) WARNING 01-02 03:04:05 [core.py:2] "
ERROR = "(EngineCore pid=7) ERROR 01-02 03:04:06 [core.py:3] "
START = f"{INFO}non-default args: {{'model': 'acme/chat'}}\n"
READY = "INFO:     Application startup complete.\n"
WRAPPER = "\nRuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
OOM = (
    "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 191.98 GiB "
    "of which 1.00 GiB is free. Of the allocated memory 188.00 GiB is allocated by PyTorch, and 9.00 MiB is reserved "
    "by PyTorch but unallocated."
)
KV = (
    "ValueError: To serve at least one request with the model's max seq len (65536), (9.0 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (3.0 GiB). Based on the available memory, the estimated "
    "maximum model length is 21840."
)
BATON = "[aiter] waiting for baton release at /aiter/jit/build/lock_module_rmsnorm\n"
NOTICE = f"{INFO}No available shared memory broadcast block found in 60 seconds.\n"
FAILED_BUILD = "[aiter] failed jit build [module_custom_all_reduce]\n"
DAEMON = "docker: Error response from daemon: "


def of(text, **known):
    return diagnose(clean_lines(text), Circumstances(**known))


def frame(function, path="vllm/v1/worker/gpu_worker.py"):
    return f'  File "/site-packages/{path}", line 9, in {function}\n'


FAILURES = [
    (
        "download_failed",
        f"{DAEMON}error while creating mount source path '/home/a': mkdir /home/a: permission denied.",
        {"lasting": "yes"},
    ),
    (
        "download_failed",
        "PermissionError: [Errno 13] Permission denied: '/root/.cache/huggingface/hub/x'",
        {"lasting": "yes"},
    ),
    ("gated_model", "Error: Access denied. Model 'acme/chat' requires approval.", {"model": "acme/chat"}),
    ("model_not_found", "Error: Model 'acme/chta' not found.\nIf the repo is private, log in.", {"model": "acme/chta"}),
    (
        "model_not_found",
        "HTTPError: 401 Client Error: Unauthorized for url: https://huggingface.co/a/b/resolve/main/config.json\n"
        "Repository Not Found for url: https://huggingface.co/a/b/resolve/main/config.json.",
        {"model": "a/b"},
    ),
    (
        "unsupported_architecture",
        "ValueError: Model architectures ['AcmeForCausalLM'] are not supported for now.",
        {"architecture": "AcmeForCausalLM"},
    ),
    ("needs_trust_remote_code", "ValueError: The repository a/b contains custom code which must be executed", {}),
    ("oom_weights", frame("load_model") + OOM, {"wanted": "2.00 GiB", "free": "1.00 GiB"}),
    ("oom_profiling", frame("determine_available_memory") + frame("profile_run") + OOM, {"stage": "profiling"}),
    ("oom_graph_capture", frame("determine_available_memory") + frame("profile_cudagraph_memory") + OOM, {}),
    ("oom_graph_capture", "Capturing CUDA graphs (FULL):  40%|##  | 4/10\rRuntimeError: HIP error: out of memory", {}),
    ("oom_profiling", f"{INFO}Model loading took 60 GiB memory and 9 seconds\n{OOM}", {}),
    ("gpu_memory_in_use", frame("load_model") + OOM.replace("188.00", "20.00"), {}),
    (
        "gpu_memory_in_use",
        "ValueError: Free memory on device cuda:0 (9.5/191.98 GiB) on startup is less than desired GPU memory "
        "utilization (0.9, 172.78 GiB).",
        {"free": "9.5", "wanted": "172.78"},
    ),
    ("kv_cache_too_small", KV, {"max_model_len": "21840", "needed": "9.0"}),
    (
        "kv_cache_too_small",
        "ValueError: The model's max seq len (8192) is larger than the maximum number of tokens that can be stored "
        "in KV cache (4000).",
        {"max_model_len": "4000"},
    ),
    (
        "max_len_exceeds_model",
        "Value error, User-specified max_model_len (9000) is greater than the derived max_model_len (n_ctx=8192.0 or",
        {"max_model_len": "8192"},
    ),
    ("tp_not_divisible", "AssertionError: 9 is not divisible by 2", {}),
    ("not_enough_gpus", "AssertionError: DP adjusted local rank 2 is out of bounds for 2 devices.", {}),
    ("no_gpu_visible", "AssertionError: DP adjusted local rank 0 is out of bounds for 0 devices.", {}),
    ("no_gpu_visible", "Error: stat /dev/kfd: no such file or directory", {"device": "/dev/kfd"}),
    ("device_permission", "PermissionError: [Errno 13] Permission denied: '/dev/kfd'", {}),
    ("no_kernel_image", "RuntimeError: HIP error: no kernel image is available for execution on the device", {}),
    ("wrong_image", "ImportError: libcudart.so.13: cannot open shared object file: No such file or directory", {}),
    ("wrong_image", "Error response from daemon: manifest for a/b:v9 not found: manifest unknown", {"image": "a/b:v9"}),
    (
        "unsupported_quantization",
        "NotImplementedError: No MXFP4 MoE backend supports the deployment configuration.",
        {},
    ),
    (
        "aiter_crash",
        frame("mla_decode_fwd", "aiter/mla.py") + frame("__call__", "torch/_ops.py") + "KeyError: 24",
        {"aiter_part": "VLLM_ROCM_USE_AITER_MLA"},
    ),
    (
        "aiter_crash",
        "RuntimeError: [aiter] build [module_rmsnorm] under /aiter/jit/build failed !!!!!!",
        {"aiter_part": "VLLM_ROCM_USE_AITER_RMSNORM"},
    ),
    ("mla_block_size", "AssertionError: AITER MLAonly supports block size 1.", {"block_size": "1"}),
    (
        "mla_block_size",
        "ValueError: Selected backend AttentionBackendEnum.TRITON_MLA is not valid for this configuration. "
        "Reason: ['block_size not supported']",
        {},
    ),
    ("rccl_failure", "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)", {}),
    ("shared_memory", "RuntimeError: Insufficient space in /dev/shm for a queue: 160 MiB required, 64 MiB free.", {}),
    ("shared_memory", frame("__init__", "multiprocessing/synchronize.py") + "OSError: [Errno 28] No space left", {}),
    ("bad_argument", "KeyError: 'invalid tool call parser: acme (chose from { hermes })'", {"value": "acme"}),
    ("port_in_use", f"{DAEMON}Bind for 127.0.0.1:8001 failed: port is already allocated.", {"port": "8001"}),
    ("port_in_use", "Error: rootlessport listen tcp 0.0.0.0:8002: bind: address already in use", {"port": "8002"}),
    ("wrong_image", f"{DAEMON}No such image: a/b:1.", {"image": "a/b:1"}),
    ("disk_full", "failed to register layer: write /opt/rocm/lib/a.so: no space left on device", {}),
    ("download_failed", f"{DAEMON}toomanyrequests: You have reached your pull rate limit.", {"what": "image"}),
    ("download_failed", "HfHubHTTPError: 503 Server Error: Unavailable for url: http://hub/api/models/a/b", {}),
    ("host_oom_killed", f"{ERROR}Worker proc VllmWorker-0 died unexpectedly (exit code: -9), shutting down.", {}),
    ("docker_unavailable", "Cannot connect to the Docker daemon at unix:///var/run/docker.sock.", {}),
    ("driver_mismatch", "RuntimeError: hipErrorInsufficientDriver", {}),
    ("driver_mismatch", ":1:rocdevice.cpp :9: 5 us: HSA_AMD_AGENT_INFO_MEMORY_AVAIL query failed.", {}),
    ("aiter_crash", frame("_moe_impl", "vllm/_aiter_ops.py") + "AssertionError", {}),
    ("aiter_crash", "[AITER] /src/asm_mla.cu:7 no such head size\nterminate called without an active exception", {}),
    ("oom_weights", f"Exception in worker W while processing method load_model.\n{OOM}", {}),
    ("oom_weights", frame("__torch_function__", "torch/utils/_device.py") + OOM, {}),
    ("oom_profiling", frame("profile_run").rstrip() + f" [repeated 3x across cluster]\n{OOM}", {}),
    ("kv_cache_too_small", "Available KV cache memory: -1.50 GiB", {"stage": "no cache"}),
    ("no_kernel_image", 'rocblaslt error: Could not load "TensileLibrary_lazy_gfx950.dat"', {"gfx": "gfx950"}),
    ("no_kernel_image", "kernel.py:3:0: error: unsupported target: 'gfx950'", {"gfx": "gfx950"}),
    ("no_gpu_visible", "No platform detected, vLLM is running on UnspecifiedPlatform", {}),
    ("not_enough_gpus", "AssertionError: Invalid device id", {}),
    ("wrong_image", "ImportError: /lib/vllm/_rocm_C.abi3.so: undefined symbol: _Z4acme", {}),
    (
        "needs_trust_remote_code",
        "RuntimeError: Failed to load the tokenizer. If the tokenizer is a custom tokenizer",
        {},
    ),
    ("rccl_failure", "[FATAL ERROR]: HIP failure: 'invalid device pointer'", {}),
    ("tp_not_divisible", "RuntimeError: size_k must divisible by BLOCK_SIZE_K", {}),
    ("gpu_fault", frame("forward", "vllm/rocm_aiter_mla.py") + "Memory access fault by GPU node-2", {}),
    ("host_oom_killed", "node:1:1 [0] NCCL WARN Could not read node # 3\nKilled", {}),
    ("shared_memory", "Fatal Python error:Bus error", {}),
    ("bad_argument", "ValidationError: 1 validation error for CacheConfig\n  Value error, Too big. [type=x]", {}),
    (
        "unsupported_architecture",
        "ValidationError: 1 validation error for ModelConfig\n"
        "  Value error, Model architectures ['Acme'] are not supported for now.",
        {"architecture": "Acme"},
    ),
]


@pytest.mark.parametrize(("cause", "text", "details"), FAILURES)
def test_names_the_root_cause_and_not_its_wrapper(cause, text, details):
    found = of(START + text + WRAPPER, exit_code=1)
    assert found.cause == cause
    assert details.items() <= found.details.items()
    assert found.evidence
    assert all(line.removesuffix("...") in " ".join(text.split()) for line in found.evidence)


@pytest.mark.parametrize(
    "text",
    [
        f"{WARNING}This can cause fd limit errors like `OSError: [Errno 24] Too many open files`.",
        f"{WARNING}Traceback (most recent call last):\n{WARNING}ImportError: libcuda.so.1: cannot open shared object",
        f"{ERROR}Error retrieving safetensors: Repo id must be in the form 'repo_name': '/m/a/b', retrying 1 of 2",
        f"{INFO}Received request 1: prompt: 'why do I get HIP out of memory?'",
        f"{ERROR}Error retrieving file list: timed out\n{INFO}Loading weights took 3 seconds",
        f'{READY}{ERROR}ValueError: The prompt is too long\nINFO: 1.2.3.4:5 - "POST /v1/completions HTTP/1.1" 400',
        f"{KV}{WRAPPER}\n{START}{READY}",
        f"[aiter] start build [module_rmsnorm] under /aiter\n{BATON}{NOTICE * 3}",
        f"{BATON}[aiter] finish build [module_rmsnorm], cost 80s\n{NOTICE * 3}",
        'node:1:1 [0] NCCL WARN Missing "iommu=pt" from kernel command line',
        NOTICE,
        f"{FAILED_BUILD}{INFO}Model loading took 60 GiB memory and 9 seconds",
    ],
)
def test_alarming_but_harmless(text):
    assert of(START + text).cause == "none"


def test_unknown_shows_the_last_real_error():
    found = of(f"{ERROR}EngineCore failed to start.\n{ERROR}KeyError: 'layers.0.w'{WRAPPER}")
    assert (found.cause, found.evidence) == ("unknown", ("KeyError: 'layers.0.w'",))


@pytest.mark.parametrize(
    "text",
    [
        OOM,
        frame("load_model"),
        "KeyError: 'w'\nRuntimeError: NCCL error: remote process exited or there was a network error",
        f"{READY}{ERROR}EngineCore encountered a fatal error.\n{ERROR}IndexError: 3",
        "",
        "ValueError: Model architectures ['A'] are not supported for now. Supported architectures: ['B', 'A']",
        "this size cannot be used with that one",
        f"{START}Exception: the plugin gave up",
        f"{START}triton.runtime.errors.OutOfResources: too many stages",
        f"{WARNING}A worker died or was killed while executing a task by an unexpected system error.",
        "Memory critical error by agent node-0 on address 0x1. Reason: Memory in use.",
        "ImportError: no acme\nValueError: Model architectures ['LlamaForCausalLM'] are not supported for now.",
        "ValueError: Tokenizer class TokenizersBackend does not exist\n"
        "RuntimeError: Failed to load the tokenizer. If the tokenizer is a custom tokenizer",
    ],
)
def test_does_not_guess(text):
    assert of(text).cause == "unknown"


def test_an_error_that_the_start_survived_is_not_blamed_for_a_later_one():
    found = of(f"{FAILED_BUILD}{INFO}Model loading took 9 GiB\n{ERROR}EngineCore failed to start.\n{ERROR}KeyError: 3")
    assert (found.cause, found.evidence) == ("unknown", ("KeyError: 3",))


def test_another_worker_s_progress_does_not_hide_a_failure():
    failed = f"{ERROR}WorkerProc failed to start.\n{frame('load_model')}{OOM}\n"
    assert of(f"{failed}{INFO}Model loading took 9 GiB\nTimeoutError: no answer{WRAPPER}").cause == "oom_weights"


def test_a_model_that_needs_aiter_is_not_told_to_turn_it_off():
    found = of("RuntimeError: This path runs only on AITER. Please enable aiter with VLLM_ROCM_USE_AITER=1")
    assert found.cause != "aiter_crash"
    assert "VLLM_ROCM_USE_AITER=1" in found.fix


def test_the_newest_failed_start_counts():
    assert of(f"{START}vllm: error: unrecognized arguments: --x\n{START}{KV}").cause == "kv_cache_too_small"
    assert of(f"{START}{KV}\n{START}").cause == "kv_cache_too_small"


@pytest.mark.parametrize(
    ("text", "known", "cause"),
    [
        (START, {"exit_code": 137}, "host_oom_killed"),
        (WRAPPER, {"exit_code": 1, "oom_killed": True}, "host_oom_killed"),
        (KV, {"exit_code": 137}, "kv_cache_too_small"),
        (f"{READY}{INFO}Shutting down FastAPI HTTP server.", {"exit_code": 137}, "unknown"),
        (START, {"exit_code": 139}, "unknown"),
        ("", {"running": True}, "none"),
        ("RuntimeError: No HIP GPUs are available", {"devices_permitted": False}, "device_permission"),
        (
            "RuntimeError: No HIP GPUs are available",
            {"gpus_present": False, "devices_permitted": False},
            "no_gpu_visible",
        ),
        (BATON, {"running": True}, "none"),
        (BATON + NOTICE * 2, {"running": True}, "aiter_jit_hang"),
        (f"[aiter] start build [module_rmsnorm]\n{BATON}", {"stalled": True}, "aiter_jit_hang"),
        (f"{INFO}vLLM is using nccl==2.27.3\n{NOTICE}", {"stalled": True}, "rccl_failure"),
        ("Fetching 9 files:  11%|#  | 1/9", {"stalled": True}, "download_failed"),
        (START, {"stalled": True}, "unknown"),
    ],
)
def test_circumstances_decide_with_the_log(text, known, cause):
    assert of(text, **known).cause == cause


def cut(line, width):
    return "\n".join(line[at : at + width] for at in range(0, len(line), width))


@pytest.mark.parametrize(
    "pasted",
    [
        lambda line: f"vllm-1  | 2026-01-02T03:04:05.123456789Z \x1b[1;36m{line}\x1b[0m\r",
        lambda line: f"Jan  2 03:04:05 box vllm[77]: {line}",
        lambda line: json.dumps({"log": line + "\n", "stream": "stderr"}),
        lambda line: "> " + line.replace(" ", "\u00a0").replace("'", "\u2019"),
        lambda line: cut(line, 80),
        lambda line: cut(line, 67),
        lambda line: textwrap.fill(line, 72),
    ],
)
def test_pasted_logs_read_as_the_original(pasted):
    log = f"{START}{WARNING}A test of a kernel gave: HIP error: invalid device function, so it is off.\n{ERROR}{KV}"
    assert of("\n".join(map(pasted, log.splitlines()))) == of(log)
    assert of(log).cause == "kv_cache_too_small"


def test_two_long_lines_are_not_taken_for_wrapping():
    lines = [f"{INFO}{'word ' * 36}end", f"queue 1 {'word ' * 38}ended with hipErrorNoBinaryForGpu", "the next line"]
    assert diagnose(lines).cause == "no_kernel_image"


def test_a_failure_in_the_middle_of_a_long_log_is_found():
    noise = [f"{INFO}Received request {number:x}: no error here, {'word ' * 20}" for number in range(20_000)]
    assert diagnose([*noise, frame("capture_model").rstrip(), OOM, *noise]).cause == "oom_graph_capture"


def test_secrets_stay_out_of_the_result():
    token = "hf_" + "a" * 34
    found = of(f"vllm: error: unrecognized arguments: --api-key hunter2 --x {token} {'y' * 9000}")
    assert "hunter2" not in (shown := json.dumps(found.to_json()))
    assert token not in shown
    assert len(shown) < 4000


def test_a_garbled_answer_is_its_own_evidence():
    assert (garbled("!!!!").cause, garbled("!!!!").evidence) == ("garbled_output", ("!!!!",))


def test_every_pattern_compiles_and_every_rule_can_be_worded():
    for rule in bundled("failures")["rules"]:
        for source in [*rule["match"], *rule.get("details", ()), *rule.get("unless", ())]:
            assert re.sub(r"\(\?P<|\\[SW]", "", source).islower()
            pattern(source)
        for variant in [rule, *(rule | case for case in rule.get("cases", ()))]:
            for templates in (variant["message"], variant["fix"]):
                needed = set(re.findall(r"\{(\w+)\}", templates if isinstance(templates, str) else templates[-1]))
                assert all(needed <= pattern(source).groupindex.keys() for source in rule["match"])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.one_of(st.text(), st.sampled_from([text for _, text, _ in FAILURES] + [READY, BATON, START]))))
def test_any_text_gets_a_small_diagnosis(lines):
    found = diagnose(lines)
    assert found.cause and found.message and found.fix
    assert len(found.evidence) <= 5


@pytest.mark.skipif(not CORPUS.exists(), reason="needs the logs in ../shared")
@pytest.mark.parametrize("name", ["logs.json", "faults.json"])
def test_public_reports(name):
    cases = json.loads((CORPUS / name).read_text(encoding="utf-8"))
    assert [case["id"] for case in cases if of(case["log"]).cause not in case["causes"]] == []
    unhelpful = [
        case["id"]
        for case in cases
        if case.get("fix_mentions") and not any(word in of(case["log"]).fix for word in case["fix_mentions"])
    ]
    assert unhelpful == []
