"""Kernel faults, graphs, broken images, refused features and hangs: the cause, the part and the smallest cure."""

import pytest

from instinct_serve.diagnosis.causes import diagnose

INFO = "(EngineCore pid=7) INFO 01-02 03:04:05 [core.py:1] "
FAULT = "Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x7f00. Reason: Unknown."
ILLEGAL = "RuntimeError: HIP error: an illegal memory access was encountered"
READY = "INFO:     Application startup complete.\n"
HUNG = "instinct-serve: the engine is hung: no token in 300 s\n"
NOTICE = f"{INFO}No available shared memory broadcast block found in 60 seconds.\n"
STUCK = (
    f"{INFO}Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 4 reqs\n"
)
TIMEOUT = "TimeoutError\nThe above exception was the direct cause:\nTimeoutError: RPC call to sample_tokens timed out."
M3 = f"{INFO}Resolved architecture: MiniMaxM3SparseForConditionalGeneration\n"


def of(text):
    return diagnose(text.splitlines())


def frame(path, function="forward"):
    return f'  File "/site-packages/{path}", line 9, in {function}\n'


def invalid(config, text):
    return f"ValidationError: 1 validation error for {config}\n  Value error, {text} [type=value_error, input_value=x]"


@pytest.mark.parametrize(
    ("text", "cause", "first_cure"),
    [
        (f"{FAULT}\nKernel Name: _ZN5aiter12fmoe_bf16E", "aiter_crash", "AITER_MOE=0"),
        ("Memory Fault Error [GPU index: 0, faulting addr: 0x1, kernel: wvSplitK_hf]", "gpu_fault", "SKINNY_GEMM=0"),
        (
            frame("aiter/ops/triton/unified_attention.py") + frame("triton/runtime/jit.py") + ILLEGAL,
            "gpu_fault",
            "TRITON_ATTN",
        ),
        (f"Capturing CUDA graphs (decode, FULL):  9%|#| 1/11\n{FAULT}", "gpu_fault", "PIECEWISE"),
        (f"Capturing CUDA graphs (mixed prefill-decode, PIECEWISE):  9%|#| 1/11\n{FAULT}", "gpu_fault", "DECODE_ONLY"),
        (f"{INFO}Model loading took 9 GiB\n{FAULT}", "gpu_fault", "USE_AITER=0"),
        ("HW Exception by GPU node-3 (Agent handle: 0x1) reason :ECC", "gpu_fault", "other GPUs"),
        ("RuntimeError: HIP error: operation not permitted when stream is capturing", "graph_mode", "DECODE_ONLY"),
        ("torch._dynamo.exc.Unsupported: Graph break", "graph_mode", "config.mode 0"),
        ("RuntimeError: vLLM failed to compile the model.", "graph_mode", "VLLM_DISABLE_COMPILE_CACHE=1"),
        (
            f"{INFO}Initializing a V1 LLM engine (v0.31.0) with\n"
            + frame("vllm/a.py")
            + "NameError: name 'x' is not defined",
            "image_bug",
            ":v0.30.0",
        ),
        (
            f"{INFO}vLLM API server version 0.31.1rc1.dev4+g1\nImportError: a.so: undefined symbol: _Z1",
            "image_bug",
            "stable image",
        ),
        (
            "ValueError: Selected backend AttentionBackendEnum.ROCM_ATTN is not valid for this configuration. "
            "Reason: ['attention sinks not supported']",
            "unsupported_feature",
            "without `--attention-backend`",
        ),
        (
            "ValueError: No valid attention backend found for rocm with C(use_mla=True). "
            "Reasons: {TRITON_MLA: [kv_cache_dtype not supported]}.",
            "unsupported_feature",
            "without `--kv-cache-dtype`",
        ),
        (
            invalid("ModelConfig", "Sleep mode is not supported on current platform."),
            "unsupported_feature",
            "--enable-sleep-mode",
        ),
        (
            "RuntimeError: Sparse attention indexer ROCm path is only supported on AITER.",
            "unsupported_feature",
            "USE_AITER=1",
        ),
        (READY + TIMEOUT, "engine_hung", "CUSTOM_AR=0"),
        (f"{READY}[aiter] start build [module_a] under /x\n{TIMEOUT}", "engine_hung", "TIMEOUT_SECONDS"),
        (READY + STUCK + NOTICE * 3, "engine_hung", "CUSTOM_AR=0"),
        (f'{READY}{HUNG}INFO: 1.2.3.4:5 - "POST /v1/completions HTTP/1.1" 200\nKilled', "engine_hung", "CUSTOM_AR=0"),
        (f"{READY}{HUNG}{INFO}non-default args: {{'model': 'a/b'}}", "engine_hung", "--no-async-scheduling"),
        (f"{READY}{FAULT}\n{HUNG}", "gpu_fault", "DECODE_ONLY"),
        (f"{M3}ValueError: No common block size for 16.", "mla_block_size", "--block-size 128"),
        (f"{M3}ValueError: No common block size for 128 (ROCM_AITER_FA: [16, 32]).", "mla_block_size", "TRITON_ATTN"),
    ],
)
def test_the_cause_and_its_smallest_cure(text, cause, first_cure):
    found = of(text)
    assert found.cause == cause
    assert first_cure in found.fix.partition("; then")[0]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (
            invalid(
                "SchedulerConfig", "max_num_batched_tokens (32) must be greater than or equal to max_num_seqs (64)."
            ),
            ["--max-num-batched-tokens", "--max-num-seqs"],
        ),
        (
            invalid("ParallelConfig", "enable_expert_parallel must be True to use EPLB."),
            ["--enable-expert-parallel", "--enable-eplb"],
        ),
        (
            invalid("VllmConfig", "--mamba-block-size can only be set with --enable-prefix-caching"),
            ["--mamba-block-size"],
        ),
        (invalid("ModelConfig", "The model type 'gemma2' does not support float16. Reason: x"), ["--dtype"]),
        (
            frame("vllm/engine/arg_utils.py") + "ValueError: data_parallel_rank needs data_parallel_size",
            ["--data-parallel-size"],
        ),
    ],
)
def test_a_config_error_names_its_flags(text, flags):
    found = of(text)
    assert found.cause == "bad_argument"
    assert all(flag in found.fix for flag in flags)


@pytest.mark.parametrize(
    "text",
    [
        invalid("ModelConfig", "Model architectures ['A'] failed to be inspected."),
        frame("vllm/a.py") + "AttributeError: 'AcmeConfig' object has no attribute 'heads'",
        frame("vllm/a.py") + frame("transformers_modules/acme/model.py") + "NameError: name 'x' is not defined",
        frame("vllm/a.py", "capture_model") + "AssertionError",
        f"{READY}KeyError: 3\n{TIMEOUT}",
        "RuntimeError: this needs a CUDA or ROCm GPU",
    ],
)
def test_what_may_have_several_causes_is_unknown(text):
    assert of(text).cause == "unknown"


@pytest.mark.parametrize("text", [HUNG + READY, READY + STUCK + NOTICE, READY + NOTICE * 5])
def test_a_hang_that_is_over_or_unproved_is_no_failure(text):
    assert of(text).cause == "none"


def test_an_older_traceback_names_no_part():
    assert "part" not in of(frame("aiter/fused_moe.py") + f"ValueError: too long\n{FAULT}").details


@pytest.mark.parametrize(
    "sign",
    [
        f"{INFO}Resolved architecture: GlmMoeDsaForCausalLM\n{INFO}Resolved architecture: DeepSeekMTPModel",
        f"{INFO}non-default args: {{'model': 'deepseek-ai/DeepSeek-V3.2'}}",
        f"{INFO}non-default args: {{'model': '/m', 'tokenizer_mode': 'deepseek_v4'}}",
        f"{INFO}Using ROCM_AITER_MLA_SPARSE backend.",
        frame("vllm/model_executor/layers/sparse_attn_indexer.py"),
    ],
)
@pytest.mark.parametrize("failure", [FAULT, frame("aiter/mla.py") + "KeyError: 24", '"content": "' + "!" * 20])
def test_sparse_mla_keeps_aiter(sign, failure):
    assert "USE_AITER=0" in of(failure).fix
    fix = of(f"{sign}\n{failure}").fix
    assert not any(cure in fix for cure in ("USE_AITER=0", "AITER_MLA=0", "TRITON_ATTN"))


def test_the_operators_that_every_log_lists_do_not_make_a_model_sparse():
    config = f"{INFO}with config: model='deepseek-ai/DeepSeek-R1-Distill-Qwen-7B', ['vllm::sparse_attn_indexer']\n"
    assert "`-- --attention-backend TRITON_ATTN`;" in of(config + frame("aiter/unified_attention.py") + ILLEGAL).fix


def test_a_cure_for_an_unnamed_model_says_whom_it_would_break():
    assert "USE_AITER=0` (not for sparse-MLA" in of(FAULT).fix
    assert "not for" not in of(f"{INFO}Resolved architecture: LlamaForCausalLM\n{FAULT}").fix


def test_the_model_is_known_from_the_start_of_a_long_log():
    noise = "".join(f"{INFO}Received request {number:x}: {'word ' * 20}\n" for number in range(20_000))
    assert "USE_AITER=0" not in of(f"{INFO}Resolved architecture: DeepseekV32ForCausalLM\n{noise}{FAULT}").fix


def test_the_report_has_the_facts_and_nothing_private():
    found = of(
        f"{INFO}non-default args: {{'model': '/home/ada/ft', 'host': 'gpu7.corp', 'api_key': ['hunter2'], "
        "'hf_overrides': {'inner': 1}, 'tensor_parallel_size': 8, 'enable_prefix_caching': False}\n"
        f"{INFO}Initializing a V1 LLM engine (v0.33.0) with config: device_name=AMD_Instinct_MI325X\n"
        + frame("vllm/loader.py")
        + f"KeyError: /home/ada/x tcp://gpu7.corp:29500 10.1.2.3 fd00::1:2 ada@corp.example hf_{'a' * 34}"
    )
    report = found.to_json()["report"]
    for fact in (
        "vLLM 0.33.0",
        "MI325X",
        "--tensor-parallel-size 8 --no-enable-prefix-caching",
        "loader.py",
        "KeyError",
    ):
        assert fact in report
    assert not any(word in report for word in ("/ada", "ada@", "gpu7", "hunter2", "10.1.2.3", "fd00", "hf_a", "inner"))
    assert "report" not in of(FAULT).to_json()
