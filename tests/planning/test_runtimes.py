"""The choice of runtime in plans, and the notices that users leave each other."""

import json

import pytest

from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.hosts.facts import Host, installed_image
from instinct_serve.hosts.readout import Part
from instinct_serve.planning.reservations import own_reservations, reservations
from instinct_serve.runtimes.notices import with_notices
from instinct_serve.versions import image_version
from rig import cli

HOST = Host("box", "me", "/home/me")


def planned(*flags):
    return cli.run_script("serve", "plan", "Qwen/Qwen3-8B", "--gpu", "mi300x", "--offline", *flags).json


def saved(tmp_path, plan):
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    return read_plan(tmp_path / "plan.json")


def notice(whose, owner, runtime="process"):
    labels = {"instinct-serve.owner": owner, "instinct-serve.gpus": "2,3"}
    return f"notice instinct-0a server {whose} {json.dumps([runtime, 'f' * 64, 'chat', labels])}"


@pytest.mark.parametrize(
    ("flags", "start", "runtime", "bound"),
    [
        ([], "docker run ", "docker", None),
        (["--sudo"], "printf '%s\\n' ${HF_TOKEN+", "docker", None),
        (["--runtime", "podman"], "podman run ", "podman", "podman"),
        (["--runtime", "process"], "env -u CUDA_VISIBLE_DEVICES ", "process", "process"),
    ],
)
def test_a_plan_has_its_runtimes_command_and_keeps_the_choice_when_saved(tmp_path, flags, start, runtime, bound):
    plan = planned(*flags)
    assert (plan["runtime"], plan["command"].startswith(start)) == (runtime, True)
    again = saved(tmp_path, plan)
    assert (again.access.runtime, again.access.sudo) == (bound, "--sudo" in flags)
    assert again.to_dict()["command"] == plan["command"]


def test_an_edited_runtime_binds_and_the_engine_changes_no_digest(tmp_path):
    plan = planned()
    edited = saved(tmp_path, plan | {"runtime": "podman"})
    assert (edited.access.runtime, edited.digest) == ("podman", saved(tmp_path, plan).digest)


@pytest.mark.parametrize(
    ("version", "planned_for"),
    [
        ("0.17.1+rocm700", (0, 17, 1)),
        ("0.18.0rc2.dev7+g1a2b", (0, 18, 0)),
        ("1.0.0", (1, 0, 0)),
        ("0.1.dev9+gab", None),
    ],
)
def test_an_installed_version_is_planned_for_as_an_images_is(version, planned_for):
    assert image_version(installed_image(version)) == planned_for


def test_only_a_users_own_file_makes_a_notice_theirs():
    (mine,) = own_reservations(with_notices(HOST, Part(notice("mine", "me", "sudo docker"))))
    assert (mine.name, mine.gpus, mine.runtime, mine.sudo) == ("chat", (2, 3), "docker", True)
    (other,) = reservations(with_notices(HOST, Part(notice("theirs", "me"))))
    assert (other.owner, other.gpus) == ("another user", (2, 3))


@pytest.mark.parametrize(
    "text", ["", "{", "7", "[1, 2, 3, 4]", '["process", "a", "b", {"x": 1}]', '["rm", "a", "b", {}]']
)
def test_a_damaged_notice_hides_no_other(text):
    rows = f"notice instinct-0b server theirs {text}\n{notice('theirs', 'alice')}"
    assert [held.owner for held in reservations(with_notices(HOST, Part(rows)))] == ["alice"]
