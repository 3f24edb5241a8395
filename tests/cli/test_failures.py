"""A Hub, a host or a Docker that fails gives the same kind of answer from every command."""

import pytest

from cli.in_process import done, refused, serve
from instinct_serve.models import hub as hub_client
from rig import scripted

MODEL = "Acme/Chat-1B"
SIZING = {
    "plan": ["plan", "--gpu", "mi300x"],
    "export": ["export", "kubernetes", "--gpu", "mi300x", "--out", "-"],
    "estimate-vram": ["estimate-vram", "--gpu", "mi300x", "--model-id"],
}
ON_A_HOST = [
    *(["detect"], ["validate"], ["plan"], ["up", "--yes"], ["status"], ["models"], ["export", "compose", "--out", "-"]),
    *([name, "vllm-x"] for name in ("wait", "status", "logs", "stop", "diagnose", "bench", "verify")),
    ["estimate-vram", "--model-id", "Qwen/Qwen3.5-9B"],
]
each_sizing_command = pytest.mark.parametrize("command", SIZING.values(), ids=SIZING)


@each_sizing_command
def test_an_unknown_model(hub, command):
    assert "Acme/Nothing" in refused(serve(*command, "Acme/Nothing"), "model_not_found")


@each_sizing_command
@pytest.mark.parametrize("token", [None, "hf_stranger"])
def test_a_gated_model_without_access(hub, monkeypatch, command, token):
    hub.add_model(MODEL, scripted.checkpoint_files(), gated=True, tokens=["hf_member"])
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    said = refused(serve(*command, MODEL), "gated_model")
    assert "licence" in said and "hf_stranger" not in said


@pytest.mark.parametrize(("failure", "said"), [(429, "429"), (500, "500"), ("hang", "did not answer")])
def test_a_failing_hub_refuses_an_estimate_and_leaves_a_plan_without_its_fit(hub, monkeypatch, failure, said):
    monkeypatch.setattr(hub_client, "RETRY_SECONDS", 0)
    monkeypatch.setattr(hub_client, "TOTAL_SECONDS", 0.3 if failure == "hang" else 20)
    hub.add_model(MODEL, scripted.checkpoint_files())
    hub.fail_with(failure)
    assert said in refused(serve(*SIZING["estimate-vram"], MODEL), "checkpoint_unreadable")
    plan = done(serve(*SIZING["plan"], MODEL))
    assert plan["fit"] is None and any(said in warning for warning in plan["warnings"])


@each_sizing_command
@pytest.mark.parametrize(
    "typed",
    ["acme/chat-1b", f" {MODEL} ", f"{MODEL}/", f"{MODEL}\r", f"https://huggingface.co/{MODEL}/tree/main?x=1"],
)
def test_a_model_id_as_people_type_it(hub, command, typed):
    hub.add_model(MODEL, scripted.checkpoint_files())
    result = done(serve(*command, typed))
    assert (result["model_id"], result.get("name", "vllm-chat-1b")) == (MODEL, "vllm-chat-1b")


@pytest.mark.parametrize("backend", ["openssh", "paramiko"])
@pytest.mark.parametrize("command", ON_A_HOST, ids=" ".join)
def test_a_host_that_refuses_the_connection(command, backend, closed_port, tmp_path):
    (tmp_path / "config").write_text("UserKnownHostsFile /dev/null\n")
    host = ["--host", f"127.0.0.1:{closed_port}", "--ssh-config", tmp_path / "config", "--ssh-backend", backend]
    assert "refus" in refused(serve(*command, *host, "--offline"), "host_unreachable")


@pytest.mark.parametrize("backend", ["openssh", "paramiko"])
def test_a_host_name_that_is_unknown(gpu_host, backend):
    reply = gpu_host.run_script("serve", "up", "--yes", "--offline", "--host", "nowhere", "--ssh-backend", backend)
    assert "nowhere" in refused(reply, "host_unreachable")


@pytest.mark.parametrize("backend", ["openssh", "paramiko"])
def test_a_host_that_lacks_our_key(gpu_host, backend):
    reply = serve("up", "--yes", "--offline", *gpu_host.flags(backend, user="nobody"))
    assert "ssh-copy-id" in refused(reply, "host_unreachable")


@pytest.mark.parametrize("trouble", ["absent", "stopped", "forbidden"])
def test_a_docker_that_cannot_be_used(gpu_host, trouble):
    if trouble == "absent":
        gpu_host.hide("docker")
    elif trouble == "stopped":
        gpu_host.engine.stop()
    else:
        for device in (gpu_host.path("/dev/kfd"), *gpu_host.path("/dev/dri").glob("renderD*")):
            device.chmod(0o666)
    flags = gpu_host.flags(user="outsider" if trouble == "forbidden" else None)
    for command in (["validate"], ["plan"], ["up", "--yes", "--force"], ["status"], ["stop", "vllm-x"]):
        assert "docker" in refused(serve(*command, "--offline", *flags), "docker_unavailable").lower()
