"""Files of the host, adapters, draft models, embeddings and rerank on the rig."""

import json
import os
import shutil
from pathlib import Path

import pytest

from rig import scripted
from rig.adapters import adapter_files, write_adapter
from rig.host import wait_until
from serving.support import MODEL, NAME, answer_of, differences, inspected, pasted, settle
from serving.test_faults import cold  # noqa: F401

POOLING = {"embed": "BertModel", "rerank": "BertForSequenceClassification"}


def forget_records():
    shutil.rmtree(Path(os.environ["INSTINCT_HOME"]) / "launches")


def verdicts(result):
    return {one["check"]: one["verdict"] for one in result["checks"]}


def cache_encoder(host, task):
    files = scripted.checkpoint_files(architectures=[POOLING[task]], model_type="bert")
    scripted.cache_checkpoint(host.hub_cache(), "acme/Encoder", files)
    return "acme/Encoder"


def test_files_are_mounted_read_only_and_outlast_changes_and_the_record(remote):
    host, home = remote.host, remote.host.home()
    write_adapter(home / "it's a, b", MODEL)
    (home / "t.jinja").write_text("{{ messages }}")
    (home / "c.yaml").write_text("chat-template: ~/t.jinja\nmax-model-len: 4096\nserved-model-name: [main, alias]\n")
    (home / "out").mkdir()
    assert remote.up("--", "--chat-template", "none.jinja", code=1)["error"]["code"] == "file_not_found"
    up = remote.up("--lora", "a=./it's a, b", "--mount", "out:/out:rw", "--", "--config", "c.yaml")
    assert (up["adapters"], up["served_model_name"], up["max_model_len"]) == (["a"], "main", 4096)
    assert verdicts(up)["adapters"] == "pass"

    def mounts():
        return {
            one["Destination"]: one["RW"] for one in inspected(host)["Mounts"] if "/root/.c" not in one["Destination"]
        }

    wanted = {f"{home}/it's a, b": False, f"{home}/t.jinja": False, "/out": True}
    assert mounts() == wanted
    forget_records()
    assert verdicts(remote.run("verify", NAME, "--quick"))["adapters"] == "pass"
    without = remote.run("update", NAME, "--yes", "--unset", "a")
    assert differences(without).keys() == {"--lora-modules", "--enable-lora", "--max-lora-rank"}
    assert mounts().keys() == {f"{home}/t.jinja", "/out"}
    assert (remote.run("rollback", NAME, "--yes")["adapters"], mounts()) == (["a"], wanted)

    (home / "t.jinja").unlink()
    assert remote.run("restart", NAME, "--yes", code=1)["error"]["code"] == "file_not_found"
    assert (answer_of(host), (home / "t.jinja").exists()) == ("main", False)


def test_an_adapter_that_gives_junk_fails_the_launch_also_with_nobody_waiting(me):
    words, rules = ["--lora", f"a={write_adapter(me.host.home() / 'a', MODEL)}"], [{"adapter_answer": "!" * 16}]
    failed = me.up(*words, "--no-retry", rules=rules, code=1)
    assert (failed["cause"], "adapter a" in failed["error"]["message"]) == ("garbled_output", True)
    me.up(*words, "--timeout", "0", rules=[*rules, {"sleep": 3}], code=75)
    wait_until(lambda: any(me.host.home().glob(".cache/instinct-serve/jobs/*/failed.answer")), "the job's verdict")


def test_a_draft_model_and_an_adapter_are_pulled_kept_and_pruned(cold, hub):  # noqa: F811
    draft = scripted.checkpoint_files()
    hub.add_model("acme/Draft", {name: draft[name] for name in ("config.json", "model.safetensors")})
    hub.add_model("acme/Tuned", adapter_files(MODEL))
    scripted.cache_checkpoint(cold.host.hub_cache(), MODEL)
    words = ["--lora", "a=acme/Tuned", "--", "--speculative-config", '{"model": "acme/Draft"}']
    assert cold.up("--offline", *words, code=1)["error"]["code"] == "download_failed"
    assert cold.run("pull", MODEL, "--image", scripted.IMAGE, *words)["state"] == "pulled"
    assert cold.up("--offline", *words)["adapters"] == ["a"]
    assert {"acme/Draft", "acme/Tuned"} <= {one["name"] for one in cold.run("prune", "--yes")["in_use"]}
    cold.run("stop", NAME)
    assert {one["name"] for one in cold.run("prune", "--yes")["removed"] if one["kind"] == "model"} == {
        "acme/Draft",
        "acme/Tuned",
    }


@pytest.mark.parametrize("task", POOLING)
def test_a_pooling_server_is_proved_watched_and_changed(remote, task):
    host, model = remote.host, cache_encoder(remote.host, task)
    remote.up("--task", task, "--name", NAME, "--expose", "--timeout", "0", model=model, rules=[{"sleep": 2}], code=75)
    settle(host)
    assert inspected(host)["HostConfig"]["RestartPolicy"]["Name"] == "unless-stopped"
    up = remote.run("wait", NAME)
    assert (up["task"], up["answer"]["verdict"]) == (task, "right")
    health = inspected(host)["Config"]["Healthcheck"]["Test"][1]
    host.docker("exec", NAME, "sh", "-c", health)
    assert '"worked": true' in host.docker("exec", NAME, "cat", "/tmp/instinct-health.json")

    forget_records()
    status = remote.run("status", NAME)
    assert {"embed": "data", "rerank": "results"}[task] in json.loads(pasted(status["curl"]))
    assert verdicts(remote.run("verify", NAME)) == dict.fromkeys(("answer", "concurrent", "long_context"), "pass")
    assert remote.run("bench", NAME, code=1)["error"]["code"] == "wrong_task"
    fault = scripted.scenario({"pooling": "reversed"})
    failed = remote.run("update", NAME, "--yes", "--no-retry", *fault, code=1)
    assert (differences(failed).keys(), failed["cause"], failed["rolled_back"]) == (
        {"SCENARIO"},
        "garbled_output",
        True,
    )
