"""What every runtime must do, asked only through the commands. A runtime joins by adding a Site to SITES."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import pytest

from rig import installed, scripted
from rig.host import wait_until
from rig.slurm import scripted_sandbox
from serving.support import MODEL, NAME, User, differences, job_processes, pasted

OOM_IN_CAPTURE = {
    "unless": "--enforce-eager",
    "at": "capturing",
    "print": "torch.OutOfMemoryError: HIP out of memory.",
    "exit": 1,
}
SECRET = "s3cret-of-the-seam"


@dataclass
class Site:
    runtime: str
    user: User
    flags: Sequence[str]  # for planning; the other commands get none
    rolls_back: bool = True

    def launch(self, verb, *args, rules=(), code=0):
        return self.user.run(verb, MODEL, *self.flags, *(scripted.scenario(*rules) if rules else ()), *args, code=code)

    def up(self, *args, **options):
        return self.launch("up", "--yes", *args, **options)

    def answer(self, status):
        return json.loads(pasted(status["curl"], self.user.host if self.user.via == "local" else None))

    def is_clear(self):
        servers = self.user.host.run(["pgrep", "-f", f"vllm serve {MODEL}|sleep 999999|engine supervise"]).stdout
        return not (servers or job_processes(self.user.host) or self.user.run("status")["endpoints"])


def _docker(request):
    user = User(request.getfixturevalue("gpu_host")).with_cached_model()
    return Site("docker", user, ["--runtime", "docker", "--image", scripted.IMAGE])


def _podman(request):
    user = User(request.getfixturevalue("make_host")(engine="podman")).with_cached_model()
    return Site("podman", user, ["--runtime", "podman", "--image", scripted.IMAGE])


def _process(request):
    host = request.getfixturevalue("gpu_host")
    host.hide("docker")
    installed.put_on_path(host)
    return Site("process", User(host, "openssh", "member").with_cached_model(), ["--runtime", "process"])


def _slurm(request):
    user = User(request.getfixturevalue("slurm").login, "openssh", "member").with_cached_model()
    return Site("slurm", user, ["--runtime", "slurm", "--image", scripted_sandbox()])


SITES = {"docker": _docker, "podman": _podman, "process": _process, "slurm": _slurm}
pytestmark = pytest.mark.rig


@pytest.fixture(params=SITES)
def site(request):
    return SITES[request.param](request)


def test_a_saved_plan_is_mended_served_read_verified_and_stopped(site):
    user, file = site.user, site.user.host.folder / "home/plan.json"
    user.env["MY_SECRET"] = SECRET
    notes = {"if": "MY_SECRET", "print": "it got its secret"}
    plan = site.launch("plan", "--env", "MY_SECRET", "--env", "VLLM_API_KEY", rules=[OOM_IN_CAPTURE, notes])
    assert plan["runtime"] == site.runtime
    file.write_text(json.dumps(plan))

    up = user.run("up", "--plan", file, "--yes")
    assert (up["state"], up["changes"][-1]["what"]) == ("ready", "--enforce-eager")
    assert "Paris" in site.answer(up)["choices"][0]["message"]["content"]
    lines = user.host.output("ps", "-eww", "-o", "args")
    assert SECRET not in lines and up["api_key"] not in lines

    (row,) = user.run("status")["endpoints"]
    assert (row["name"], row["state"], row["health"]) == (NAME, "ready", "ok")
    log = json.dumps(user.run("logs", NAME, "--tail", "200"))
    assert "it got its secret" in log and "Application startup complete" in log
    assert {one["check"]: one["verdict"] for one in user.run("verify", NAME, "--quick")["checks"]}["answer"] == "pass"

    assert user.run("stop", NAME)["state"] == "stopped"
    wait_until(site.is_clear, "all of it to end")


def test_a_failure_is_named_and_a_change_is_taken_or_rolled_back(site):
    user, refuses = site.user, {"print": "vllm: error: unrecognized arguments: --nonsense", "exit": 2}
    assert site.up(rules=[refuses], code=1)["cause"] == "bad_argument"

    rules = [refuses | {"if": "--nonsense"}]
    first = site.up(rules=rules)
    assert site.up(rules=rules)["reused"] is True
    if site.rolls_back:
        failed = user.run("update", NAME, "--yes", "--", "--nonsense", code=1)
        assert (failed["cause"], failed["rolled_back"]) == ("bad_argument", True)
        assert site.answer(first)["model"] == MODEL
        shorter = user.run("update", NAME, "--max-model-len", "2048", "--yes")
        assert (differences(shorter), shorter["port"]) == ({"--max-model-len": (None, "2048")}, first["port"])
        assert user.run("status", NAME)["max_model_len"] == 2048
    user.run("stop", NAME)
    wait_until(site.is_clear, "all of it to end")
