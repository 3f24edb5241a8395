"""`apply` and `down` on a rig host, with no gateway."""

from rig import scripted
from rig.gpus import Gpus
from serving.support import (
    GATE,
    MODEL,
    User,
    answer_of,
    await_hold,
    containers,
    held_at,
    leftovers,
    record_files,
    settle,
)
from stacks.support import CHAT, EMBED, RERANK, actions, behaving, service

DIES = {"at": "loading", "print": "RuntimeError: no such thing", "exit": 1}


def test_it_asks_first_packs_small_services_and_then_touches_only_what_differs(team):
    host, services = team.host, {"chat": {**CHAT, "tp": 2}, "embed": EMBED, "rerank": RERANK}
    asked = team.user.run("apply", team.write(services), code=1)
    assert (asked["error"]["code"], containers(host)) == ("confirmation_required", [])
    assert [sorted(gpu["services"]) for gpu in asked["gpus"]] == [["chat"], ["chat"], ["embed", "rerank"]]

    first = team.apply(services)
    assert (first["state"], set(actions(first).values()), first["gateway"]) == ("ready", {"start"}, None)
    assert [one["gpus"] for one in first["services"]] == [one["gpus"] for one in asked["services"]]
    before = team.started()
    again = team.user.run("apply", team.write(services))
    assert (set(actions(again).values()), team.started()) == ({"keep"}, before)

    for record in record_files():  # as from a colleague's laptop, or CI
        record.unlink()
    changed = team.apply({"chat": {**CHAT, "tp": 2, "max_model_len": 2048}, "embed": EMBED})
    assert actions(changed) == {"chat": "update", "embed": "keep", "rerank": "stop"}
    chat = service(changed, "chat")
    assert (chat["max_model_len"], chat["port"]) == (2048, service(first, "chat")["port"])
    assert team.started()["team-embed"] == before["team-embed"] and containers(host) == ["team-chat", "team-embed"]

    assert [one["state"] for one in team.user.run("down", team.write(services))["services"]] == ["stopped"] * 2
    assert (leftovers(host), record_files()) == ([], [])


def test_when_a_service_fails_all_that_worked_still_does(team):
    first = team.apply({"chat": CHAT, "old": {**CHAT, "max_model_len": 1024}})
    failed = team.apply({"chat": behaving(DIES), "new": behaving(DIES), "embed": EMBED}, code=1)
    assert (failed["state"], failed["rolled_back"]) == ("failed", True)
    states = {one["service"]: one["state"] for one in failed["services"]}
    assert states == {"chat": "failed", "new": "failed", "embed": "ready", "old": "ready"}
    assert [answer_of(team.host, one["port"]) for one in first["services"]] == [MODEL, MODEL]

    mended = team.apply({"chat": CHAT, "embed": EMBED})
    assert actions(mended) == {"chat": "keep", "embed": "keep", "new": "stop", "old": "stop"}
    assert containers(team.host) == ["team-chat", "team-embed"]


def test_a_change_that_failed_with_nobody_waiting_is_reported_and_not_tried_for_ever(team):
    team.apply({"chat": CHAT})
    bad = {"chat": behaving(held_at("loading"), DIES), "embed": EMBED}
    waiting = team.apply(bad, "--timeout", "0", code=75)
    assert (service(waiting, "embed")["phase"], "--timeout 0" in waiting["next"]) == ("waiting", True)
    await_hold(team.host, "team-chat")
    team.host.run(["docker", "exec", "team-chat", "touch", GATE])  # the container may end before this does
    settle(team.host)
    assert actions(team.user.run("apply", team.write({"chat": CHAT}))) == {"chat": "keep"}
    told = team.apply(bad, code=1)
    assert (service(told, "chat")["rolled_back"], service(told, "embed")["state"]) == (True, "ready")
    assert answer_of(team.host) == MODEL


def test_a_launch_that_is_not_the_stacks_is_never_taken_over(team):
    colleague = User(team.host, login="member").with_cached_model()
    colleague.up("--memory", "10")
    team.user.up("--name", "team-chat", "--port", "8100")
    before = team.started()
    for services, code in (
        ({"chat": CHAT}, "name_in_use"),
        ({"embed": {**EMBED, "port": 8100}}, "port_in_use"),
        ({"embed": {**EMBED, "gpus": 0}}, "gpu_memory_in_use"),
    ):
        assert team.apply(services, "--force", code=1)["error"]["code"] == code
    assert service(team.apply({"embed": EMBED}), "embed")["gpus"] == [2]
    team.user.run("down", team.write({"chat": CHAT}))
    assert team.started() == before


def test_a_dropped_service_gives_up_its_gpu_and_comes_back_if_the_new_one_fails(team):
    team.host.set_gpus(Gpus(count=1))
    team.apply({"old": CHAT})
    assert team.apply({"new": behaving(DIES)}, code=1)["rolled_back"] and answer_of(team.host) == MODEL
    two = team.apply({"embed": EMBED, "rerank": RERANK})
    assert (actions(two)["old"], containers(team.host)) == ("stop", ["team-embed", "team-rerank"])


def test_a_change_by_hand_is_undone_and_a_stopped_service_is_started_again(team):
    team.apply({"chat": CHAT})
    team.user.run("update", "team-chat", "--max-model-len", "512", "--yes")
    text = team.user.start("apply", team.write({"chat": CHAT}), "--dry-run", "--format", "text").communicate()[0]
    assert "--max-model-len" in text and "GPU 0 [####" in text
    assert service(team.apply({"chat": CHAT}), "chat")["max_model_len"] == scripted.CONFIG["max_position_embeddings"]
    team.host.docker("stop", "--time=0", "team-chat")
    assert actions(team.apply({"chat": CHAT})) == {"chat": "start"} and answer_of(team.host) == MODEL


def test_a_hung_service_is_not_called_ready(team):
    team.apply({"chat": CHAT})
    for record in record_files():
        record.unlink()
    team.host.docker("exec", "team-chat", "sh", "-c", "kill -STOP $(cat /proc/1/task/1/children)")
    assert service(team.apply({"chat": CHAT}, code=1), "chat")["health"] == "hung"


def test_a_key_is_a_change_and_another_spelling_of_the_same_is_none(team):
    team.apply({"chat": CHAT})
    same = team.apply({"chat": {**CHAT, "port": 8000}, "embed": EMBED})
    assert actions(same) == {"chat": "keep", "embed": "start"}
    keyed = team.apply({"chat": {**CHAT, "env": ["VLLM_API_KEY"]}, "embed": EMBED})
    assert (answer_of(team.host), answer_of(team.host, key=service(keyed, "chat")["api_key"])) == (None, MODEL)


def test_down_during_a_change_leaves_nothing(team):
    team.apply({"chat": CHAT})
    changing = {"chat": behaving(held_at("loading"))}
    team.apply(changing, "--timeout", "0", code=75)
    await_hold(team.host, "team-chat")
    team.user.run("down", team.write(changing))
    assert leftovers(team.host) == []
