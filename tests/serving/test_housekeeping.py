"""`pull`, `prune`, and checkpoints that are not whole."""

import pytest

from recipes.support import run_plan
from rig import scripted
from serving.support import MODEL, NAME, User, leftovers
from serving.test_faults import SLOW, cold  # noqa: F401

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n"


def names(entries):
    return sorted(entry["name"] for entry in entries)


def test_pull_fetches_with_every_gpu_busy_and_holds_none(cold, hub):  # noqa: F811
    cold.host.set_busy(range(8))
    hub.rate = SLOW
    going = cold.run("pull", MODEL, "--image", cold.image, "--timeout", "1", code=75)
    cold.host.set_busy([])
    assert cold.run("plan", MODEL, "--image", scripted.IMAGE, "--tp", "8")["gpus"] == list(range(8))
    hub.rate = None
    assert cold.run("pull", MODEL, "--image", cold.image)["state"] == "pulled"
    assert (leftovers(cold.host), "model.safetensors" in hub.downloaded, "pull" in going["next"]) == ([], True, True)
    assert cold.up("--offline", image=cold.image)["state"] == "ready"


def test_two_users_pulls_of_one_model_are_two_jobs(cold, hub):  # noqa: F811
    hub.rate, jobs = SLOW, set()
    for user in (cold, User(cold.host, login="member", env=cold.env)):
        user.run("pull", MODEL, "--image", scripted.IMAGE, "--timeout", "1", code=75)
        jobs |= {path.name for path in user.host.home(user.login).glob(".cache/instinct-serve/jobs/*")}
    assert len(jobs) == 2


def test_a_pull_that_fails_says_why(cold):  # noqa: F811
    failed = cold.run("pull", MODEL, "--image", cold.image.replace("v0.33.0", "v0.99.0"), code=1)
    assert (failed["error"]["code"], leftovers(cold.host)) == ("wrong_image", [])


def test_prune_removes_only_what_was_fetched_for_this_user_and_nothing_uses(cold):  # noqa: F811
    host = cold.host
    before = scripted.cache_checkpoint(host.hub_cache(), "acme/Before")
    cold.up(model="acme/Before")
    cold.up(image=cold.image)
    cold.run("stop", "vllm-before")
    asked = cold.run("prune", code=1)
    assert (asked["error"]["code"], [entry["kind"] for entry in asked["unused"]]) == (
        "confirmation_required",
        ["compile cache"],
    )
    assert {MODEL, cold.image} < set(names(asked["in_use"]))
    assert User(host, login="member").run("prune", "--yes")["removed"] == []

    cold.run("stop", NAME)
    host.docker("create", "--name=theirs", scripted.IMAGE, "serve", MODEL)
    assert MODEL not in names(cold.run("prune", "--yes")["removed"])
    host.docker("rm", "theirs")
    (entry,) = cold.run("prune", "--yes")["removed"]
    assert (entry["name"], entry["size_gb"] >= 0, bool(entry["last_used"])) == (MODEL, True, True)
    assert [path.name for path in host.hub_cache().glob("models--*")] == [before.parents[1].name]
    assert (host.docker("images", "--format", "{{.Repository}}"), host.docker("volume", "ls", "-q")) == (
        "rig/scripted",
        "",
    )


def test_a_model_that_someone_has_added_to_is_no_longer_ours(cold):  # noqa: F811
    cold.run("pull", MODEL, "--image", scripted.IMAGE)
    assert names(cold.run("prune", code=1)["unused"]) == [MODEL]
    scripted.cache_checkpoint(cold.host.hub_cache(), MODEL, sha="6" * 40)
    assert cold.run("prune", "--yes")["removed"] == []


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_folder_with_lfs_pointers_is_refused(tmp_path, name):
    folder = scripted.write_checkpoint(tmp_path / "model", scripted.checkpoint_files() | {name: POINTER})
    assert f"{name}, are Git LFS pointers" in run_plan(folder, "--gpu", "mi300x", "--offline")["error"]["message"]


@pytest.mark.parametrize("where", ["hub", "folder"])
def test_a_checkpoint_that_lacks_a_shard_is_refused(hub, tmp_path, where):
    files = {name: content for name, content in scripted.checkpoint_files().items() if name.endswith(".json")}
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = f'{{"weight_map": {{"a": "{shards[0]}", "b": "{shards[1]}"}}}}'.encode()
    files |= {shards[0]: 1 << 20, "model.safetensors.index.json": index}
    hub.add_model(MODEL, files)
    model = MODEL if where == "hub" else scripted.write_checkpoint(tmp_path / "model", files)
    assert "1 of its weight files are missing" in run_plan(model, "--gpu", "mi300x")["error"]["message"]
