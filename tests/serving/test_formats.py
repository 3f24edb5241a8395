"""What an earlier release stored still opens, whole. Add a file for each new format; never edit one."""

import functools
import json
import operator
import os
import shutil
from pathlib import Path

import pytest

from instinct_serve.formats import records
from instinct_serve.formats.fixes import remember_fixes, remembered_fixes
from instinct_serve.formats.status import Status
from instinct_serve.hosts.facts import Container, Host
from instinct_serve.planning.container import container_of
from instinct_serve.planning.fixes import subject_of
from instinct_serve.planning.reservations import Reservation, reservations

FORMATS = Path(__file__).with_name("formats")
LABELS = {
    "format": "1",
    "owner": "ada",
    "plan": "b9f0c6c725bddf31",
    "model": "acme/Tiny-Chat",
    "gpus": "0,1",
    "tp": "2",
    "port": "8123",
    "expose": "0.0.0.0",
}


def stored(name, place):
    path = Path(os.environ["INSTINCT_HOME"]) / place
    path.parent.mkdir(parents=True)
    return Path(shutil.copy(FORMATS / name, path))


@pytest.fixture
def launch():
    stored("launch-1.json", "launches/vllm-tiny-chat/1a2ada1ab8b-65af30/launch.json")
    (found,) = records.named("vllm-tiny-chat")
    return found


def test_a_launch_record_of_format_1_loses_nothing(launch):
    records.save(launch, launch)
    written = json.loads((records.folder_of(launch) / "launch.json").read_text())
    original = json.loads((FORMATS / "launch-1.json").read_text())
    assert only_keys_of(original, written | {"machine": "laptop"}) == original


def only_keys_of(original, written):
    """A later release may add keys."""
    if isinstance(original, dict):
        return {key: only_keys_of(original[key], written[key]) for key in original}
    return (
        [only_keys_of(*pair) for pair in zip(original, written, strict=True)] if isinstance(original, list) else written
    )


def test_labels_of_format_1_are_read_and_the_same_plan_keeps_its_digest(launch):
    labels = {f"instinct-serve.{key}": value for key, value in LABELS.items()}
    assert container_of(launch.plan, 0).labels == labels
    host = Host("box", "ada", "/home/ada", containers=(Container("c0ffee", "vllm-tiny-chat", True, labels),))
    place = {
        "gpus": (0, 1),
        "port": 8123,
        "master_port": None,
        "tp": 2,
        "expose": "0.0.0.0",
        "rank": 0,
        "node_count": 1,
    }
    expected = Reservation(
        "vllm-tiny-chat", "ada", (LABELS["plan"],), LABELS["model"], **place, live=True, container_id="c0ffee"
    )
    assert reservations(host) == (expected,)


def test_fixes_of_format_1_are_found(launch):
    stored("fixes-1.json", "fixes/b56dc1523e1b1eb9.json")
    assert (
        remembered_fixes()[subject_of("acme/Tiny-Chat", launch.plan.spec.image, launch.plan.placement.hardware)]
        == launch.fixes
        != ()
    )


@pytest.mark.parametrize(("tag", "kept"), [("v0.33.0", True), ("nightly", False)])
def test_a_fix_for_a_moving_tag_is_forgotten_in_time(launch, tag, kept):
    subject = "acme/Tiny-Chat", f"vllm/vllm-openai-rocm:{tag}", "MI300X 192 GiB"
    remember_fixes(subject, launch.fixes)
    assert remembered_fixes() == {subject: launch.fixes}
    (path,) = Path(os.environ["INSTINCT_HOME"]).glob("fixes/*.json")
    os.utime(path, (0, 0))
    assert bool(remembered_fixes()) == kept


@pytest.mark.parametrize("damage", ["", "{", "[]", "null", '{"format": 1}', '{"format": 99}'])
def test_a_damaged_record_is_passed_over_and_left_in_place(launch, damage):
    path = records.folder_of(launch) / "launch.json"
    path.write_text(damage)
    assert (records.named(), path.read_text()) == ([], damage)
    assert str(path) in records.damage()[0]


def places_in(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places_in(item, (*path, key))


@pytest.mark.parametrize("junk", [None, "x", 7, [], {}, [1]])
def test_a_record_with_any_value_spoilt_is_usable_or_named(launch, junk):
    path, text = records.folder_of(launch) / "launch.json", (FORMATS / "launch-1.json").read_text()
    for *parents, key in places_in(json.loads(text)):
        record = json.loads(text)
        functools.reduce(operator.getitem, parents, record)[key] = junk
        path.write_text(json.dumps(record))
        # With no host it is the record of a local launch on another machine.
        assert len(records.named()) + len(records.damage()) == 1 or key in ("host", "target")
        for found in records.named():
            assert Status(found).to_dict()["name"] == "vllm-tiny-chat"
