"""A stack under sudo, and as plain processes."""

from rig import installed
from serving.support import MODEL, User, answer_of, containers
from stacks.support import CHAT, EMBED, GATEWAY, Caller, Team, actions, cache_models


def test_a_stack_and_its_gateway_work_through_sudo(team):
    host = team.host
    installed.allow_sudo(host, "outsider ALL=(root) NOPASSWD: ALL")
    team = Team(User(host, login="outsider").with_cached_model())
    caller = Caller(host, team.apply({"chat": CHAT}, sudo=True, gateway=GATEWAY))
    changed = team.apply({"chat": {**CHAT, "max_model_len": 512}}, sudo=True, gateway=GATEWAY)
    assert (actions(changed), containers(host)) == ({"chat": "update"}, ["team-chat", "team-gateway"])
    assert "Paris" in caller.answer()
    team.user.run("down", team.write({"chat": CHAT}), "--sudo")
    assert containers(host) == []


def test_a_stack_of_processes_needs_no_engine_unless_it_has_a_gateway(gpu_host):
    gpu_host.hide("docker")
    installed.put_on_path(gpu_host)
    cache_models(gpu_host)
    team, top = Team(User(gpu_host)), {"runtime": "process", "image": None}
    assert team.apply({"chat": CHAT}, gateway=True, code=1, **top)["error"]["code"] == "docker_unavailable"
    team.apply({"chat": CHAT, "embed": EMBED}, **top)
    changed = team.apply({"chat": {**CHAT, "max_model_len": 512}, "embed": EMBED}, **top)
    assert (actions(changed), answer_of(gpu_host)) == ({"chat": "update", "embed": "keep"}, MODEL)
    team.user.run("down", team.write({"chat": CHAT}, **top))
    assert (team.user.run("status")["endpoints"], answer_of(gpu_host)) == ([], None)
