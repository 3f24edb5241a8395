"""What the probe reads from real Docker and real Podman."""

from contextlib import closing

import pytest

from instinct_serve.hosts.connect import open_shell
from instinct_serve.hosts.images import has_image
from instinct_serve.hosts.target import Target
from instinct_serve.runtimes import inspect_host
from rig import scripted


@pytest.mark.parametrize(
    ("engine", "command", "kind"),
    [("docker", "docker", "docker"), ("podman", "podman", "podman"), ("podman-docker", "docker", "podman")],
)
def test_the_engine_its_image_and_a_colleagues_container_are_seen(make_host, engine, command, kind):
    host = make_host(engine=engine)
    node = host.gpus.render_node(2)
    host.docker("run", "-d", "--name=theirs", "--label=team=red", "-p8000:8000", "--device", node, scripted.IMAGE, "m")
    with closing(open_shell(Target(host.alias, str(host.ssh_config), "openssh"))) as shell:
        facts = inspect_host(shell, host.alias)
    assert (facts.engine.command, facts.engine.kind, facts.engine.state) == (command, kind, "running")
    assert has_image(facts, scripted.IMAGE)
    (theirs,) = facts.containers
    assert (theirs.name, theirs.running, theirs.ports, theirs.labels["team"]) == ("theirs", True, (8000,), "red")
    assert theirs.render_nodes == (node,)
    assert [(found.name, found.address) for found in facts.interfaces] == [("eth0", host.address)]
    assert host.run_script("validate", "--image", scripted.IMAGE).json["ready"] is True
