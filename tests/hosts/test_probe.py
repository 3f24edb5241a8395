"""The real probe script in a real shell, with scripted programs on its PATH."""

import json
import os
import shutil
import socket
from contextlib import closing

import pytest

from instinct_serve.errors import Refusal
from instinct_serve.hosts import probe as probe_module
from instinct_serve.hosts.connect import open_shell
from instinct_serve.hosts.readout import Part
from instinct_serve.hosts.target import Target
from instinct_serve.models.sources import from_host
from instinct_serve.runtimes import inspect_host
from instinct_serve.runtimes.docker.inventory import parse_containers, parse_engine
from rig import scripted

_TOOLS = ("sh", "cat", "cut", "grep", "id", "ls", "head", "tr", "readlink", "stat", "uname", "timeout", "true", "sleep")


@pytest.fixture
def look(tmp_path, monkeypatch):
    """look(hf_cache, NAME=script) probes this machine with only the usual tools, those programs, and a new home."""
    (tmp_path / "bin").mkdir()
    for tool in _TOOLS:
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    for name, value in {"PATH": tmp_path / "bin", "HOME": tmp_path, "ROCM_PATH": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HF_HOME")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.chdir(tmp_path)

    def run(hf_cache=None, model="", **programs):
        for name, script in programs.items():
            program = tmp_path / "bin" / name.replace("_", "-")
            program.write_text(f"#!/bin/sh\n{script}\n")
            program.chmod(0o755)
        with closing(open_shell(Target())) as shell:
            return inspect_host(shell, "here", hf_cache, model)

    return run


@pytest.mark.parametrize(
    ("folders", "flag", "variables", "expected"),
    [
        ([], None, {}, ".cache/huggingface/hub"),
        ([], None, {"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ([], None, {"HF_HOME": "~/h", "HF_HUB_CACHE": "~/c"}, "c"),
        (["h/models--a"], None, {"HF_HOME": "~/h"}, "h"),
        (["s/models--a", "s/hub"], "~/s/", {"HF_HUB_CACHE": "~/c"}, "s"),
        (["s/hub/models--a"], "./s", {}, "s/hub"),
        (["s/models--a", "s/hub/models--a", "s/hub/models--b"], "s", {}, "s/hub"),
        ([], "new/hub", {}, "new/hub"),
        (["-a 'b' $(id) */models--a"], "-a 'b' $(id) *", {}, "-a 'b' $(id) *"),
    ],
)
def test_the_model_cache_is_found_in_either_layout(look, tmp_path, monkeypatch, folders, flag, variables, expected):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    before = sorted(tmp_path.rglob("*"))
    host = look(flag)
    assert (host.hub_cache, host.hub_cache_writable) == (str(tmp_path / expected), True)
    assert host.hub_cache_free_gb == pytest.approx(shutil.disk_usage(tmp_path).free / 2**30, abs=5)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_cache_path_that_cannot_work_is_noticed(look, tmp_path):
    (tmp_path / "file").touch()
    assert [look(path).hub_cache_state for path in ("file", "typo", "bin")] == ["blocked", "absent", "present"]
    with pytest.raises(Refusal, match="control character"):
        look("a\nb")


def test_a_token_is_noticed_and_never_read(look, tmp_path, monkeypatch):
    assert not look().has_token
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert (look().has_token, look().token_file) == (True, None)
    saved = tmp_path / ".cache/huggingface/token"
    saved.parent.mkdir(parents=True)
    saved.write_text("hf_secret")
    assert look().token_file == str(saved)
    assert "hf_secret" not in repr(look())


def test_ports_interfaces_and_downloaders(look, tmp_path):
    rows = ["1: lo inet 127.0.0.1/8 x", "2: ens1 inet 10.1.2.3/24 x", "3: docker0 inet 172.17.0.1/16 x"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        host = look(ip="echo '{}'".format("\n".join(rows)), uvx="")
        assert server.getsockname()[1] in host.listening_ports
    assert [(each.name, each.address, each.prefix_length) for each in host.interfaces] == [("ens1", "10.1.2.3", 24)]
    assert host.downloaders == (str(tmp_path / "bin/uvx"),)


def test_a_program_that_hangs_costs_only_its_own_part(look, monkeypatch):
    monkeypatch.setattr(probe_module, "SECONDS_FOR_EACH_PART", 2)
    host = look(amd_smi="trap '' TERM; sleep 30", docker="sleep 60")
    assert (host.driver.smi_state, host.engine.state) == ("failed", "stopped")
    assert "in time" in host.engine.detail
    assert host.hub_cache


@pytest.mark.parametrize(
    ("programs", "command", "state"),
    [
        ({}, "docker", "absent"),
        ({"podman": ""}, "podman", "running"),
        ({"docker": "echo 'Cannot connect to the Docker daemon' >&2; exit 1"}, "docker", "stopped"),
        ({"docker": """echo '{"ServerErrors":["connect: permission denied"]}'"""}, "docker", "forbidden"),
        ({"docker": '[ "$1" != ps ]'}, "docker", "stopped"),
    ],
)
def test_the_engines_state(look, programs, command, state):
    engine = look(**programs).engine
    assert (engine.command, engine.state) == (command, state)


def test_podman_is_known_behind_a_docker_shim():
    info = {"host": {"security": {"rootless": True}, "ociRuntime": {"name": "crun"}}, "version": {"Version": "4.3.1"}}
    engine = parse_engine("docker", Part(json.dumps(info, indent=2)))
    assert (engine.kind, engine.version, engine.rootless, engine.runtime) == ("podman", "4.3.1", True, "crun")


def test_a_container_that_goes_while_it_is_listed_is_no_failure():
    assert parse_engine("docker", Part("{}"), Part("Error: No such container: 12ab", 1)).state == "running"


@pytest.mark.parametrize(
    ("status", "labels", "given", "reserved"),
    [
        ("running", None, "a", ("a",)),
        ("running", None, "ab", ()),
        ("exited", None, "a", ()),
        ("running", {"instinct-serve.owner": "me"}, "a", ()),
    ],
)
def test_only_a_running_stranger_with_some_gpus_reserves_them(status, labels, given, reserved):
    row = ["id", "/name", status, labels, None, None, [{"PathOnHost": path} for path in ("/dev/kfd", *given)], [], ""]
    (container,) = parse_containers(Part(f"container {json.dumps(row)}"), {"a", "b"})
    assert container.render_nodes == reserved


@pytest.mark.parametrize("engine", ["docker", "podman", "podman-docker"])
def test_a_real_engines_containers_images_and_live_claims(make_host, engine):
    host = make_host(engine=engine)
    label = '{"a": "b, c", "d": "\'\\n$(x) é"}\nsecond line'
    node = host.gpus.render_node(2)
    options = ["--name=theirs", f"--label=note={label}", "--env=KEY=hf_secret", "--publish=127.0.0.1:8123:8000"]
    host.docker("run", "--detach", *options, f"--device={node}", "--entrypoint=sleep", scripted.IMAGE, "600")
    boot = host.output("cat", "/proc/sys/kernel/random/boot_id")
    gone = host.output("sh", "-c", "echo $$")
    for name, pid, booted in [("live", 1, boot), ("dead", gone, boot), ("old", 1, "earlier"), ("odd", "-1 x", boot)]:
        labels = {"claim": name, "pid": pid, "boot": booted}
        host.docker("volume", "create", *(f"--label=instinct-serve.{k}={v}" for k, v in labels.items()), name)
    # `member` then cannot see process 1, which is root's.
    host.output("mount", "-o", "remount,hidepid=2", "/proc")
    user = "member" if engine == "docker" else "root"
    with closing(open_shell(Target(f"{user}@{host.alias}", str(host.ssh_config)))) as shell:
        found = inspect_host(shell, "rig")
    (container,) = found.containers
    assert (found.engine.state, found.engine.kind) == ("running", engine.partition("-")[0])
    assert (container.name, container.running, container.ports) == ("theirs", True, (8123,))
    assert container.labels["note"] == label
    # Podman names a device by its numbers, and the rig's all have the same.
    assert container.render_nodes == (node,) or engine != "docker"
    assert [claim["instinct-serve.claim"] for claim in found.claims] == ["live"]
    assert scripted.IMAGE in found.images
    assert found.image_disk.path == str(host.engine.data_root)
    assert "hf_secret" not in repr(found)


@pytest.mark.parametrize("shell", ["bash", "dash", "busybox"])
def test_any_posix_shell_runs_the_probe(look, tmp_path, shell):
    program = shutil.which(shell, path=os.defpath) or pytest.skip(f"needs {shell}")
    usual = look(docker="")
    (tmp_path / "bin/sh").unlink()
    (tmp_path / "bin/sh").symlink_to(program)
    found = look()
    assert (found.user, found.hub_cache, found.engine) == (usual.user, usual.hub_cache, usual.engine)


@pytest.mark.parametrize(
    ("variables", "place", "others"),
    [
        ({"HF_HOME": "~/h"}, "h", []),
        ({"HUGGINGFACE_HUB_CACHE": "~/c"}, "c", []),
        ({"HF_HOME": "~/h"}, "h", ["h/hub/models--a--b", "h/hub/models--a--c"]),
        ({"HF_HOME": "~/h"}, "h/hub", ["h/models--a--b", "h/models--a--c"]),
    ],
)
def test_a_model_is_found_in_the_folder_that_is_mounted(look, tmp_path, monkeypatch, variables, place, others):
    scripted.cache_checkpoint(tmp_path / place, "acme/Chat")
    for folder in others:
        (tmp_path / folder).mkdir(parents=True)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert look(model="acme/chat").hub_cache == str(tmp_path / place)
    assert from_host("acme/chat").on_host


def test_a_stand_in_outside_the_mounted_folder_does_not_count_as_there(look, tmp_path):
    scripted.cache_checkpoint(tmp_path / "s", "acme/Chat")
    scripted.cache_checkpoint(tmp_path / "s/hub", "acme/Chat-FP8")
    assert look("s", "acme/Chat").hub_cache == str(tmp_path / "s")
    assert from_host("acme/Chat-FP8", hub_cache="s", asked="acme/Chat") is None


@pytest.mark.parametrize("link", ["s", "s/hub"])
def test_a_cache_that_is_a_dangling_link_is_blocked(look, tmp_path, link):
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    assert (look("s").hub_cache_state, from_host("acme/Chat", hub_cache="s")) == ("blocked", None)


def test_white_space_is_no_token(look, tmp_path, monkeypatch):
    saved = tmp_path / ".cache/huggingface/token"
    saved.parent.mkdir(parents=True)
    saved.write_text("\n")
    monkeypatch.setenv("HF_TOKEN", " ")
    assert not look().has_token
