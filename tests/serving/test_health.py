"""An endpoint stays up, and `status` tells the truth about it."""

import json
import os
import signal

import pytest

from instinct_serve import Client
from instinct_serve.diagnosis.load import advice, load
from instinct_serve.inside.keeper import after_check
from instinct_serve.serving import health
from rig import cli, scripted
from rig.host import wait_until
from serving.support import (
    MODEL,
    NAME,
    User,
    answer_of,
    await_hold,
    containers,
    ended,
    held_at,
    inspected,
    leftovers,
    record_files,
    release,
    settle,
)
from serving.test_recovery import OUT_OF_MEMORY, dies


def signal_the_engine(host, name):
    pid = next(row.split()[0] for row in host.docker("top", NAME, "-o", "pid,comm").splitlines() if "sleep" in row)
    host.output("kill", f"-{name}", pid)


def crash(host):
    host.output("kill", "-9", inspected(host)["State"]["Pid"])


def test_it_returns_after_a_crash_and_after_a_restart_of_the_engine(me):
    me.up()
    me.host.docker("exec", NAME, "sh", "-c", f"echo '{OUT_OF_MEMORY}' >/proc/1/fd/1")
    crash(me.host)
    wait_until(lambda: inspected(me.host)["RestartCount"] and answer_of(me.host), "the server")
    status = me.run("status", NAME)
    assert (status["health"], status["restarts"], status["last_crash"]["cause"][:3]) == ("ok", 1, "oom")
    me.host.engine.restart()
    assert me.run("wait", NAME)["state"] == "ready"


def test_restart_no_stays_down_and_a_start_that_never_worked_does_not_loop(me):
    me.up("--restart", "no")
    crash(me.host)
    me.up("--name", "broken", "--timeout", "0", rules=[{"exit": 1}], code=75)
    settle(me.host)
    assert me.host.docker("ps", "--quiet") == ""
    assert [inspected(me.host, name)["RestartCount"] for name in containers(me.host)] == [0] * len(containers(me.host))


def test_one_that_nobody_waited_for_is_ready_and_gets_its_restart_policy(me):
    me.up("--timeout", "0", rules=[held_at("loading")], code=75)
    await_hold(me.host)
    assert inspected(me.host)["HostConfig"]["RestartPolicy"]["Name"] == "no"
    release(me.host)
    settle(me.host)
    assert inspected(me.host)["HostConfig"]["RestartPolicy"]["Name"] == "unless-stopped"
    (row,) = me.run("status", "--check")["endpoints"]
    assert (row["state"], row["health"], row["metrics"]["kv_cache_usage"]) == ("ready", "ok", 0.25)


def test_a_hung_engine_is_named_and_its_health_check_restarts_it(me):
    me.up("--expose")
    signal_the_engine(me.host, "STOP")
    assert me.host.run(["curl", "-f", "127.0.0.1:8000/health"]).code == 0
    me.host.popen(["curl", "127.0.0.1:8000/v1/completions", "-H", f"Authorization: Bearer {record_key()}", "-d", "{}"])
    assert me.run("status", NAME, code=1)["health"] == "hung"
    assert me.run("diagnose", NAME)["cause"] == "engine_hung"
    assert "is hung" in me.run("status", "--check", code=1)["error"]["message"]
    wait_until(lambda: inspected(me.host)["RestartCount"], "the restart", timeout=150)
    assert me.run("wait", NAME)["restarts"] == 1
    assert any("the engine is hung" in line for line in me.run("logs", NAME, "--tail", "5000")["lines"])


def record_key():
    return next(path for path in record_files() if path.name == "api_key").read_text()


def test_a_busy_engine_is_well(me):
    me.up()
    me.host.docker("exec", NAME, "touch", "/tmp/busy")
    me.host.popen(["curl", "127.0.0.1:8000/v1/completions", "-d", "{}"])
    wait_until(lambda: 'running{engine="0"} 1' in me.host.output("curl", "127.0.0.1:8000/metrics"), "the request")
    status = me.run("status", NAME, "--check")
    assert (status["health"], status["metrics"]["running"], status["metrics"]["output_tokens_per_s"] > 0) == (
        "ok",
        1,
        True,
    )
    check = inspected(me.host)["Config"]["Healthcheck"]["Test"][1]
    assert [me.host.run(["docker", "exec", NAME, "sh", "-c", check]).code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("worked", "doing", "ticks_a_second", "patience"),
    [
        (True, "stopped", 0, 30),
        (True, "idle", 1, 120),
        (True, "idle", 100, 600),
        (True, "compiling", 100, None),
        (False, "stopped", 0, None),
    ],
)
def test_how_long_a_silent_engine_is_given(worked, doing, ticks_a_second, patience):
    state, hung_at = {"worked": worked}, None
    for now in range(0, 3600, 15):
        state, is_hung = after_check(state, "silent", doing, now * ticks_a_second, now)
        hung_at = hung_at or (now if is_hung else None)
    assert hung_at == patience
    assert after_check(after_check(state, "busy", doing, 0, 3600)[0], "silent", doing, 0, 3615)[1] is False


def test_a_container_that_keeps_crashing_is_named_with_its_cause(me):
    rule = dies("loading", "OSError: [Errno 28] No space left on device")
    line = me.run("plan", MODEL, "--image", scripted.IMAGE, *scripted.scenario(rule))["command"]
    me.host.output("sh", "-c", line.replace(" -d ", " -d --restart unless-stopped ", 1))
    wait_until(lambda: inspected(me.host)["RestartCount"] > 1, "the loop")
    for verb in ("status", "wait"):
        result = me.run(verb, NAME, code=1)
        assert (result["health"], result["cause"]) == ("crash_looping", "disk_full")
    assert [row["health"] for row in me.run("status")["endpoints"]] == ["crash_looping"]
    assert containers(me.host) == [NAME]


def test_a_host_that_is_down_costs_only_its_own_endpoints_and_can_be_forgotten(make_cluster):
    pair = make_cluster(2)
    for host in pair:
        User(host, "openssh").with_cached_model().up("--name", f"on-{host.alias}")
    theirs = User(pair[0], login="member").with_cached_model().up("--expose")
    pair[1].ssh.relay.refusing = True
    for flags in (pair.flags(), ["--all"]):
        result = ended(cli.start_script("serve", "status", *flags))
        health = {row["name"]: row.get("health") for row in result["endpoints"] if row.get("yours", True)}
        assert health == {"on-node0": "ok", "on-node1": "unreachable"}
        assert "node1" in [one["host"] for one in result["unreachable"]]
    assert [(row["owner"], row["gpus"]) for row in result["endpoints"] if not row["yours"]] == [("member", [1])]
    assert theirs["api_key"] not in json.dumps(result)
    assert cli.run_script("serve", "status", "--check").code == 1

    assert "--forget" in cli.run_script("serve", "stop", "on-node1").json["error"]["fix"]
    assert cli.run_script("serve", "stop", "on-node1", "--forget").json["forgotten"] is True
    assert cli.run_script("serve", "status", "--check").code == 0


def test_two_spellings_of_a_host_are_one_host(remote):
    remote.up()
    other = ["--host", f"root@{remote.host.alias}", "--ssh-config", remote.host.ssh_config]
    assert len(remote.run("status", "--all", *other[:2])["endpoints"]) == 1
    ended(cli.start_script("serve", "update", NAME, "--max-model-len", "4096", "--yes", *other))
    assert len(remote.run("status")["endpoints"]) == len(record_files()) == 1
    ended(cli.start_script("serve", "stop", NAME))
    assert (leftovers(remote.host), record_files()) == ([], [])


@pytest.mark.parametrize("verb", ["volume create", "run -d", "network inspect"])
def test_an_engine_that_hangs_neither_outlasts_the_timeout_nor_holds_the_lock(me, tmp_path, verb):
    hang = f'[ "$1 $2" != "{verb}" ] || touch {tmp_path}/hung\nwhile [ -e {tmp_path}/hung ]; do sleep 0.1; done'
    me.host.add_program("docker", f'#!/bin/sh\n{hang}\nexec /run/original/usr/bin/docker "$@"\n')
    # The engine never answers, so the command could not end at all if it waited for it.
    assert cli.finish(me.start_up("--timeout", "11"), timeout=55).code == 75
    assert me.host.run(["flock", "--wait", "8", "/dev/dri", "true"]).code == 0
    me.host.add_program("docker", '#!/bin/sh\nexec /run/original/usr/bin/docker "$@"\n')
    (tmp_path / "hung").unlink()
    assert me.run("wait", NAME)["state"] == "ready"
    assert leftovers(me.host) == [NAME]


def test_logs_follow_streams_and_masks_any_secret(remote):
    remote.env = {"BUCKET": "plain words here"}
    remote.up("--env", "BUCKET")
    remote.env = {}
    following = remote.start("logs", NAME, "--follow", "--format", "text")
    assert any("startup complete" in line for line in following.stdout)
    remote.host.docker("exec", NAME, "sh", "-c", 'echo "later: $BUCKET" >/proc/1/fd/1')
    assert next(line for line in following.stdout if "later" in line) == "later: ***\n"
    remote.run("stop", NAME)
    reply = cli.finish(following)
    assert (reply.code, "later" in reply.stdout) == (0, False)


def test_watch_draws_again_until_it_is_interrupted(me):
    me.up()
    watching = me.start("status", "--watch", "--format", "text")
    for _ in range(2):
        assert any(NAME in line and "ready" in line for line in watching.stdout)
    os.killpg(watching.pid, signal.SIGINT)
    assert cli.finish(watching).code == 0


def test_evidence_holds_no_secret_whatever_it_looks_like(me):
    me.env = {"HF_TOKEN": "mirror.token.77", "VLLM_API_KEY": "open sesame 42"}
    rule = dies("loading", "OSError: [Errno 28] No space left on device: mirror.token.77 open sesame 42")
    failed = me.up("--expose", rules=[rule], code=1)
    assert "device: *** ***" in " ".join(failed["evidence"])


@pytest.mark.parametrize(
    ("figures", "said"),
    [
        ({}, None),
        ({"num_requests_running": 200, "kv_cache_usage_perc": 0.95}, None),
        ({"num_requests_running": 9, "num_requests_waiting": 40, "kv_cache_usage_perc": 0.98}, "cache is full"),
        ({"num_requests_running": 9, "num_requests_waiting": 40, "kv_cache_usage_perc": 0.2}, "--max-num-seqs"),
        ({"time_to_first_token_seconds_sum": 60, "time_to_first_token_seconds_count": 2}, "First tokens"),
    ],
)
def test_advice_comes_only_when_the_figures_call_for_it(figures, said):
    before = {"num_requests_running": 0, "generation_tokens_total": 100, **figures}
    found = load(before, {"generation_tokens_total": 301}, seconds=2, own=1)
    assert found["output_tokens_per_s"] == 100
    assert said in advice(found) if said else advice(found) is None


def test_with_no_forward_pass_to_go_by_status_asks_the_model_itself(remote, monkeypatch):
    remote.up()
    monkeypatch.setattr(health, "sample", lambda server: health.Sample())
    before = remote.host.docker("logs", NAME).count("POST")
    with Client() as client:
        assert client.get(NAME).status().health == "ok"
    assert remote.host.docker("logs", NAME).count("POST") > before
