"""Which trials a running plan gets. Facts in, plans out."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from instinct_serve.arguments import parse_arguments
from instinct_serve.changes import Remedy
from instinct_serve.cli.text import print_result
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.models.sources import from_hub
from instinct_serve.models.speed import Workload
from instinct_serve.planning.fault_facts import LaunchFacts, facts_of
from instinct_serve.planning.fault_rules import verdict
from instinct_serve.planning.fixes import with_remedy
from instinct_serve.recipes.names import flags_in
from instinct_serve.tuning import results, state
from instinct_serve.tuning.edits import Edit
from instinct_serve.tuning.ideas import ideas_for
from instinct_serve.tuning.search import Sample, Search, Trial
from instinct_serve.tuning.trials import candidate, check_kept, root, settings_of
from instinct_serve.tuning.winners import Winner, nearest, remember_winner, winner_note, winners_for
from planning.ladder_support import EXPERTS, Shelf
from planning.test_update import answered, launched
from recipes.support import MODEL, recipe

CHAT = Workload(32)
STORED = Path(__file__).parent / "formats/tune-1.json"


@pytest.fixture
def shelf(hub, tmp_path):
    shelf = Shelf(hub, tmp_path / "recipes")
    shelf.checkpoint(40)
    shelf.recipe(recipe())
    return shelf


def ahead(plan, workload=CHAT, keep=(), winner=None):
    ideas = ideas_for(plan, from_hub(MODEL), workload, winner)
    return [*filter(None, (answered(partial(candidate, idea, plan, keep), plan) for idea in ideas))]


def trials(plan, *args, **options):
    """By idea: what it changes, or why it is not tried."""
    return {one.idea.name: one.objection or settings_of(plan, one.plan) for one in ahead(plan, *args, **options)}


@pytest.mark.parametrize(
    ("planted", "what"),
    [
        ({"vllm_args": ["--max-num-seqs", "1"]}, "--max-num-seqs"),
        ({"vllm_args": ["--max_num_seqs=4", "--enforce-eager"]}, "--max-num-seqs"),
        ({"vllm_args": ["--enforce-eager", "--max-num-seqs", "64"]}, "--enforce-eager"),
        ({"vllm_args": ["-O0"]}, "-O0"),
        ({"vllm_args": ["--max-num-batched-tokens", "256"]}, "--max-num-batched-tokens"),
        ({"vllm_args": ["--cpu-offload-gb", "10"]}, "--cpu-offload-gb"),
        ({"env": {"VLLM_ROCM_USE_AITER": "0"}}, "VLLM_ROCM_USE_AITER"),
        ({"env": {"HIP_LAUNCH_BLOCKING": "1"}}, "HIP_LAUNCH_BLOCKING"),
    ],
)
def test_a_slow_setting_of_the_users_is_the_first_trial(shelf, planted, what):
    assert [*next(iter(trials(launched(**planted)).values()))] == [what]


def test_a_field_is_changed_within_its_flag(shelf):
    found = trials(launched(vllm_args=["-cc", '{"cudagraph_mode": "NONE", "custom_ops": ["all"]}']))["full graphs"]
    assert json.loads(found["--compilation-config"]) == {"cudagraph_mode": "FULL_AND_PIECEWISE", "custom_ops": ["all"]}


def test_what_is_kept_or_is_there_for_a_fault_stays(shelf):
    plan = launched(vllm_args=["--max-num-seqs", "1"])
    assert "to be kept" in trials(plan, keep=[root("max_num_seqs")])["no limit on requests"]
    with pytest.raises(Refusal, match="no --max-num-seq to keep"):
        check_kept([root("tp"), root("max-num-seq")], plan)

    remedy = Remedy("--max-num-seqs", "", parse_arguments(["--max-num-seqs", "8", "--enforce-eager"], ""))
    found = trials(replace(plan, spec=with_remedy(plan.spec, remedy)))
    assert "avoid a fault" in found["more requests at once"] and "graphs" not in found


def test_a_known_fault_is_not_tried(shelf):
    shelf.checkpoint(40, head_dim=96)
    assert "known fault" in trials(launched())["AITER flash attention"]


def test_the_context_does_not_shrink(shelf):
    shelf.checkpoint(140)
    plan = launched(tp=2)
    assert all(one.plan.explanation.max_model_len == 131072 for one in ahead(plan, Workload(16)) if one.plan)


def test_replicas_are_tried_on_the_same_gpus_where_the_prediction_favours_them(shelf):
    plan = launched(tp=4, gpus=[4, 5, 6, 7])
    layouts = [one.plan for one in ahead(plan, Workload(256)) if "replicas" in one.idea.name]
    assert sorted((one.spec.tp, one.spec.dp, one.nodes[0].gpus) for one in layouts) == [
        (1, 4, (4, 5, 6, 7)),
        (2, 2, (4, 5, 6, 7)),
    ]
    assert not any("replicas" in name for name in trials(plan, Workload(1)))
    assert trials(launched(tp=1, dp=2), Workload(1))["TP 2 x 1 replicas"]["--tensor-parallel-size"] == "2"


def test_the_recipes_speculation_and_expert_parallelism(shelf):
    assert "speculative decoding" not in trials(launched())
    shelf.checkpoint(40, **EXPERTS)
    feature = {"spec_decoding": {"args": ["--speculative-config", '{"method":"ngram","num_speculative_tokens":2}']}}
    shelf.recipe(recipe(["--enable-expert-parallel"], features=feature, opt_in_features=["spec_decoding"]))
    found = trials(launched(tp=2))
    assert "ngram" in found["speculative decoding"]["--speculative-config"]
    assert found["no expert parallelism"] == {"--enable-expert-parallel": None}


def test_trials_stay_within_a_slice(shelf):
    plan = launched(memory=120, max_model_len=4096, vllm_args=["--enforce-eager"])
    found = {one.idea.name: one.plan for one in ahead(plan) if one.plan}
    assert "graphs" in found and {one.spec.memory_gb for one in found.values()} == {120}
    assert not any("--gpu-memory-utilization" in settings_of(plan, one) for one in found.values())


def test_only_marked_ideas_cost_accuracy(shelf):
    for one in ahead(launched(tp=2)):
        costs = one.plan and {"--kv-cache-dtype", "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION"} & one.idea.edit.settings.keys()
        assert bool(costs) == bool(one.idea.lossy)


def test_every_idea_names_real_flags_and_facts(shelf):
    plan = launched()
    known = facts_of(plan.spec, from_hub(MODEL), plan.placement.hardware).values
    facts = LaunchFacts(plan.spec, {**known, "concurrency": 1, "input_len": 1, "crowding": 1})
    for idea in bundled("tuning")["ideas"]:
        flags = {root(name) for name in (*idea.get("set", ()), *idea.get("undo", ())) if name.startswith("--")}
        assert flags <= {*flags_in(None)}
        assert all(verdict({name: test}, facts) is not None for name, test in idea.get("when", {}).items())


def test_a_winner_is_tried_first_and_named_only_where_it_won(shelf):
    plan, edit = launched(), Edit({"--max-num-seqs": None, "--attention-backend": "ROCM_AITER_FA", "A_SWITCH": "1"})
    remember_winner(plan, Workload(1), Winner(Workload(1), Edit({"--block-size": "32"}), 50))
    remember_winner(plan, CHAT, Winner(CHAT, edit, 1234))
    winner = nearest(winners_for(plan), Workload(48))
    first = ahead(plan, winner=winner)[0]
    assert settings_of(plan, first.plan) == {"--attention-backend": "ROCM_AITER_FA", "A_SWITCH": "1"}
    assert "`--env A_SWITCH=1 -- --attention-backend=ROCM_AITER_FA`: 1,234 tokens/s" in winner_note(plan)
    assert winner_note(first.plan) is None
    assert not (winners_for(plan.with_spec(image="other:v0.33.0")) or winners_for(launched(tp=2)))


def test_a_stored_tune_of_format_1_is_read_and_shown(capsys, tmp_path):
    tuning = state.from_json(json.loads(STORED.read_text()))
    assert state.from_json(json.loads(json.dumps(state.to_json(tuning)))) == tuning
    print_result(results.outcome(tuning, [], tmp_path / "chart.svg"), "tune")
    lines = [line for line in capsys.readouterr().out.splitlines() if "chart.svg" not in line]
    assert any("--max-num-seqs 1 -> unset" in line for line in lines) and max(map(len, lines)) <= 80
    marks = [line.partition("|")[2] for line in lines if line.partition("|")[2]]
    assert [mark.strip() for mark in marks] == ["1", "0"] and len(marks[0]) < len(marks[1])


@pytest.mark.parametrize("damage", [{"format": 2}, {"plans": []}, {"search": 3}, {"method": {}}])
def test_a_damaged_tune_is_not_resumed(damage):
    store = state.Store("chat", None)
    store.save(state.from_json(json.loads(STORED.read_text())))
    store.chart.with_name("tune.json").write_text(json.dumps(json.loads(STORED.read_text()) | damage))
    assert store.load() is None


def test_the_longest_tune_stays_near_4_kb(tmp_path):
    tuning = state.from_json(json.loads(STORED.read_text()))
    settings = {
        "--max-num-seqs": None,
        "--attention-backend": "ROCM_AITER_FA",
        "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1",
    }
    lost = Trial("AITER unified attention", Edit(), settings, samples=(Sample(1234.56, 12.345),), verdict="slower")
    search = Search(60, 12, trials=(*tuning.search.trials, *[lost] * 9, *[replace(lost, detail="x " * 300)] * 2))
    assert len(json.dumps(results.outcome(replace(tuning, search=search), [], tmp_path / "chart.svg"))) < 4600
