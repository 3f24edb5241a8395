"""`update` changes what is named and keeps the rest. Facts in, a plan out."""

import json
from dataclasses import replace

import pytest

from instinct_serve.arguments import parse_arguments
from instinct_serve.changes import Remedy
from instinct_serve.errors import Refusal
from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.hosts.facts import Container
from instinct_serve.hosts.target import Target
from instinct_serve.models.sources import from_hub
from instinct_serve.planning.change import Running, as_change, differences
from instinct_serve.planning.container import container_of
from instinct_serve.planning.decide import decide
from instinct_serve.planning.facts import Facts, HostFacts, Missing
from instinct_serve.planning.fixes import with_remedy
from instinct_serve.planning.request import Request, checked
from instinct_serve.planning.update import decide_update
from instinct_serve.recipes.catalog import load_catalog
from planning.ladder_support import FP8, Shelf
from planning.test_placement import host_with
from recipes.support import MODEL, ROCM, recipe


@pytest.fixture
def shelf(hub, tmp_path):
    shelf = Shelf(hub, tmp_path / "recipes")
    shelf.checkpoint(140)
    shelf.recipe(recipe(["--max-num-seqs", "64"], {"FROM_RECIPE": "1"}))
    return shelf


def answered(decision, *running):
    containers = tuple(Container(plan.name, plan.name, True, container_of(plan, 0).labels) for plan in running)
    facts = Facts((HostFacts(Target(), host_with(containers=containers)),), load_catalog(offline=True))
    while True:
        try:
            return decision(facts)
        except Missing as missing:
            for model in missing.models:
                try:
                    found = from_hub(model)
                except Refusal as refusal:
                    found = refusal
                facts = replace(facts, checkpoints={**facts.checkpoints, model: found})


def launched(*others, **flags):
    return answered(lambda facts: decide(checked(Request(MODEL, **flags)), facts), *others)


def updated(running, *others, unset=(), **flags):
    plan = answered(lambda facts: decide_update(running, checked(Request(**flags)), unset, facts), running, *others)
    return {one["what"]: one["to"] for one in differences(running, plan)}


def test_newer_recipes_and_images_change_nothing_that_was_not_named(shelf):
    running = launched(tp=2, gpus=[4, 5], env={"A": "b"})
    running = replace(running, spec=with_remedy(running.spec, Remedy("", "", parse_arguments(["--enforce-eager"], ""))))
    shelf.recipe(recipe(["--max-num-seqs", "128", "--async-scheduling"]))
    assert updated(running) == {}
    assert updated(running, max_model_len=4096, env={"C": "d"}) == {"--max-model-len": "4096", "C": "d"}
    assert updated(running, image=f"{ROCM}:v0.32.0", port=8100) == {"image": f"{ROCM}:v0.32.0", "port": 8100}


def test_unset_returns_the_users_setting_to_the_recipes_and_takes_any_other_away(shelf):
    running = launched(tp=2, vllm_args=["--max-num-seqs", "8"], env={"A": "b"}, expose=True)
    assert updated(running, unset=["max-num-seqs", "A"]) == {"--max-num-seqs": "64", "A": None}
    assert updated(running, unset=["FROM_RECIPE", "--expose"]) == {"FROM_RECIPE": None, "--expose": None}
    with pytest.raises(Refusal, match="no flag or variable"):
        updated(running, unset=["--max-num-seq"])


def test_a_cap_that_the_fit_set_follows_the_room(shelf):
    running = launched(tp=1)
    assert updated(running, tp=2) == {"--tensor-parallel-size": "2", "gpus": [0, 1], "--max-model-len": None}
    assert (
        int(updated(running, vllm_args=["--gpu-memory-utilization", "0.85"])["--max-model-len"])
        < running.explanation.max_model_len
    )


def test_a_setting_never_swaps_the_model(shelf):
    shelf.checkpoint(60, f"{MODEL}-FP8", **FP8)
    with pytest.raises(Refusal) as raised:
        updated(launched(tp=1), vllm_args=["--gpu-memory-utilization", "0.6"])
    assert raised.value.code == "does_not_fit"


def test_another_model_keeps_the_users_settings_drops_the_recipes_and_gets_the_gpus_that_it_needs(shelf):
    shelf.checkpoint(300, "acme/Larger")
    changes = updated(launched(tp=1, max_model_len=4096), model="acme/Larger")
    assert (changes["--tensor-parallel-size"], changes["--max-num-seqs"], "--max-model-len" in changes) == (
        "2",
        None,
        False,
    )


def test_it_does_not_take_another_endpoints_port(shelf):
    running = launched(name="chat")
    other = launched(running, name="other", max_model_len=4096)
    with pytest.raises(Refusal, match="Your other holds"):
        updated(running, other, port=other.placement.port)


def test_a_new_name_and_port_together_still_replace_it(shelf):
    running = launched(name="chat")
    plan = answered(lambda facts: decide_update(running, checked(Request(name="talk", port=9000)), (), facts), running)
    assert (plan.name, plan.placement.replaces, plan.nodes[0].gpus) == ("talk", ("chat",), running.nodes[0].gpus)
    with pytest.raises(Refusal, match="Your other holds"):
        updated(running, launched(running, name="other", max_model_len=4096), name="other")


def test_force_that_the_launch_did_not_need_is_not_carried_into_a_change(shelf):
    with pytest.raises(Refusal) as raised:
        updated(launched(tp=1, force=True, max_model_len=4096), vllm_args=["--gpu-memory-utilization", "0.6"])
    assert raised.value.code == "does_not_fit"


def test_a_launch_from_before_the_backend_rule_is_still_the_same_launch(shelf):
    shelf.checkpoint(20, head_dim=256)
    today = launched()
    kept = tuple(one for one in today.spec.arguments if one.key != "--attention-backend")
    assert kept != today.spec.arguments
    assert launched(today.with_spec(arguments=kept).with_explanation(request="")).placement.already_running


def test_a_saved_plan_remembers_which_settings_are_only_for_speed(shelf, tmp_path):
    shelf.checkpoint(20, head_dim=256)
    (tmp_path / "plan.json").write_text(json.dumps(launched().to_dict()))
    arguments = read_plan(tmp_path / "plan.json").spec.arguments
    assert [one.key for one in arguments if one.origin.startswith("speed")] == ["--attention-backend"]


def test_a_shorter_context_is_said_to_be_so(shelf):
    running = launched(max_model_len=8192)
    for length, is_said in ((4096, True), (16384, False)):
        warnings = as_change(launched(max_model_len=length), Running(running), Request()).explanation.warnings
        assert any("shrinks from 8,192" in warning for warning in warnings) == is_said
