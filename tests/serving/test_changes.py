"""A change is a transaction: the old server or the new one answers, on the same port and with the same key."""

import json
import os
import shlex
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest

from instinct_serve import Client, Request
from rig import cli, scripted
from rig.host import wait_until
from serving.support import (
    GATE,
    MODEL,
    NAME,
    User,
    answer_of,
    await_hold,
    changed,
    containers,
    differences,
    held_at,
    inspected,
    job_processes,
    leftovers,
    record_files,
    settle,
    steps_under_way,
    variables,
)
from serving.test_recovery import CAPTURE, dies

OTHER = "acme/Other-Chat"
CHAT = ("--name", "chat", "--port", "8123", "--expose")
DIES = dies("loading", "OSError: [Errno 28] No space left on device", **{"if": "--die"})
REJECTS = {"if": "--no-such-flag", "print": "vllm: error: unrecognized arguments: --no-such-flag", "exit": 2}
JUNK = {"if": "--junk", "answer": "!" * 200}
RULES = [held_at("loading") | {"if": "--hold"}, DIES, REJECTS, JUNK, CAPTURE | {"if": "--tight"}]


@pytest.fixture
def chat(remote):
    """The user of an exposed endpoint, with its result in `first`."""
    scripted.cache_checkpoint(remote.host.hub_cache(), OTHER)
    remote.first = remote.up(*CHAT, "--env", "VLLM_ROCM_USE_AITER=0", "--", "--max-num-seqs", "8", rules=RULES)
    remote.key, remote.container = remote.first["api_key"], inspected(remote.host, "chat")["Id"]
    return remote


def update(user, *args, code=0):
    return user.run("update", "chat", "--yes", *args, code=code)


def is_as_it_was(user):
    found = inspected(user.host, "chat")
    state = found["Id"], found["HostConfig"]["RestartPolicy"]["Name"], answer_of(user.host, 8123, user.key)
    return state == (user.container, "unless-stopped", MODEL)


@pytest.mark.parametrize(
    ("flag", "code"), [("--die", "disk_full"), ("--no-such-flag", "bad_argument"), ("--junk", "garbled_output")]
)
def test_a_replacement_that_fails_brings_the_old_server_back(chat, flag, code):
    failed = chat.up("--name", "chat", "--replace", "--no-retry", "--", flag, model=OTHER, rules=RULES, code=1)
    assert (failed["state"], failed["rolled_back"], failed["error"]["code"]) == ("failed", True, code)
    assert is_as_it_was(chat) and leftovers(chat.host) == ["chat"]
    status = chat.run("status", "chat")
    assert (status["model_id"], status["api_key"], "last change failed" in status["warnings"][0]) == (
        MODEL,
        chat.key,
        True,
    )
    assert chat.run("wait", "chat")["state"] == "ready"
    assert [(row["name"], row["state"]) for row in chat.run("status")["endpoints"]] == [("chat", "ready")]
    assert chat.run("stop", "chat")["warnings"] == []
    assert (leftovers(chat.host), record_files()) == ([], [])


def test_a_download_that_fails_never_touches_the_old_server(chat, hub):
    hub.add_model("acme/Remote", scripted.checkpoint_files())
    hub.fail_with(403, times=99, path="/cdn/")
    chat.host.add_hf()
    chat.host.reach(hub.url)
    started = inspected(chat.host, "chat")["State"]["StartedAt"]
    failed = chat.up("--name", "chat", "--replace", "--no-retry", model="acme/Remote", code=1)
    assert (failed["rolled_back"], inspected(chat.host, "chat")["State"]["StartedAt"]) == (True, started)
    assert is_as_it_was(chat)


def test_replace_keeps_model_port_and_key_and_lists_what_it_drops(chat):
    up = chat.run("up", "--replace", "--name", "chat", "--max-model-len", "4096", "--yes")
    assert [up[key] for key in ("model_id", "port", "api_key", "max_model_len")] == [MODEL, 8123, chat.key, 4096]
    dropped = [one["what"] for one in up["changes"] if one["why"].startswith("Dropped")]
    assert sorted(dropped) == ["--max-num-seqs", "SCENARIO", "VLLM_ROCM_USE_AITER"]
    assert chat.up(*CHAT, "--replace")["api_key"] == chat.key
    chat.env["VLLM_API_KEY"] = "a-new-key-on-purpose"
    assert "--rotate-key" in chat.up(*CHAT)["warnings"][0]
    assert update(chat, "--max-model-len", "2048")["api_key"] == chat.key
    assert chat.up(*CHAT, "--replace")["api_key"] == "a-new-key-on-purpose"
    assert [answer_of(chat.host, 8123, key) for key in (chat.key, "a-new-key-on-purpose")] == [None, MODEL]
    assert (leftovers(chat.host), len({path.parent for path in record_files()})) == (["chat"], 1)


def test_update_shows_its_differences_first_keeps_the_rest_and_can_be_undone(chat):
    before = inspected(chat.host, "chat")["Config"]
    assert chat.run("rollback", "chat", "--yes", code=1)["error"]["code"] == "nothing_to_roll_back"
    asked = chat.run("update", "chat", "--max-model-len", "4096", "--unset", "--max-num-seqs", code=1)
    assert differences(asked) == {"--max-model-len": (None, "4096"), "--max-num-seqs": ("8", None)}
    assert (asked["error"]["code"], 0 < asked["downtime_s"] < 60, is_as_it_was(chat)) == (
        "confirmation_required",
        True,
        True,
    )

    done = cli.run_script("serve", *shlex.split(asked["next"])[2:]).json
    assert [done[key] for key in ("state", "port", "api_key", "gpus", "max_model_len")] == [
        "ready",
        8123,
        chat.key,
        [0],
        4096,
    ]
    after = inspected(chat.host, "chat")
    assert (sorted(after["Config"]["Env"]), after["HostConfig"]["RestartPolicy"]["Name"]) == (
        sorted(before["Env"]),
        "unless-stopped",
    )
    assert (update(chat, "--max-model-len", "4096")["differences"], inspected(chat.host, "chat")["Id"]) == (
        [],
        after["Id"],
    )

    assert chat.run("restart", "chat", "--yes")["differences"] == []
    assert inspected(chat.host, "chat")["Id"] != after["Id"]
    update(chat, "--", "--die", code=1)
    assert chat.run("rollback", "chat", "--yes")["api_key"] == chat.key
    assert inspected(chat.host, "chat")["Config"]["Cmd"] == before["Cmd"]
    rotated = update(chat, "--rotate-key")["api_key"]
    assert [answer_of(chat.host, 8123, key) for key in (chat.key, rotated)] == [None, MODEL]
    assert leftovers(chat.host) == ["chat"]


def test_a_change_is_retried_where_that_is_safe(chat):
    done = update(chat, "--", "--tight")
    assert (changed(done)[-1], done["api_key"], leftovers(chat.host)) == ("--enforce-eager", chat.key, ["chat"])


def test_from_another_machine_the_container_tells_its_settings_and_secrets(remote):
    remote.env = {"BUCKET": "not-for-any-plan"}
    first = remote.up(*CHAT, "--env", "BUCKET", "--env", "A=b", "--tp", "2", "--", "--max-num-seqs", "8")
    before = variables(remote.host, "chat")
    shutil.rmtree(Path(os.environ["INSTINCT_HOME"]) / "launches")
    remote.env = {}
    asked = remote.run("update", "chat", "--max-model-len", "4096", code=1)
    assert (differences(asked), "not-for-any-plan" in json.dumps(asked)) == ({"--max-model-len": (None, "4096")}, False)
    assert update(remote, "--max-model-len", "4096")["api_key"] == first["api_key"]
    assert variables(remote.host, "chat") == before
    assert remote.run("rollback", "chat", "--yes")["max_model_len"] == 8192


def test_a_container_of_compose_keeps_a_restart_policy(me, compose_binary):
    file = me.host.home() / "compose.yaml"
    me.run("export", "compose", MODEL, "--image", scripted.IMAGE, "--name", "chat", "--out", file)
    me.host.output(compose_binary, "-f", file, "up", "-d")
    me.run("wait", "chat")
    assert any("Compose made chat" in note for note in me.run("update", "chat", "--tp", "2", code=1)["warnings"])
    update(me, "--tp", "2")
    assert (inspected(me.host, "chat")["HostConfig"]["RestartPolicy"]["Name"], containers(me.host)) == (
        "unless-stopped",
        ["chat"],
    )


@pytest.mark.parametrize("newer", [CHAT, ("--name", "other", "--port", "8123")], ids=["name", "port"])
@pytest.mark.parametrize("early_release", [False, True])
def test_a_saved_replacement_is_stale_once_another_endpoint_has_its_place(chat, tmp_path, newer, early_release):
    file = tmp_path / "plan.json"
    saved = chat.run("plan", OTHER, "--image", scripted.IMAGE, "--name", "chat", "--replace", "--out", file)
    if early_release:
        file.write_text(json.dumps({key: value for key, value in saved.items() if key != "replaces_ids"}))
    chat.run("stop", "chat")
    name = chat.up(*newer)["name"]
    container = inspected(chat.host, name)["Id"]
    assert "no longer holds" in chat.run(*shlex.split(saved["next"])[2:], code=1)["error"]["message"]
    assert (containers(chat.host), inspected(chat.host, name)["Id"]) == ([name], container)


def test_a_saved_replacement_keeps_the_key_and_is_launched_once(chat, tmp_path):
    saved = chat.run("plan", OTHER, "--image", scripted.IMAGE, "--name", "chat", "--replace", "--out", tmp_path / "p")
    words = shlex.split(saved["next"])[2:]
    assert (chat.run(*words)["api_key"], answer_of(chat.host, 8123, chat.key)) == (chat.key, OTHER)
    assert chat.run(*words)["reused"] is True


def test_the_same_request_is_reused_though_its_plan_would_differ_now(me, hub):
    me.host.set_busy([6, 7])
    first = me.up("--goal", "throughput")
    me.host.set_busy([])
    assert me.up("--goal", "throughput") | {"changes": first["changes"]} == first | {"reused": True, "metrics": ANY}
    me.run("stop", NAME)

    hub.add_model("acme/Remote", scripted.checkpoint_files(170 << 30, max_position_embeddings=2**22))
    hub.fail_with(429, times=99)
    me.up(model="acme/Remote")
    hub.fail_with(429, times=0)
    assert (me.up(model="acme/Remote")["reused"], len(containers(me.host))) == (True, 1)


def test_the_old_server_finishes_its_requests_and_gets_sigterm(chat):
    host = chat.host
    host.docker("exec", "chat", "touch", "/tmp/busy")
    curl = ["curl", "-fs", "127.0.0.1:8123/v1/completions", "-H", f"Authorization: Bearer {chat.key}", "-d", "{}"]
    request = host.popen(curl)
    update(chat, "--timeout", "0", "--max-model-len", "4096", code=75)
    wait_until(lambda: "draining" in steps_under_way(host), "the drain")
    assert chat.run("wait", "chat", "--timeout", "1", code=75)["phase"] == "draining"
    assert chat.run("update", "chat", "--tp", "2", "--yes", code=1)["error"]["code"] == "not_ready"
    host.docker("exec", "chat", "python3", "-c", "import os; os.remove('/tmp/busy')")
    assert "Paris" in cli.finish(request).stdout
    chat.run("wait", "chat")
    events = host.docker(
        "events", "--since=0", "--until=0s", f"--filter=container={chat.container}", "--filter=event=die"
    )
    assert "exitCode=0" in events


def test_during_a_change_nobody_gets_the_old_servers_gpu_or_port(chat):
    update(chat, "--timeout", "0", "--gpus", "1", "--port", "8124", "--", "--hold", code=75)
    await_hold(chat.host, "chat")
    colleague = User(chat.host, login="member").with_cached_model()
    assert colleague.run("plan", MODEL, "--image", scripted.IMAGE)["gpus"] == [2]
    assert colleague.up("--port", "8123", code=1)["error"]["code"] == "port_in_use"
    assert "to replace still runs" in chat.run("stop", "chat")["warnings"][0]
    wait_until(lambda: is_as_it_was(chat), "the old server")


@pytest.mark.parametrize("flag", ["--die", "--junk"])
def test_with_nobody_waiting_the_job_rolls_back_and_a_later_wait_says_why(chat, flag):
    update(chat, "--timeout", "0", "--no-retry", "--", "--hold", flag, code=75)
    await_hold(chat.host, "chat")
    chat.host.run(["docker", "exec", "chat", "touch", GATE])
    settle(chat.host)
    wait_until(lambda: is_as_it_was(chat), "the old server")
    assert chat.run("status", "--check")["endpoints"][0]["state"] == chat.run("status", "chat")["state"] == "ready"
    failed = chat.run("wait", "chat", code=1)
    assert (failed["rolled_back"], failed["cause"]) == (True, {"--die": "disk_full", "--junk": "garbled_output"}[flag])
    assert leftovers(chat.host) == ["chat"]


def test_after_a_reboot_in_the_middle_the_engine_brings_the_old_server_back(chat):
    update(chat, "--timeout", "0", "--no-retry", "--", "--hold", code=75)
    await_hold(chat.host, "chat")
    chat.host.run(["kill", "-9", *job_processes(chat.host)])
    chat.host.engine.restart()
    wait_until(lambda: answer_of(chat.host, 8123, chat.key), "the old server")
    assert chat.run("status", "chat")["state"] == "ready"
    assert chat.run("wait", "chat", code=1)["rolled_back"] is True
    assert is_as_it_was(chat) and leftovers(chat.host) == ["chat"]


def test_from_python(chat):
    with Client([chat.host.alias], chat.host.ssh_config) as client:
        endpoint = client.get("chat")
        failed = endpoint.update(Request(vllm_args=["--die"]))
        assert (failed.rolled_back, failed.error.code, endpoint.status().is_well) == (True, "disk_full", True)
        status = endpoint.update(client.plan(Request(OTHER, image=scripted.IMAGE)))
        assert (status.name, status.api_key, answer_of(chat.host, 8123, chat.key)) == ("chat", chat.key, OTHER)
        assert endpoint.rollback().served_model_name == MODEL


def test_podman_rolls_back_too_and_says_that_it_cannot_restart(make_host):
    user = User(make_host(engine="podman"), "openssh").with_cached_model()
    first = user.up(*CHAT, rules=RULES)
    assert "does not restart" in first["warnings"][0]
    assert update(user, "--", "--die", code=1)["rolled_back"] is True
    assert answer_of(user.host, 8123, first["api_key"]) == MODEL
    assert (update(user, "--max-model-len", "4096")["api_key"], containers(user.host)) == (first["api_key"], ["chat"])


def test_a_saved_plan_that_replaces_keeps_the_port_and_the_key(chat, tmp_path):
    saved, other = tmp_path / "plan.json", ("--name", "other", "--image", scripted.IMAGE)
    chat.run("plan", OTHER, *other, "--out", saved)
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"name": "chat", "command": ""}))
    result = chat.run("up", "--plan", saved, "--replace", "--yes")
    assert (result["api_key"], answer_of(chat.host, 8123, chat.key)) == (chat.key, OTHER)


def test_whoever_waits_for_the_old_launch_during_a_change_leaves_it_parked(chat):
    with Client() as client:
        old = client.get("chat")
        update(chat, "--timeout", "0", "--", "--hold", "--die", code=75)
        wait_until(lambda: any(chat.host.home().glob(".cache/instinct-serve/jobs/*/started")), "the new container")
        assert old.wait(1).state == "starting"
    await_hold(chat.host, "chat")
    chat.host.run(["docker", "exec", "chat", "touch", GATE])
    assert chat.run("wait", "chat", code=1)["rolled_back"] and is_as_it_was(chat)


def test_junk_that_the_job_found_with_nobody_waiting_fails_the_check(me):
    me.up("--timeout", "0", "--", "--junk", rules=RULES, code=75)
    wait_until(lambda: any(me.host.home().glob(".cache/instinct-serve/jobs/*/failed.answer")), "the job's verdict")
    assert me.run("status", "--check", code=1)["endpoints"][0]["health"] != "ok"
