"""What the released commit left behind works with today's code: an endpoint, a saved plan, recipes and fixes."""

import io
import json
import subprocess
import sys
import tarfile

import pytest

from recipes.support import recipe, write_checkout
from rig import cli, scripted
from serving.support import MODEL, NAME, User, await_hold, ended, held_at, inspected, leftovers, release, up_words
from serving.test_recovery import CAPTURE

RELEASED = "3dbe64d"


@pytest.fixture(scope="session")
def released_scripts(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASED, "scripts", "data"], cwd=cli.CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASED} in the git history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "scripts"


@pytest.fixture
def released(released_scripts, gpu_host):
    """Runs the released serve.py over SSH."""

    def run(command, *args, code=0):
        flags = [] if command == "sync-recipes" else gpu_host.flags()
        argv = [sys.executable, released_scripts / "serve.py", command, *flags, *map(str, args)]
        return ended(subprocess.Popen(argv, **cli.PIPES), code)

    return run


def test_its_recipes_saved_plan_and_endpoint_are_driven_by_todays_code(released, remote, tmp_path):
    source = write_checkout(tmp_path / "recipes", {MODEL: recipe(["--max-num-seqs", "77"])})
    synced = released("sync-recipes", "--source", source, "--image", scripted.IMAGE)
    flags = ["--tp", "2", "--expose", "--port", "8123"]
    old = released(*up_words(*flags))
    saved = released("plan", MODEL, "--name", "second", "--max-model-len", "4096", "--out", tmp_path / "plan.json")
    container = inspected(remote.host)["Id"]

    today = cli.run_script("sync_recipes").json
    assert (today["refreshed"], today["fetched_at"], today["model_count"]) == (False, synced["fetched_at"], 1)
    again = remote.up(*flags)
    assert (again["reused"], inspected(remote.host)["Id"]) == (True, container)
    for result in (again, remote.run("status", NAME), remote.run("wait", NAME)):
        assert old.items() <= result.items()
    assert remote.run("logs", NAME)["lines"]

    second = remote.run("up", "--plan", saved["file"], "--yes")
    assert [second[key] for key in ("name", "port", "gpus")] == [saved[key] for key in ("name", "port", "gpus")]
    assert inspected(remote.host, "second")["Config"]["Cmd"][2:][: len(saved["vllm_args"])] == saved["vllm_args"]
    assert "77" in saved["vllm_args"]
    for name in (NAME, "second"):
        remote.run("stop", name)
    assert leftovers(remote.host) == []


def test_a_launch_that_it_began_is_retried_by_todays_code(released, remote):
    released(*up_words("--timeout", "0", rules=[held_at("loading") | {"unless": "--enforce-eager"}, CAPTURE]), code=75)
    await_hold(remote.host)
    release(remote.host)
    assert remote.run("wait", NAME)["changes"][-1]["what"] == "--enforce-eager"
    assert leftovers(remote.host) == [NAME]


def test_a_fix_that_it_remembered_is_applied(released, remote):
    released(*up_words(rules=[CAPTURE]))
    assert remote.up(rules=[CAPTURE])["reused"] is True
    remote.run("stop", NAME)
    assert "--enforce-eager" in remote.run("plan", MODEL, "--image", scripted.IMAGE)["vllm_args"]


def test_a_plan_keeps_its_keys_and_its_digest(released, gpu_host):
    user = User(gpu_host, "openssh").with_cached_model()
    words = ["plan", MODEL, "--image", scripted.IMAGE, "--tp", "2", "--env", "A=b", "--", "--max-num-seqs", "8"]
    old, new = released(*words), user.run(*words)
    assert old.keys() <= new.keys()
    digest = next(word for word in old["command"].split() if word.startswith("instinct-serve.plan="))
    assert digest in new["command"].split(), json.dumps(new)
