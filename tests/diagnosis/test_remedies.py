import pytest

from instinct_serve.arguments import layer, parse_arguments, render, without
from instinct_serve.diagnosis.causes import Diagnosis, diagnose
from instinct_serve.diagnosis.remedies import remedies
from instinct_serve.diagnosis.setup import Setup
from instinct_serve.files import bundled

AITER = "VLLM_ROCM_USE_AITER"


def failure(cause, **details):
    return Diagnosis(cause, "", (), "", details)


def offered(diagnosis, flags="", **env):
    return remedies(
        diagnosis.cause, diagnosis.details, Setup(arguments=parse_arguments(flags.split(), "recipe"), env=env)
    )


def next_try(diagnosis, flags):
    best = offered(diagnosis, flags)[0]
    kept = without(parse_arguments(flags.split(), "recipe"), *best.drop_keys)
    return " ".join(render(layer(kept, best.set_arguments)))


@pytest.mark.parametrize(
    ("diagnosis", "before", "after"),
    [
        (failure("oom_graph_capture"), "", "--enforce-eager"),
        (failure("oom_graph_capture"), "--enforce-eager", "--enforce-eager --max-num-seqs 256"),
        (failure("kv_cache_too_small", max_model_len="21840"), "--max-model-len 64K", "--max-model-len 21840"),
        (failure("max_len_exceeds_model", max_model_len="8192"), "--max-model-len 9000", "--max-model-len 8192"),
        (failure("oom_profiling"), "--max-num-batched-tokens 32k", "--max-num-batched-tokens 16000"),
        (failure("oom_profiling"), "--no-enable-chunked-prefill", "--no-enable-chunked-prefill --max-num-seqs 256"),
        (failure("oom_profiling", stage="sampler"), "--max-num-seqs 64", "--max-num-seqs 16"),
        (failure("oom_profiling", stage="cache"), "", "--gpu-memory-utilization 0.85"),
        (failure("mla_block_size", block_size="64"), "--block-size 1", "--block-size 64"),
        (failure("mla_block_size"), "--block-size 1 -tp 8", "-tp 8"),
        (
            diagnose(["vllm: error: unrecognized arguments: --swap-space 16 --disable_log_requests --old {}"]),
            "--swap-space 16 -tp 2 --disable-log-requests --old.field 1",
            "-tp 2",
        ),
        (
            diagnose(["KeyError: 'invalid tool call parser: acme (chose from { hermes })'"]),
            "--enable-auto-tool-choice --tool-call-parser acme --reasoning-parser qwen3",
            "--reasoning-parser qwen3",
        ),
        (
            diagnose(["TypeError: Error: --enable-auto-tool-choice requires --tool-call-parser"]),
            "--enable-auto-tool-choice",
            "",
        ),
    ],
)
def test_the_best_remedy(diagnosis, before, after):
    assert next_try(diagnosis, before) == after


@pytest.mark.parametrize(
    ("diagnosis", "flags"),
    [
        (failure("kv_cache_too_small", max_model_len="4096"), "--max-model-len 4096"),
        (failure("kv_cache_too_small", max_model_len="16"), ""),
        (failure("bad_argument", flag="--api-key"), "--api-key x"),
        (failure("bad_argument", arguments="serve /model"), "-tp 2"),
        (failure("garbled_output"), ""),
        (failure("oom_weights"), ""),
        (failure("unknown"), ""),
    ],
)
def test_nothing_is_offered_that_is_idle_or_unsafe(diagnosis, flags):
    assert offered(diagnosis, flags) == ()


def test_the_part_that_crashed_goes_off_before_aiter_whole():
    crash = failure("aiter_crash", part="mla")
    part, whole = offered(crash, "--attention-backend ROCM_AITER_MLA", **{AITER: "True"})
    assert (part.set_env, part.drop_keys) == ({f"{AITER}_MLA": "0"}, ("--attention-backend",))
    assert whole.set_env == {AITER: "0"}
    assert [remedy.what for remedy in offered(crash, **{AITER: "1", f"{AITER}_MLA": "0"})] == [AITER]


def test_garbled_output_tries_the_all_reduce_only_on_several_gpus():
    def order(flags):
        return [remedy.what for remedy in offered(failure("garbled_output"), flags, **{AITER: "1"})]

    assert order("-tp 8") == [f"{AITER}_MOE", f"{AITER}_CUSTOM_AR", AITER]
    assert order("") == [f"{AITER}_MOE", AITER]


def test_remote_code_needs_consent():
    assert [remedy.needs_consent for remedy in offered(failure("needs_trust_remote_code"))] == [True]


@pytest.mark.parametrize("cause", bundled("remedies")["causes"])
def test_remedies_run_out(cause):
    diagnosis = failure(cause, max_model_len="4096", block_size="64", stage="sampler", flag="--block-size")
    arguments, env = parse_arguments(["-tp", "2", "--block-size", "1"], "recipe"), {AITER: "1"}
    for _ in range(20):
        for best in remedies(cause, diagnosis.details, Setup(arguments=arguments, env=env))[:1]:
            arguments = layer(without(arguments, *best.drop_keys), best.set_arguments)
            env = {**env, **best.set_env}
    assert remedies(cause, diagnosis.details, Setup(arguments=arguments, env=env)) == ()
