"""One model on several hosts, with the scripted server."""

import shlex
from contextlib import closing

import pytest

from rig import cli, scripted
from rig.cluster import Cluster
from rig.gpus import Gpus
from rig.host import wait_until
from rig.needs import need_rig
from serving.support import (
    MODEL,
    NAME,
    User,
    answer_of,
    await_hold,
    changed,
    containers,
    ended,
    held_at,
    inspected,
    leftovers,
    pasted,
    settle,
    up_words,
    variables,
)

pytestmark = pytest.mark.rig
BROKEN_PIPE = "RuntimeError: NCCL error: remote process exited or there was a network error"


@pytest.fixture(scope="module")
def _lasting_pair():
    need_rig()
    with closing(Cluster(2, gpus=Gpus(count=2))) as cluster:
        yield cluster


@pytest.fixture
def pair(_lasting_pair):
    for host in _lasting_pair:
        User(host).with_cached_model()
    yield _lasting_pair
    for host in _lasting_pair:
        host.reset()


def start_up(cluster, *args, **options):
    return cli.start_script("serve", *up_words(*cluster.flags(), *args, **options))


def serve(*args, code=0):
    return ended(cli.start_script("serve", *args), code)


def nothing_left(cluster):
    return [leftovers(host) for host in cluster] == [[]] * len(cluster)


def flag(host, name):
    words = inspected(host)["Config"]["Cmd"]
    return words[words.index(name) + 1]


def test_a_group_is_one_endpoint(pair):
    up = ended(start_up(pair, "--expose"))
    assert up["nodes"] == [{"host": "node0", "gpus": [0, 1]}, {"host": "node1", "gpus": [0, 1]}]
    assert "Paris" in pasted(up["curl"])
    for rank, host in enumerate(pair):
        names = ("--tensor-parallel-size", "--pipeline-parallel-size", "--nnodes", "--node-rank", "--master-addr")
        assert [flag(host, name) for name in names] == ["2", "2", "2", str(rank), "10.77.0.1"]
        assert ("--headless" in inspected(host)["Config"]["Cmd"]) == bool(rank)
        env = variables(host)
        assert (env["VLLM_HOST_IP"], env["NCCL_SOCKET_IFNAME"], "VLLM_API_KEY" in env) == (
            host.address,
            "eth0",
            not rank,
        )

    assert ended(start_up(pair, "--expose"))["reused"] is True
    assert serve("status", NAME)["state"] == "ready"
    assert [row["name"] for row in serve("status", *pair.flags())["endpoints"]] == [NAME]
    assert {line.split()[0] for line in serve("logs", NAME)["lines"]} == {"[node0]", "[node1]"}
    assert serve("stop", NAME)["hosts"] == ["node0", "node1"]
    assert nothing_left(pair)


def test_the_api_stays_on_loopback_in_spite_of_host_networking(pair):
    ended(start_up(pair))
    with pytest.raises(ConnectionRefusedError):
        pair[0].connect(8000, pair[0].address)


def test_the_plan_warns_of_open_ports_and_passes_rdma_devices_where_all_have_them(pair):
    plan = serve("plan", MODEL, "--image", scripted.IMAGE, *pair.flags())
    assert [sum(word in note for note in plan["warnings"]) for word in ("no authentication", "RDMA")] == [1, 1]
    try:
        for host in pair:
            host.output("sh", "-c", "mkdir /dev/infiniband && mknod /dev/infiniband/uverbs0 c 1 3")
        plan = serve("plan", MODEL, "--image", scripted.IMAGE, *pair.flags())
    finally:
        for host in pair:
            host.output("rm", "-rf", "/dev/infiniband")
    assert not any("RDMA" in note for note in plan["warnings"])
    for command in (plan["command"], plan["nodes"][1]["command"]):
        assert {"/dev/infiniband/uverbs0", "--cap-add=IPC_LOCK"} <= set(shlex.split(command))


def test_the_first_cause_is_named_with_its_host_and_no_rank_is_left(pair):
    first = {"rank": 1, "at": "loading", "print": "OSError: [Errno 28] No space left on device", "exit": 1}
    follows = {"rank": 0, "at": "loading", "print": BROKEN_PIPE, "exit": 1, "sleep": 0.8}
    failed = ended(start_up(pair, rules=[first, follows]), code=1)
    assert (failed["error"]["code"], failed["failed_host"]) == ("disk_full", "node1")
    assert nothing_left(pair)


def test_a_remedy_goes_to_every_rank(pair):
    lines = ["in capture_model", "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB."]
    rule = {"rank": 1, "at": "capturing", "unless": "--enforce-eager", "print": lines, "exit": 1}
    slower_head = {"rank": 0, "at": "capturing", "unless": "--enforce-eager", "hang": True}
    assert changed(ended(start_up(pair, rules=[rule, slower_head])))[-1] == "--enforce-eager"
    assert all("--enforce-eager" in inspected(host)["Config"]["Cmd"] for host in pair)


def test_hosts_are_probed_at_the_same_time(pair, tmp_path):
    for host, other in (pair[:], pair[::-1]):
        meet = f"touch {tmp_path}/{host.alias}; until [ -e {tmp_path}/{other.alias} ]; do sleep 0.05; done"
        host.add_program("docker", f'#!/bin/sh\n{meet}\nexec /run/original/usr/bin/docker "$@"\n')
    assert len(serve("plan", MODEL, "--image", scripted.IMAGE, *pair.flags())["nodes"]) == 2


def test_hosts_with_other_gpus_are_refused(pair):
    pair[1].set_gpus(Gpus("MI355X", 2))
    assert ended(start_up(pair), code=1)["error"]["code"] == "unsupported_hardware"
    assert nothing_left(pair)


def test_a_tag_that_means_two_builds_is_refused(pair, registry):
    for host in pair:
        host.reach(registry.url)
    image = registry.add_image("rig/pulled:nightly")
    pair[0].docker("tag", scripted.IMAGE, image)
    after_the_pull = ended(start_up(pair, image=image), code=1)
    before_launch = serve("plan", MODEL, "--image", image, *pair.flags(), code=1)
    assert after_the_pull["error"] == before_launch["error"]
    assert (before_launch["error"]["code"], nothing_left(pair)) == ("wrong_image", True)


def test_no_rank_starts_until_all_have_the_image(pair, registry):
    for host in pair:
        host.reach(registry.url)
    image = registry.add_image()
    pair[0].docker("pull", image)
    registry.relay.throttle.rate = 10_000
    assert ended(start_up(pair, "--timeout", "3", image=image), code=75)["phase"] == "pulling"
    assert containers(pair[0]) == []
    registry.relay.throttle.rate = None
    assert serve("wait", NAME)["state"] == "ready"


def test_stop_ends_the_ranks_that_it_can_reach_and_the_rest_later(pair):
    up = start_up(pair, rules=[held_at("loading")])
    await_hold(pair[1])
    wait_until(lambda: containers(pair[0]), "the head")
    up.kill()
    cli.finish(up)
    pair[1].ssh.relay.refusing = True
    assert serve("stop", NAME, code=3)["error"]["code"] == "host_unreachable"
    assert (containers(pair[0]), containers(pair[1])) == ([], [NAME])
    pair[1].ssh.relay.refusing = False
    serve("stop", NAME)
    assert nothing_left(pair)


def test_a_server_that_took_the_port_meanwhile_does_not_answer_for_the_group(pair, registry):
    for host in pair:
        host.reach(registry.url)
    registry.relay.throttle.rate = 10_000
    ended(start_up(pair, "--timeout", "0", image=registry.add_image()), code=75)
    pair[0].docker("run", "-d", "-p8000:8000", "--entrypoint=vllm", scripted.IMAGE, "serve", "theirs")
    registry.relay.throttle.rate = None
    up = serve("wait", NAME)
    assert (up["served_model_name"], up["port"]) == (MODEL, 8001)


def test_looking_at_a_group_that_has_lost_a_rank_stops_nothing(pair):
    ended(start_up(pair))
    pair[1].docker("kill", NAME)
    assert serve("bench", NAME, code=1)["error"]["code"] == "not_ready"
    assert serve("status", *pair.flags())["endpoints"][0]["state"] == "failed"
    status = serve("status", NAME, code=1)
    assert (status["failed_host"], inspected(pair[0])["State"]["Running"]) == ("node1", True)
    serve(*shlex.split(status["next"])[2:], code=1)
    assert nothing_left(pair)


def test_replace_ends_a_launch_that_still_prepares_on_the_second_host(pair, registry):
    pair[1].reach(registry.url)
    registry.relay.throttle.rate = 10_000
    User(pair[1], "openssh").up("--timeout", "0", image=registry.add_image(), code=75)
    assert ended(start_up(pair, "--replace"))["state"] == "ready"
    assert [leftovers(host) for host in pair] == [[NAME], [NAME]]


RULES = [{"rank": 1, "if": "--die", "at": "loading", "print": "OSError: [Errno 28] No space left on device", "exit": 1}]
RULES += [{"rank": 0, "if": "--die", "at": "loading", "hang": True}]


def test_a_group_is_changed_as_one_and_comes_back_as_one(pair):
    key = ended(start_up(pair, "--expose", rules=RULES))["api_key"]
    old = [inspected(host)["Id"] for host in pair]
    failed = serve("update", NAME, "--yes", "--", "--die", code=1)
    assert (failed["rolled_back"], failed["failed_host"], failed["cause"]) == (True, "node1", "disk_full")
    assert ([inspected(host)["Id"] for host in pair], answer_of(pair[0], key=key)) == (old, MODEL)
    assert serve("update", NAME, "--yes", "--max-model-len", "4096")["api_key"] == key
    assert [(leftovers(host), flag(host, "--max-model-len")) for host in pair] == [([NAME], "4096")] * 2


@pytest.mark.parametrize("dies", [False, True])
def test_with_nobody_waiting_the_ranks_reach_one_verdict(pair, dies):
    ended(start_up(pair, rules=[held_at("start") | {"if": "--hold"}, *RULES]))
    old = [inspected(host)["Id"] for host in pair]
    command = cli.start_script("serve", "update", NAME, "--yes", "--", "--hold", *["--die"] * dies)
    for host in pair:
        await_hold(host)
    command.kill()
    cli.finish(command)
    for host in pair:
        host.run(["docker", "exec", NAME, "touch", "/tmp/go"])
    for host in pair:
        settle(host)
    assert [(inspected(host)["Id"] in old, host.docker("ps", "--format={{.Names}}")) for host in pair] == [
        (dies, NAME)
    ] * 2
    assert wait_until(lambda: answer_of(pair[0]), "an answer") == MODEL
