"""A host with other people on it."""

import pytest

from rig import scripted
from rig.gpus import RENDER_GROUP
from rig.host import wait_until
from serving.support import (
    MODEL,
    NAME,
    User,
    answer_of,
    await_hold,
    changed,
    containers,
    devices,
    differences,
    ended,
    held_at,
    inspected,
    leftovers,
    record_files,
    release,
    settle,
    variables,
)


def start_colleagues_container(host, name="theirs"):
    host.docker("run", "-d", "--name", name, "-p", "8000:8000", "--entrypoint=vllm", scripted.IMAGE, "serve", "theirs")
    return inspected(host, name)["State"]["StartedAt"]


def test_a_colleagues_container_and_busy_gpus_are_left_alone(remote):
    host = remote.host
    started_at = start_colleagues_container(host)
    host.set_busy([0, 1, 2, 3])
    up = remote.up("--tp", "2", "--replace", "--force")
    assert (up["gpus"], up["port"], "--port" in changed(up)) == ([4, 5], 8001, True)
    assert devices(host) == sorted(map(host.gpus.render_node, (4, 5)))
    assert not [name for name in variables(host) if name.endswith("_VISIBLE_DEVICES")]
    assert str(RENDER_GROUP) in inspected(host)["HostConfig"]["GroupAdd"]
    remote.run("stop", NAME)

    for flags, code in {
        ("--port", "8000", "--replace", "--force"): "port_in_use",
        ("--name", "theirs", "--replace", "--force"): "name_in_use",
        ("--gpus", "3,4", "--replace"): "gpu_memory_in_use",
        ("--tp", "8"): "not_enough_gpus",
    }.items():
        assert remote.up(*flags, code=1)["error"]["code"] == code
    for verb in ("stop", "logs"):
        assert remote.run(verb, "theirs", code=1)["error"]["code"] == "not_yours"
    assert (containers(host), inspected(host, "theirs")["State"]["StartedAt"]) == (["theirs"], started_at)


def test_another_users_launch_is_neither_reused_nor_stopped_and_holds_its_gpu_while_it_loads(me):
    colleague = User(me.host, login="member").with_cached_model()
    colleague.up("--timeout", "0", rules=[held_at("loading")], code=75)
    await_hold(me.host)
    detected = me.host.run_script("detect").json
    assert (detected["free_gpu_count"], detected["gpus"][0]["given_to"]) == (7, NAME)

    assert me.run("stop", NAME, code=1)["error"]["code"] == "not_yours"
    assert me.up("--name", NAME, "--replace", "--force", code=1)["error"]["code"] == "name_in_use"
    assert me.up("--gpus", "0", "--force", code=1)["error"]["code"] == "gpu_memory_in_use"
    mine = me.up("--replace")
    assert (mine["name"], mine["gpus"], mine["port"]) == (f"{NAME}-2", [1], 8001)
    assert [row["name"] for row in me.run("status")["endpoints"]] == [f"{NAME}-2"]
    assert inspected(me.host)["State"]["Running"]


def test_racing_launches_all_succeed_apart(me):
    users = [me, User(me.host, "openssh"), User(me.host, login="member").with_cached_model()]
    racing = [user.start_up("--tp", "2", "--max-model-len", 1000 + n) for n, user in enumerate(users)]
    results = [ended(process) for process in racing]
    assert len({result["name"] for result in results}) == len({result["port"] for result in results}) == 3
    assert len({node for result in results for node in devices(me.host, result["name"])}) == 6
    assert [result["max_model_len"] for result in results] == [1000, 1001, 1002]
    assert leftovers(me.host) == sorted(result["name"] for result in results)


def test_the_same_plan_raced_twice_gives_one_endpoint(me):
    results = [ended(process) for process in [me.start_up(), me.start_up()]]
    assert [result["name"] for result in results] == [NAME, NAME]
    assert containers(me.host) == [NAME]


def test_of_two_launches_that_race_for_the_last_gpus_one_is_refused(me):
    racing = [me.start_up("--tp", "8", "--max-model-len", length) for length in (1000, 2000)]
    assert sorted(process.wait() for process in racing) == [0, 1]
    assert len(containers(me.host)) == 1


def test_force_shares_a_named_busy_gpu_with_a_warning(me):
    me.host.set_busy([3], share=0.1)
    plan = me.run("plan", MODEL, "--image", scripted.IMAGE, "--gpus", "3", "--force")
    assert any("GPU 3: in use" in note for note in plan["warnings"])
    assert me.up("--gpus", "3", "--force")["gpus"] == [3]


def test_a_schedulers_variable_limits_the_choice(me):
    me.host.set_env(ROCR_VISIBLE_DEVICES=str(me.host.gpus.hip_index(5)))
    assert me.up()["gpus"] == [5]
    assert devices(me.host) == [me.host.gpus.render_node(5)]
    assert "ROCR_VISIBLE_DEVICES" not in variables(me.host)


@pytest.mark.parametrize("inside", ["", "hub"])
def test_a_shared_cache_is_found_in_either_layout(gpu_host, inside):
    shared = gpu_host.home() / "shared cache"
    scripted.cache_checkpoint(shared / inside, MODEL)
    User(gpu_host).up("--hf-cache", shared, "--offline")
    assert gpu_host.docker("exec", NAME, "ls", "/root/.cache/huggingface/hub") == "models--acme--Tiny-Chat"


def test_up_changes_no_host_setting_and_names_the_command_that_would(me):
    setting = me.host.path("/proc/sys/kernel/numa_balancing")
    setting.write_text("1\n")
    assert any("validate --auto-fix" in note for note in me.run("plan", MODEL, "--image", scripted.IMAGE)["warnings"])
    me.up()
    assert setting.read_text() == "1\n"


def test_slices_share_a_gpu_and_start_and_stop_in_turn(me):
    host = me.host
    first = me.up("--name", "first", "--memory", "30")
    slow = me.start_up("--name", "slow", "--memory", "30", rules=[held_at("loading")])
    await_hold(host, "slow")
    third, stop = me.start_up("--name", "third", "--memory", "30"), me.start("stop", "first")
    wait_until(lambda: "its turn" in host.run(["docker", "logs", "third"]).stdout, "the third to wait")
    wait_until(lambda: host.run(["pgrep", "-f", "exec .* drain"]).code == 0, "the stop")
    assert "vLLM" not in host.docker("logs", "third") and answer_of(host, first["port"])
    assert me.run("status", "third", code=75)["phase"] == "waiting"
    release(host, "slow")
    assert [ended(one)["gpus"] for one in (slow, third)] == [first["gpus"]] * 2
    assert (ended(stop)["state"], containers(host)) == ("stopped", ["slow", "third"])

    assert me.up("--name", "whole")["gpus"] != first["gpus"]
    for record in record_files():
        record.unlink()
    larger = me.run("update", "third", "--memory", "40", "--yes")
    assert (larger["gpus"], sorted(differences(larger))) == (first["gpus"], ["--gpu-memory-utilization", "--memory"])


def test_a_failed_slice_is_removed_in_turn_and_a_start_that_is_stuck_loses_its_turn(me):
    host = me.host
    me.up("--name", "bad", "--memory", "30", "--no-retry", "--timeout", "0", rules=[{"answer": "!" * 64}], code=75)
    settle(host)
    me.up("--name", "stuck", "--memory", "30", "--timeout", "0", rules=[held_at("loading")], code=75)
    await_hold(host, "stuck")
    failing = me.start("wait", "bad")
    wait_until(lambda: host.run(["pgrep", "-f", "exec .* turn 127"]).code == 0, "the removal")
    assert "bad" in containers(host)

    late = me.start_up("--name", "late", "--memory", "30")
    wait_until(lambda: "its turn" in host.run(["docker", "logs", "late"]).stdout, "the last to wait")
    age = "import glob, os; [os.utime(path, (0, 0)) for path in glob.glob('/run/instinct-turns/*')]"
    host.docker("exec", "stuck", "python3", "-c", age)
    assert ended(late)["state"] == "ready"
    release(host, "stuck")
    assert (ended(failing, 1)["cause"], containers(host)) == ("garbled_output", ["late", "stuck"])
