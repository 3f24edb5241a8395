"""The rig itself: other tests trust that a host is sealed off, that it resets, and that it leaves nothing behind."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from rig import cpu_vllm, scripted
from rig.cli import CHECKOUT
from rig.host import wait_until
from rig.needs import need_rig

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 16}


def serve(host, *rules, options=(), args=()):
    """Start the scripted server, and give the URL of its published port."""
    run = ["run", "-d", "--name=server", "-p", "127.0.0.1:8000:8000", *scripted.scenario(*rules), *options]
    host.docker(*run, "--entrypoint=vllm", scripted.IMAGE, "serve", "acme/tiny", *args)
    return host.url(8000)


def wait_for_line(host, line, name="server"):
    def logged():
        log = host.run([host.engine.command, "logs", name])
        found = line in log.stdout + log.stderr
        assert found or host.docker("inspect", "-f", "{{.State.Running}}", name) == "true", log.stdout + log.stderr
        return found

    wait_until(logged, line)


def chat(url, **more):
    return requests.post(f"{url}/v1/chat/completions", json=QUESTION | more, timeout=120)


def ssh(host, command):
    return ["ssh", "-F", host.ssh_config, "-oBatchMode=yes", host.alias, command]


def processes_in(namespace):
    def namespace_of(process):
        try:
            return os.readlink(process / "ns/pid")
        except OSError:
            return None

    return [process for process in Path("/proc").glob("[0-9]*") if namespace_of(process) == namespace]


def test_a_host_has_no_route_out_and_its_own_settings(gpu_host):
    assert "default" not in gpu_host.output("ip", "route")
    assert gpu_host.output("stat", "-fc", "%T", "/proc/sys/kernel/numa_balancing") != "proc"
    assert "outsider" in gpu_host.output("cat", "/etc/passwd")
    assert "outsider" not in Path("/etc/passwd").read_text()


def test_only_the_member_may_use_the_engine_and_the_gpus(gpu_host):
    for command in (["docker", "ps"], ["test", "-w", "/dev/kfd"]):
        assert [gpu_host.run(command, user).code for user in ("member", "outsider")] == [0, 1]
    assert gpu_host.run([sys.executable, "-c", "import huggingface_hub"], "outsider").code == 0


def test_reset_undoes_what_a_test_did(gpu_host):
    serve(gpu_host)
    sleeper = gpu_host.popen(["sleep", "600"])
    gpu_host.docker("volume", "create", "claim")
    gpu_host.docker("tag", scripted.IMAGE, "acme/other:1")
    gpu_host.docker("rmi", scripted.IMAGE)
    gpu_host.set_busy([1])
    gpu_host.set_env(HIP_VISIBLE_DEVICES="")
    gpu_host.small_disk(gpu_host.hub_cache(), 1 << 20)
    gpu_host.path("/dev/kfd").unlink()
    gpu_host.engine.stop()
    gpu_host.hide("docker", "curl")
    gpu_host.ssh.change_host_key()
    gpu_host.reset()
    look = (
        "test -c /dev/kfd && command -v curl && docker ps -aq && docker volume ls -q && ls /sys/class/kfd/kfd/proc"
        " && docker images --format {{.Repository}} && ! printenv HIP_VISIBLE_DEVICES && ! ls ~/.cache"
    )
    seen = subprocess.run(ssh(gpu_host, look), capture_output=True, text=True, check=True)
    assert seen.stdout.split() == ["/usr/bin/curl", "rig/scripted"]
    assert sleeper.wait(10) == -9


def test_connections_are_counted_and_can_be_dropped(gpu_host):
    with subprocess.Popen(ssh(gpu_host, "echo in; sleep 600"), stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"in\n"
        gpu_host.ssh.relay.drop()
        assert (client.wait(30), gpu_host.ssh.relay.connections) == (255, 1)


def test_a_host_pulls_and_downloads_from_loopback_servers(gpu_host, registry, hub):
    image = registry.add_image()
    gpu_host.reach(registry.url)
    gpu_host.docker("pull", image)
    hub.add_model("acme/tiny", scripted.checkpoint_files())
    config = f"{gpu_host.reach(hub.url)}/acme/tiny/resolve/main/config.json"
    assert json.loads(gpu_host.docker("run", "--rm", "--entrypoint=wget", image, "-qO-", config)) == scripted.CONFIG
    gpu_host.add_hf()
    assert gpu_host.run(["hf", "download", "acme/tiny"], env={"HF_ENDPOINT": hub.url}).code == 0
    assert list(gpu_host.hub_cache().glob("models--acme--tiny/snapshots/*/model.safetensors"))


@pytest.mark.rig
def test_killed_tests_leave_no_process():
    need_rig()
    code = "from rig.host import *; h = GpuHost(engine=None); print(h.machine.pid, h.folder, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=CHECKOUT / "tests", **pipes) as tests:
        pid, folder = tests.stdout.readline().split()
        namespace = os.readlink(f"/proc/{pid}/ns/pid")
        assert len(processes_in(namespace)) >= 2
        tests.kill()
    wait_until(lambda: not Path(f"/proc/{pid}").exists(), "the host's first process to end")
    assert folder not in Path("/proc/mounts").read_text()
    subprocess.run(["rm", "-r", folder], check=True)


@pytest.mark.parametrize(
    ("args", "code"), [([], 7), (["--enforce-eager"], 9), (["--max-model-len", "4096"], 9), (["--node-rank=1"], 8)]
)
def test_a_scenario_picks_its_rule(gpu_host, args, code):
    rules = [{"rank": 1, "exit": 8}, {"unless": ["--enforce-eager", "--max-model-len<=4096"], "exit": 7}]
    serve(gpu_host, *rules, {"at": "ready", "exit": 9}, args=args)
    assert gpu_host.docker("wait", "server") == str(code)


def test_the_scripted_server_dies_on_a_request_or_for_memory(gpu_host):
    url = serve(gpu_host, {"at": "request", "exit": 1})
    wait_for_line(gpu_host, "startup complete")
    assert (chat(url).status_code, gpu_host.docker("wait", "server")) == (500, "1")
    gpu_host.docker("rm", "server")
    serve(gpu_host, {"eat_memory": True}, options=["--memory=64m", "--memory-swap=64m"])
    assert gpu_host.docker("wait", "server") == "137"


def test_the_scripted_server_runs_a_middleware_in_front_of_its_own_key_check(gpu_host, tmp_path):
    (tmp_path / "moving.py").write_text(
        "def ToChat(app):\n"
        "    return lambda scope, *rest: app({**scope, 'path': scope['path'].replace('/moved', '/v1/chat')}, *rest)\n"
    )
    options = [f"--volume={tmp_path}:/extra:ro", "--env=PYTHONPATH=/extra", "--env=VLLM_API_KEY=key"]
    url = serve(gpu_host, options=options, args=["--middleware", "moving.ToChat"])
    wait_for_line(gpu_host, "startup complete")

    def status(path, **headers):
        return requests.post(url + path, json=QUESTION, headers=headers, timeout=30).status_code

    assert [status("/moved/completions"), status("/moved/completions", authorization="Bearer key")] == [401, 200]
    assert status("/invocations") == 200


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_the_scripted_server_answers_under_either_engine(make_host, engine):
    host = make_host(engine=engine)
    url = serve(host, options=["--device=/dev/kfd"], args=["--enable-auto-tool-choice"])
    wait_for_line(host, "startup complete")
    assert "Paris" in chat(url).json()["choices"][0]["message"]["content"]
    called = chat(url, tools=[{"type": "function", "function": {"name": "weather"}}]).json()["choices"][0]
    assert called["message"]["tool_calls"][0]["function"]["name"] == "weather"


def test_the_hosts_of_a_cluster_reach_each_other(make_cluster):
    first, second = make_cluster(2)
    first.docker("run", "-d", "--name=server", "--network=host", scripted.IMAGE, "m", "--host", first.address)
    wait_for_line(first, "startup complete")
    assert "0.33.0" in second.output("curl", "-sS", "http://node0:8000/version")
    assert second.docker("ps", "-q") == ""
    assert len({host.docker("images", "-q") for host in (first, second)}) == 1


def test_compose_runs_on_a_host(gpu_host, compose_binary):
    service = {"image": scripted.IMAGE, "command": ["m"], "container_name": "server"}
    gpu_host.output(compose_binary, "-p", "rig", "-f", "-", "up", "-d", stdin=json.dumps({"services": {"a": service}}))
    assert gpu_host.docker("ps", "--format={{.Names}}") == "server"


def test_the_cpu_image_has_vllm_and_the_model(vllm_python):
    code = (
        "import os, vllm, huggingface_hub as hub; from vllm.platforms import current_platform as platform;"
        " size = os.path.getsize(hub.hf_hub_download(input(), 'model.safetensors'));"
        " print(vllm.__version__, platform.is_cpu(), size)"
    )
    version, is_cpu, size = vllm_python(code, cpu_vllm.MODEL).split()
    assert (version.partition("+")[0], is_cpu, int(size) > 250e6) == (cpu_vllm.VERSION, "True", True)


def test_scripts_can_be_interrupted_though_the_suite_was_started_in_the_background():
    child = "import signal; print(signal.getsignal(signal.SIGINT) == signal.SIG_IGN)"
    suite = f"import rig.cli, subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    argv = ["sh", "-c", '"$@" & wait', "sh", sys.executable, "-c", suite]
    assert subprocess.run(argv, cwd=CHECKOUT / "tests", capture_output=True, text=True).stdout == "False\n"
