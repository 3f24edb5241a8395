"""The user's endpoints, each at a glance."""

from collections.abc import Sequence
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.formats.status import Status
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.serving.follow import Follower
from instinct_serve.serving.lookup import launches_on


def statuses_on(targets: Sequence[Target], connections: Connections) -> list[Status]:
    def glance(launch: Launch) -> Status:
        try:
            status = Follower(launch, connections, waiting=False, asking=False).follow(0)
        except Refusal:  # another of its hosts is away, or it has just been stopped
            status = Status(launch)
        return replace(status, warnings=() if launch.id else records.damage(launch.plan.name))

    try:
        return [glance(launch) for launch in launches_on(targets, connections)]
    except Refusal as refusal:
        # A laptop that only launches elsewhere needs no engine.
        if refusal.code == "docker_unavailable" and recorded_elsewhere(targets):
            return []
        raise


def recorded_elsewhere(targets: Sequence[Target]) -> list[Launch]:
    """With no host named, the launches that this machine made on other hosts."""
    launches = records.named() if targets[0].host is None else []
    return [launch for launch in launches if launch.targets[0].host and launch.state != "failed"]
