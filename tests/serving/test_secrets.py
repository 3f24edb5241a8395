"""Who gets in, and where the token and the key may show."""

import json
import stat

import pytest
import requests

from instinct_serve.serving.checks import check
from instinct_serve.serving.http import Reply, Server
from rig import cli, scripted
from serving.support import MODEL, NAME, User, inspected, pasted, record_files, variables
from serving.test_machine import launch_of

TOKEN = "hf_" + "sEcReT" * 6


def test_the_port_is_on_loopback_unless_exposed(me):
    me.up()
    assert requests.get(f"{me.host.url(8000)}/health", timeout=5).status_code == 200
    with pytest.raises(ConnectionRefusedError):
        me.host.connect(8000, me.host.address)


def test_an_exposed_port_answers_strangers_only_on_health(remote):
    up = remote.up("--expose")
    outside, body = remote.host.url(8000, remote.host.address), {"messages": []}
    assert requests.get(f"{outside}/health", timeout=5).status_code == 200
    for key, status in ((None, 401), ("wrong", 401), (up["api_key"], 200)):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        assert requests.post(f"{outside}/invocations", json=body, headers=headers, timeout=5).status_code == status
    assert len(up["api_key"]) >= 32
    assert "Paris" in pasted(up["curl"])


def test_an_image_that_ignores_the_guard_is_not_left_open(me):
    me.host.add_program("docker", _DOCKER_WITHOUT_MIDDLEWARE)
    assert me.up("--expose", code=1)["error"]["code"] == "unguarded"
    with pytest.raises(ConnectionRefusedError):
        me.host.connect(8000, me.host.address)


_DOCKER_WITHOUT_MIDDLEWARE = """#!/bin/sh
for word; do
    shift
    case $word in --middleware | instinct_guard.*) ;; *) set -- "$@" "$word" ;; esac
done
exec /run/original/usr/bin/docker "$@"
"""


@pytest.mark.parametrize("via", ["local", "openssh", "paramiko"])
def test_no_secret_reaches_a_command_line_a_log_a_plan_or_an_open_file(gpu_host, hub, via):
    hub.add_model(MODEL, scripted.checkpoint_files(), gated=True, tokens=[TOKEN])
    seen = gpu_host.folder / "command-lines"
    seen.write_text("")
    for program in ("docker", "curl", "timeout", "setsid"):
        logger = f'#!/bin/sh\necho "$0 $*" >>{seen}\nexec /run/original/usr/bin/{program} "$@"\n'
        gpu_host.add_program(program, logger)
    gpu_host.add_hf()
    gpu_host.reach(hub.url)
    user = User(
        gpu_host, via, env={"HF_TOKEN": TOKEN, "S3_SECRET": "bucket-pass-word", "VLLM_API_KEY": "my-own-key-123"}
    )
    flags = ["--expose", "--env", "S3_SECRET"]
    leak = {"print": "Authorization: Bearer " + "x" * 30}

    plan = cli.finish(user.start("plan", MODEL, "--image", scripted.IMAGE, *flags))
    up = cli.finish(user.start_up(*flags, rules=[leak]))
    assert up.json["api_key"] == "my-own-key-123", up
    assert {name: variables(gpu_host)[name] for name in user.env} == user.env
    assert "model.safetensors" in hub.downloaded

    command_lines = seen.read_text()
    assert "docker run" in command_lines
    logs = user.run("logs", NAME)["lines"]
    config = inspected(gpu_host)["Config"]
    for secret in user.env.values():
        assert (
            secret not in f"{command_lines}{plan.stdout}{plan.stderr}{up.stderr}{logs}{config['Cmd']}{config['Labels']}"
        )
        files = [path for path in (*gpu_host.home().rglob("*"), *record_files()) if path.is_file()]
        holders = [path for path in files if secret.encode() in path.read_bytes()]
        assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in holders] in ([], [("api_key", 0o600)])
    assert "x" * 30 not in str(logs)


def test_a_login_saved_on_the_host_is_used(remote):
    (remote.host.home() / ".cache/huggingface/token").write_text(TOKEN)
    remote.up()
    assert variables(remote.host)["HF_TOKEN"] == TOKEN


def test_the_hosts_older_token_variable_is_passed_on(remote):
    remote.host.set_env(HUGGING_FACE_HUB_TOKEN=TOKEN)
    remote.up()
    assert variables(remote.host)["HF_TOKEN"] == TOKEN


def test_a_token_file_with_only_a_newline_is_no_token(me):
    (me.host.home() / ".cache/huggingface/token").write_text("\n")
    assert "hf_token" in [warning["check"] for warning in me.host.run_script("validate").json["warnings"]]
    me.up()
    assert "HF_TOKEN" not in variables(me.host)


@pytest.mark.parametrize("status", [200, 400, 404, 500])
def test_only_the_guards_401_shows_that_the_key_is_needed(status):
    class Unguarded(Server):
        def ask(self, path, body=None, timeout=0, patience=0):
            answer = {"choices": [{"message": {"content": "Paris."}, "finish_reason": "stop"}]}
            return Reply(200 if self.key else status, json.dumps(answer))

    assert check(Unguarded(None, launch_of().plan, "container", "key"), 10).cause == "unguarded"
