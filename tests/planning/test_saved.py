"""`plan --out`, then `up --plan`. The files in formats/ are frozen: every release must go on reading them."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cli.in_process import HARDWARE, done, refused, serve
from instinct_serve.arguments import Argument, render
from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.formats.plans import plan_to_json
from instinct_serve.formats.saved_plans import MOST_BYTES, read_plan
from instinct_serve.hardware import Hardware
from instinct_serve.hosts.target import Target
from instinct_serve.planning.plan import Explanation, Node, Placement, Plan, ServerSpec
from rig import scripted
from rig.gpus import Gpus

FORMATS = Path(__file__).with_name("formats")
TEXT = (FORMATS / "plan-1.json").read_text(encoding="utf-8")
SINGLE, GROUP = json.loads(TEXT), json.loads((FORMATS / "plan-1-group.json").read_text())
MODEL = "Acme/Chat-1B"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "plan.json"


def why_not(file, content):
    file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(Refusal) as raised:
        read_plan(file)
    assert raised.value.code == "usage" and str(file) in raised.value.message
    return raised.value.message


def test_format_1_opens_whole():
    assert read_plan(FORMATS / "plan-1.json") == Plan(
        ServerSpec(
            model=MODEL,
            image="vllm/vllm-openai-rocm:v0.33.0",
            arguments=(
                Argument("--tensor-parallel-size", ("2",), "saved plan"),
                Argument("--max-model-len", ("4K",), "user"),
                Argument("--served-model-name", (MODEL,), "user"),
            ),
            env={"VLLM_ROCM_USE_AITER": "1", "GREETING": "größe $HOME"},
            env_origins={"VLLM_ROCM_USE_AITER": "user", "GREETING": "user"},
            expose="10.0.0.5",
            passed_env=("MY_SECRET",),
            compile_cache=False,
            hf_cache="/mnt/models",
        ),
        Placement(
            name="chat",
            hardware=Hardware("MI300X", "gfx942", 191.98),
            nodes=(Node((4, 5), Target("me@gpu-box:2222", "/home/me/ssh_config", "paramiko")),),
            port=8100,
            pinned=frozenset({"gpus", "name", "port"}),
            replaces=("chat",),
        ),
        Explanation(
            variant="fp8",
            recipe="Acme/Chat",
            precision="fp8",
            precision_reason="native on gfx942",
            weight_memory_gb=1.25,
            bytes_read_per_token=1_200_000_000,
            max_model_len=4096,
            fit=SINGLE["fit"],
            warnings=("A warning.",),
            changes=(Change("--port", "A reason."),),
        ),
    )


def test_format_1_of_a_group_opens_whole():
    plan = read_plan(FORMATS / "plan-1-group.json")
    assert plan.nodes == (Node((0, 1), Target(), interface="eth1"), Node((2, 3), Target("local"), interface="eth1"))
    assert render(plan.spec.arguments) == ["--pipeline-parallel-size", "2", "--data-parallel-size", "2"]
    assert (plan.spec.model, plan.placement.master_port, plan.explanation.max_model_len, plan.explanation.fit) == (
        "/models/chat",
        29502,
        None,
        None,
    )


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--max-model-len auto --explain",
        "--max-model-len 32K --gpus 6,7 --tp 2 --port 8100 --name chat --expose ::1 --env A=b --env MY_SECRET",
        "--goal throughput --gpu-count 8 --hf-cache /mnt/hub --no-compile-cache -- --stop=--x -cc.mode=3",
        "--nodes 3 --gpu-count 2 --expose --explain",
        "Acme/Unreadable",
        "Acme/Unreadable --max-model-len 4k",
    ],
)
def test_what_is_saved_or_printed_reads_back_the_same(file, line):
    reply = serve("plan", *HARDWARE, "--out", file, *line.split())
    saved = json.loads(file.read_text())
    assert saved.items() <= done(reply).items()
    assert plan_to_json(read_plan(file), every_command="--explain" in line) == saved
    plan = read_plan(file)
    file.write_text(reply.stdout)
    assert read_plan(file) == plan


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_plan_saved_again_on_windows(file, encoding):
    file.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_plan(file) == read_plan(FORMATS / "plan-1.json")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "no JSON object"),
        (b"[]", "no JSON object"),
        (TEXT[:-30].encode(), "not JSON at line"),
        ((TEXT + "junk").encode(), "not JSON at line"),
        ((TEXT * 2).encode(), "not JSON at line"),
        (TEXT.encode("latin-1"), "not in UTF-8"),
        (TEXT.replace('"port": 8100', '"port": 8100, "port": 8200').encode(), "'port' is given twice"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * MOST_BYTES + b"{}", "larger than 1 MiB"),
        (b'{"error": {"code": "does_not_fit"}}', "format is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file(file, content, said):
    assert said in why_not(file, content)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"format": 2}, "reads format 1"),
        ({"prot": 8200}, "'prot' is not one of its keys"),
        ({"port": "8200"}, "port holds"),
        ({"port": 0}, "not a port"),
        ({"vram_gb": float("nan")}, "finite"),
        ({"gpus": [4]}, "number of gpus"),
        ({"gpus": [4, 4, 5]}, "different numbers"),
        ({"gpus": [-1, 0]}, "different numbers"),
        ({"tensor_parallel_size": 1}, "tensor_parallel_size differs"),
        ({"data_parallel_size": 2}, "data_parallel_size differs"),
        ({"max_model_len": 2048}, "max_model_len differs"),
        ({"vllm_args": [*SINGLE["vllm_args"], "--port", "9000"]}, "only `port`"),
        ({"vllm_args": [*SINGLE["vllm_args"], "--api-key", "s3cr3t"]}, "--api-key cannot"),
        ({"vllm_args": [*SINGLE["vllm_args"], "--seed", 1]}, "text in quotes"),
        ({"env": {"HF_TOKEN": "s3cr3t"}}, "looks like a secret"),
        ({"env": {"A": "a\0b"}}, "control character"),
        ({"env": {"A": "\ud800"}}, "not valid UTF-8"),
        ({"command": SINGLE["command"] + " --enforce-eager"}, "never run"),
        ({"model_id": "Acme/Chat"}, "model_id was edited"),
        ({"image": "--privileged"}, "image reference"),
        ({"name": "a b"}, "container name"),
        ({"expose": ""}, "IP address"),
        ({"host": {"address": "-oProxyCommand=x"}}, "not a host name"),
        ({"host": {"address": "box", "ssh_backend": "telnet"}}, "ssh_backend"),
        ({"host": {"address": "box", "user": "me"}}, "'user' is not one of its keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_that_would_be_lost_or_cannot_work(file, edit, said):
    message = why_not(file, SINGLE | edit)
    assert said in message and "s3cr3t" not in message


@pytest.mark.parametrize("edit", [{"port": 8200}, {"master_port": 1234}, {"gpus": [4, 5]}, {"host": {"address": "b"}}])
def test_an_edit_to_half_of_a_groups_pair(file, edit):
    assert "differs" in why_not(file, GROUP | edit)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["address", "gpus", "what"]), inner),
    max_leaves=3,
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([SINGLE, GROUP]), st.sampled_from(sorted(SINGLE | GROUP)), VALUES)
def test_any_edit_is_read_or_refused(file, saved, key, value):
    file.write_text(json.dumps(saved | {key: value}))
    try:
        assert plan_to_json(read_plan(file))["command"]
    except Refusal as refusal:
        assert refusal.code == "usage"


# On the rig


def save(host, file, *words, weight_bytes=1 << 20):
    if not host.hub_cache().exists():
        scripted.cache_checkpoint(host.hub_cache(), MODEL, scripted.checkpoint_files(weight_bytes))
    return done(serve("plan", MODEL, "--image", scripted.IMAGE, "--offline", "--out", file, *host.flags(), *words))


def up(file, *words, **options):
    return serve("up", "--plan", file, "--offline", *words, **options)


def follow(plan):
    return done(serve(*shlex.split(plan["next"])[2:]))


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def test_a_saved_plan_is_launched_as_it_was_shown(gpu_host, file):
    plan = save(gpu_host, file, "--tp", 2, "--env", "A=b c", "--", "--seed", "7")
    shown = up("-", stdin=file.read_bytes())
    refused(shown, "confirmation_required")
    assert {key: shown.json[key] for key in ("command", "fit")} == {key: plan[key] for key in ("command", "fit")}
    assert follow(plan)["state"] == "ready"
    container = json.loads(gpu_host.docker("inspect", plan["name"]))[0]
    assert container["Args"][-len(plan["vllm_args"]) :] == plan["vllm_args"] and "A=b c" in container["Config"]["Env"]
    assert follow(plan)["reused"]

    again = follow(save(gpu_host, file, "--replace", "--tp", 2, "--env", "A=b c", "--", "--seed", "7"))
    assert again["state"] == "ready" and gpu_host.docker("ps", "-aq", "--no-trunc") not in ("", container["Id"])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda host: host.set_busy([0]), "gpu_memory_in_use"),
        (lambda host: host.relay_out(1, "127.0.0.1", 8123), "port_in_use"),
        (lambda host: host.docker("create", "--name", "vllm-chat-1b", scripted.IMAGE, "true"), "name_in_use"),
        (lambda host: host.set_gpus(Gpus("MI355X")), "unsupported_hardware"),
    ],
    ids=["gpu", "port", "name", "hardware"],
)
def test_a_stale_plan_is_refused(gpu_host, file, change, code):
    save(gpu_host, file, "--port", 8123)
    relay = change(gpu_host)
    try:
        assert "no longer holds" in refused(up(file, "--yes"), code)
    finally:
        getattr(relay, "close", lambda: None)()
    assert gpu_host.docker("ps", "-q") == ""


def test_an_edited_plan_is_fitted_again(gpu_host, file):
    arguments = save(gpu_host, file, weight_bytes=100 << 30)["vllm_args"]
    edit(file, port=8200, gpus=[3], max_model_len=2048, vllm_args=[*arguments, "--max-model-len", "2048"])
    shown = up(file).json
    assert (shown["port"], shown["gpus"], shown["fit"]["max_model_len"]) == (8200, [3], 2048)
    edit(file, vllm_args=[*arguments, "--max-model-len", "2048", "--gpu-memory-utilization", "0.5"])
    refused(up(file, "--yes"), "does_not_fit")
    assert any("--force" in warning for warning in up(file, "--force").json["warnings"])
    edit(file, max_model_len=9000, vllm_args=[*arguments, "--max-model-len", "9000"])
    refused(up(file, "--yes"), "max_len_exceeds_model")


def test_a_plan_cannot_replace_a_colleagues_launch(gpu_host, file):
    plan = save(gpu_host, file)
    theirs = plan["command"].replace("instinct-serve.owner=root", "instinct-serve.owner=member")
    container = gpu_host.output("sh", "-c", theirs)
    edit(file, replaces=[plan["name"]])
    refused(up(file, "--yes", "--replace"), "gpu_memory_in_use")
    assert gpu_host.docker("ps", "-q", "--no-trunc") == container


def test_on_another_host_a_plan_takes_what_is_free_there(gpu_host, file):
    scripted.cache_checkpoint(gpu_host.hub_cache(), MODEL)
    done(serve("plan", MODEL, "--image", scripted.IMAGE, "--gpu", "mi300x", "--out", file))
    gpu_host.set_busy([0, 1])
    assert "1 host," in refused(up(file, "--host", "second", *gpu_host.flags()), "usage")
    endpoint = done(up(file, "--yes", *gpu_host.flags()))
    assert (endpoint["state"], endpoint["gpus"]) == ("ready", [2])
    assert "HF_HUB_OFFLINE=1" in gpu_host.docker("inspect", endpoint["name"])


def test_a_groups_saved_plan_is_launched_on_all_its_hosts(make_cluster, file):
    cluster = make_cluster(2, gpus=Gpus(count=1))
    for host in cluster:
        scripted.cache_checkpoint(host.hub_cache(), MODEL)
    plan = done(serve("plan", MODEL, "--image", scripted.IMAGE, "--offline", "--out", file, *cluster.flags()))
    assert follow(plan)["state"] == "ready"
    commands = [host.docker("ps", "--no-trunc", "--format={{.Command}}") for host in cluster]
    assert [command.count(f"--node-rank {rank}") for rank, command in enumerate(commands)] == [1, 1]
