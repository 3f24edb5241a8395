"""`tune` and `bench` on scripted servers, whose speed and answers depend on their settings."""

import json
import os
import shlex
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest

from instinct_serve import Client, Refusal
from rig import cli
from rig.host import wait_until
from serving.support import NAME, User, answer_of, changed, containers, differences, ended, inspected, release
from tuning.support import IMAGE, LOAD, add_image

FA, UNIFIED = "--attention-backend=ROCM_AITER_FA", "--attention-backend=ROCM_AITER_UNIFIED_ATTN"
STEADY = {"speeds": [100, 101, 99], "recalls": True}


@pytest.fixture
def me(gpu_host, tmp_path):
    add_image(gpu_host, tmp_path)
    return User(gpu_host).with_cached_model()


def command(user):
    return " ".join(inspected(user.host)["Config"]["Cmd"])


def verdicts(result):
    return {trial["idea"]: trial["verdict"] for trial in result["trials"]}


def has_begun_a_run(user):
    return user.host.run(["docker", "exec", NAME, "cat", "/tmp/runs"]).stdout


def test_a_real_gain_wins_and_one_that_garbles_or_is_noise_does_not(me):
    rules = [
        STEADY,
        {"unless": "--max-num-seqs=1", "speeds": [300, 306, 294]},
        {"if": FA, "speeds": [900], "long_answer": "!" * 40},
        {"if": UNIFIED, "speeds": [345, 297]},
        {"if": "VLLM_ROCM_USE_AITER=0", "at": "capturing", "print": "torch.OutOfMemoryError: HIP out of", "exit": 1},
    ]
    up = me.up("--gpus", "3", "--expose", "--", "--max-num-seqs", "1", rules=rules, image=IMAGE)
    first = inspected(me.host)["Id"]

    asked = me.run("tune", NAME, *LOAD, code=1)
    assert (asked["error"]["code"], inspected(me.host)["Id"]) == ("confirmation_required", first)
    assert differences(asked["planned"][0]) == {"--max-num-seqs": ("1", None)}
    assert "down between trials" in asked["warnings"][0]

    done = me.run("tune", NAME, *LOAD, "--yes")
    assert verdicts(done) == {
        "original": "original",
        "no limit on requests": "faster",
        "AITER flash attention": "failed_verify",
        "AITER unified attention": "noise",
        "no AITER": "did_not_start",
    }
    assert [trial["verified"] for trial in done["trials"]] == [True, True, False, False, False]
    assert (done["best"]["settings"], round(done["best"]["gain"])) == ({"--max-num-seqs": None}, 3)
    assert [offer["idea"] for offer in done["offers"]] == ["FP8 cache"]
    assert len(ElementTree.parse(done["chart"]).findall("{*}circle")) == 4
    assert "--max-num-seqs" not in command(me) and "--attention-backend" not in command(me)
    now = me.run("status", NAME)
    assert (now["gpus"], containers(me.host), "tune" in changed(now)) == ([3], [NAME], False)
    assert answer_of(me.host, up["port"], up["api_key"])
    assert not [*Path(os.environ["INSTINCT_HOME"]).glob("fixes/*")]

    assert differences(me.run("rollback", NAME, "--yes")) == {"--max-num-seqs": (None, "1")}
    assert me.run("tune", NAME, *LOAD, code=1)["planned"][0]["idea"] == "earlier winner"


def test_a_killed_tune_is_told_of_and_resumes_and_an_interrupted_one_goes_back(me):
    rules = [STEADY, {"unless": "--enforce-eager", "speeds": [50], "bench_waits_for": "/tmp/go"}]
    me.up("--", "--enforce-eager", rules=rules, image=IMAGE)

    def tune_until_the_trial_is_measured(*flags):
        process = me.start("tune", NAME, "--yes", *flags)
        is_trial = lambda: "eager" not in me.host.run(["docker", "inspect", "-f", "{{.Args}}", NAME]).stdout  # noqa: E731
        wait_until(lambda: is_trial() and has_begun_a_run(me) and is_trial(), "the trial's run", 240)
        return process

    process = tune_until_the_trial_is_measured(*LOAD, "--trials", "1")
    assert "Another `tune`" in me.run("tune", NAME, "--yes", code=1)["error"]["message"]
    process.send_signal(signal.SIGINT)
    assert "runs its original settings" in ended(process, 130)["error"]["message"]
    assert "--enforce-eager" in command(me)

    process = tune_until_the_trial_is_measured()
    process.kill()
    cli.finish(process)
    assert "trial 1 of a tune that has not ended" in json.dumps(me.run("status", NAME)["changes"])
    assert differences(me.run("rollback", NAME, code=1)) == {"--enforce-eager": (None, "on")}
    assert "another --concurrency" in me.run("tune", NAME, "--concurrency", "9", code=2)["error"]["message"]

    waiting = me.run("tune", NAME, "--yes", "--timeout", "1", code=75)
    assert (verdicts(waiting)["graphs"], has_begun_a_run(me)) == ("open", "x")
    release(me.host)
    words = shlex.split(waiting["next"])[2:]
    done = me.run(*words[:-2])
    assert (verdicts(done)["graphs"], done["best"]["trial"], done["differences"]) == ("slower", 0, [])
    assert "--enforce-eager" in command(me) and answer_of(me.host)
    assert me.run("rollback", NAME, "--yes", code=1)["error"]["code"] == "nothing_to_roll_back"


def test_other_clients_and_other_commands_are_left_in_peace(me):
    rules = [
        STEADY,
        {"if": "--enforce-eager", "strangers": 9},
        {"if": "--max-num-seqs=2", "bench_waits_for": "/tmp/go"},
    ]
    me.up("--", "--enforce-eager", rules=rules, image=IMAGE)
    first, measurements = inspected(me.host)["Id"], Path(os.environ["INSTINCT_HOME"]) / "measurements"

    me.host.docker("exec", NAME, "touch", "/tmp/busy")
    client = me.host.popen(["curl", "-s", "127.0.0.1:8000/v1/completions", "-d", "{}"])
    wait_until(lambda: 'running{engine="0"} 1' in me.host.output("curl", "-s", "127.0.0.1:8000/metrics"), "the client")
    assert "is serving" in me.run("tune", NAME, *LOAD, "--yes", code=1)["error"]["message"]
    me.host.docker("exec", NAME, "rm", "/tmp/busy")
    cli.finish(client)
    assert me.run("tune", NAME, *LOAD, "--yes", code=1)["error"]["code"] == "in_use"
    assert "9 requests of other clients" in me.run("bench", NAME, *LOAD)["warnings"][0]
    assert (inspected(me.host)["Id"], measurements.exists()) == (first, False)

    with Client([me.host.alias], me.host.ssh_config) as client, pytest.raises(Refusal, match="has no minute"):
        client.get(NAME).tune(minute=5)

    me.run("update", NAME, "--yes", "--unset", "--enforce-eager", "--", "--max-num-seqs", "2")
    process = me.start("tune", NAME, *LOAD, "--yes")
    wait_until(lambda: has_begun_a_run(me), "the run", 120)
    me.run("update", NAME, "--yes", "--", "--max-num-seqs", "3")
    assert ended(process, 1)["error"]["code"] == "changed_meanwhile"
    assert "--max-num-seqs 3" in command(me)

    bench = me.run("bench", NAME, *LOAD)
    assert (bench["levels"][0]["verdict"], bench["slow_fallbacks"], measurements.exists()) == ("below", [], True)
    assert me.run("bench", NAME, *LOAD)["levels"][0]["predicted_range"] == bench["levels"][0]["predicted_range"]
