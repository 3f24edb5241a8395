"""A stack as a file for Compose or Kubernetes, and so how its services are packed onto GPUs."""

import kubernetes_validate
import pytest
import yaml

from planning.ladder_support import Shelf
from rig import cli
from rig.host import wait_until
from serving.support import containers
from stacks.support import CHAT, EMBED, GATEWAY, Caller

SMALL = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "max_position_embeddings": 8192}


@pytest.fixture
def exported(hub, tmp_path):
    shelf = Shelf(hub, tmp_path)
    shelf.checkpoint(60, "acme/Large", max_position_embeddings=32768)
    shelf.checkpoint(250, "acme/Huge")
    shelf.checkpoint(4, "acme/Small", **SMALL)
    shelf.checkpoint(2, "acme/Embed", architectures=["BertModel"], model_type="bert", **SMALL)

    def export(services, gpus=8, tool="compose", **top):
        (tmp_path / "stack.yaml").write_text(yaml.safe_dump({"name": "team", **top, "services": services}))
        words = ["export", tool, tmp_path / "stack.yaml", "--gpu", "mi300x", "--gpu-count", gpus, "--out", "-"]
        return cli.run_script("serve", *words).json

    return export


def gpus_of(result):
    assert "error" not in result, result
    return {one["service"]: one["gpus"] for one in result["services"]}


LARGE, HUGE, LITTLE, EMBEDS = ({"model": f"acme/{name}"} for name in ("Large", "Huge", "Small", "Embed"))
EMBEDS["task"] = "embed"


def test_small_services_share_a_gpu_and_a_large_one_keeps_its_own(exported):
    result = exported({"a": LITTLE, "chat": LARGE, "embed": EMBEDS})
    assert gpus_of(result) == {"chat": [0], "a": [1], "embed": [1]}
    assert len({one["port"] for one in result["services"]}) == 3
    assert "--gpu-memory-utilization" not in exported({"a": LITTLE})["content"]


def test_with_one_gpu_all_share_it_and_keep_their_context(exported):
    result = exported({"a": LITTLE, "chat": LARGE, "embed": EMBEDS}, gpus=1)
    assert gpus_of(result) == {"a": [0], "chat": [0], "embed": [0]}
    assert [one["max_model_len"] for one in result["services"]] == [8192, 32768, 8192]
    too_many = exported(dict.fromkeys("abc", LARGE), gpus=1)["error"]
    assert too_many["code"] == "gpu_memory_in_use"


def test_what_a_later_service_has_named_or_needs_is_left_for_it(exported):
    result = exported({"a": HUGE, "z": {**LITTLE, "gpus": 0, "port": 8000}}, gpus=4)
    assert (gpus_of(result), result["services"][1]["port"]) == ({"a": [2, 3], "z": [0]}, 8000)
    spread = gpus_of(exported({"a": {**LARGE, "goal": "throughput"}, "embed": EMBEDS}, gpus=4))
    assert spread["embed"][0] not in spread["a"] and len(spread["a"]) > 1


def test_kubernetes_gets_every_service_and_the_gateway(exported):
    result = exported({"chat": LARGE, "embed": EMBEDS}, tool="kubernetes", gateway=True)
    objects = list(yaml.safe_load_all(result["content"]))
    for one in objects:
        kubernetes_validate.validate(one, "1.37", strict=True)
    names = [one["metadata"]["name"] for one in objects if one["kind"] == "Service"]
    assert names == ["team-chat", "team-embed", "team-gateway"]
    assert "upstream team-embed { server team-embed:8000; }" in result["content"]


def test_compose_serves_the_stack_through_its_gateway(team, compose_binary):
    host, file = team.host, team.host.home() / "compose.yaml"
    team.user.run("export", "compose", team.write({"chat": CHAT, "embed": EMBED}, gateway=GATEWAY), "--out", file)
    started = host.run([compose_binary, "-f", file, "up", "-d"], env={"VLLM_API_KEY": "the-key"})
    assert (started.code, containers(host)) == (0, ["team-chat", "team-embed", "team-gateway"]), started.stderr
    wait_until(lambda: host.run(["curl", "-sf", "127.0.0.1:8080/health"]).code == 0, "the gateway")
    caller = Caller(host, {"gateway": {"port": 8080, "api_key": "the-key"}})
    assert wait_until(lambda: (answer := caller.answer()) != 503 and answer, "the server").endswith("Paris.")
    assert caller.ask(headers={}).status_code == 401
