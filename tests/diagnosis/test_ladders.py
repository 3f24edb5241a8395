"""What a retry changes, for a plan and the log of its failure."""

import json
import re

import pytest

from instinct_serve.arguments import parse_arguments, render, value_of
from instinct_serve.diagnosis.causes import diagnose, garbled
from instinct_serve.diagnosis.entries import pattern
from instinct_serve.diagnosis.remedies import AITER, cures
from instinct_serve.diagnosis.setup import Setup
from instinct_serve.files import bundled
from instinct_serve.hardware import named_hardware
from instinct_serve.launch import Launch
from instinct_serve.planning.plan import Node, Placement, Plan, ServerSpec
from instinct_serve.serving.failure import Failure, failure_report
from instinct_serve.serving.retry import next_step, try_key

FAULT = "Memory access fault by GPU node-2 on address 0x1."
IN_CAPTURE = "RuntimeError: HIP error: operation not permitted when stream is capturing"
SPEED = "--attention-backend ROCM_AITER_UNIFIED_ATTN"


def plan_of(model="acme/chat", version="0.35.0", env=None, speed_env=(), **flags):
    arguments = tuple(one for origin, text in flags.items() for one in parse_arguments(text.split(), origin))
    image, origins = f"vllm/vllm-openai-rocm:v{version}", dict.fromkeys(speed_env, "speed")
    spec = ServerSpec(model, image, arguments, {AITER: "1", **(env or {})}, origins)
    return Plan(spec, Placement("a", named_hardware("mi300x"), (Node((0,)),)))


def ladder(plan, log):
    """Every step that follows if each try fails the same way, and each offer is taken."""
    failure, tried, steps = Failure(diagnose(log.splitlines()) if isinstance(log, str) else log), [try_key(plan)], []
    while step := next_step(Launch(plan, "id", tried=tuple(tried)), failure):
        plan = step.plan
        steps.append(step)
        tried.append(try_key(plan))
        assert len(steps) < 30
    return steps


def changed(steps):
    return [step.plan.explanation.changes[-1].what for step in steps]


def test_our_speed_settings_go_first_where_they_can_be_the_cause():
    plan = plan_of(
        speed=SPEED, env={f"{AITER}_TRITON_ROPE": "1", "X_FAST": "9"}, speed_env=[f"{AITER}_TRITON_ROPE", "X_FAST"]
    )
    for log in (FAULT, IN_CAPTURE, "KeyError: 3", garbled("!!!")):
        first = ladder(plan, log)[0]
        assert (first.plan.spec.arguments, first.needs_yes) == ((), False)
        assert first.plan.spec.env == {AITER: "1", f"{AITER}_TRITON_ROPE": "0"}


@pytest.mark.parametrize("log", [f"{FAULT}\nKernel Name: _ZN5aiter4fmoeE", "in profile_run\nHIP out of memory"])
def test_a_speed_setting_stays_when_the_fault_is_elsewhere(log):
    assert " ".join(render(ladder(plan_of(speed=SPEED), log)[0].plan.spec.arguments)).startswith(SPEED)


def test_other_graph_modes_come_before_eager_and_keep_the_rest_of_the_config():
    steps = ladder(plan_of(recipe='-cc {"custom_ops":["all"]} -cc.pass_config.fuse_norm_quant true'), IN_CAPTURE)
    assert changed(steps) == ["--compilation-config", "--compilation-config", "--enforce-eager"]
    (config,) = steps[0].plan.spec.arguments
    kept = {"custom_ops": ["all"], "pass_config": {"fuse_norm_quant": True}}
    assert json.loads(config.value) == kept | {"cudagraph_mode": "FULL_DECODE_ONLY"}


def test_the_users_own_graph_mode_is_not_changed_unasked():
    first = ladder(plan_of(user="-cc.cudagraph_mode FULL"), IN_CAPTURE)[0]
    assert value_of(first.plan.spec.arguments, "--compilation-config.cudagraph_mode") == "FULL"


def test_another_backend_replaces_the_other_spelling():
    plan = plan_of(recipe='--attention-config {"backend":"ROCM_AITER_UNIFIED_ATTN"}')
    first = ladder(plan, f"{FAULT}\nKernel Name: aiter::unified_attention_2d")[0]
    assert render(first.plan.spec.arguments) == ["--attention-backend", "TRITON_ATTN", "--attention-config", "{}"]


@pytest.mark.parametrize("cause", bundled("remedies")["causes"])
def test_no_cure_takes_away_what_a_model_needs(cause):
    def settings(model, flags):
        setup = Setup(model=model, arguments=parse_arguments(flags.split(), "speed"), env={AITER: "1"})
        for part in (None, *bundled("parts")["parts"]):
            details = {"error": "x", "flags": "--block-size", "block_size": "16"} | ({"part": part} if part else {})
            yield from (setting for edit in cures(cause, details, setup) for setting in edit.settings.items())

    assert "--block-size" not in dict(settings("MiniMaxAI/MiniMax-M3", "--block-size 128"))
    forbidden = {(AITER, "0"), (f"{AITER}_MLA", "0"), ("--attention-backend", "TRITON_ATTN")}
    assert forbidden.isdisjoint(settings("zai-org/GLM-5.1-FP8", "-tp 8"))


def test_the_fix_of_a_failed_launch_suits_its_model():
    def fix(model):
        return failure_report(Launch(plan_of(model), "id"), Failure(garbled("!!!")))["fix"]

    assert f"{AITER}=0" in fix("acme/chat")
    assert f"{AITER}=0" not in fix("deepseek-ai/DeepSeek-V3.2")


def test_emulating_mxfp4_experts_needs_a_yes():
    log = f"{FAULT}\nKernel Name: _ZN5aiter4fmoeE"
    assert [ladder(plan_of(model), log)[0].needs_yes for model in ("acme/chat-MXFP4", "acme/chat")] == [True, False]


def test_a_broken_image_is_never_changed():
    assert ladder(plan_of(speed=SPEED), "ImportError: /aiter/jit/module_moe.so: undefined symbol: _Z1") == []


@pytest.mark.parametrize(("version", "first"), [("0.32.0", f"{AITER}_FP8BMM"), ("0.33.0", AITER)])
def test_a_switch_that_is_off_already_is_passed_over(version, first):
    assert changed(ladder(plan_of(version=version), f"{FAULT}\nKernel Name: aiter::batched_gemm_a8w8"))[0] == first


@pytest.mark.parametrize(("version", "batch", "share"), [("0.19.0", "4096", "0.83"), ("0.35.0", "8192", "0.92")])
def test_lowering_starts_from_this_versions_default(version, batch, share):
    def first(function):
        return ladder(plan_of(version=version), f"in {function}\nHIP out of memory")[0].plan.spec.arguments[0].value

    assert (first("profile_run"), first("initialize_kv_cache")) == (batch, share)


def test_a_conflict_is_settled_on_the_side_that_is_not_the_users():
    log = "ValueError: max_num_batched_tokens (32) must be greater than or equal to max_num_seqs (64)."
    ours = ladder(plan_of(recipe="--max-num-batched-tokens 32", user="--max-num-seqs 64"), log)[0]
    assert (value_of(ours.plan.spec.arguments, "--max-num-batched-tokens"), ours.needs_yes) == ("64", False)
    assert ladder(plan_of(user="--max-num-batched-tokens 32 --max-num-seqs 64"), log)[0].needs_yes


def test_every_pattern_of_the_parts_and_kinds_can_match_lower_case_text():
    for entry in (*bundled("parts")["parts"].values(), *bundled("model_needs")["kinds"].values()):
        for key in ("names", "in_aiter", "refusals", "lines", "settings"):
            for source in entry.get(key, ()):
                assert re.sub(r"\\[SW]", "", source).islower()
                pattern(source)
