"""An engine that needs sudo."""

import pytest

from rig import installed, scripted
from rig.needs import need_program
from serving.support import MODEL, NAME, User, answer_of, leftovers, settle, variables

PROXY = "http://me:pr0xy-password@10.77.0.1:3128"


@pytest.fixture
def outsider(gpu_host):
    need_program("sudo", "sudo")
    gpu_host.hide("sbatch")
    installed.allow_sudo(gpu_host, "outsider ALL=(root) NOPASSWD: /usr/bin/docker")
    return User(gpu_host, "openssh", "outsider").with_cached_model()


def test_with_sudo_it_serves_rolls_back_and_stops_and_no_command_line_holds_a_secret(outsider):
    host, commands = outsider.host, outsider.host.home("outsider") / "sudo.log"
    assert outsider.up(code=1)["next"].endswith(" --sudo")
    host.add_program("sudo", f'#!/bin/sh\necho "$*" >>{commands}\nexec /run/original/usr/bin/sudo "$@"\n')
    outsider.env |= {"HF_TOKEN": "hub-t0ken", "MY_SECRET": "a 'b' $c"}
    host.set_env(https_proxy=PROXY)
    rules = [{"if": "--nonsense", "print": "vllm: error: unrecognized arguments: --nonsense", "exit": 2}]
    key = outsider.up("--sudo", "--expose", "--env", "MY_SECRET", rules=rules)["api_key"]
    wanted = {"HF_TOKEN": "hub-t0ken", "MY_SECRET": "a 'b' $c", "VLLM_API_KEY": key, "HTTPS_PROXY": PROXY}
    assert wanted.items() <= variables(host).items()

    assert outsider.run("update", NAME, "--yes", "--", "--nonsense", code=1)["rolled_back"] is True
    assert [row["health"] for row in outsider.run("status")["endpoints"]] == ["ok"]
    outsider.run("stop", NAME)
    settle(host)
    assert leftovers(host) == []
    assert [value for value in wanted.values() if value in commands.read_text()] == []
    assert "-n docker run" in commands.read_text()


def test_the_plans_command_passes_its_key_through_sudo(outsider):
    command = outsider.run("plan", MODEL, "--image", scripted.IMAGE, "--sudo", "--expose")["command"]
    assert outsider.host.run(["sh", "-c", command], "outsider", {"VLLM_API_KEY": "pasted-key"}).code == 0
    assert variables(outsider.host)["VLLM_API_KEY"] == "pasted-key"
    assert outsider.run("wait", NAME, "--sudo")["state"] == "ready"
    assert answer_of(outsider.host, key="pasted-key") == MODEL


def test_a_sudo_that_wants_a_password_is_named(outsider):
    installed.allow_sudo(outsider.host, "outsider ALL=(root) /usr/bin/docker")
    error = outsider.up("--sudo", code=1)["error"]
    assert (error["code"], "NOPASSWD" in error["fix"]) == ("docker_unavailable", True)
