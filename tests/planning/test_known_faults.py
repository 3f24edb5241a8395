"""Plans against the published faults: what is steered around, what is told, and what is refused."""

import json
import re
from dataclasses import replace
from string import Template

import pytest

from cli.in_process import done, refused, serve
from instinct_serve import Client, Request
from instinct_serve.arguments import parse_arguments, render
from instinct_serve.changes import Remedy
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.formats.record_shape import launch_from_json, launch_to_json
from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.hardware import GIB, named_hardware
from instinct_serve.launch import Launch
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.planning.cures import cured
from instinct_serve.planning.fault_facts import facts_of
from instinct_serve.planning.fault_rules import SYMPTOMS, rules, verdict
from instinct_serve.planning.fit import fitted_again
from instinct_serve.planning.fixes import Fix
from instinct_serve.planning.known_faults import judged, refuse_sure_failure
from instinct_serve.planning.plan import Node, Placement, Plan, ServerSpec
from instinct_serve.recipes.sync import sync
from instinct_serve.runtimes.seam import Job
from models.model_configs import CONFIGS
from planning.ladder_support import BLOCK_FP8, FP8, value, warned, why
from recipes.support import CORPUS, ROCM, STABLE, needs_corpus, recipe, run_plan, write_checkout
from rig import scripted

AITER, MOE = "VLLM_ROCM_USE_AITER", "VLLM_ROCM_USE_AITER_MOE"
SHUFFLE, BACKEND = "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "--attention-backend"
ON = f"{AITER}=1"
FA = f"{BACKEND} ROCM_AITER_FA"
MTP = '--speculative-config {"method":"mtp","num_speculative_tokens":2}'
DENSE = CONFIGS["gqa"] | {"head_dim": 128}
EXPERTS = CONFIGS["moe"] | {"head_dim": 128, "moe_intermediate_size": 1024}
MLA = CONFIGS["mla"] | BLOCK_FP8 | {"num_attention_heads": 64, "moe_intermediate_size": 2048}
SPARSE = MLA | {"model_type": "deepseek_v32", "index_topk": 2048, "index_head_dim": 128}
UNGATED = CONFIGS["mamba2"] | {"n_routed_experts": 8, "moe_intermediate_size": 1024, "mlp_hidden_act": "relu2"}
HYBRID = CONFIGS["delta-net-fp32"] | {"head_dim": 256}
BLOCK_SPARSE = EXPERTS | {"architectures": ["MiniMaxM3SparseForCausalLM"], "model_type": "minimax_m3"}
INT4 = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


def checkpoint_of(config, weights_gb=1):
    return Checkpoint("acme/Any", None, "folder", config, weights_gb * GIB)


def spec_of(version, ours="", users=""):
    """Settings are words: NAME=VALUE, or flags with their values."""
    arguments, env, origins = (), {}, {}
    for origin, text in (("recipe", ours), ("user", users)):
        variables = dict(word.split("=") for word in text.split() if re.match(r"[A-Z_\d]+=", word))
        arguments += parse_arguments([word for word in text.split() if word.split("=")[0] not in variables], origin)
        env, origins = env | variables, origins | dict.fromkeys(variables, origin)
    return ServerSpec("acme/Any", version if ":" in version else f"{ROCM}:v{version}", arguments, env, origins)


def plan_of(config, version, users="", gpu="mi300x"):
    placement = Placement("any", named_hardware(gpu), (Node((0,)),))
    return judged(Plan(spec_of(version, users=users), placement), config and checkpoint_of(config))


def met(*args, **options):
    return {fault.id: fault for fault in plan_of(*args, **options).explanation.known_faults}


def cure(config, version, ours="", users="", fixes=(), weights_gb=1):
    spec = spec_of(version, ours, users)
    return cured(spec, checkpoint_of(config, weights_gb), named_hardware("mi300x"), fixes)


def cache_model(tmp_path, config, weights_gb=1, name="acme/Any"):
    scripted.cache_checkpoint(
        tmp_path / "hub", name, {"config.json": json.dumps(config).encode(), "model.safetensors": weights_gb * GIB}
    )
    return name


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))

    def words(config, version, *more, weights_gb=1):
        model = cache_model(tmp_path, config, weights_gb)
        return (model, "--gpu", "mi300x", "--gpu-count", 8, "--offline", "--image", f"{ROCM}:v{version}", *more)

    return words


# The data


def _names(condition):
    for name, test in condition.items():
        yield from (inner for option in test for inner in _names(option)) if name == "any" else [name]


def test_the_rules_are_well_formed():
    data, facts = bundled("known_faults"), facts_of(spec_of("0.33.0"), checkpoint_of(HYBRID), named_hardware("mi300x"))
    conditions = [*data["terms"].values(), *(one for rule in rules() for one in (rule.when, rule.sure or {}))]
    conditions += [one.when for rule in rules() for one in rule.cures]
    for condition in conditions:
        for name in _names(condition):
            assert name in data["terms"] or name in facts.values or name.startswith("--") or name.isupper(), name
    assert len({rule.id for rule in rules()}) == len(rules())
    for rule in rules():
        assert rule.symptom in SYMPTOMS and rule.source.startswith("https://github.com/"), rule.id
        assert rule.before is None or rule.since < rule.before, rule.id
        assert rule.fix or rule.fixed, f"{rule.id} gives no way out"
        assert rule.sure is None or rule.symptom == "crash_at_start", rule.id
        Template(rule.what + rule.fix).substitute(facts.values)


def test_every_test_suits_its_fact():
    """One entry at a time, since a condition stops at its first miss."""

    def entries(condition):
        for name, test in condition.items():
            yield from (one for option in test for one in entries(option)) if name == "any" else [{name: test}]

    facts = facts_of(spec_of("0.33.0"), checkpoint_of(EXPERTS), named_hardware("mi300x"))
    conditions = [*bundled("known_faults")["terms"].values(), *(rule.when for rule in rules())]
    for entry in (one for condition in conditions for one in entries(condition)):
        assert verdict(entry, facts) is not None, entry


def test_unknown_is_neither_yes_nor_no():
    fact = {"known": 1, "unknown": None}.__getitem__
    assert verdict({"unknown": {"not": 3}}, fact) is None
    assert verdict({"unknown": 3, "known": 2}, fact) is False
    assert verdict({"any": [{"unknown": 3}, {"known": 1}]}, fact) is True
    assert verdict({"any": [{"unknown": 3}, {"known": 2}]}, fact) is None


# What is told


@pytest.mark.parametrize(
    ("rule", "config", "settings", "last", "first_sound", "sound_settings"),
    [
        ("aiter-moe-activation-16-bit", UNGATED, ON, "0.30.0", "0.31.0", f"{ON} {MOE}=0"),
        ("aiter-moe-activation-fp8", UNGATED | FP8, ON, "0.34.0", "0.35.0", f"{ON} --moe-backend triton"),
        ("aiter-mla-heads", MLA, f"{ON} -tp 8", "0.17.1", "0.18.0", f"{ON} -tp 4"),
        ("aiter-mla-gluon-gfx942", MLA, f"{ON} -tp 8", "0.27.1", "0.28.0", f"{ON} -tp 8 {BACKEND} TRITON_MLA"),
        ("aiter-moe-width-16-bit", EXPERTS | {"moe_intermediate_size": 1792}, f"{ON} -tp 8", "0.31.0", "0.32.0",
         f"{ON} -tp 8 -ep"),
        ("aiter-expert-mask", EXPERTS | INT4, f"{ON} -tp 2 -ep", "0.27.1", "0.28.0", f"{ON} -tp 2"),
        ("aiter-all-reduce-race", DENSE, f"{AITER}=true -tp 2", "0.29.0", "0.30.0", ON),
        ("shuffle-packed-cache", DENSE, f"{ON} {SHUFFLE}=1 -ac.backend ROCM_AITER_FA", "0.28.0", "0.29.0",
         f"{ON} {SHUFFLE}=1"),
        ("sparse-mla-stale-metadata", SPARSE, ON, "0.24.0", "0.25.0", f"{ON} --max-model-len 8192"),
        ("fused-all-reduce-idle", DENSE, f"{ON} -tp 8", "0.29.0", "0.30.0",
         f"{ON} -tp 8 -cc.pass_config.fuse_allreduce_rms=False"),
        ("aiter-mla-mtp-fp8", MLA, f"{ON} {MTP} --kv-cache-dtype fp8_e4m3", "0.25.1", "0.26.0", f"{ON} {MTP}"),
    ],
)  # fmt: skip
def test_a_rule_needs_its_mechanism_and_ends_with_it(rule, config, settings, last, first_sound, sound_settings):
    assert rule in met(config, last, settings)
    assert rule not in met(config, first_sound, settings)
    assert rule not in met(config, last, sound_settings)
    assert rule not in met(config, last, settings, gpu="mi250x")


def test_advice_looks_past_a_release_with_the_next_fault():
    fix = met(SPARSE, "0.22.0", f"{ON} -tp 4")["sparse-indexer-layout-gfx942"].fix
    assert "Fixed in vLLM 0.23" in fix and "before 0.30" in fix


def test_the_reach_of_the_rules_is_stated():
    def limits(config, version):
        return " ".join(plan_of(config, version, ON).explanation.warnings)

    assert limits(SPARSE, "0.35.2") == limits(SPARSE, f"{ROCM}:nightly") == limits(DENSE, f"{ROCM}:day-0") == ""
    assert "0.36.0 is newer than the rules" in limits(DENSE, "0.36.0")
    assert "older than the rules" in limits(DENSE, "0.11.1")
    assert "states no version" in limits(SPARSE, f"{ROCM}:day-0")
    assert "without the model's config" in limits(None, "0.33.0")


@pytest.mark.parametrize("gpu", ["mi300x", "mi355x"])
@pytest.mark.parametrize("config", [DENSE, EXPERTS, EXPERTS | BLOCK_FP8, MLA, SPARSE])
def test_a_sound_plan_is_quiet(config, gpu):
    assert met(config, "0.35.0", f"{ON} -tp 4", gpu) == {}


def test_many_faults_stay_short_and_keep_each_symptom():
    plan = plan_of(SPARSE, "0.25.0", f"{ON} -tp 8 {MTP} --load-format instanttensor")
    short, full = plan.to_dict(), plan.to_dict(explain=True)
    assert len({fault["symptom"] for fault in short["known_faults"]}) == 3 < len(full["known_faults"])
    shown = {fault["id"] for fault in short["known_faults"]}
    assert shown | set(short["more_known_faults"]) == {fault["id"] for fault in full["known_faults"]}


def test_people_see_the_fault_and_its_source(planned):
    shown = serve("plan", *planned(SPARSE, "0.24.0"), "--format", "text").stdout
    assert "Known faults" in shown and "May answer long prompts wrongly" in shown and "/pull/47766" in shown


# What is cured


def test_a_cure_is_taken_and_explained(planned):
    result = run_plan(*planned(UNGATED, "0.29.0"))
    assert result["env"][MOE] == "0" and "relu2" in why(result, MOE) and result["known_faults"] == []


@pytest.mark.parametrize("words", [("--env", f"{MOE}=1"), ("--", "--moe-backend", "aiter")])
def test_the_users_setting_stays_and_is_told(planned, words):
    result = run_plan(*planned(UNGATED, "0.29.0", *words))
    assert result["env"].get(MOE) != "0" and why(result, MOE) is None
    assert [(fault["symptom"], fault["sure"]) for fault in result["known_faults"]] == [("crash_at_start", True)]


def test_a_variable_from_the_shell_is_unknown_and_left_alone(planned):
    result = run_plan(*planned(UNGATED, "0.29.0", "--env", MOE))
    assert MOE not in result["env"] and result["known_faults"] == []


def test_a_cure_comes_before_the_fit(planned, tmp_path):
    sync(write_checkout(tmp_path / "recipes", {"acme/Any": recipe(["--kv-cache-dtype", "fp8"])}), STABLE)
    words = planned(SPARSE, "0.20.0", "--tp", 1)
    plain, halved = run_plan(*words), run_plan(*words, "--", "--kv-cache-dtype", "fp8")
    assert value(plain, "--kv-cache-dtype") is None and why(plain, "--kv-cache-dtype")
    assert plain["fit"]["kv_cache_tokens"] < 0.6 * halved["fit"]["kv_cache_tokens"]


def test_sequences_are_held_to_a_hybrids_state_blocks(planned):
    words = planned(HYBRID | {"num_hidden_layers": 64}, "0.33.0", "--tp", 1, "--max-model-len", 4096, weights_gb=155)
    capped = run_plan(*words)
    assert 1 <= int(value(capped, "--max-num-seqs")) < 1024 and capped["known_faults"] == []
    (fault,) = run_plan(*words, "--", "--max-num-seqs", 2048)["known_faults"]
    assert f"--max-num-seqs {value(capped, '--max-num-seqs')}" in fault["fix"] and not fault["sure"]
    assert value(run_plan(*words, "--", "--enforce-eager"), "--max-num-seqs") is None


def test_the_next_cure_serves_where_the_first_is_the_users():
    spec, changes = cure(DENSE, "0.28.0", ours=f"{ON} {FA}", users=f"{SHUFFLE}=1")
    assert spec.env[SHUFFLE] == "1" and spec.arguments == () and [change.what for change in changes] == [BACKEND]


def test_a_cure_that_brings_as_grave_a_fault_is_not_taken():
    assert cure(MLA, "0.17.1", ours=ON, users="-tp 8")[0].env[f"{AITER}_MLA"] == "0"
    assert f"{AITER}_MLA" not in cure(MLA, "0.17.1", ours=ON, users="-tp 8 --kv-cache-dtype fp8")[0].env


def test_what_a_cure_brings_is_cured_in_turn():
    spec, _ = cure(SPARSE, "0.28.0", ours=f"{AITER}=0", users="-tp 4")
    assert spec.env == {AITER: "1", f"{AITER}_CUSTOM_AR": "0"}


def test_a_field_joins_our_json_flag_but_not_the_users():
    ours = f"{ON} -tp 8 --compilation-config.mode 3 -cc.pass_config.fuse_rope_kvcache=true"
    spec, _ = cure(DENSE, "0.28.0", ours)
    assert json.loads(render(spec.arguments)[-1]) == {
        "mode": 3,
        "pass_config": {"fuse_rope_kvcache": True, "fuse_allreduce_rms": False},
    }
    assert render(cure(DENSE, "0.28.0", ON, "-tp 8 -cc.mode 3")[0].arguments) == ["-tp", "8", "-cc.mode", "3"]


def test_a_backend_is_never_named_twice():
    spec, _ = cure(BLOCK_SPARSE, "0.28.0", "--block-size 128", "-ac.backend ROCM_AITER_FA")
    assert BACKEND not in render(spec.arguments)


def test_a_fix_that_worked_here_is_not_undone():
    assert cure(HYBRID, "0.33.0", ON)[0].arguments[0].origin.startswith("speed")
    dropped = Fix(Remedy(BACKEND, "It crashed.", drop_keys=(BACKEND,)), tp=1)
    assert cure(HYBRID, "0.33.0", ON, fixes=[dropped])[0].arguments == ()


# What is refused


def test_only_a_release_whose_source_was_read_is_sure_to_fail():
    images = ["0.33.0", "0.36.0", f"{ROCM}:nightly", f"{ROCM}:v0.33.1rc1", "rocm/vllm:rocm10_vllm_0.33.0"]
    faults = [met(SPARSE, image, f"{AITER}=0")["sparse-without-aiter"] for image in images]
    assert [fault.sure for fault in faults] == [True, False, False, False, False]


def test_a_sure_failure_is_refused_unless_forced_or_running():
    plan = plan_of(SPARSE, "0.33.0", f"{AITER}=0")
    with pytest.raises(Refusal) as raised:
        refuse_sure_failure(plan)
    assert raised.value.code == "known_fault" and ON in raised.value.fix and raised.value.known["known_faults"]
    refuse_sure_failure(plan.with_placement(force=True))
    refuse_sure_failure(plan.with_placement(already_running=True))
    refuse_sure_failure(plan_of(SPARSE, "0.24.0", ON))


def test_up_refuses_what_was_edited_into_a_saved_plan(gpu_host, tmp_path):
    files, file = scripted.checkpoint_files() | {"config.json": json.dumps(SPARSE).encode()}, tmp_path / "plan.json"
    scripted.cache_checkpoint(gpu_host.hub_cache(), "acme/Any", files)
    gpu_host.docker("tag", scripted.IMAGE, STABLE)
    try:
        words = ("acme/Any", "--image", STABLE, "--offline", *gpu_host.flags())
        refused(serve("up", *words, "--env", f"{AITER}=0", "--yes"), "known_fault")
        assert done(serve("plan", *words, "--out", file))["known_faults"] == []
        file.write_text(json.dumps(json.loads(file.read_text()) | {"env": {AITER: "0"}}))
        refused(serve("up", "--plan", file, "--offline", "--yes"), "known_fault")
        forced = serve("up", "--plan", file, "--offline", "--force")
        refused(forced, "confirmation_required")
        assert forced.json["known_faults"][0]["sure"] and gpu_host.docker("ps", "-aq") == ""
    finally:
        gpu_host.docker("rmi", STABLE)


# What is kept


def test_a_saved_plan_is_judged_again(planned, tmp_path):
    file = tmp_path / "plan.json"
    done(serve("plan", *planned(UNGATED, "0.29.0", "--env", f"{MOE}=1"), "--out", file))
    saved, checkpoint = read_plan(file), checkpoint_of(UNGATED)
    (fault,) = saved.explanation.known_faults

    def again(plan, checkpoint):
        return fitted_again(plan, checkpoint, may_cap=False)[0].explanation.known_faults

    assert again(saved, checkpoint) == (fault,)
    assert again(saved, None) == (replace(fault, sure=False),)
    for readable in (checkpoint, None):
        assert again(saved.with_spec(env={AITER: "1", MOE: "0"}), readable) == ()
        assert again(saved.with_spec(image=STABLE), readable) == ()


def test_a_warning_about_reach_goes_with_its_image():
    plan = judged(plan_of(DENSE, "0.36.0").with_spec(image=STABLE), checkpoint_of(DENSE))
    assert not warned(plan.to_dict(), "newer")


def test_a_record_keeps_the_faults():
    plan = plan_of(SPARSE, "0.24.0", ON)
    stored = json.loads(
        json.dumps(launch_to_json(Launch(id="1", plan=plan, jobs=(Job("job"),), asked_digest=plan.digest)))
    )
    assert launch_from_json(stored).plan.explanation.known_faults == plan.explanation.known_faults != ()


@needs_corpus
def test_settings_that_were_benchmarked_are_quiet(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    configs = {path.stem.replace("__", "/"): path for path in (CORPUS / "configs").iterdir()}
    runs = [run for run in json.loads((CORPUS / "proven.json").read_text()) if run["model"] in configs]
    for model in {run["model"] for run in runs}:
        cache_model(tmp_path, json.loads(configs[model].read_text()), name=model)
    sync(str(CORPUS / "recipes"), STABLE)
    for run in runs:
        image = f"{ROCM}:v{run['vllm']}" if run.get("vllm") else f"{ROCM}:v0.35.0"
        settings = {"tp": run["tp"], "env": run["env"], "vllm_args": run["args"], "image": image, "force": True}
        plan = Client().plan(Request(run["model"], gpu=run["gpu"], gpu_count=8, offline=True, **settings))
        assert plan.explanation.fit and plan.explanation.known_faults == (), run["id"]
    assert len(runs) > 50
