"""One URL and one key, through real nginx."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

from rig import cli, gateway, scripted
from rig.gpus import Gpus
from rig.host import wait_until
from serving.support import MODEL, User, await_hold, containers, ended, held_at, leftovers, release
from stacks.support import CHAT, EMBED, EMBEDDER, GATEWAY, Caller, Team, actions, behaving, cache_models, service

PARIS, BERLIN = "The capital of France is Paris.", "Paris is the capital of France, and Berlin is not."
PAGE = "https://chat.example"


def test_it_routes_by_model_behind_one_key(team):
    services = {"chat": CHAT, "other": behaving({"answer": BERLIN}), "embed": {**EMBED, "expose": True}}
    result = team.apply(services, gateway={**GATEWAY, "origins": PAGE})
    caller = Caller(team.host, result)
    assert result["gateway"]["base_url"] == "http://127.0.0.1:8080/v1"
    assert caller.models() == {"chat", "other", "embed", MODEL, EMBEDDER}
    assert [caller.answer(name) for name in ("chat", "other", MODEL, "constructor")] == [PARIS, BERLIN, PARIS, 404]
    assert caller.post("/v1/embeddings", model=EMBEDDER, input="Hello").json()["data"][0]["embedding"]
    assert caller.post("/v1/completions", model="chat", prompt="Hi", user="é" * 2**20).status_code == 200
    assert caller.send("POST", "/v1/completions", data="{").status_code == 400

    wrong = [{}, {"Authorization": "Bearer "}, {"x-api-key": service(result, "embed")["api_key"]}]
    assert [caller.ask(headers=headers).status_code for headers in wrong] == [401] * 3
    assert caller.ask(headers={"x-api-key": caller.key}).status_code == 200
    for origin, allowed in ((PAGE, PAGE), ("https://other.example", None)):
        preflight = caller.send("OPTIONS", "/v1/completions", {"Origin": origin})
        assert (preflight.status_code, preflight.headers.get("Access-Control-Allow-Origin")) == (204, allowed)
    assert caller.key not in team.host.docker("inspect", "team-gateway") + team.host.output("ps", "-eww", "-o", "args")

    opened = team.user.run("apply", team.write(services, gateway={**GATEWAY, "origins": "*"}), code=1)
    assert opened["error"]["code"] == "confirmation_required"

    team.user.run("stop", "team-chat")
    assert (caller.answer("chat"), caller.answer(MODEL)) == (404, BERLIN)
    team.host.docker("restart", "team-gateway")
    wait_until(lambda: team.host.run(["curl", "-sf", "127.0.0.1:8080/health"]).code == 0, "the gateway")
    assert caller.answer("other") == BERLIN
    team.user.run("down", team.write(services))
    assert leftovers(team.host) == []


def test_under_steady_load_a_change_fails_no_request_and_neither_does_a_bad_one(team):
    slowly = {"at": "request", "sleep": 0.3}
    caller = Caller(team.host, team.apply({"chat": behaving(slowly)}, gateway=GATEWAY))
    done, answers = threading.Event(), []

    def keep_asking():
        while not done.is_set():
            answers.append(caller.answer())

    with ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            garbled = team.apply({"chat": behaving({"answer": "!" * 40})}, "--no-retry", gateway=GATEWAY, code=1)
            changed = team.apply({"chat": behaving(slowly, {"answer": BERLIN})}, gateway=GATEWAY)
            wait_until(lambda: answers[-1] == BERLIN, "the new answer")
        finally:
            done.set()
    assert [one.result() for one in askers] == [None] * 3 and set(answers) == {PARIS, BERLIN}
    assert garbled["rolled_back"] and service(changed, "chat")["name"] == "team-chat"
    assert containers(team.host) == ["team-chat", "team-gateway"]
    team.user.run("rollback", "team-chat", "--yes")
    assert caller.answer() == PARIS


def test_the_old_server_finishes_a_long_request_though_the_command_times_out(team):
    long = behaving({"at": "request", "print": "held at it", "wait_for": "/tmp/go"})
    first = team.user.start("apply", team.write({"chat": long}, gateway=GATEWAY), "--yes")
    await_hold(team.host, "team-chat")
    release(team.host, "team-chat")
    caller, new = Caller(team.host, ended(first)), {"chat": behaving({"answer": BERLIN})}
    team.host.docker("exec", "team-chat", "rm", "/tmp/go")

    def phase_after_a_while():
        return service(team.apply(new, "--timeout", "8", gateway=GATEWAY, code=75), "chat")["phase"]

    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(caller.answer)
        try:
            wait_until(lambda: phase_after_a_while() == "draining", "the drain", timeout=300)
            assert caller.answer() == BERLIN and not held.done()
        finally:
            release(team.host, "team-chat")
    assert held.result() == PARIS
    assert actions(team.apply(new, gateway=GATEWAY)) == {"chat": "update"}
    assert containers(team.host) == ["team-chat", "team-gateway"]


def test_a_change_that_was_cut_off_can_be_taken_back(team):
    caller = Caller(team.host, team.apply({"chat": CHAT}, gateway=GATEWAY))
    team.apply({"chat": behaving(held_at("loading"))}, "--timeout", "0", gateway=GATEWAY, code=75)
    back = team.apply({"chat": CHAT}, gateway=GATEWAY)
    assert [one["action"] for one in back["services"]] == ["keep", "stop"]
    assert (leftovers(team.host), caller.answer()) == (["team-chat", "team-gateway"], PARIS)


def test_with_no_free_gpu_a_change_is_made_in_place(team):
    team.host.set_gpus(Gpus(count=1))
    caller = Caller(team.host, team.apply({"chat": CHAT}, gateway=GATEWAY))
    new = {"chat": behaving({"answer": BERLIN})}
    assert service(team.user.run("apply", team.write(new, gateway=GATEWAY), "--dry-run"), "chat")["downtime_s"] > 0
    team.apply(new, gateway=GATEWAY)
    assert caller.answer() == BERLIN


def test_a_changed_gateway_keeps_its_key_and_a_broken_one_leaves_the_old(team):
    first = team.apply({"chat": CHAT}, gateway=GATEWAY)
    broken = team.apply({"chat": CHAT}, gateway={**GATEWAY, "image": scripted.IMAGE}, code=1)
    assert "the old one stays" in broken["error"]["message"] and Caller(team.host, first).answer() == PARIS
    moved = team.apply({"chat": CHAT}, gateway={**GATEWAY, "port": 8090})
    caller = Caller(team.host, moved)
    assert (caller.key, caller.answer(), actions(moved)) == (first["gateway"]["api_key"], PARIS, {"chat": "keep"})
    rotated = team.apply({"chat": CHAT}, "--rotate-key", gateway={**GATEWAY, "port": 8090})
    assert (caller.answer(), Caller(team.host, rotated).answer()) == (401, PARIS)
    assert team.apply({"chat": CHAT}, gateway={**GATEWAY, "port": 8000}, code=1)["error"]["code"] == "port_in_use"
    assert (team.apply({"chat": CHAT})["gateway"], containers(team.host)) == (None, ["team-chat"])


def test_one_file_names_several_hosts(make_cluster):
    cluster = make_cluster(2, engine="podman")
    for host in cluster:
        cache_models(host)
    gateway.add_image(cluster[0])
    top = {"host": "node0", "ssh_config": str(cluster.ssh_config), "gateway": GATEWAY}
    path = Team(User(cluster[0])).write({"chat": {**CHAT, "host": "node1"}, "embed": EMBED}, **top)
    result = ended(cli.start_script("serve", "apply", path, "--yes"))
    assert service(result, "chat")["api_key"] and not service(result, "embed")["api_key"]
    assert Caller(cluster[0], result).answer() == PARIS
    direct = cluster[0].run(["curl", "-s", f"{cluster[1].address}:8000/v1/completions", "-d", json.dumps(CHAT)])
    assert direct.stdout == "Unauthorized"

    path = Team(User(cluster[0])).write({"embed": EMBED}, **top)
    assert "stop team-chat --host node1" in ended(cli.start_script("serve", "apply", path, "--yes"))["warnings"][0]
    assert containers(cluster[1]) == ["team-chat"]


def test_a_waiting_apply_keeps_a_key_that_was_rotated_meanwhile_and_routes_what_it_changes(team):
    team.apply({"chat": CHAT})
    path = team.write({"chat": behaving(held_at("loading"))}, gateway=GATEWAY)
    waiting = team.user.start("apply", path, "--yes")
    await_hold(team.host, "team-chat.next")
    rotated = team.user.run("apply", path, "--yes", "--rotate-key", "--timeout", "0", code=75)
    caller = Caller(team.host, rotated)
    assert caller.answer() == PARIS
    release(team.host, "team-chat.next")
    assert (ended(waiting)["gateway"]["api_key"], caller.answer()) == (caller.key, PARIS)
