"""Layering, mending, parsers, workarounds and goals."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.recipes.schema import BadRecipe
from instinct_serve.recipes.traits import ModelTraits
from recipes.support import ROCM, changed, flags, recipe, settings_of, words

TOOLS = {"tool_calling": {"args": ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_xml"]}}
MOE = {"architecture": "moe"}


def traits(model_type, tokens, template, **more):
    return ModelTraits({"model_type": model_type}, special_tokens=frozenset(tokens), chat_template=template, **more)


def test_the_order_is_defaults_recipe_and_user():
    document = recipe(
        ["--max_num_seqs=4", "--block-size", 64],
        {"VLLM_ROCM_USE_AITER": 0, "A": "base", "B": "base"},
        hardware_overrides={"amd": {"extra_args": ["--max-num-seqs", 8], "extra_env": {"A": "amd"}}, "hopper": 1},
    )
    settings = settings_of(document, user=["--block_size=16"], user_env={"B": "mine"})
    assert (flags(settings)["--max-num-seqs"], flags(settings)["--block-size"]) == ("8", "16")
    assert settings.env == {"VLLM_ROCM_USE_AITER": "0", "VLLM_ROCM_USE_AITER_FP4BMM": "0", "A": "amd", "B": "mine"}
    origins = {argument.flag: argument.origin for argument in settings.arguments}
    assert (origins["--max-num-seqs"], origins["--block-size"]) == ("recipe: AMD overrides", "user")
    assert {"--block-size", "B"} <= changed(settings)


def test_a_strategys_amd_block_replaces_the_recipes():
    document = recipe(
        hardware_overrides={"amd": {"extra_args": ["--enforce-eager"]}},
        strategy_overrides={"multi_node_tp_pp": {"hardware_overrides": {"amd": {"extra_args": ["--seed", 1]}}}},
    )
    assert {"--enforce-eager", "--seed"} & flags(settings_of(document)).keys() == {"--enforce-eager"}
    across = flags(settings_of(document, tp=8, pp=2, nodes=2))
    assert ({"--enforce-eager", "--seed"} & across.keys(), across["--pipeline-parallel-size"]) == ({"--seed"}, "2")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["--max-model-len auto"], ["--max-model-len", "auto"]),
        (["--seed 1 --enforce-eager"], ["--seed", "1", "--enforce-eager"]),
        (['--hf-overrides {"a": "b c"}'], ["--hf-overrides", '{"a": "b c"}']),
        (["--hf-overrides", "'{\"a\": 1}'"], ["--hf-overrides", '{"a": 1}']),
        (["--mm-processor-cache-gb", 0, None, ""], ["--mm-processor-cache-gb", "0"]),
        (["--enable-prefix-caching", "--no-enable-prefix-caching"], ["--no-enable-prefix-caching"]),
        (["stray", "--seed", -1], ["--seed", "-1"]),
    ],
)
def test_arguments_come_out_once_and_intact(written, expected):
    assert words(settings_of(recipe(written), disable=["tool_calling"])) == [*expected, "--tensor-parallel-size", "1"]


@pytest.mark.parametrize(
    "written",
    [
        ["--moe-backend", "flashinfer_cutlass"],
        ["--attention-backend", "FLASH_ATTN"],
        ["--enable-mamba-cache-stochastic-rounding"],
        ["--allowed-local-media-path", "/"],
        ["--chat-template", "./template.jinja"],
        ["--compilation-config", '{"use_inductor": false}'],
        ["--disable-log-requests"],
        ["--block-size", "1"],
        ["--data-parallel-size", "4"],
        ["--decode-context-parallel-size", "8"],
        ["--distributed-executor-backend", "ray"],
        ["--host", "0.0.0.0"],
        ["--api-k", "abbreviated"],
        ["-dpa", "10.0.0.1"],
        ["--ssl-keyfile", "key"],
        ["--middleware", "os.system"],
        ["--model", "other/model"],
        ["--config", "flags.yaml"],
        ["--seed", "1", "--", "more"],
    ],
)
def test_a_flag_is_dropped_with_a_reason(written):
    settings = settings_of(recipe(written))
    assert written[0] not in flags(settings)
    assert written[0] in changed(settings)


@pytest.mark.parametrize("flag", ["--config-format", "--model-impl", "--tokenizer-mode", "--max-num-seqs"])
def test_a_flag_near_a_reserved_one_stays(flag):
    assert flags(settings_of(recipe([flag, "x"])))[flag] == "x"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LD_PRELOAD", "x.so"),
        ("PYTHONPATH", "."),
        ("HF_ENDPOINT", "elsewhere"),
        ("HIP_VISIBLE_DEVICES", "0"),
        ("https_proxy", "elsewhere"),
        ("VLLM_API_KEY", "known"),
        ("VLLM_PLUGINS", "x"),
        ("ANYTHING", "$(id)"),
        ("VLLM_USE_FLASHINFER_MOE_FP8", "1"),
        ("VLLM_ATTENTION_BACKEND", "FLASHINFER"),
    ],
)
def test_a_variable_is_dropped_unless_the_user_sets_it(name, value):
    settings = settings_of(recipe(env={name: value}))
    assert name not in settings.env
    assert name in changed(settings)
    assert settings_of(recipe(env={name: value}), user_env={name: value}).env[name] == value


def test_a_template_is_found_where_the_rocm_image_keeps_it():
    for path in ("examples/t.jinja", "./examples/t.jinja", "/vllm-workspace/examples/t.jinja"):
        assert flags(settings_of(recipe(["--chat-template", path])))["--chat-template"] == "/app/vllm/examples/t.jinja"


def test_an_nvidia_field_leaves_the_rest_of_its_json():
    document = recipe(["--speculative-config", '{"method": "mtp", "attention_backend": "FLASHINFER_MLA"}'])
    assert json.loads(flags(settings_of(document))["--speculative-config"]) == {"method": "mtp"}


def test_an_object_and_its_dotted_fields_are_joined_and_the_user_wins():
    dotted = recipe(["-cc.pass_config.fuse=true", "-cc.mode=3"])
    joined = flags(settings_of(dotted, user=["--compilation-config", '{"mode": 0}']))
    assert json.loads(joined["--compilation-config"]) == {"mode": 0, "pass_config": {"fuse": True}}
    assert not any(flag.startswith("-cc") for flag in joined)
    whole = recipe(["--compilation-config", '{"mode": 3, "backend": "eager"}'])
    joined = flags(settings_of(whole, user=["-cc.mode=0"]))
    assert json.loads(joined["--compilation-config"]) == {"mode": 0, "backend": "eager"}


def test_aiter_settings_go_where_there_is_no_aiter():
    settings = settings_of(recipe(["--attention-backend", "ROCM_AITER_FA"], {"VLLM_ROCM_USE_AITER": 1}), gpu="mi250x")
    assert (settings.env, "--attention-backend" in flags(settings)) == ({}, False)


def test_plugin_parsers_are_replaced_or_left_out():
    reasoning = ["--reasoning-parser-plugin", "nano.py", "--reasoning-parser", "nano_v3"]
    tools = ["--enable-auto-tool-choice", "--tool-parser-plugin", "own.py", "--tool-call-parser", "own"]
    settings = settings_of(recipe([*reasoning, *tools]))
    assert flags(settings) == {"--reasoning-parser": "nemotron_v3", "--tensor-parallel-size": "1"}
    assert "tool_calling is off" in settings.warnings[0]


@pytest.mark.parametrize("written", [[], ["--enable-auto-tool-choice"], ["--tool-call-parser", "hermes"]])
def test_tool_calling_is_on_and_paired(written):
    found = flags(settings_of(recipe(written)))
    assert (found["--tool-call-parser"], "--enable-auto-tool-choice" in found) == ("hermes", True)
    assert flags(settings_of(recipe(written), disable=["Tool-Calling"])) == {"--tensor-parallel-size": "1"}


def test_the_users_tool_flags_are_paired_or_refused():
    own = settings_of(None, disable=["tool_calling"], user=["--tool-call-parser", "xlam"])
    assert "--enable-auto-tool-choice" in flags(own)
    with pytest.raises(Refusal, match="no tool parser"):
        settings_of(None, disable=["tool_calling"], user=["--enable-auto-tool-choice"])


THINK = ["<tool_call>", "<think>", "</think>"]


@pytest.mark.parametrize(
    ("model", "tool", "reasoning"),
    [
        (traits("llama", ["<|python_tag|>"], "<|start_header_id|>"), "llama3_json", None),
        (traits("llama", ["<|im_start|>"], "<|start_header_id|> <|python_tag|>"), "hermes", None),
        (traits("llama", ["<|python_tag|>"], "<|im_start|> <tool_call>"), "hermes", None),
        (traits("qwen3", THINK, "<tool_call> enable_thinking"), "hermes", "qwen3"),
        (traits("qwen3", THINK, "<tool_call> <think></think> add_generation_prompt assistant"), "hermes", None),
        (traits("qwen3_moe", THINK, "<tool_call> add_generation_prompt assistant\n<think>"), "hermes", "deepseek_r1"),
        (traits("qwen3_5", THINK, "<tool_call><function= enable_thinking"), "qwen3_coder", "qwen3"),
        (traits("mistral", ["[TOOL_CALLS]"], "[INST]"), "mistral", None),
        (traits("mistral", ["<s>"], "[INST]"), "hermes", None),
        (traits("gpt_oss", [], None), "openai", None),
    ],
)
def test_a_fine_tune_takes_the_parsers_that_its_files_bear_out(model, tool, reasoning):
    found = flags(settings_of(None, traits=model))
    assert (found["--tool-call-parser"], found.get("--reasoning-parser")) == (tool, reasoning)


def test_a_familys_parser_must_be_in_the_image():
    model = traits("qwen3_5", THINK, "<tool_call><function=")
    assert flags(settings_of(None, traits=model, image=f"{ROCM}:v0.9.0"))["--tool-call-parser"] == "hermes"


def test_another_releases_parser_needs_its_tokens():
    older = "mistralai/Mistral-Nemo-Instruct-2401"
    assert flags(settings_of(None, older))["--tool-call-parser"] == "mistral"
    without_tokens = traits("mistral", ["<s>"], "[INST]")
    assert flags(settings_of(None, older, traits=without_tokens))["--tool-call-parser"] == "hermes"


@pytest.mark.parametrize(
    ("model", "trusted"), [(None, True), (ModelTraits({}), False), (ModelTraits({}, needs_remote_code=True), True)]
)
def test_remote_code_is_trusted_only_when_needed_or_unknown(model, trusted):
    settings = settings_of(None, traits=model)
    assert ("--trust-remote-code" in flags(settings), "--trust-remote-code" in changed(settings)) == (trusted, trusted)
    forbidden = settings_of(None, traits=model, user=["--no-trust-remote-code"])
    assert "--trust-remote-code" not in {*flags(forbidden), *changed(forbidden)}


FEATURES = recipe(
    features={
        **TOOLS,
        "spec_decoding": {
            "default_mode": "mtp",
            "modes": {
                "eagle": {"args": ["--speculative-config", '{"model": "acme/draft"}']},
                "mtp": {
                    "args": ["--seed", 1],
                    "env": {"MTP": 1},
                    "hardware_overrides": {"amd": {"args": ["--seed", 2]}},
                },
                "flash": {"args": ["--seed", 3], "hardware": {"amd": "unsupported"}},
            },
        },
        "elsewhere": {"args": ["--enforce-eager"], "strategies": ["multi_node_tp"]},
    },
    opt_in_features=["spec_decoding", "tool_calling"],
)


def test_features_and_their_modes():
    assert flags(settings_of(FEATURES)).keys() == {*TOOLS["tool_calling"]["args"][:2], "--tensor-parallel-size"}
    default_mode = settings_of(FEATURES, enable=["spec-decoding"])
    assert (flags(default_mode)["--seed"], default_mode.env["MTP"]) == ("2", "1")
    assert "acme/draft; --disable" in settings_of(FEATURES, enable=["spec_decoding=eagle"]).warnings[0]
    assert settings_of(recipe(), user=["-sc", '{"model": "acme/mine"}']).warnings[0].endswith("downloads acme/mine.")


@pytest.mark.parametrize(
    "options",
    [
        {"enable": ["speed"]},
        {"enable": ["spec_decoding=flash"]},
        {"enable": ["elsewhere"]},
        {"enable": ["reasoning"], "disable": ["reasoning"]},
    ],
)
def test_a_feature_that_cannot_be_had_is_a_usage_error(options):
    with pytest.raises(Refusal) as refused:
        settings_of(FEATURES, **options)
    assert refused.value.code == "usage"


@pytest.mark.parametrize(("model", "tp", "executor"), [(MOE, 2, "mp"), (MOE, 1, None), ({}, 2, None)])
def test_moe_on_several_gpus_gets_mp(model, tp, executor):
    assert flags(settings_of(recipe(model=model), tp=tp)).get("--distributed-executor-backend") == executor


def test_a_tensor_parallel_size_other_than_the_recipes_is_a_change():
    document = recipe(strategy_overrides={"single_node_tp": {"tp": 4}})
    assert "--tensor-parallel-size" not in changed(settings_of(document, tp=4))
    settings = settings_of(document, tp=2)
    assert flags(settings)["--tensor-parallel-size"] == "2"
    assert "--tensor-parallel-size" in changed(settings)


@pytest.mark.parametrize(("tag", "size"), [("v0.11.0", "1"), ("v0.12.0", None), ("nightly", None)])
def test_the_mla_workaround_expires(tag, size):
    latent = ModelTraits({"text_config": {"kv_lora_rank": 512}})
    assert flags(settings_of(None, traits=latent, image=f"{ROCM}:{tag}")).get("--block-size") == size
    assert flags(settings_of(None, "deepseek-ai/DeepSeek-R1", image=f"{ROCM}:{tag}")).get("--block-size") == size
    assert "--block-size" not in flags(settings_of(None, traits=ModelTraits({}), image=f"{ROCM}:{tag}"))


def test_a_workaround_beats_the_recipe_on_its_own_gfx_and_yields_to_the_user():
    name, variable = "openai/gpt-oss-20b", "VLLM_ROCM_USE_AITER_MOE"
    document = recipe(env={variable: 1})
    settings = settings_of(document, name, "mi355x")
    assert (settings.env[variable], variable in changed(settings)) == ("0", True)
    assert settings_of(document, name, "mi300x").env[variable] == "1"
    assert settings_of(document, name, "mi355x", user_env={variable: "1"}).env[variable] == "1"


def test_every_workaround_and_goal_names_its_source():
    for config in bundled("gpu_overrides")["gpu_configs"].values():
        assert all(rule["vllm"] and rule["reason"] and "https://" in rule["source"] for rule in config["workarounds"])
    goals = bundled("goals")
    advice = [*goals["layout"].values(), goals["expert_parallel"], *goals["proven"], *goals["settings"]["latency"]]
    assert all(rule["why"] and "https://" in rule["source"] for rule in [*advice, *goals["settings"]["throughput"]])


def test_throughput_takes_expert_parallelism_only_where_it_is_offered_and_has_gained():
    offered, gains = recipe(model=MOE, compatible_strategies=["single_node_tp", "single_node_dep"]), "a/MiniMax-M2.9"
    assert "--enable-expert-parallel" not in flags(settings_of(offered, tp=2, dp=4, goal="throughput"))
    found = flags(settings_of(offered, gains, tp=2, dp=4, goal="throughput"))
    assert (found["--data-parallel-size"], found["--max-num-batched-tokens"]) == ("4", "32768")
    assert "--enable-expert-parallel" in found
    assert "--enable-expert-parallel" not in flags(settings_of(recipe(model=MOE), gains, tp=2, goal="throughput"))
    assert "--enable-expert-parallel" not in flags(settings_of(offered, gains, tp=8, goal="latency"))


def test_a_goal_yields_to_the_recipes_own_value():
    document = recipe(["--max-num-batched-tokens", 4096])
    assert flags(settings_of(document, goal="throughput"))["--max-num-batched-tokens"] == "4096"


def test_packages_that_the_image_lacks_are_named_without_their_commands():
    dependencies = [
        {"command": 'uv pip install -U "ocrkit[parser]>=3" --extra-index-url https://example.org/simple && reboot'},
        {"command": 'uv pip install "transformers>=5"'},
        {"command": "pip install other", "brand": "NVIDIA"},
    ]
    (warning,) = settings_of(recipe(dependencies=dependencies)).warnings
    assert "installs ocrkit[parser], which" in warning


_TOKENS = st.sampled_from(["--host", "--port=1", "--ho 1", "-", "--", "'", "{", "--seed", "--a.b", "{}", "--a", "-tp"])


@given(st.lists(_TOKENS | st.text(max_size=8) | st.builds("{} {}".format, _TOKENS, _TOKENS), max_size=8))
def test_no_arguments_crash_or_reach_the_address(tokens):
    try:
        rendered = words(settings_of(recipe(tokens)))
    except BadRecipe:
        return
    assert not [word for word in rendered if word.startswith(("--ho", "--port")) or word == "--"]


@pytest.mark.parametrize("flag", ["--tokenizer", "--hf_config", "--revision", "--code-revision"])
def test_a_recipe_that_reads_from_elsewhere_is_pointed_out(flag):
    assert "others/repo" in settings_of(recipe([flag, "others/repo"])).warnings[0]
    assert not settings_of(recipe(["--tokenizer-mode", "mistral"]), user=[flag, "others/repo"]).warnings


def test_a_variant_takes_the_tool_parser_of_its_models_profile():
    document = recipe(variants={"default": {}, "fp8": {"model_id": "others/Llama-3.3-70B-Instruct-FP8"}})
    settings = settings_of(document, name="meta-llama/Llama-3.3-70B-Instruct", variant="fp8")
    assert flags(settings)["--tool-call-parser"] == "llama3_json"
