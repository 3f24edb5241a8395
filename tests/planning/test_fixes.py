"""A remembered fix is part of the settings that are fitted, and an edit to a saved plan is the user's own."""

import json

import pytest

from instinct_serve.arguments import parse_arguments
from instinct_serve.changes import Remedy
from instinct_serve.errors import Refusal
from instinct_serve.formats.fixes import remember_fixes
from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.models.sources import from_hub
from instinct_serve.planning.facts import Facts, HostFacts
from instinct_serve.planning.fixes import Fix, overrides_user, with_remedy
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.resume import resume
from instinct_serve.serving.jobs import next_plan
from planning.ladder_support import BLOCK_FP8, EXPERTS, NATIVE, Shelf, plan, value
from planning.test_placement import host_with
from recipes.support import MODEL, STABLE


@pytest.fixture
def shelf(hub, tmp_path):
    return Shelf(hub, tmp_path / "recipes")


def remedy(*words):
    return Remedy(words[0], "It helped.", parse_arguments(words, "recovery"))


def remember(*words, memory_flags=()):
    remember_fixes((MODEL, STABLE, "MI300X 192 GiB"), [Fix(remedy(*words), 1, memory_flags)])


def facts():
    return Facts((HostFacts(Target(), host_with()),), checkpoints={MODEL: from_hub(MODEL)})


def saved(tmp_path, result) -> Plan:
    (tmp_path / "plan.json").write_text(json.dumps(result))
    return read_plan(tmp_path / "plan.json")


def test_the_context_is_fitted_to_a_remembered_share_and_the_saved_plan_holds(shelf, tmp_path):
    shelf.checkpoint(140)
    before = plan(gpus=1)
    remember("--gpu-memory-utilization", "0.85")
    after = plan(gpus=1)
    assert after["max_model_len"] == plan("--", "--gpu-memory-utilization", "0.85", gpus=1)["max_model_len"]
    assert after["max_model_len"] < before["max_model_len"] < NATIVE
    assert resume(saved(tmp_path, after), facts(), saved_at=1).explanation.max_model_len == after["max_model_len"]


def test_a_retry_is_fitted_again(shelf, tmp_path):
    shelf.checkpoint(140)
    first = saved(tmp_path, plan(gpus=1))
    lowered = Plan(with_remedy(first.spec, remedy("--gpu-memory-utilization", "0.85")), first.placement)
    retry = next_plan(Launch(lowered, tried=("the first",)), facts(), releasing=False).to_dict()
    expected = plan("--", "--gpu-memory-utilization", "0.85", gpus=1)
    assert (value(retry, "--max-model-len"), retry["max_model_len"]) == (
        value(expected, "--max-model-len"),
        expected["max_model_len"],
    )
    assert retry["fit"]["remaining_for_kv_gb"] == expected["fit"]["remaining_for_kv_gb"]


@pytest.mark.parametrize(
    ("learnt_with", "flags", "length"),
    [
        ((), [], 3600),
        ((), ["--max-num-seqs", "8"], 3600),
        ((), ["--kv-cache-dtype", "fp8"], NATIVE),
        (("--gpu-memory-utilization 0.5",), [], NATIVE),
        (("--gpu-memory-utilization 0.5",), ["--gpu-memory-utilization", "0.5"], 3600),
    ],
)
def test_a_remembered_cap_holds_only_where_the_room_is_the_same(shelf, learnt_with, flags, length):
    shelf.checkpoint(10)
    remember("--max-model-len", "3600", memory_flags=learnt_with)
    result = plan("--", *flags, gpus=1)
    assert (result["max_model_len"], result["fit"]["max_model_len"]) == (length, length)


def test_a_saved_plan_edited_to_replicas_that_the_planner_refuses_is_refused(shelf, tmp_path):
    shelf.checkpoint(30, **EXPERTS, **BLOCK_FP8)
    assert plan("--tp", "1", "--", "-dp", "5")["error"]["code"] == "tp_not_divisible"
    edited = plan("--tp", "1")
    edited |= {"gpus": [0, 1, 2, 3, 4], "vllm_args": [*edited["vllm_args"], "--data-parallel-size", "5"]}
    with pytest.raises(Refusal) as raised:
        resume(saved(tmp_path, edited), facts(), saved_at=1)
    assert raised.value.code == "tp_not_divisible"


def test_what_was_edited_into_a_saved_plan_is_not_overridden(shelf, tmp_path):
    shelf.checkpoint(10)
    result, lower = plan(gpus=1), remedy("--max-num-seqs", "32")
    off = Remedy("AITER", "", set_env={"VLLM_ROCM_USE_AITER": "0"})
    parser = Remedy("--tool-call-parser", "", drop_keys=("--tool-call-parser",))
    assert not any(overrides_user(saved(tmp_path, result).spec, one) for one in (lower, off, parser))
    result["vllm_args"] += ["--max-num-seqs", "512"]
    result["env"]["VLLM_ROCM_USE_AITER"] = "true"
    spec = saved(tmp_path, result).spec
    assert [overrides_user(spec, one) for one in (lower, off, parser)] == [True, True, False]
