import json

import pytest

from instinct_serve.errors import Refusal
from instinct_serve.hardware import GIB
from instinct_serve.models import hub as hub_module
from instinct_serve.models.names import DEFAULT_MODEL, quantized_ids
from instinct_serve.models.sources import Unreadable, from_hub
from instinct_serve.paths import state_home
from models.model_configs import index_of, model_files

SHARDS = {"model-00001-of-00002.safetensors": 3 * GIB, "model-00002-of-00002.safetensors": GIB}
INDEX = {"model.safetensors.index.json": index_of(*SHARDS)}


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(hub_module, "RETRY_SECONDS", 0)


def refusal_of(*arguments):
    with pytest.raises(Refusal) as refused:
        from_hub(*arguments)
    return refused.value


def test_three_requests_give_everything_and_one_confirms_it_later(hub):
    others = {"pytorch_model.bin": 4 * GIB, "original/model.pth": 4 * GIB, "onnx/config.json": "{}", "modeling.py": "#"}
    commit = hub.add_model("Acme/Model", model_files(SHARDS | INDEX | others)).sha
    found = from_hub("Acme/Model")
    assert (found.revision, found.source, found.weight_bytes, len(hub.requests)) == (commit, "hub", 4 * GIB, 3)
    assert (found.special_tokens, found.chat_template) == ({"<tool_call>"}, "{{ messages }}")
    assert {*dict(found.files)} == {
        *SHARDS,
        *INDEX,
        "config.json",
        "modeling.py",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert (from_hub("Acme/Model"), len(hub.requests)) == (found, 4)


def test_a_new_commit_is_read_again(hub):
    hub.add_model("acme/model", model_files())
    from_hub("acme/model")
    hub.add_model("acme/model", model_files(SHARDS))
    assert from_hub("acme/model").weight_bytes == 4 * GIB


def test_the_index_settles_between_two_sets_within_the_same_budget(hub):
    summary = {"tokenizer_config": {"chat_template": "{{ x }}"}}
    hub.add_model("acme/model", model_files(SHARDS | INDEX | {"model.fp32.safetensors": 8 * GIB}), config=summary)
    found = from_hub("acme/model")
    assert (found.weight_bytes, len(hub.requests)) == (4 * GIB, 3)
    assert (found.chat_template, found.special_tokens) == ("{{ x }}", None)


def test_a_mirror_that_gives_no_sizes(hub):
    files = model_files()
    hub.add_model("acme/model", files, siblings=[{"rfilename": name} for name in files])
    found = from_hub("acme/model")
    assert (found.weight_bytes, found.chat_template, len(hub.requests)) == (2 * GIB, None, 3)


def test_an_id_in_another_case_gets_the_hubs_spelling(hub):
    hub.add_model("Acme/Model", model_files())
    assert from_hub("acme/MODEL").model_id == from_hub("ACME/model", None, True).model_id == "Acme/Model"


@pytest.mark.parametrize("token", ["", "hf_valid"])
def test_an_unknown_model_or_revision(hub, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.add_model("acme/model", model_files())
    assert refusal_of("acme/absent").code == refusal_of("acme/model", "v9").code == "model_not_found"


def test_a_gate_is_checked_every_time(hub, monkeypatch):
    hub.add_model("acme/model", model_files(), gated=True, tokens=["hf_accepted"])
    assert "no token is set" in refusal_of("acme/model").message
    monkeypatch.setenv("HF_TOKEN", "hf_accepted\n")
    assert from_hub("acme/model").gated
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    refusal = refusal_of("acme/model")
    assert (refusal.code, "huggingface.co/acme/model" in refusal.fix) == ("gated_model", True)
    assert not any("hf_" in path.read_text() for path in state_home().rglob("*.json"))


def test_a_token_that_no_header_can_hold_is_not_shown(hub, monkeypatch):
    hub.add_model("acme/model", model_files())
    monkeypatch.setenv("HF_TOKEN", "hf_secret\x01é")
    refusal = refusal_of("acme/model")
    assert "token" in refusal.message
    assert "hf_secret" not in json.dumps(refusal.to_json())


@pytest.mark.parametrize(
    ("failure", "words"), [(429, "HTTP 429"), (500, "HTTP 500"), (403, "HTTP 403"), ("cut", "usable")]
)
@pytest.mark.parametrize("path", ["/api/", "/config.json"])
def test_a_failing_hub(hub, failure, words, path):
    hub.add_model("acme/model", model_files())
    hub.fail_with(failure, path=path)
    refusal = refusal_of("acme/model")
    assert (type(refusal), words in refusal.message) == (Unreadable, True)
    assert len(hub.requests) <= 3


@pytest.mark.parametrize("failure", [429, 500])
def test_one_failure_is_retried(hub, failure):
    hub.add_model("acme/model", model_files())
    hub.fail_with(failure, times=1)
    assert from_hub("acme/model").source == "hub"


def test_a_hub_that_hangs_is_given_up(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "TOTAL_SECONDS", 0.3)
    hub.fail_with("hang")
    assert "did not answer" in refusal_of("acme/model").message


def test_a_hub_that_is_away_falls_back_to_memory_then_to_the_bundle(hub):
    commit = hub.add_model("acme/model", model_files()).sha
    from_hub("acme/model")
    hub.fail_with(500)
    assert from_hub("acme/model").source == from_hub("acme/model", commit).source == "remembered"
    assert from_hub(DEFAULT_MODEL).source == "bundled"
    assert refusal_of(DEFAULT_MODEL, "v2").code == "checkpoint_unreadable"


def test_offline_asks_nothing(hub, monkeypatch):
    assert "offline" in refusal_of("acme/model", None, True).message
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (from_hub(DEFAULT_MODEL).source, hub.requests) == ("bundled", [])


@pytest.mark.parametrize("content", ["", "{}", '{"format": 2}', '{"format": 1, "model_id": 1}'])
def test_a_damaged_or_newer_record_is_read_again(hub, content):
    hub.add_model("acme/model", model_files())
    found = from_hub("acme/model")
    for path in state_home().rglob("*.json"):
        path.write_text(content)
    assert (from_hub("acme/model"), len(hub.requests)) == (found, 6)


def test_gguf_and_adapters_get_a_clear_answer(hub):
    hub.add_model("acme/gguf", {"Q4/model-00001-of-00002.gguf": GIB, "config.json": "{}"})
    hub.add_model(
        "acme/lora", {"adapter_config.json": '{"base_model_name_or_path": "acme/base"}', "adapter_model.bin": 9}
    )
    assert refusal_of("acme/gguf").code == "unsupported_quantization"
    assert "Serve acme/base" in refusal_of("acme/lora").fix


def test_quantized_checkpoints_are_looked_for_at_the_publisher_first():
    assert quantized_ids("acme/Model-BF16")[::2] == ("acme/Model-FP8", "acme/Model-AWQ", "amd/Model-MXFP4")
    assert "acme/Model-FP8" not in quantized_ids("acme/Model-FP8")
    assert quantized_ids("/data/model") == ()


@pytest.mark.network
def test_the_real_hub():
    found = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (found.source, found.precision, found.architectures) == ("hub", "bf16", ("LlamaForCausalLM",))
    assert found.weight_bytes == dict(found.files)["model.safetensors"] == 269_060_552
    assert "<|im_start|>" in found.chat_template
