"""`connect` against a launch on a rig host. A shell script takes the client's place."""

import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from instinct_serve import Refusal
from instinct_serve.clients.access import Access
from instinct_serve.clients.connect import connect
from instinct_serve.hosts.target import Target
from instinct_serve.hosts.tunnel import Route, Tunnel
from rig import cli
from rig.host import wait_until
from rig.rootfs import write_program
from serving.support import MODEL, NAME, User

BACKENDS = ("openssh", "paramiko")
# Asks once, and again after a Ctrl-C.
CLIENT = """#!/bin/sh
ask() {
    printf 'Authorization: Bearer %s' "$OPENAI_API_KEY" | curl -sS -H @- "$OPENAI_API_BASE/completions" -d {}
}
trap 'ask; exit 7' INT
trap 'exit 9' TERM
echo "$OPENAI_API_BASE $*" >"$0.tmp" && mv "$0.tmp" "$0.started"
while :; do sleep 0.05; done
"""


def command_lines() -> str:
    return subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True, errors="replace").stdout


def test_the_tunnel_lasts_as_long_as_the_client_and_ctrl_c_is_the_clients(gpu_host, tmp_path):
    key = os.urandom(16).hex()
    User(gpu_host, "openssh", env={"VLLM_API_KEY": key}).with_cached_model().up("--env", "VLLM_API_KEY")
    write_program(tmp_path / "aider", CLIENT)
    started = tmp_path / "aider.started"

    def start(backend):
        started.unlink(missing_ok=True)
        user = User(gpu_host, backend, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
        process = user.start("connect", NAME, "aider", "--", "--format", "two words")
        wait_until(lambda: started.exists() or process.poll() is not None, "the client")
        url, _, words = started.read_text().strip().partition(" ")
        assert words.endswith("--format two words")
        return process, urlsplit(url).port, Path(words.partition("--model-settings-file=")[2].split()[0])

    for backend in BACKENDS:
        process, port, settings = start(backend)
        assert key not in command_lines()
        assert key in settings.read_text() and settings.stat().st_mode & 0o077 == 0
        os.killpg(process.pid, signal.SIGINT)
        reply = cli.finish(process)
        assert (reply.code, reply.json["client_exit_code"], reply.json["error"]["code"]) == (7, 7, "client_failed")
        assert "Paris" in reply.stderr and "aider needs a context" in reply.json["warnings"][0]
        assert not settings.parent.exists() and str(gpu_host.ssh_config) not in command_lines()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))

    process, _, settings = start("openssh")
    process.terminate()
    assert (cli.finish(process).code, settings.exists()) == (9, False)

    user = User(gpu_host, "openssh")
    printed = user.run("connect", NAME, "openai")
    assert (printed["env"]["OPENAI_API_KEY"], printed["served_model_name"]) == (key, MODEL)
    assert "-L 127.0.0.1:8000:127.0.0.1:8000" in printed["tunnel"] and key not in printed["command"]
    gpu_host.docker("update", "--restart=no", NAME)
    gpu_host.docker("kill", NAME)
    refused = user.run("connect", NAME, "openai", code=1)
    assert (refused["error"]["code"], "diagnose" in refused["next"]) == ("not_ready", True)


class Echo:
    """Sends back what comes, on the host's loopback, and hangs up at a full stop."""

    def __init__(self, host):
        self._listener = host.machine.within("net", lambda: socket.create_server(("127.0.0.1", 0)))
        self.port, self.open = self._listener.getsockname()[1], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, connection):
        self.open.add(connection)
        with connection, suppress(OSError):
            while (data := connection.recv(2**16)) and data != b".":
                connection.sendall(data)
        self.open.remove(connection)


@pytest.fixture
def echo(gpu_host):
    with closing(Echo(gpu_host)) as server:
        yield server


def route_to(host, port, backend):
    return Route(Target(host.alias, str(host.ssh_config), backend), "127.0.0.1", port)


def echoed(tunnel, data=b"hello"):
    with socket.create_connection(("127.0.0.1", tunnel.port), 60) as line, line.makefile("rb") as replies:
        threading.Thread(target=line.sendall, args=(data,)).start()
        return replies.read(len(data)) == data


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_login_carries_every_connection_and_comes_back_when_it_is_lost(gpu_host, echo, backend):
    with closing(Tunnel(route_to(gpu_host, echo.port, backend))) as tunnel:
        with ThreadPoolExecutor(12) as pool:
            assert all(pool.map(lambda number: echoed(tunnel, b"%02d" % number * 2**19), range(12)))
        assert gpu_host.ssh.relay.connections == 1
        wait_until(lambda: not echo.open, "the server to see its callers hang up")
        with socket.create_connection(("127.0.0.1", tunnel.port), 60) as line:
            line.sendall(b".")
            assert line.recv(1) == b""

        gpu_host.ssh.relay.drop()
        assert echoed(tunnel) and echoed(tunnel)
        assert gpu_host.ssh.relay.connections == 2


def test_the_users_master_connection_is_used_and_left_running(gpu_host, echo):
    with gpu_host.ssh_config.open("a") as config:
        config.write(f"  ControlPath {gpu_host.folder}/master\n")
    ssh = ["ssh", "-F", gpu_host.ssh_config, gpu_host.alias]
    with subprocess.Popen([*ssh, "-M", "echo in; cat"], **cli.PIPES) as master:
        assert master.stdout.readline() == "in\n"
        gpu_host.ssh.refuse_our_key()
        with closing(Tunnel(route_to(gpu_host, echo.port, "openssh"))) as tunnel:
            assert echoed(tunnel)
        assert subprocess.run([*ssh, "true"]).returncode == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_host_that_forbids_forwarding(gpu_host, echo, backend, tmp_path, monkeypatch):
    keys = gpu_host.folder / "authorized_keys"
    keys.write_text(f"no-port-forwarding {keys.read_text()}")
    write_program(tmp_path / "aider", '#!/bin/sh\necho "$OPENAI_API_BASE" >"$0.started"\n')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    access = Access("tiny", "http://gpu-box:8000/v1", MODEL, route=route_to(gpu_host, echo.port, backend))

    with pytest.raises(Refusal) as refused:
        connect(access, "aider")
    assert (refused.value.code, (tmp_path / "aider.started").exists()) == ("tunnel_failed", False)

    assert connect(replace(access, exposed=True), "aider")["client_exit_code"] == 0
    assert (tmp_path / "aider.started").read_text() == "http://gpu-box:8000/v1\n"
