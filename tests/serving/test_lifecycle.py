"""up, wait, status, logs and stop, with the scripted server in real Docker."""

import json
import os
import pty
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import requests

from rig import cli, scripted
from rig.host import WAYS, wait_until
from serving.support import (
    GATE,
    MODEL,
    NAME,
    User,
    await_hold,
    changed,
    containers,
    devices,
    ended,
    held_at,
    inspected,
    leftovers,
    pasted,
    record_files,
    release,
)


@pytest.mark.parametrize("via", WAYS)
def test_from_up_to_stop(gpu_host, via):
    user = User(gpu_host, via).with_cached_model()
    up = user.up()
    assert gpu_host.ssh.relay.connections == (0 if via == "local" else 1)
    assert (up["state"], up["name"], up["served_model_name"], up["api_key"]) == ("ready", NAME, MODEL, None)
    assert (up["base_url"], up["gpus"], up["tensor_parallel_size"]) == ("http://127.0.0.1:8000/v1", [0], 1)
    assert (up["answer"]["verdict"], up["kv_cache"]["logged_tokens"]) == ("right", 1_392_640)
    assert "Paris" in pasted(up["curl"], gpu_host if via == "local" else None)
    assert ("tunnel" in up) == (via != "local")
    assert devices(gpu_host) == [gpu_host.gpus.render_node(0)]

    first = inspected(gpu_host)["Id"]
    assert user.up()["reused"] is True
    assert (containers(gpu_host), inspected(gpu_host)["Id"]) == ([NAME], first)
    status = user.run("status", NAME)
    assert {key: status[key] for key in ("state", "curl", "kv_cache")} == {
        key: up[key] for key in ("state", "curl", "kv_cache")
    }
    assert [(row["name"], row["state"]) for row in user.run("status")["endpoints"]] == [(NAME, "ready")]
    assert any("Application startup complete" in line for line in user.run("logs", NAME)["lines"])
    assert user.run("diagnose", NAME)["cause"] == "none"

    assert user.run("stop", NAME)["state"] == "stopped"
    assert (leftovers(gpu_host), record_files()) == ([], [])
    assert user.run("status", NAME, code=1)["error"]["code"] == "not_found"


def test_the_tunnel_line_makes_the_base_url_answer(remote, closed_port):
    up = remote.up("--port", "18931")
    tunnel = subprocess.Popen(shlex.split(up["tunnel"]), stdin=subprocess.DEVNULL)

    def models():
        try:
            return requests.get(f"{up['base_url']}/models", timeout=5).json()
        except requests.ConnectionError:
            return None

    try:
        assert wait_until(models, "the tunnel")["data"][0]["id"] == MODEL
    finally:
        tunnel.kill()
        tunnel.wait()


def test_without_a_yes_nothing_is_launched_and_next_launches_it(me):
    refused = me.run("up", MODEL, "--image", scripted.IMAGE, code=1)
    assert (refused["error"]["code"], refused["model_id"]) == ("confirmation_required", MODEL)
    assert (leftovers(me.host), record_files()) == ([], [])
    assert me.run(*shlex.split(refused["next"])[2:])["state"] == "ready"


@pytest.mark.parametrize(("typed", "code", "running"), [("y\n", 0, [NAME]), ("\n", 1, [])])
def test_a_person_at_a_terminal_is_shown_the_plan_and_asked(remote, typed, code, running):
    ours, theirs = pty.openpty()
    argv = cli.script_argv("serve", "up", MODEL, "--image", scripted.IMAGE, "--format", "text", *remote.host.flags())
    process = subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"})
    os.close(theirs)
    os.write(ours, typed.encode())
    screen = b""
    try:
        while chunk := os.read(ours, 65536):
            screen += chunk
    except OSError:
        os.close(ours)
    assert process.wait() == code, screen
    assert screen.index(b"Memory of one GPU") < screen.index(b"Launch this?")
    assert (b"Base URL" in screen, containers(remote.host)) == (bool(running), running)


def test_a_timeout_leaves_the_launch_going_and_any_process_can_wait_for_it(remote):
    starting = remote.up("--timeout", "0", rules=[held_at("capturing")], code=75)
    assert (starting["state"], starting["curl"]) == ("starting", None)
    await_hold(remote.host)
    status = remote.run("status", NAME, code=75)
    assert (status["phase"], status["fraction"]) == ("capturing", 0.5)
    release(remote.host)
    # The record knows the host, so that `wait NAME` needs no flag.
    assert cli.run_script("serve", "wait", NAME).json["state"] == "ready"
    assert cli.run_script("serve", *shlex.split(starting["next"])[2:]).json["state"] == "ready"


def test_the_labels_stand_in_for_a_record_that_is_on_another_machine(remote):
    up = remote.up("--expose", "--tp", "2")
    shutil.rmtree(Path(os.environ["INSTINCT_HOME"]) / "launches")
    status = remote.run("status", NAME)
    same = ("state", "model_id", "served_model_name", "base_url", "api_key", "gpus", "tensor_parallel_size", "curl")
    assert [status[key] for key in same] == [up[key] for key in same]
    assert remote.up("--expose", "--tp", "2")["reused"] is True
    remote.run("stop", NAME)
    assert leftovers(remote.host) == []


def test_another_plan_of_the_same_model_runs_beside_the_first_unless_it_is_to_replace_it(me):
    me.up()
    second = me.up("--max-model-len", "4096")
    assert (second["name"], second["port"], second["gpus"]) == (f"{NAME}-2", 8001, [1])
    assert {"--name", "--port"} <= set(changed(second))
    assert me.up("--max-model-len", "2048", "--name", NAME, code=1)["error"]["code"] == "name_in_use"

    third = me.up("--max-model-len", "2048", "--replace")
    assert (third["name"], third["port"], third["gpus"], third["max_model_len"]) == (NAME, 8000, [0], 2048)
    assert containers(me.host) == [NAME, f"{NAME}-2"]
    assert sorted(path.parts[-3] for path in record_files()) == [NAME, f"{NAME}-2"]


def test_an_endpoint_that_died_later_is_explained_and_up_starts_it_again(me):
    me.up()
    me.host.docker("kill", NAME)
    assert [row["state"] for row in me.run("status")["endpoints"]] == ["failed"]
    failed = me.run("status", NAME, code=1)
    assert (failed["state"], failed["curl"]) == ("failed", None)
    again = me.up()
    assert (again["name"], again["port"], "reused" in again, containers(me.host)) == (NAME, 8000, False, [NAME])


def test_a_folder_on_the_host_is_mounted_read_only(remote):
    folder = scripted.write_checkpoint(remote.host.home() / "my models" / "Tuned 'v2' $(id)")
    up = remote.up(model=folder)
    assert (up["served_model_name"], up["name"]) == ("Tuned 'v2' $(id)", "vllm-tuned-v2-id")
    assert "Paris" in pasted(up["curl"])
    mounts = {mount["Destination"]: mount["RW"] for mount in inspected(remote.host, up["name"])["Mounts"]}
    assert mounts[str(folder)] is False


@pytest.mark.parametrize("via", ["openssh", "paramiko"])
def test_odd_values_arrive_intact(gpu_host, via):
    odd = ['it\'s "quoted" $(touch /tmp/ran) `id` $HOME \\ ; & | \n next ü', "", "-x", "%s *"]
    raw = [f"--note{number}={value}" for number, value in enumerate(odd)]
    env = [word for number, value in enumerate(odd) for word in ("--env", f"ODD{number}={value}")]
    User(gpu_host, via).with_cached_model().up(*env, "--", *raw)
    config = inspected(gpu_host)["Config"]
    assert {f"ODD{number}={value}" for number, value in enumerate(odd)} <= set(config["Env"])
    expected = ["--note0", odd[0], "--note1", "", "--note2=-x", "--note3", odd[3]]
    start = config["Cmd"].index("--note0")
    assert config["Cmd"][start : start + len(expected)] == expected


def test_a_host_without_curl_or_python_is_asked_through_the_container(remote):
    remote.host.hide("curl", "python3")
    assert remote.up("--expose")["answer"]["verdict"] == "right"


def test_the_compile_cache_outlives_a_launch_and_lies_apart_from_the_weights(me):
    me.up()
    me.host.docker("exec", NAME, "touch", "/root/.cache/vllm/compiled")
    me.run("stop", NAME)
    assert me.host.docker("volume", "ls", "--quiet") == "instinct-compile-root-rig-scripted-v0.33.0-gfx942"
    me.up()
    assert me.host.docker("exec", NAME, "ls", "/root/.cache/vllm") == "compiled"


@pytest.mark.parametrize("engine", ["podman", "podman-docker"])
def test_podman_stands_in_for_docker(make_host, engine):
    user = User(make_host(engine=engine), "openssh").with_cached_model()
    up = user.up("--tp", "2", "--expose")
    assert json.loads(pasted(up["curl"]))["choices"]
    assert devices(user.host) == sorted(map(user.host.gpus.render_node, (0, 1)))
    assert user.up("--max-model-len", "1024")["gpus"] == [2]
    assert user.up("--tp", "2", "--expose")["reused"] is True
    for name in (NAME, f"{NAME}-2"):
        user.run("stop", name)
    assert leftovers(user.host) == []


def test_an_endpoint_that_no_longer_answers_is_not_ready(me):
    me.up()
    me.host.engine.stop()
    assert me.run("wait", NAME, "--timeout", "0", code=75)["curl"] is None
    assert me.run("status", NAME, code=1)["error"]["code"] == "docker_unavailable"


def test_a_container_restarted_by_hand_is_starting_until_it_answers_again(me):
    up = me.start_up(rules=[held_at("loading")])
    await_hold(me.host)
    release(me.host)
    ended(up)
    me.host.docker("exec", NAME, "python3", "-c", f"import os; os.remove('{GATE}')")
    me.host.docker("restart", NAME)
    assert [row["state"] for row in me.run("status")["endpoints"]] == ["starting"]
    assert me.run("wait", NAME, "--timeout", "0", code=75)["state"] == "starting"
    release(me.host)
    assert me.run("wait", NAME)["state"] == "ready"


def test_an_address_that_the_host_lacks_is_refused_before_launch(me):
    assert me.host.address in me.up("--expose", "10.77.0.99", code=2)["error"]["message"]


def test_the_plan_warns_when_a_folders_links_widen_its_mount(me):
    (snapshot,) = me.host.hub_cache().glob("*/snapshots/*")
    warnings = me.run("plan", snapshot, "--image", scripted.IMAGE)["warnings"]
    assert any(note.endswith(f"can read all of {snapshot.parents[1]}.") for note in warnings)


def test_a_corrupt_record_is_named_and_the_labels_stand_in(remote):
    remote.up()
    (path,) = record_files()
    path.write_text(path.read_text().replace('"port": 8000', '"port": []'))
    for words in (["status", NAME], ["wait", NAME], ["status"]):
        result = remote.run(*words)
        assert str(path) in result["warnings"][0] and result.get("endpoints", [result])[0]["state"] == "ready"
    assert str(path) in cli.run_script("serve", "status", NAME).json["error"]["fix"]
    remote.run("stop", NAME)
    assert leftovers(remote.host) == []


def test_a_record_that_is_spoilt_during_the_wait_does_not_end_it(me):
    up = me.start_up(rules=[held_at("loading")])
    await_hold(me.host)
    record_files()[0].write_text("{")
    release(me.host)
    assert ended(up)["state"] == "ready"


def test_another_cache_is_another_launch(me):
    other = me.host.home() / "other"
    scripted.cache_checkpoint(other, MODEL)
    me.up()
    assert me.up("--hf-cache", me.host.hub_cache())["reused"] is True
    second = me.up("--hf-cache", other)
    assert str(other) in [mount["Source"] for mount in inspected(me.host, second["name"])["Mounts"]]
    again = me.up("--hf-cache", other) | {"changes": second["changes"], "metrics": None}
    assert again == second | {"reused": True}
    assert "reused" not in me.up("--no-compile-cache")


def test_a_port_that_is_not_published_is_not_ready(me):
    drop = 'for word; do shift; set -- "$@" "$(printf %s "$word" | sed s/:8000:8000/:8999:8000/)"; done'
    me.host.add_program("docker", f'#!/bin/sh\n[ "$1" != run ] || {drop}\nexec /run/original/usr/bin/docker "$@"\n')
    assert me.up("--timeout", "5", code=75)["state"] == "starting"
    assert me.host.run(["curl", "-f", "127.0.0.1:8999/health"]).code == 0
