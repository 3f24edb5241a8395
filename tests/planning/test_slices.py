"""A slice of a GPU: what it fits, and where it may go."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cli.in_process import serve
from instinct_serve.errors import Refusal
from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.hardware import named_hardware
from instinct_serve.hosts.facts import Container, Gpu, Host
from instinct_serve.hosts.target import Target
from instinct_serve.planning.facts import HostFacts
from instinct_serve.planning.placement import place, to_replace
from instinct_serve.planning.plan import Node, Placement, Plan, ServerSpec
from instinct_serve.planning.request import Request
from instinct_serve.planning.slices import forced_slice
from planning.ladder_support import Shelf, layout_of, plan, refusal, value

MI300X = named_hardware("mi300x")


def holder(owner, gpu, gb, name):
    labels = {"owner": owner, "plan": "0", "gpus": str(gpu), **({"memory-mib": str(gb * 1024)} if gb else {})}
    return Container(name, name, True, {f"instinct-serve.{key}": text for key, text in labels.items()})


def host_with(*holders, used=()):
    gpus = tuple(
        Gpu(n, MI300X, MI300X.vram_gb - dict(used).get(n, 0), n in dict(used), render_node=f"/dev/dri/renderD{128 + n}")
        for n in range(3)
    )
    containers = tuple(holder(*one, f"held-{n}") for n, one in enumerate(holders))
    return Host("box", "me", "/home/me", gpus=gpus, containers=containers)


def gpu_for(memory, host, **fields):
    wanted = Plan(ServerSpec("acme/m", "image", memory_gb=memory), Placement("vllm-m", MI300X, (Node((0,)),), **fields))
    return place(wanted, [HostFacts(Target("box"), host)]).nodes[0].gpus[0]


HOLDERS = st.tuples(st.sampled_from(["me", "ada"]), st.integers(0, 2), st.sampled_from([None, 20, 60, 90]))


@given(holders=st.lists(HOLDERS, max_size=5), memory=st.sampled_from([None, 10, 70, 150]))
def test_it_joins_only_its_owners_slices_and_never_overfills_a_gpu(holders, memory):
    def has_room(gpu):
        there = [(owner, gb) for owner, index, gb in holders if index == gpu]
        are_slices = memory and all(owner == "me" and gb for owner, gb in there)
        return not there or (are_slices and sum(gb for _, gb in there) + memory <= MI300X.vram_gb)

    if any(map(has_room, range(3))):
        assert has_room(gpu_for(memory, host_with(*holders)))
    else:
        with pytest.raises(Refusal, match="No GPU is free"):
            gpu_for(memory, host_with(*holders))


def test_it_takes_the_fullest_gpu_that_holds_it():
    host = host_with(("me", 1, 60), ("me", 2, 150))
    assert [gpu_for(memory, host) for memory in (40, 100, 140)] == [2, 1, 0]


def test_memory_that_no_slice_explains_is_someone_elses():
    assert gpu_for(20, host_with(("me", 1, 30), used={1: 29})) == 1
    assert gpu_for(20, host_with(("me", 1, 30), used={1: 80})) == 0


def test_a_colleagues_sliced_gpu_is_refused_even_when_named_and_forced():
    with pytest.raises(Refusal, match="someone else's"):
        gpu_for(20, host_with(("ada", 0, 20)), pinned=frozenset({"gpus"}), force=True)


def test_replace_with_a_slice_leaves_its_neighbours_alone():
    host = host_with(("me", 0, 20), ("me", 0, 20))
    assert to_replace([host], "held-0", None, [0], is_slice=True) == ("held-0",)


def test_a_forced_plan_is_for_what_is_free():
    host, forced = host_with(used={0: 150}), Request("acme/m", gpus=[0], force=True)
    assert forced_slice(forced, [host], ()) == int(MI300X.vram_gb - 150)
    assert forced_slice(replace(forced, gpus=[1]), [host], ()) is None


def test_the_fit_is_against_the_slice(hub, tmp_path):
    Shelf(hub, tmp_path).checkpoint(30)
    sliced = plan("--memory", "60GiB")
    share = float(value(sliced, "--gpu-memory-utilization"))
    assert (layout_of(sliced), sliced["memory_gb"]) == ((1, 1, 1), 60)
    assert 58 < share * sliced["vram_gb"] < 60
    assert 0 < sliced["fit"]["remaining_for_kv_gb"] < 30 and sliced["max_model_len"] < plan()["max_model_len"]
    shown = serve("plan", sliced["model_id"], "--gpu", "mi300x", "--memory", 60, "--format", "text").stdout
    assert "Memory of its slice (60.0 GiB)" in shown and "unused 1.0" in shown
    assert "Raise --memory" in refusal(plan("--memory", "32"), "does_not_fit")
    split = plan("--memory", "40", "--tp", "2")
    assert (layout_of(split), round(float(value(split, "--gpu-memory-utilization")) * split["vram_gb"])) == (
        (2, 1, 1),
        34,
    )
    assert "for each GPU" in refusal(plan("--memory", "300"), "does_not_fit")
    refusal(plan("--memory", "60", "--", "--gpu-memory-utilization", "0.9"), "usage")

    saved = tmp_path / "plan.json"
    saved.write_text(json.dumps(sliced))
    assert read_plan(saved).spec.memory_gb == 60
    saved.write_text(json.dumps(sliced | {"memory_gb": 40}))
    with pytest.raises(Refusal, match="more than memory_gb"):
        read_plan(saved)
