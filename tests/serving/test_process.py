"""vLLM as a plain process: what the seam's tests do not ask of every runtime."""

import json
import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest

from rig import cli, cpu_vllm, installed, rootfs, scripted
from rig.gpus import Gpus
from rig.host import wait_until
from serving.support import MODEL, NAME, User, answer_of, differences, ended, held_at, pasted, settle

PROCESS = ("--runtime", "process")


@pytest.fixture
def pod(gpu_host):
    """A user with GPUs and vLLM, and no engine."""
    gpu_host.hide("docker")
    installed.put_on_path(gpu_host)
    return User(gpu_host, login="member").with_cached_model()


def up(user, *args, rules=(), code=0):
    return user.run("up", MODEL, *PROCESS, "--yes", *(scripted.scenario(*rules) if rules else ()), *args, code=code)


def pids(host, pattern):
    return [int(pid) for pid in host.run(["pgrep", "-f", pattern]).stdout.split()]


def server(host):
    (pid,) = pids(host, f"^[^ ]*python3 [^ ]*vllm serve {MODEL}")
    return pid


def environment(host, pid):
    return dict(pair.split("=", 1) for pair in host.output("cat", f"/proc/{pid}/environ").split("\0") if pair)


def store(user):
    return user.host.home(user.login) / ".cache/instinct-serve/process"


def test_without_an_engine_the_refusal_leads_to_a_process_on_loopback(pod):
    refused = pod.run("up", MODEL, "--image", scripted.IMAGE, "--yes", "--", "--enforce-eager", code=1)
    assert refused["error"]["code"] == "docker_unavailable"
    assert refused["next"].endswith(f"up {MODEL} --yes --runtime process -- --enforce-eager")
    assert pod.run("validate", code=1)["next"].endswith("validate --runtime process")
    assert pod.run("validate", *PROCESS)["next"].endswith("plan --runtime process")

    started = pod.host.run(["sh", "-c", refused["next"]], "member", {"INSTINCT_HOME": "~/instinct"})
    assert started.json["state"] == "ready"
    assert " 0100007F:1F40 00000000:0000 0A " in pod.host.output("cat", "/proc/net/tcp")
    assert pod.run("prune")["unused"] == []
    with closing(pod.start("logs", NAME, "--follow", "--format", "text").stdout) as following:
        assert any("Application startup complete" in line for line in following)


def test_a_login_node_is_pointed_to_slurm(gpu_host):
    gpu_host.set_gpus(Gpus(count=0))
    gpu_host.add_program("sbatch", "#!/bin/sh\nexit 1\n")
    assert User(gpu_host).with_cached_model().run("plan", MODEL, code=1)["next"].endswith("--runtime slurm")


def test_the_plan_is_for_the_installed_version_and_build(pod):
    host = pod.host
    plan = pod.run("plan", MODEL, *PROCESS)
    assert (plan["image"], plan["vllm"]) == ("installed:vllm-0.33.0_rocm721", "/usr/bin/vllm")
    assert any("not after a reboot" in warning for warning in plan["warnings"])

    old = installed.environment(host, "0.11.2", name="old env")
    older = pod.run("plan", MODEL, *PROCESS, "--vllm", old)
    assert (older["image"], older["vllm"]) == ("installed:vllm-0.11.2", str(old))
    assert older["fit"]["remaining_for_kv_gb"] != plan["fit"]["remaining_for_kv_gb"]  # vLLM's default share has grown

    cuda = installed.environment(host, "0.33.0", installed.CUDA_TORCH, "cuda")
    error = pod.run("plan", MODEL, *PROCESS, "--vllm", cuda, code=1)["error"]
    assert (error["code"], "CUDA build of vLLM 0.33.0" in error["message"]) == ("wrong_image", True)
    assert pod.run("plan", MODEL, *PROCESS, "--vllm", "/no/vllm", code=1)["error"]["code"] == "vllm_not_found"

    file = host.folder / "home/plan.json"
    file.write_text(json.dumps(plan))
    installed.put_on_path(host, version="0.34.0+rocm721")
    assert "is 0.34.0+rocm721 now" in pod.run("up", "--plan", file, "--yes", code=1)["error"]["message"]


@pytest.mark.parametrize(
    "words",
    [
        ["plan", MODEL, *PROCESS, "--image", "a/b:c"],
        ["plan", MODEL, *PROCESS, "--sudo"],
        ["plan", MODEL, "--vllm", "/usr/bin/vllm"],
        ["plan", MODEL, *PROCESS, "--mount", "/tmp:/data"],
        ["export", "compose", MODEL, *PROCESS, "--out", "compose.yaml"],
    ],
)
def test_what_a_process_cannot_do_is_refused(pod, words):
    assert pod.run(*words, code=2)["error"]["code"] == "usage"


def test_gpus_are_numbered_within_an_inherited_list_and_other_secrets_stay_behind(pod):
    hip = {gpu["index"]: gpu["hip_index"] for gpu in pod.run("detect")["gpus"]}
    assert [hip[1], hip[2], hip[6]] != [1, 2, 6]
    listed = f"{hip[6]},{hip[1]},{hip[2]}"
    pod.env |= {"ROCR_VISIBLE_DEVICES": listed, "CUDA_VISIBLE_DEVICES": listed, "GPU_DEVICE_ORDINAL": listed}
    pod.env |= {"AWS_SECRET_ACCESS_KEY": "theirs", "VLLM_API_KEY": "unasked", "LD_LIBRARY_PATH": "/opt/rocm/lib"}
    assert up(pod, "--gpus", "3", code=1)["error"]["message"].count("outside this session's") == 1

    up(pod, "--gpus", "2,6", "--tp", "2")
    env = environment(pod.host, server(pod.host))
    assert (env["ROCR_VISIBLE_DEVICES"], env["HIP_VISIBLE_DEVICES"]) == (listed, "2,0")
    assert (env["HF_HUB_CACHE"], env["LD_LIBRARY_PATH"]) == (str(pod.host.hub_cache("member")), "/opt/rocm/lib")
    assert not {"CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "AWS_SECRET_ACCESS_KEY", "VLLM_API_KEY"} & env.keys()


def test_the_plans_command_serves_behind_its_key(pod):
    command = pod.run("plan", MODEL, *PROCESS, "--expose", "--port", "8123")["command"]
    assert "export it first" in pod.host.run(["sh", "-c", command], "member").stderr
    pod.host.popen(["sh", "-c", command], "member", {"VLLM_API_KEY": "pasted-key"})
    assert wait_until(lambda: answer_of(pod.host, 8123, "pasted-key"), "the pasted command") == MODEL
    assert pod.host.run(["curl", "-fs", f"{pod.host.address}:8123/version"]).code == 22


def test_it_restarts_after_a_crash_and_no_worker_outlives_it(pod):
    host = pod.host
    up(pod)
    settle(host)
    first, (worker,) = server(host), pids(host, "^sleep 999999")
    host.output("kill", "-9", first)
    wait_until(lambda: answer_of(host), "the restart")
    assert worker not in pids(host, "^sleep 999999")
    assert [pod.run("status", NAME)[key] for key in ("health", "restarts")] == ["ok", 1]

    # With the supervisor killed, the pid in its record may come to be anyone's.
    (supervisor,), (state,) = pids(host, "engine supervise"), store(pod).glob("*/state.json")
    host.output("kill", "-9", supervisor)
    bystander = host.popen(["sleep", "4242"], "member")
    (pid,) = wait_until(lambda: pids(host, "^sleep 4242"), "the bystander")
    state.write_text(state.read_text().replace(f", {supervisor}, ", f", {pid}, "))
    pod.run("stop", NAME)
    assert (bystander.poll(), pids(host, "^sleep 999999|vllm serve"), [*store(pod).glob("*/")]) == (None, [], [])


def test_it_is_changed_with_no_record_and_stopped_with_no_files(pod):
    first = up(pod, "--expose", "--", "--max-num-seqs", "7")
    shutil.rmtree(pod.host.home("member") / "instinct")
    changed = pod.run("update", NAME, "--max-model-len", "2048", "--yes")
    assert (differences(changed), changed["api_key"]) == ({"--max-model-len": (None, "2048")}, first["api_key"])
    assert pod.run("rollback", NAME, "--yes")["max_model_len"] == 8192
    settle(pod.host)
    shutil.rmtree(store(pod).parent)
    pod.run("stop", NAME)
    assert pids(pod.host, "^sleep 999999|vllm serve|engine supervise") == []


def test_the_log_is_bounded_and_keeps_its_end(pod):
    flood = rootfs.inside(pod.host.home("member"), "flood/vllm")
    rootfs.write_program(
        flood, f'#!/bin/sh\n[ "$1" = serve ] && yes {"x" * 9999} | head -n 3000\nexec /usr/bin/vllm "$@"\n'
    )
    up(pod, "--vllm", flood)
    assert 8 << 20 < sum(path.stat().st_size for path in store(pod).glob("*/log*")) < 17 << 20
    assert "Application startup complete" in json.dumps(pod.run("logs", NAME))


def test_claims_hold_between_users_and_between_processes_and_containers(gpu_host):
    """Nothing listens or holds memory yet, and one of the users cannot ask Docker."""
    host, hold = gpu_host, [held_at("loading", "/never")]
    installed.put_on_path(host)
    host.output(
        "chmod", "666", "/dev/kfd", *[f"/dev/dri/{node.name}" for node in host.path("/dev/dri").glob("render*")]
    )
    root, outsider = User(host).with_cached_model(), User(host, login="outsider").with_cached_model()
    waits = ("--timeout", "1", "--restart", "no")
    container = root.up(*waits, rules=hold, code=75)
    settle(host)
    process = up(outsider, *waits, rules=hold, code=75)
    settle(host)
    assert (container["gpus"], container["port"], process["gpus"], process["port"]) == ([0], 8000, [1], 8001)
    refused = root.up("--name", "other", "--gpus", "1", "--force", code=1)
    assert f"outsider's {process['name']}" in refused["error"]["message"]
    assert root.run("stop", process["name"], code=1)["error"]["code"] == "not_yours"
    assert root.run("update", NAME, *PROCESS, "--yes", code=2)["error"]["code"] == "usage"

    racing = [
        root.start_up("--name", "racer-a"),
        root.start("up", MODEL, *PROCESS, "--name", "racer-b", "--yes"),
        outsider.start("up", MODEL, *PROCESS, "--name", "racer-c", "--yes"),
    ]
    placed = [ended(one) for one in racing]
    assert sorted(one["gpus"] for one in placed) == [[2], [3], [4]]
    assert sorted(one["port"] for one in placed) == [8002, 8003, 8004]


def test_a_hung_engine_is_restarted_and_nothing_else_is_touched(pod):
    host = pod.host
    up(pod)
    bystander, (engine,) = host.popen(["sleep", "4242"], "member"), pids(host, "^sleep 999999")
    assert answer_of(host) == MODEL
    (settings,) = store(pod).glob("*/settings.json")
    process = json.loads(settings.read_text())["Process"]
    assert host.run(process["Health"], "member", process["Env"]).code == 0

    # As if it had been silent for an hour.
    host.output("kill", "-STOP", engine)
    health = Path(process["Env"]["INSTINCT_HEALTH_FILE"])
    ((start, state),) = json.loads(health.read_text()).items()
    health.write_text(json.dumps({start: state | {"silent": {"at": time.time() - 3600, "ticks": 0}}}))
    wait_until(lambda: engine not in pids(host, "^sleep 999999"), "the end of the hung engine", 120)
    wait_until(lambda: answer_of(host), "the restart")
    assert "the engine is hung" in json.dumps(pod.run("logs", NAME)) and bystander.poll() is None


def test_where_systemd_lingers_a_unit_runs_it_and_is_enabled_once_it_has_answered(pod):
    """systemctl is a stand-in, which runs the unit's command."""
    host, calls = pod.host, pod.host.home("member") / "systemctl.log"
    script = f"""#!/bin/sh
        for unit; do :; done
        [ "$2" = show-environment ] || echo "$3" >>{calls}
        [ "$3" = start ] || exit 0
        env -i LOGNAME=member setsid sh -c "$(sed -n s/^ExecStart=//p ~/.config/systemd/user/$unit)" >/dev/null 2>&1 &
    """
    host.add_program("systemctl", script)
    linger = rootfs.inside(host.path("/"), "var/lib/systemd/linger/member")
    linger.touch()
    try:
        assert "reboot" not in " ".join(pod.run("plan", MODEL, *PROCESS)["warnings"])
        up(pod)
    finally:
        linger.unlink()
    (unit,) = host.home("member").glob(".config/systemd/user/*.service")
    assert [*dict.fromkeys(calls.read_text().split())] == ["start", "enable"]
    calls.unlink()
    pod.run("stop", NAME)
    assert not unit.exists() and calls.read_text().split()[:2] == ["disable", "stop"]


def test_two_slices_share_a_gpu_and_one_stops_without_the_other(pod):
    first, second = (up(pod, "--memory", "20", "--name", name) for name in ("one", "two"))
    assert (first["gpus"], second["gpus"], second["port"]) == ([0], [0], 8001)
    pod.run("stop", "two")
    assert (answer_of(pod.host), answer_of(pod.host, 8001)) == (MODEL, None)
    pod.run("stop", "one")


def test_a_group_of_processes_is_changed_together(make_cluster):
    pair = make_cluster(2, engine=None, gpus=Gpus(count=1))
    for host in pair:
        installed.put_on_path(host)
        User(host).with_cached_model()

    def serve(*args, code=0):
        return ended(cli.start_script("serve", *args), code)

    rule = {"if": "--nonsense", "rank": 1, "print": "vllm: error: unrecognized arguments: --nonsense", "exit": 2}
    assert serve("up", MODEL, *PROCESS, *pair.flags(), *scripted.scenario(rule), "--yes")["state"] == "ready"
    assert serve("update", NAME, "--yes", "--", "--nonsense", code=1)["rolled_back"] is True
    assert serve("update", NAME, "--yes", "--max-model-len", "2048")["max_model_len"] == 2048
    serve("stop", NAME)
    assert [pids(host, "vllm serve") for host in pair] == [[], []]


def test_real_vllm_answers_as_a_process(vllm_host):
    vllm_host.hide("docker")
    vllm_host.set_env(**{name: value for name, value in cpu_vllm.ENV.items() if name != "PATH"})
    user, name = User(vllm_host, "openssh"), "vllm-smollm2-135m-instruct"
    flags = [cpu_vllm.MODEL, *PROCESS, "--vllm", installed.real_vllm(vllm_host), "--expose"]
    plan = user.run("plan", *flags)
    assert plan["image"] == f"installed:vllm-{cpu_vllm.VERSION}_cpu" and "CPU build" in " ".join(plan["warnings"])
    status = user.run("up", *flags, "--yes", "--", "--enforce-eager")
    assert (status["state"], status["answer"]["verdict"]) == ("ready", "right")
    assert json.loads(pasted(status["curl"].replace("512", "4")))["usage"]["completion_tokens"] > 0
    assert user.run("status", name)["health"] == "ok"
    # vLLM has renamed its engine, which must still be found by its environment.
    engines = pids(vllm_host, "^VLLM::")
    assert engines and all("INSTINCT_SERVER" in environment(vllm_host, pid) for pid in engines)
    user.run("stop", name)
    assert pids(vllm_host, "^VLLM::|/opt/vllm") == []
