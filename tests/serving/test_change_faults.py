"""Each fault in each phase of an update ends with a server on the same port and key, with no further command."""

import os
import signal

import pytest

from rig import cli
from rig.host import wait_until
from serving.support import GATE, MODEL, answer_of, await_hold, held_at, job_processes

PORT = 8123
RULES = [held_at("loading") | {"if": "--hold=loading"}, held_at("request") | {"if": "--hold=request"}]


def kill_the_command(host, command):
    os.killpg(command.pid, signal.SIGKILL)


def drop_ssh(host, command):
    host.ssh.relay.refusing = True
    host.ssh.relay.drop()


def restart_the_engine(host, command):
    kill_the_command(host, command)
    host.engine.restart()


def fill_the_disk(host, command):
    kill_the_command(host, command)
    host.run(["sh", "-c", f"cat /dev/zero >{host.home()}/.cache/instinct-serve/filler"])


def marks(host):
    return host.run(["sh", "-c", f"ls {host.home()}/.cache/instinct-serve/jobs/*"]).stdout.split()


@pytest.mark.parametrize("fault", [kill_the_command, drop_ssh, restart_the_engine, fill_the_disk])
@pytest.mark.parametrize("phase", ["pulling", "draining", "stopping", "loading", "checking", "rolling back"])
def test_a_server_answers_in_the_end(remote, registry, tmp_path, phase, fault):
    host, gate = remote.host, tmp_path / "go"
    host.small_disk(host.home() / ".cache/instinct-serve", 1 << 20)
    key = remote.up("--name", "chat", "--port", PORT, "--expose", rules=[*RULES, {"if": "--hold=none", "exit": 1}])[
        "api_key"
    ]
    flags = ["--", "--hold", {"checking": "request", "rolling back": "none"}.get(phase, phase)]
    if phase == "pulling":
        host.reach(registry.url)
        flags = ["--image", registry.add_image(), *flags]
        registry.relay.throttle.rate = 10_000
    elif phase == "draining":
        host.docker("exec", "chat", "touch", "/tmp/busy")
        host.popen(["curl", f"127.0.0.1:{PORT}/v1/completions", "-H", f"Authorization: Bearer {key}", "-d", "{}"])
    elif verb := {"stopping": "stop", "rolling back": "start"}.get(phase):
        hold = f'[ "$1" != {verb} ] || {{ touch {tmp_path}/held; until [ -e {gate} ]; do sleep 0.05; done; }}'
        host.add_program("docker", f'#!/bin/sh\n{hold}\nexec /run/original/usr/bin/docker "$@"\n')

    command = remote.start("update", "chat", "--yes", "--no-retry", *flags)
    if phase in ("loading", "checking"):
        await_hold(host, "chat")
    else:
        wait_until(lambda: phase in marks(host) or (tmp_path / "held").exists(), phase)
    fault(host, command)

    gate.touch()
    registry.relay.throttle.rate = None
    host.run(["docker", "exec", "chat", "sh", "-c", f"touch {GATE}; python3 -c \"import os; os.remove('/tmp/busy')\""])
    wait_until(lambda: not job_processes(host), "the job to end", timeout=120)
    assert wait_until(lambda: answer_of(host, PORT, key), "an answer") == MODEL
    assert answer_of(host, PORT, "another key") is None
    running = host.docker("ps", "--format", "{{.Names}}").split()
    assert (running, host.docker("inspect", "-f", "{{.HostConfig.RestartPolicy.Name}}", "chat")) == (
        ["chat"],
        "unless-stopped",
    )
    command.kill()
    cli.finish(command)
