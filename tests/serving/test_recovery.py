"""Failures that only a GPU gives, from the scripted server in a real container."""

import json
import os
import shlex
from pathlib import Path

import pytest

from instinct_serve import Client
from instinct_serve.serving import follow
from rig import scripted
from rig.host import wait_until
from serving.support import (
    GATE,
    MODEL,
    NAME,
    await_hold,
    changed,
    containers,
    held_at,
    inspected,
    leftovers,
    release,
    variables,
)

WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
OUT_OF_MEMORY = (
    "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB. "
    "GPU 0 has a total capacity of 191.98 GiB of which 1.10 GiB is free."
)


def dies(at, *lines, **conditions):
    return {"at": at, "print": ["Traceback (most recent call last):", *lines, WRAPPER], "exit": 1, **conditions}


IN_CAPTURE = dies("capturing", '  File "gpu_model_runner.py", line 1, in capture_model', OUT_OF_MEMORY)
CAPTURE = IN_CAPTURE | {"unless": "--enforce-eager"}
PROFILING = dies("compiling", '  File "gpu_model_runner.py", line 1, in profile_run', OUT_OF_MEMORY)
SMALL_CACHE = dies(
    "compiling",
    "ValueError: To serve at least one request with the models's max seq len (8192), (9.00 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (4.00 GiB). Based on the available memory, the estimated "
    "maximum model length is 3600. Try increasing `gpu_memory_utilization` or decreasing `max_model_len`.",
    unless="--max-model-len<=3600",
)
AITER_MOE = dies(
    "compiling",
    '  File "/usr/local/lib/python3.12/dist-packages/aiter/fused_moe.py", line 1, in fused_moe',
    "RuntimeError: wrong! device_gemm with the specified compilation parameters does not support this GEMM problem",
    unless="VLLM_ROCM_USE_AITER_MOE=0",
)
REMOTE_CODE = dies(
    "start",
    "ValueError: The repository acme/Tiny-Chat contains custom code which must be executed to correctly load the "
    "model. Please pass the argument `trust_remote_code=True` to allow custom code to be run.",
    unless="--trust-remote-code",
)
FAULT = {
    "at": "capturing",
    "print": [
        "Capturing CUDA graphs (decode, FULL):  10%|#  | 1/10",
        "Memory access fault by GPU node-2 on address 0x7f00. Reason: Unknown.",
    ],
    "exit": 134,
    "unless": "--compilation-config",
}
GARBLED = {"unless": "VLLM_ROCM_USE_AITER=0", "answer": "!" * 200}


def tries() -> list[str]:
    return sorted(path.name for path in Path(os.environ["INSTINCT_HOME"]).glob("launches/*/*/try-*.log"))


@pytest.mark.parametrize(
    ("rule", "mended"),
    [
        (CAPTURE, ["--enforce-eager"]),
        (PROFILING | {"unless": "--max-num-batched-tokens<=8192"}, ["--max-num-batched-tokens"]),
        (SMALL_CACHE, ["--max-model-len"]),
        (AITER_MOE, ["VLLM_ROCM_USE_AITER_MOE"]),
        (GARBLED, ["VLLM_ROCM_USE_AITER_MOE", "VLLM_ROCM_USE_AITER"]),
        (FAULT, ["--compilation-config"]),
    ],
    ids=["capture", "profiling", "small cache", "aiter crash", "garbled", "fault in capture"],
)
def test_a_safe_remedy_is_tried_and_reported(me, rule, mended):
    up = me.up(rules=[rule])
    assert (up["state"], changed(up)[-len(mended) :]) == ("ready", mended)
    assert (leftovers(me.host), up["gpus"], up["port"]) == ([NAME], [0], 8000)
    assert tries() == [f"try-{number}.log" for number in range(1, len(mended) + 1)]


def test_a_fix_that_worked_is_remembered(me):
    me.up(rules=[CAPTURE])
    assert me.up(rules=[CAPTURE])["reused"] is True
    me.run("stop", NAME)
    again = me.up(rules=[CAPTURE])
    assert "Remembered" in again["changes"][-1]["why"]
    assert (tries(), "--enforce-eager" in inspected(me.host)["Config"]["Cmd"]) == ([], True)


def test_wait_recovers_too(me):
    me.up("--timeout", "0", rules=[CAPTURE | {"sleep": 1}], code=75)
    assert changed(me.run("wait", NAME))[-1] == "--enforce-eager"


def test_after_three_retries_it_fails_with_the_root_cause_and_frees_the_gpu(me):
    failed = me.up(rules=[IN_CAPTURE], code=1)
    assert (failed["state"], failed["error"]["code"], len(tries())) == ("failed", "oom_graph_capture", 4)
    assert any("Tried to allocate 2.00 GiB" in line for line in failed["evidence"])
    assert leftovers(me.host) == []
    assert OUT_OF_MEMORY in Path(failed["log"]).read_text()
    assert me.run("diagnose", NAME)["cause"] == "oom_graph_capture"
    assert OUT_OF_MEMORY in me.run("logs", NAME)["lines"]
    assert me.run("wait", NAME, code=1)["error"] == failed["error"]
    assert len(json.dumps(failed)) < 4096


def test_an_unknown_failure_comes_with_a_report(me):
    failed = me.up(rules=[dies("loading", "KeyError: '/home/ada/layers.0.w'")], code=1)
    assert (failed["cause"], me.run("diagnose", NAME)["report"]) == ("unknown", failed["report"])
    assert all(fact in failed["report"] for fact in ("MI300X gfx942", f"vllm serve {MODEL}", "/home/***/layers.0.w"))
    assert len(json.dumps(failed)) < 4096


def test_no_retry_only_offers_the_remedy(me):
    failed = me.up("--no-retry", rules=[CAPTURE], code=1)
    assert (tries(), containers(me.host)) == (["try-1.log"], [])
    assert me.run(*shlex.split(failed["next"])[2:], "--yes")["state"] == "ready"


@pytest.mark.parametrize(
    ("rule", "flags", "wanted"),
    [(REMOTE_CODE, [], "--trust-remote-code"), (SMALL_CACHE, ["--max-model-len", "8000"], "3600")],
    ids=["remote code", "the user's own flag"],
)
def test_what_needs_a_new_yes_comes_back_as_next(me, rule, flags, wanted):
    failed = me.up(*flags, rules=[rule], code=1)
    assert (len(tries()), leftovers(me.host), bool(failed["offer"])) == (1, [], True)
    words = shlex.split(failed["next"])[2:]
    assert me.run(*words, code=1)["error"]["code"] == "confirmation_required"
    me.run(*words, "--yes")
    assert wanted in inspected(me.host)["Config"]["Cmd"]


def test_an_engine_that_dies_on_the_first_request_is_not_ready(me):
    crash = {
        "at": "request",
        "print": "Memory access fault by GPU node-2 on address 0x7f00. Reason: Unknown.",
        "exit": 1,
    }
    failed = me.up("--no-retry", rules=[crash], code=1)
    assert (failed["state"], containers(me.host)) == ("failed", [])
    assert any("Memory access fault" in line for line in failed["evidence"])


def test_junk_that_no_remedy_cures_is_a_failure(me):
    failed = me.up("--env", "VLLM_ROCM_USE_AITER=0", rules=[{"answer": "the the the " * 40}], code=1)
    assert (failed["error"]["code"], containers(me.host)) == ("garbled_output", [])


TOOLS = ["--", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


@pytest.mark.parametrize(
    ("rule", "verdict", "parsed", "warning"),
    [
        ({"reasoning": "France is in Europe, so let me think."}, "right", True, None),
        ({"answer": "The capital of France is Lyon."}, "wrong", True, "Lyon"),
        ({"tool_calls": False}, "right", False, "tool call"),
        ({"chat_template": False}, "right", None, "/v1/completions"),
    ],
    ids=["reasoning", "wrong", "unparsed tool call", "base model"],
)
def test_what_is_odd_but_works_is_a_warning(me, rule, verdict, parsed, warning):
    up = me.up(*TOOLS, rules=[rule])
    assert (up["state"], up["answer"]["verdict"], up.get("tool_call_parsed")) == ("ready", verdict, parsed)
    assert [warning in note for note in up["warnings"]] == ([True] if warning else [])
    assert ("/chat/" in up["curl"]) == (parsed is not None)


def idle_for(seconds: float) -> None:
    """Move the launch's last sign of life into the past."""
    (path,) = Path(os.environ["INSTINCT_HOME"]).glob("launches/*/*/launch.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"active_at": record["active_at"] - seconds}))


def start_and_hold(user, *rules):
    user.up("--timeout", "0", rules=rules, code=75)
    await_hold(user.host)
    user.run("wait", NAME, "--timeout", "0", code=75)


def test_a_slow_start_is_awaited_and_a_stalled_one_ends(me):
    start_and_hold(me, held_at("loading"))
    idle_for(600)
    assert me.run("wait", NAME, "--timeout", "0", code=75)["phase"] == "loading"
    idle_for(3600)
    assert me.run("wait", NAME, "--timeout", "0", code=1)["error"]["code"] == "stalled"
    assert leftovers(me.host) == []


def test_total_time_is_no_stall_while_the_log_moves(me):
    start_and_hold(me, held_at("loading"))
    idle_for(36000)
    me.host.docker(
        "exec", NAME, "sh", "-c", "echo 'Loading safetensors checkpoint shards: 50% Completed' >/proc/1/fd/1"
    )
    assert me.run("wait", NAME, "--timeout", "0", code=75)["fraction"] == 0.5


def test_aiters_lock_deadlock_is_recognised_and_mended(me):
    baton = "[aiter] waiting for baton release at /opt/aiter/jit/build/lock_module_rmsnorm"
    deadlock = {"at": "compiling", "unless": "VLLM_ROCM_USE_AITER=0", "print": ["held at a lock", baton], "hang": True}
    start_and_hold(me, deadlock)
    idle_for(300)
    up = me.run("wait", NAME)
    assert "AITER lock" in up["changes"][-1]["why"]
    assert variables(me.host)["VLLM_ROCM_USE_AITER"] == "0"


def test_a_gated_model_is_found_before_launch(gpu_host, hub):
    hub.add_model(MODEL, scripted.checkpoint_files(), gated=True)
    reply = gpu_host.run_script("serve", "up", MODEL, "--image", scripted.IMAGE, "--yes")
    assert (reply.json["error"]["code"], leftovers(gpu_host)) == ("gated_model", [])


@pytest.mark.parametrize(("driver_goes", "said"), [(False, False), (True, True)])
def test_the_hosts_facts_say_why_pytorch_sees_no_gpu(me, driver_goes, said):
    blind = dies("loading", "RuntimeError: No HIP GPUs are available")
    me.up("--timeout", "0", rules=[held_at("loading"), blind], code=75)
    await_hold(me.host)
    if driver_goes:
        me.host.path("/dev/kfd").unlink()
    me.host.run(["docker", "exec", NAME, "touch", GATE])
    error = me.run("wait", NAME, code=1)["error"]
    assert (error["code"], "lsmod" in error["fix"]) == ("no_gpu_visible", said), error


def fail_in_capture(user, *flags, name=NAME, meanwhile=lambda: None):
    """Start a launch whose first try dies with nobody waiting."""
    user.up("--timeout", "0", *flags, rules=[held_at("loading") | {"unless": "--enforce-eager"}, CAPTURE], code=75)
    await_hold(user.host, name)
    meanwhile()
    user.host.run(["docker", "exec", name, "touch", GATE])
    user.host.docker("wait", name)


def test_a_retry_waits_for_the_dead_trys_memory_and_keeps_its_secrets(me):
    me.env = secrets = {"HF_TOKEN": "hf_" + "a" * 34, "S3_SECRET": "two\nlines"}
    fail_in_capture(me, "--tp", "8", "--env", "S3_SECRET", meanwhile=lambda: me.host.set_busy(range(8)))
    me.env = {}
    me.run("wait", NAME, "--timeout", "2", code=75)
    assert containers(me.host) == []
    me.host.set_busy([])
    assert changed(me.run("wait", NAME))[-1] == "--enforce-eager"
    assert {name: variables(me.host)[name] for name in secrets} == secrets


def test_a_replaced_server_keeps_its_name_until_a_retry_has_succeeded(me):
    def ask_for_its_name():
        assert me.up("--name", "old", "--port", "8005", code=1)["error"]["code"] == "name_in_use"

    me.up("--name", "old")
    fail_in_capture(me, "--name", "new", "--port", "8000", "--replace", name="new", meanwhile=ask_for_its_name)
    me.run("wait", "new")
    assert containers(me.host) == ["new"]


def test_a_first_request_during_which_the_log_moves_is_no_stall(remote, monkeypatch):
    # With no restart policy to set, the job asks no question of its own.
    rules = [held_at("loading"), held_at("request", "/tmp/answer")]
    remote.up("--timeout", "0", "--restart", "no", rules=rules, code=75)
    await_hold(remote.host)
    remote.run("wait", NAME, "--timeout", "0", code=75)
    release(remote.host)
    wait_until(lambda: remote.host.run(["curl", "-f", "127.0.0.1:8000/health"]).code == 0, "the server")
    with Client() as client:
        monkeypatch.setattr(follow, "stall_seconds", lambda *_: 1)
        # The server logs a line as it takes the request, and then outlasts the time allowed for a stall.
        status = client.get(NAME).wait(0)
    assert (status.state, status.steps[0].phase) == ("starting", "warming up")
