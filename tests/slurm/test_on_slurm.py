"""Launches under real Slurm and Apptainer, by an ordinary user on a login node with no GPU."""

import os
import shlex
import socket
import subprocess
from pathlib import Path

import pytest
import requests

from rig import scripted
from rig import slurm as rig
from rig.gpus import Gpus
from rig.host import wait_until
from rig.rootfs import write_program
from rig.scripted import scenario

MODEL, NAME = "acme/tiny", "vllm-tiny"
TOKEN = "hf_" + "s3cr3t" * 6
OUT_OF_MEMORY = {"at": "capturing", "print": "torch.OutOfMemoryError: HIP out of memory.", "exit": 1}


@pytest.fixture
def launch(slurm):
    slurm.add_model(MODEL)

    def launch(*flags, verb="up", code=0, **options):
        image = [] if "--image" in flags else ["--image", rig.scripted_sandbox()]
        words = [*verb.split(), MODEL, "--runtime", "slurm", *image, *["--yes"] * (verb == "up"), *flags]
        reply = slurm.serve(*words, **options)
        assert reply.code == code, reply.stdout + reply.stderr
        return reply.json

    return launch


def models(slurm, status, key=None, path="/v1/models"):
    """The HTTP status that anyone on the cluster gets."""
    header = ["-H", f"Authorization: Bearer {key}"] if key else []
    url = f"http://{status['node']}:{status['port']}{path}"
    return slurm.login.run(["curl", "-s", "-o", "/dev/null", "-w", "%{http_code}", *header, url], "outsider").stdout


def server_variables(slurm, node):
    host = slurm.node(node)
    pid = host.output("pgrep", "-of", "^/usr/bin/python3 /usr/local/bin/vllm serve")
    return dict(pair.split("=", 1) for pair in host.output("cat", f"/proc/{pid}/environ").split("\0") if pair)


def test_a_launch_queues_answers_with_a_key_that_leaks_nowhere_and_stops(slurm, launch):
    blocker, secrets = slurm.fill(), {"HF_TOKEN": TOKEN, "VLLM_API_KEY": "the-users-own-key"}
    wait_until(lambda: slurm.admin("squeue", "-h", "-j", blocker, "-o", "%T") == "RUNNING", "the full cluster")
    flags = ["--tp", "2", "--time", "90m", *scenario({"print": "$HOME `id`"})]
    plan = launch(*flags, verb="plan")
    assert (plan["runtime"], plan["product"], plan["gpu_hours"]) == ("slurm", "MI300X", 3)
    assert plan["expected_start"] and plan["command"].startswith("sbatch") and not slurm.jobs()

    queued = launch(*flags, "--timeout", "8", code=75, env=secrets)
    wait_until(lambda: "Resources" in slurm.serve("status", NAME).json["progress"], "Slurm's reason")
    assert slurm.serve("status", NAME).json["phase"] == "queued" and queued["node"] is None
    assert launch(*flags, "--timeout", "2", code=75)["job_id"] == slurm.jobs()[0] and len(slurm.jobs()) == 1

    slurm.admin("scancel", blocker)
    ready = slurm.serve("wait", NAME).json
    assert (ready["state"], ready["api_key"], [ready["job_id"]]) == ("ready", "the-users-own-key", slurm.jobs())
    assert 80 * 60 < ready["time_left_s"] <= 90 * 60
    assert [models(slurm, ready, key) for key in (None, "wrong", ready["api_key"])] == ["401", "401", "200"]
    assert models(slurm, ready, path="/metrics") == "401"
    assert "Paris" in slurm.run("bash", "-c", ready["curl"]).stdout
    given = server_variables(slurm, ready["node"])
    assert (given["ROCR_VISIBLE_DEVICES"], given["HIP_VISIBLE_DEVICES"], given["HF_HUB_OFFLINE"]) == ("0,1", "0,1", "1")
    assert "CUDA_VISIBLE_DEVICES" not in given and given["HF_TOKEN"] == TOKEN

    shown = [host.output("ps", "-eww", "-o", "args") for host in (slurm.login, *slurm.nodes)]
    shown += [path.read_text(errors="replace") for path in slurm.state.rglob("*") if path.is_file()]
    assert any("#SBATCH" in text for text in shown) and any("LOGNAME=member" in text for text in shown)
    holders = slurm.login.run(["grep", "-rlF", "-e", TOKEN, "-e", ready["api_key"], slurm.home]).stdout.split()
    assert not [text for text in shown if TOKEN in text or ready["api_key"] in text]
    assert {(Path(path).name, Path(path).stat().st_mode & 0o777) for path in holders} <= {
        ("secrets", 0o600),
        ("api_key", 0o600),
    }

    assert "$HOME `id`" in slurm.serve("logs", NAME).stdout
    status = slurm.serve("status", NAME).json
    assert status["health"] == "ok" and status["metrics"]["running"] == 0
    assert slurm.serve("stop", NAME).json["state"] == "stopped"
    assert not slurm.jobs() and not list(slurm.home.glob(".cache/instinct-serve/slurm/*/instinct-*"))


def test_from_a_laptop_a_sif_file_runs_under_singularity_and_the_tunnel_works(slurm, launch, tmp_path):
    sif = slurm.sif()
    for host in (slurm.login, *slurm.nodes):
        host.path("/usr/bin/apptainer").rename(host.path("/usr/bin/singularity"))
    launch("--image", sif, "--out", tmp_path / "plan.json", verb="plan", via="openssh")
    ready = slurm.serve("up", "--plan", tmp_path / "plan.json", "--yes", via="openssh").json
    assert ready["state"] == "ready" and ready["base_url"] == f"http://127.0.0.1:{ready['port']}/v1", ready

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = shlex.split(ready["tunnel"].replace(f"-L {ready['port']}:", f"-L {port}:"))
    with subprocess.Popen(words) as tunnel:
        try:
            wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, "the tunnel")
            key = {"Authorization": f"Bearer {ready['api_key']}"}
            assert requests.get(f"http://127.0.0.1:{port}/v1/models", headers=key, timeout=30).ok
        finally:
            tunnel.kill()

    # On the login node itself there is no record of it.
    found = slurm.serve("status", NAME).json
    assert [found[key] for key in ("state", "job_id", "api_key")] == ["ready", ready["job_id"], ready["api_key"]]
    assert found["base_url"] == f"http://{slurm.node(ready['node']).address}:{ready['port']}/v1"
    assert [row["name"] for row in slurm.serve("status").json["endpoints"]] == [NAME]
    assert slurm.serve("stop", NAME).code == 0 and not slurm.jobs()


def test_the_image_and_the_weights_come_before_the_job_is_submitted(slurm, launch, registry, hub):
    hub.add_model("acme/remote", scripted.checkpoint_files())
    slurm.login.reach(registry.url)
    blocker, images = slurm.fill(), slurm.home / "project images"
    flags = ["acme/remote", "--runtime", "slurm", "--image", registry.add_image(), "--image-dir", images]
    assert slurm.serve("up", *flags, "--yes", "--timeout", "1").code == 75
    wait_until(lambda: not list(slurm.home.glob(".cache/*/slurm/tries/*/preparing")), "the fetch", 120)
    assert slurm.jobs(), slurm.serve("status", "vllm-remote").stdout
    assert len(list(images.glob("*.sif"))) == 1 and not list(images.glob(".*"))
    assert list(slurm.login.hub_cache(rig.USER).glob("models--acme--remote/snapshots/*/model.safetensors"))
    assert not (slurm.home / ".apptainer/cache").exists()
    slurm.admin("scancel", blocker)
    assert slurm.serve("wait", "vllm-remote").json["state"] == "ready"


def test_a_retry_a_crash_a_change_and_a_rollback_all_stay_in_the_job(slurm, launch):
    rules = scenario(
        {"unless": "--enforce-eager", **OUT_OF_MEMORY}, {"if": "--max-num-seqs=7", "print": "no", "exit": 1}
    )
    first = int(slurm.admin("sbatch", "--parsable", "-H", "--wrap", "true"))
    ready = launch(*rules, env={"VLLM_API_KEY": "kept-key"})
    assert "--enforce-eager" in [change["what"] for change in ready["changes"]]
    every_job = slurm.admin("squeue", "-h", "-t", "all", "-o", "%i").split()
    assert [job for job in every_job if int(job) > first] == [ready["job_id"]]
    place = [ready[key] for key in ("job_id", "port", "api_key")]

    node = slurm.node(ready["node"])
    node.output("kill", "-9", node.output("pgrep", "-of", "^/usr/bin/python3 /usr/local/bin/vllm serve"))
    wait_until(lambda: (now := slurm.serve("status", NAME).json)["restarts"] and now["health"] == "ok", "the restart")

    changed = slurm.serve("update", NAME, "--max-model-len", "2048", "--yes").json
    assert [changed[key] for key in ("state", "max_model_len", "job_id", "port", "api_key")] == ["ready", 2048, *place]
    assert [one["what"] for one in changed["differences"]] == ["--max-model-len"]
    failed = slurm.serve("update", NAME, "--yes", "--", "--max-num-seqs", "7").json
    assert (failed["state"], failed["rolled_back"]) == ("failed", True) and models(slurm, ready, "kept-key") == "200"
    back = slurm.serve("rollback", NAME, "--yes").json
    assert [back[key] for key in ("state", "max_model_len", "job_id", "port", "api_key")] == ["ready", 8192, *place]

    refused = slurm.serve("update", NAME, "--tp", "2", "--yes").json
    assert "stop" in refused["error"]["fix"] and models(slurm, ready, "kept-key") == "200"
    assert slurm.serve("stop", NAME).code == 0 and not slurm.jobs()


def test_two_nodes_are_one_job_and_a_workers_failure_is_the_cause(slurm, launch):
    ready = launch("--tp", "8", "--offline")
    assert slurm.admin("squeue", "-h", "-j", ready["job_id"], "-o", "%D %b") == "2 gres:gpu:4"
    head, worker = (host.output("pgrep", "-aof", "vllm serve") for host in slurm.nodes)
    for rank, line in enumerate((head, worker)):
        assert f"--nnodes 2 --node-rank {rank} --master-addr {slurm.nodes[0].address} " in line
    assert "--headless" in worker and "--headless" not in head
    given = server_variables(slurm, "node2")
    assert (given["VLLM_HOST_IP"], given["GLOO_SOCKET_IFNAME"]) == (slurm.nodes[1].address, "eth0")
    slurm.serve("stop", NAME)

    rules = scenario({"rank": 0, "hang": True}, {"rank": 1, "print": "OSError: No space left on device", "exit": 1})
    assert launch("--nodes", "2", *rules, code=1)["cause"] == "disk_full"
    assert not slurm.jobs()


@pytest.mark.parametrize("cause", ["job_cancelled", "time_limit", "preempted", "node_failure"])
def test_each_ending_is_explained(slurm, launch, cause):
    ready = launch()
    if cause == "job_cancelled":
        slurm.admin("scancel", ready["job_id"])
    elif cause == "time_limit":
        slurm.admin("scontrol", "update", f"job={ready['job_id']}", "EndTime=now+1")
    elif cause == "preempted":
        slurm.fill("urgent")
    else:
        slurm.admin("scontrol", "update", f"node={ready['node']}", "state=down", "reason=test")
        slurm.login.run(["scontrol", "update", f"node={ready['node']}", "state=resume"])  # unless it is back already
    wait_until(lambda: slurm.admin("squeue", "-h", "-u", rig.USER) == "", "the job's end", 120)
    status = slurm.serve("status", NAME).json
    assert (status["state"], status["cause"]) == ("failed", cause)
    assert ready["job_id"] in status["error"]["message"] and slurm.serve("diagnose", NAME).json["cause"] == cause
    if cause == "job_cancelled":
        assert launch()["name"] == NAME


def test_a_long_wait_hardly_asks_slurm_and_a_job_that_is_cancelled_in_it_stays_so(slurm, launch):
    launch("--sbatch=--hold", "--timeout", "1", code=75)
    os.utime(wait_until(lambda: next(slurm.home.glob(".cache/*/slurm/allocations/*/job_id"), None), "the job"), (0, 0))
    changed = slurm.serve("update", NAME, "--max-model-len", "2048").json
    assert any("place in the queue" in warning for warning in changed["warnings"])

    calls, spy = slurm.home / "calls", slurm.login.path("/usr/local/bin/squeue")
    write_program(spy, f'#!/bin/sh\necho >>{calls}\nexec /usr/bin/squeue "$@"\n')
    waited = slurm.serve("wait", NAME, "--timeout", "10").json
    spy.unlink()
    # As the command begins and as it ends, and not in between.
    assert "JobHeldUser" in waited["progress"] and 0 < len(calls.read_text()) <= 3

    slurm.admin("scancel", *slurm.jobs())
    wait_until(lambda: slurm.serve("status", NAME).json["state"] == "failed", "a fresh look")
    assert slurm.serve("wait", NAME).json["cause"] == "job_cancelled" and not slurm.jobs()


def test_what_slurm_would_refuse_is_refused_before_the_yes(slurm, launch):
    for flags, code, words in [
        (["--partition", "nope"], "job_rejected", "gpu (MI300X)"),
        (["--partition", "urgent"], "job_rejected", "partition"),
        (["--time", "9h"], "job_rejected", "allows 08:00:00"),
        (["--sbatch=--mem=9T"], "job_rejected", "--mem"),
        (["--module", "nope"], "module_failed", "module"),
        (["--image", "/no/such.sif"], "file_not_found", "/no/such.sif"),
    ]:
        error = launch(*flags, code=1)["error"]
        assert error["code"] == code and words in error["message"] + error["fix"], flags
    assert not slurm.jobs()


def test_the_job_checks_the_hardware_and_the_next_plan_learns_from_it(slurm, launch):
    for node in slurm.nodes:
        node.set_gpus(Gpus("MI210", 4))
    failed = launch(code=1)
    assert failed["cause"] == "unsupported_hardware" and "MI210" in failed["error"]["message"] and not slurm.jobs()
    assert launch(verb="plan")["product"] == "MI210"


def test_a_taken_port_is_passed_over_and_modules_are_loaded(slurm, launch):
    port = launch(verb="plan")["port"]
    for host in (slurm.login, *slurm.nodes):
        host.path("/etc/profile.d/modules.sh").write_text(
            'module() { [ $2 = rocm/7 ] && export APPTAINERENV_LOADED="$*"; }'
        )
    holders = [node.machine.within("net", lambda: socket.create_server(("0.0.0.0", port))) for node in slurm.nodes]
    try:
        ready = launch("--module", "rocm/7")
        assert ready["port"] == port + 1 and models(slurm, ready, ready["api_key"]) == "200"
        assert server_variables(slurm, ready["node"])["LOADED"] == "load rocm/7"
    finally:
        for holder in holders:
            holder.close()


def test_the_exported_script_and_the_plans_command_serve_with_a_key(slurm, launch):
    exported = launch("--name", "exported", "--out", "job.sh", verb="export slurm")
    pasted = launch("--name", "pasted", "--tp", "2", verb="plan")
    for plan, command in ((exported, exported["next"]), (pasted, pasted["command"])):
        job = slurm.run("bash", "-c", command).stdout.split()[-1]
        output = slurm.home / f"{plan['name']}-{job}.out"
        wait_until(lambda: output.exists() and "startup complete" in output.read_text(), "the server")  # noqa: B023
        place = {"node": slurm.admin("squeue", "-h", "-j", job, "-o", "%N"), "port": plan["port"]}
        key = (slurm.home / ".cache/instinct-serve/slurm/keys" / plan["name"]).read_text()
        assert [models(slurm, place, one) for one in (None, key)] == ["401", "200"] and key not in output.read_text()
    # Slurm gave the second job the node's GPUs 1 and 2, which HIP numbers from 0.
    assert "ROCR_VISIBLE_DEVICES=1,2\0" in "".join(
        host.run(["sh", "-c", "cat /proc/[0-9]*/environ"]).stdout for host in slurm.nodes
    )


def test_a_stack_file_states_the_sites_settings_once(slurm):
    file, text = (
        slurm.home / "stack.yaml",
        f"name: lab\nruntime: slurm\npartition: gpu\ntime: 2h\nimage: {rig.scripted_sandbox()}\n",
    )
    text += f"sbatch: [--comment=lab]\nmodel: {slurm.add_model(MODEL)}\nservices:\n  one: {{}}\n  two: {{tp: 2}}\n"
    file.write_text(text)
    applied = slurm.serve("apply", file, "--yes").json
    assert [one["state"] for one in applied["services"]] == ["ready", "ready"], applied
    assert slurm.admin("squeue", "-h", "-S", "j", "-o", "%j %k %l").splitlines() == [
        "lab-one lab 2:00:00",
        "lab-two lab 2:00:00",
    ]
    file.write_text(text.replace("tp: 2", "tp: 2, max_model_len: 2048"))
    again = slurm.serve("apply", file, "--yes").json
    assert [(one["action"], one["state"]) for one in again["services"]] == [("keep", "ready"), ("update", "ready")], (
        again
    )
    assert sorted(one["job_id"] for one in applied["services"]) == sorted(slurm.jobs())
    assert slurm.serve("down", file).code == 0 and not slurm.jobs()


@pytest.mark.vllm
def test_a_login_node_with_no_hf_pulls_the_weights_through_the_image(slurm, hub):
    hub.add_model("acme/remote", scripted.checkpoint_files())
    slurm.login.reach(hub.url)
    pulled = slurm.serve("pull", "acme/remote", "--runtime", "slurm", "--image", rig.vllm_sandbox(), via="openssh")
    assert pulled.json.get("state") == "pulled" and not slurm.jobs(), pulled.stdout
    assert list(slurm.login.hub_cache(rig.USER).glob("models--acme--remote/snapshots/*/model.safetensors"))


@pytest.mark.vllm
def test_real_vllm_answers(slurm):
    model = slurm.add_real_model()
    flags = ["--runtime", "slurm", "--image", rig.vllm_sandbox(), "--max-model-len", "1024", "--offline", "--yes"]
    ready = slurm.serve("up", model, *flags, "--", "--enforce-eager", via="openssh", timeout=900).json
    assert ready["state"] == "ready" and "Paris" in ready["answer"]["text"], ready
    assert [models(slurm, ready, key) for key in (None, ready["api_key"])] == ["401", "200"]
    assert slurm.serve("stop", ready["name"], via="openssh").code == 0 and not slurm.jobs()
