"""Paths, --config, --mount, draft models and adapters, as a plan has them. This machine stands in for the host."""

import json
import shlex
from contextlib import closing
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cli.in_process import done, serve
from instinct_serve.arguments import Argument, value_of
from instinct_serve.errors import Refusal
from instinct_serve.formats.record_shape import launch_from_json, launch_to_json
from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.gather import Gatherer, completed
from instinct_serve.hardware import GIB
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.facts import Container
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.planning.config_file import with_config
from instinct_serve.planning.container import container_of
from instinct_serve.planning.decide import decide
from instinct_serve.planning.facts import HostFacts
from instinct_serve.planning.path_values import paths_in
from instinct_serve.planning.request import Request, checked
from instinct_serve.planning.resume import resume
from instinct_serve.planning.update import decide_update
from instinct_serve.runtimes.seam import Job
from planning.ladder_support import Shelf, plan, refusal, value, warned
from planning.test_placement import host_with
from recipes.support import MODEL, recipe
from rig import scripted
from rig.adapters import adapter_files, write_adapter


@pytest.fixture(autouse=True)
def shelf(hub, tmp_path, monkeypatch):
    shelf = Shelf(hub, tmp_path / "recipes")
    shelf.checkpoint(60)
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    monkeypatch.chdir(tmp_path)
    return shelf


def volumes(result):
    assert "error" not in result, result
    words = shlex.split(result["command"])
    return [words[at + 1] for at, word in enumerate(words) if word == "-v"][2:]


def on_host(decision, *running):
    containers = tuple(Container(one.name, one.name, True, container_of(one, 0).labels) for one in running)
    with closing(Connections()) as connections:
        gatherer = Gatherer(Request(MODEL), (), connections)
        gatherer.facts = replace(gatherer.facts, hosts=(HostFacts(Target(), host_with(containers=containers)),))
        gatherer._targets = (Target(),)
        return gatherer.answer(decision)


def planned(**fields):
    return on_host(lambda facts: decide(checked(Request(MODEL, **fields)), facts))


def updated(running, *unset, **fields):
    return on_host(lambda facts: decide_update(running, checked(Request(**fields)), unset, facts), running)


@pytest.mark.parametrize(
    ("flag", "text", "paths"),
    [
        ("--chat-template", "t.jinja", ["t.jinja"]),
        ("--chat-template", "/{{ messages }}", []),
        ("--chat-template", "template_chatml.jinja", []),
        ("--tokenizer", "acme/words", []),
        ("--tokenizer", "a/b/c", ["a/b/c"]),
        ("--tokenizer", "words", ["words"]),
        ("--tokenizer", "gpt2", []),
        ("--lora-modules", "a=checkpoint-500", ["checkpoint-500"]),
        ("-sc", '{"model": "ngram"}', []),
        ("-sc", '{"model": "acme.drafts.Proposer"}', []),
        ("--generation-config", "vllm", []),
        ("--tool-parser-plugin", "parser.py", ["parser.py"]),
        ("--tool-parser-plugin", "acme.parser", []),
        ("--root-path", "/llm", []),
        ("--override-generation-config", '{"stop": ["/end"]}', []),
        ("-sc", '{"model": "~/draft", "method": "eagle3"}', ["~/draft"]),
        ("--speculative-config.model", "./draft", ["./draft"]),
        ("--flag-of-tomorrow", '{"a": [{"b": "/deep"}]}', ["/deep"]),
        ("--lora-modules", "a=/x", ["/x"]),
        ("--lora-modules", '{"name": "/a", "path": "/x,y"}', ["/x,y"]),
    ],
)
def test_which_values_are_paths(flag, text, paths):
    assert [one.path for one in paths_in(Argument(flag, (text,)))] == paths


def test_a_path_is_made_absolute_and_mounted_also_inside_json(tmp_path):
    made = plan("--", "--chat-template", "chat.jinja", "--additional-config", '{"table": "./recipes"}')
    assert volumes(made) == [f"{tmp_path}/{name}:{tmp_path}/{name}:ro" for name in ("chat.jinja", "recipes")]
    assert value(made, "--chat-template") == f"{tmp_path}/chat.jinja"
    assert json.loads(value(made, "--additional-config")) == {"table": f"{tmp_path}/recipes"}


@pytest.mark.parametrize(
    "fields",
    [{"lora": {"a": "./x"}}, {"mount": ["x:/x"]}, {"vllm_args": ["--tokenizer", "x"]}, {"model": "./x"}],
)
def test_the_same_words_in_another_folder_are_another_request(fields, tmp_path, monkeypatch):
    def digest_in(folder, host=None):
        (tmp_path / folder / "x").mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        return completed(Request(**{"model": MODEL} | fields), [Target(host)]).digest

    assert digest_in("one") == digest_in("one") != digest_in("two")
    assert digest_in("one", "gpu-box") == digest_in("two", "gpu-box")


def test_a_missing_path_is_refused_unless_the_image_may_hold_it():
    with pytest.raises(Refusal, match=r"/data/none\.jinja \(--chat-template\) does not exist on box"):
        planned(vllm_args=["--chat-template", "/data/none.jinja"])
    for path, force in (("/app/vllm/examples/t.jinja", False), ("/data/none.jinja", True)):
        assert planned(vllm_args=["--chat-template", path], force=force).spec.mounts == ()
    assert "/app/vllm/examples/t.jinja" in refusal(plan("--", "--chat-template", "examples/t.jinja"), "file_not_found")
    unseen = plan("--", "--chat-template", "/data/none.jinja")
    assert (volumes(unseen), warned(unseen, "unchecked")) == (["/data/none.jinja:/data/none.jinja:ro"], True)


def test_nothing_is_mounted_for_a_recipe_for_the_root_or_for_writing(shelf, tmp_path):
    shelf.recipe(recipe(["--additional-config", json.dumps({"table": str(tmp_path)})]))
    made = plan("--", "--allowed-local-media-path", "/", "--download-dir", tmp_path)
    assert (volumes(made), warned(made, f"--mount {tmp_path}:rw")) == ([], True)


def test_a_folder_of_links_brings_only_their_targets(tmp_path):
    snapshot = scripted.cache_checkpoint(tmp_path / "hub", "acme/tuned", adapter_files(MODEL))
    (snapshot / "more").symlink_to(tmp_path / "chat.jinja")
    sources = {one.partition(":")[0] for one in volumes(plan("--lora", f"a={snapshot}"))}
    assert sources == {str(snapshot), str(snapshot.parents[1] / "blobs"), f"{tmp_path}/chat.jinja"}


def test_an_argument_may_use_the_place_that_mount_gives(tmp_path):
    made = plan("--mount", ".:/work:rw", "--", "--chat-template", "/work/chat.jinja", "--download-dir", "/work/new")
    assert (volumes(made), made["mount"], made["warnings"]) == (
        [f"{tmp_path}:/work"],
        [f"{tmp_path}:/work:rw"],
        plan()["warnings"],
    )
    with pytest.raises(Refusal, match="does not exist"):
        planned(mount=[".:/work"], vllm_args=["--chat-template", "/work/none.jinja"])


@pytest.mark.parametrize("mount", ["", "a:b", "/a:/b:/c", "/", ".:/usr", ".:/root/.cache/huggingface", "/a\nb"])
def test_a_bad_mount_is_a_usage_error(mount):
    refusal(plan("--mount", mount), "usage")


def test_the_config_file_is_part_of_the_plan_and_the_command_line_wins(tmp_path):
    settings = {"model": MODEL, "host": "0.0.0.0", "port": 8123, "tensor_parallel_size": 4, "max-model-len": 4096}
    settings |= {"chat-template": "chat.jinja", "enable-prefix-caching": False, "disable-log-stats": False}
    settings |= {"served-model-name": ["a", "b"], "hf-overrides": {"on": True}, "max-num-seqs": 8}
    (tmp_path / "c.yaml").write_bytes(b"\xef\xbb\xbf" + yaml.safe_dump(settings).replace("\n", "\r\n").encode())
    made = done(
        serve("plan", "--gpu", "mi300x", "--gpu-count", 8, "--tp", 2, "--", "--max-num-seqs=9", "--config=c.yaml")
    )
    assert (made["model_id"], made["port"], made["tensor_parallel_size"]) == (MODEL, 8123, 2)
    assert (made["fit"]["max_model_len"], value(made, "--max-num-seqs"), len(volumes(made))) == (4096, "9", 1)
    assert {"--no-enable-prefix-caching", "a", "b", '{"on":true}'} <= {*made["vllm_args"]}
    assert not {"--config", "--host", "--no-disable-log-stats"} & {*made["vllm_args"]}


@pytest.mark.parametrize("text", ["api-key: s3cret-word", "- a", "a: [", "config: c.yaml", "a: " + "[" * 99, "1: 2"])
def test_a_bad_config_file_is_refused(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert "s3cret" not in refusal(plan("--", "--config", "c.yaml"), "usage")
    refusal(plan("--", "--config", "none.yaml"), "file_not_found")


@given(st.lists(st.sampled_from([*"a-:{}[],\n '=&*!?", "2024-13-01", "2024-01-01", ": ", "true", "port", "!!set "])))
def test_no_config_file_gives_a_traceback(pieces):
    try:
        made = with_config(Request(vllm_args=["--config", "c.yaml"]), lambda *_: "".join(pieces).encode())
    except Refusal as refused:
        assert refused.code == "usage"
    else:
        assert "--config" not in made.vllm_args


def test_a_draft_model_is_sized_whoever_names_it(shelf):
    shelf.checkpoint(10, "acme/draft", num_hidden_layers=20)
    words = ["--speculative-config", '{"model": "acme/draft", "num_speculative_tokens": 3}']
    plain, own = plan(gpus=1)["fit"], plan("--", *words, gpus=1)
    assert own["fit"]["weights_per_gpu_gb"] == plain["weights_per_gpu_gb"] + 10 and not warned(own, "not sized")
    for_a_token = [fit["remaining_for_kv_gb"] * GIB / fit["kv_cache_tokens"] for fit in (plain, own["fit"])]
    assert for_a_token[1] / for_a_token[0] == pytest.approx(100 / 80, rel=0.01)
    assert "draft model" in refusal(plan("--", "--spec-model", "acme/none"), "model_not_found")
    shelf.recipe(recipe(words))
    assert plan(gpus=1)["fit"] == own["fit"]


def test_adapters_set_their_flags_and_take_memory(hub, tmp_path):
    write_adapter(tmp_path / "a,b", f"/runs/{MODEL}-bnb-4bit", rank_pattern={"q_proj": 40})
    hub.add_model("acme/tuned", adapter_files(MODEL))
    made = plan("--lora", "one=./a,b", "--lora", "two=https://huggingface.co/acme/tuned")
    assert (made["adapters"], value(made, "--max-lora-rank"), value(made, "--max-loras")) == (["one", "two"], "64", "2")
    assert json.loads(value(made, "--lora-modules"))["path"] == f"{tmp_path}/a,b" and not warned(made, "trained on")
    # At rank 64 a 70B Llama's adapter has 828 million parameters.
    assert made["fit"]["overhead_gb"] - plan()["fit"]["overhead_gb"] == pytest.approx(2 * 2 * 828e6 / GIB, rel=0.03)
    assert "give it 64" in refusal(plan("--lora", "one=./a,b", "--", "--max-lora-rank", "16"), "usage")
    assert "--enable-lora" in plan("--", "--lora-modules", "two=acme/tuned")["vllm_args"]
    write_adapter(tmp_path / "bare", MODEL, rank=24)
    bare = plan("--", "--lora-modules", "a=bare")
    assert (value(bare, "--max-lora-rank"), volumes(bare)) == ("32", [f"{tmp_path}/bare:{tmp_path}/bare:ro"])
    assert "--lora adapter=acme/tuned" in refusal(plan(model="acme/tuned"), "not_a_chat_model")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"r": 1024}, "at most 512"),
        ({"base": "acme/small"}, "trained on acme/small"),
        ({"base": "acme/unknown"}, "trained on acme/unknown"),
    ],
)
def test_an_adapter_that_cannot_work_is_refused(shelf, tmp_path, config, words):
    shelf.checkpoint(1, "acme/small", num_hidden_layers=2)
    write_adapter(tmp_path / "a", **{"base": MODEL} | config)
    assert words in refusal(plan("--lora", "a=./a"), "bad_adapter")
    assert warned(plan("--lora", "a=./a", "--force"), words)


def test_a_base_of_the_same_sizes_gets_a_warning(shelf, tmp_path):
    shelf.checkpoint(60, "acme/sibling")
    write_adapter(tmp_path / "a", "acme/sibling")
    assert warned(plan("--lora", "a=./a"), "Unless")


@pytest.mark.parametrize("words", [["/a"], ["a="], ["a b=/a"], ["a=/a", "--lora", "a=/b"], [f"{MODEL}=/a"]])
def test_a_bad_lora_flag_is_a_usage_error(words):
    refusal(plan("--lora", *words), "usage")


def test_update_adds_and_takes_away_adapters_and_mounts(tmp_path):
    write_adapter(tmp_path / "a", MODEL)
    write_adapter(tmp_path / "b", MODEL, rank=32)
    first = planned(lora={"a": "./a"}, mount=["recipes:/r"], vllm_args=["--chat-template", "chat.jinja"])
    assert updated(first).digest == first.digest
    both = updated(first, lora={"b": "./b"})
    assert (both.spec.adapters, value_of(both.spec.arguments, "--max-lora-rank")) == (("a", "b"), "32")
    assert updated(both, "b").digest == first.digest
    assert {bind.target for bind in updated(both, "a", "/r").spec.mounts} == {f"{tmp_path}/b", f"{tmp_path}/chat.jinja"}
    bare = updated(both, "--lora", "--mount", "--chat-template")
    assert (bare.digest, bare.spec.mounts) == (planned().digest, ())
    (tmp_path / "b/adapter_config.json").unlink()
    assert updated(both, "b").digest == first.digest


def test_update_keeps_a_path_that_the_running_server_found_in_its_image():
    running = planned(vllm_args=["--chat-template", "/baked/t.jinja"], force=True).with_placement(force=False)
    assert value_of(updated(running, max_model_len=4096).spec.arguments, "--chat-template") == "/baked/t.jinja"


def test_records_and_saved_plans_keep_it_all_and_an_edit_is_mounted(tmp_path):
    made = planned(lora={"a": str(write_adapter(tmp_path / "a", MODEL))}, mount=["recipes:/r:rw"])
    record = json.loads(json.dumps(launch_to_json(Launch(made, jobs=(Job(),)))))
    assert launch_from_json(record).plan.spec == made.spec
    saved = made.to_dict()
    saved["vllm_args"] += ["--chat-template", f"{tmp_path}/chat.jinja"]
    (tmp_path / "plan.json").write_text(json.dumps(saved))
    again = on_host(lambda facts: resume(read_plan(tmp_path / "plan.json"), facts))
    assert {bind.source for bind in {*again.spec.mounts} - {*made.spec.mounts}} == {f"{tmp_path}/chat.jinja"}
    assert {*made.spec.mounts} < {*again.spec.mounts}


def test_exports_mount_them(tmp_path):
    words = [MODEL, "--gpu", "mi300x", "--mount", "recipes:/r:rw", "--out", "-", "--", "--chat-template", "chat.jinja"]
    template = f"{tmp_path}/chat.jinja"
    service = yaml.safe_load(done(serve("export", "compose", *words))["content"])["services"]["vllm"]
    assert service["volumes"][2:] == [f"{template}:{template}:ro", f"{tmp_path}/recipes:/r"]
    objects = list(yaml.safe_load_all(done(serve("export", "kubernetes", *words))["content"]))
    pod = objects[1]["spec"]["template"]["spec"]
    paths = {one["name"]: one["hostPath"] for one in pod["volumes"] if "hostPath" in one}
    mounts = [one for one in pod["containers"][0]["volumeMounts"] if one["name"] in paths]
    assert [(paths[one["name"]]["type"], one["mountPath"], one.get("readOnly")) for one in mounts] == [
        ("File", template, True),
        ("Directory", "/r", None),
    ]
