"""Plans for embedders and rerankers."""

import json

import pytest

from cli.in_process import serve
from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.hardware import GIB
from models.model_configs import model_files
from planning.ladder_support import Shelf, plan, refusal, value, warned
from rig import scripted

ENCODER = {"model_type": "xlm-roberta", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
ENCODER |= {"vocab_size": 250002, "max_position_embeddings": 8194, "position_embedding_type": "absolute"}
SCORER = {"architectures": ["XLMRobertaForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
QWEN = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "max_position_embeddings": 32768}
MODULES = {"modules.json": '[{"path": "1_Pooling"}]', "1_Pooling/config.json": "{}", "2_Dense/model.safetensors": 99}


@pytest.fixture(autouse=True)
def shelf(hub, tmp_path):
    def encoder(name, more=None, **config):
        files = scripted.checkpoint_files(2 * GIB, **ENCODER | config, torch_dtype="float32")
        hub.add_model(name, files | {"tokenizer_config.json": '{"model_max_length": 8192}'} | (more or {}))

    encoder(
        "acme/vectors",
        MODULES | {"sentence_bert_config.json": '{"max_seq_length": 256}'},
        architectures=["XLMRobertaModel"],
    )
    for name in ("acme/scores", "acme/bge-scores", "cross-encoder/ms-marco-MiniLM-L6-v2"):
        encoder(name, **SCORER)
    encoder("acme/moods", **SCORER | {"id2label": {"0": "sad", "1": "glad"}})
    for name, more in {
        "Qwen/Qwen3-Reranker-4B": {},
        "acme/finder": MODULES,
        "acme/talker": {},
        "acme/x-rerank": {},
    }.items():
        hub.add_model(name, model_files(**QWEN) | more)
    return Shelf(hub, tmp_path / "recipes")


@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("acme/vectors", "embed"),
        ("acme/finder", "embed"),
        ("acme/scores", "rerank"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
        ("Qwen/Qwen3-Reranker-4B", "rerank"),
    ],
)
def test_it_is_refused_without_the_task_and_pools_with_it(model, task, tmp_path):
    assert f"--task {task}" in refusal(plan(model=model), "not_a_chat_model")
    made = plan("--task", task, "--out", tmp_path / "plan.json", model=model)
    assert (made["task"], value(made, "--runner"), made["fit"]["verdict"]) == (task, "pooling", "go")
    assert not {"--tool-call-parser", "--enable-auto-tool-choice", "--reasoning-parser", "--attention-backend"} & {
        *made["vllm_args"]
    }
    assert not warned(made, "chat template") and len(json.dumps(made)) < 4600
    assert read_plan(tmp_path / "plan.json").spec.task == task


@pytest.mark.parametrize(
    ("model", "task", "words"),
    [
        ("acme/vectors", "rerank", "--task embed"),
        ("acme/finder", "rerank", "--task embed"),
        ("acme/bge-scores", "embed", "--task rerank"),
        ("Qwen/Qwen3-Reranker-4B", "embed", "--task rerank"),
        ("acme/moods", "rerank", "no single score"),
        ("acme/talker", "embed", "not trained for search"),
        ("acme/x-rerank", "rerank", "--hf-overrides"),
    ],
)
def test_a_model_of_another_kind_is_refused(model, task, words):
    assert words in refusal(plan("--task", task, model=model), "wrong_task")
    assert warned(plan("--task", task, "--force", model=model), "Forced")


def test_the_architecture_outranks_the_name_and_only_a_rerankers_name_is_trusted_alone():
    assert plan("--task", "rerank", model="acme/bge-scores")["task"] == "rerank"
    assert plan("--task", "rerank", "--offline", model="acme/bge-unread")["task"] == "rerank"
    assert "--task rerank" in refusal(plan("--task", "embed", "--offline", model="acme/bge-reranker"), "wrong_task")


def test_vllms_own_flags_cannot_stand_in_for_the_task_but_can_convert_a_model():
    assert "--task embed" in refusal(plan("--", "--runner", "pooling", model="acme/talker"), "not_a_chat_model")
    overrides = '{"architectures": ["Qwen3ForSequenceClassification"]}'
    assert plan("--task", "rerank", "--", "--hf-overrides", overrides, model="acme/x-rerank")["task"] == "rerank"


def test_qwen3_reranker_gets_its_overrides_and_its_prompt_and_keeps_the_users():
    made = plan("--task", "rerank", "--", "--hf-overrides", '{"own": 1}', model="Qwen/Qwen3-Reranker-4B")
    overrides = json.loads(value(made, "--hf-overrides"))
    assert (overrides["classifier_from_token"], overrides["own"]) == (["no", "yes"], 1)
    assert "Judge whether the Document" in value(made, "--chat-template")
    own = plan("--task", "rerank", "--", "--chat-template", "{{ own }}", model="Qwen/Qwen3-Reranker-4B")
    assert value(own, "--chat-template") == "{{ own }}"


def test_the_context_is_the_one_that_vllm_takes():
    assert plan("--task", "embed", model="acme/vectors")["max_model_len"] == 256
    assert plan("--task", "rerank", model="acme/bge-scores")["max_model_len"] == 8192
    refusal(plan("--task", "embed", "--max-model-len", 512, model="acme/vectors"), "max_len_exceeds_model")


def test_an_encoder_fits_a_small_slice_with_no_cache():
    fit = plan("--task", "rerank", "--memory", 8, model="acme/bge-scores")["fit"]
    assert (fit["verdict"], fit["kv_cache_tokens"], fit["context_limited"]) == ("go", 0, False)
    assert fit["remaining_for_kv_gb"] < 2 and 1 <= fit["weights_per_gpu_gb"] < 1.3
    refusal(plan("--task", "rerank", "--memory", 5, model="acme/bge-scores"), "does_not_fit")


def test_a_language_model_needs_the_cache_of_one_input():
    fits = [plan("--task", "embed", "--memory", gb, "--force", model="acme/finder")["fit"] for gb in range(6, 24, 2)]
    whole = [fit["verdict"] == "go" and not fit["context_limited"] for fit in fits]
    assert whole == sorted(whole) and any(whole) and not all(whole)
    assert fits[whole.index(True)]["full_length_requests"] >= 1


def test_the_pooling_layers_are_downloaded_and_a_cache_without_them_is_not_whole(tmp_path):
    from instinct_serve.models.sources import from_host, from_hub

    assert {"1_Pooling/config.json", "2_Dense/model.safetensors"} <= dict(from_hub("acme/vectors").files).keys()
    files = scripted.checkpoint_files() | {"modules.json": MODULES["modules.json"].encode()}
    scripted.cache_checkpoint(tmp_path / "hub", "acme/part", files)
    scripted.cache_checkpoint(tmp_path / "hub", "acme/whole", files | {"1_Pooling/config.json": b"{}"})
    assert from_host("acme/part", None, str(tmp_path / "hub")) is None
    assert from_host("acme/whole", None, str(tmp_path / "hub")).has_pooling_module


def test_size_predicts_no_speed_for_what_generates_nothing():
    refusal(serve("size", "acme/vectors", "--task", "embed", "--gpu", "mi300x", "--concurrency", 8).json, "wrong_task")
