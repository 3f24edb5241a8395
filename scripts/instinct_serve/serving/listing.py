"""The endpoints on some hosts, each at a glance. A host that is away costs only its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from instinct_serve import background
from instinct_serve.errors import Refusal
from instinct_serve.formats import records
from instinct_serve.formats.status import Status
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.planning.facts import HostFacts
from instinct_serve.planning.reservations import describe_taken, occupancy, own_reservations, reservations
from instinct_serve.serving.follow import Follower
from instinct_serve.serving.lookup import launch_of, working_hosts


@dataclass(frozen=True)
class Overview:
    own: tuple[Status, ...]
    hosts: tuple[HostFacts, ...]
    away: tuple[tuple[Target, Refusal], ...]
    elsewhere: tuple[Launch, ...]  # made from this machine, on hosts that were not looked at
    everyone: bool

    def to_dict(self) -> dict[str, Any]:
        rows = [status.to_row() for status in self.own]
        result: dict[str, Any] = {"endpoints": rows, "warnings": list(records.damage())}
        result["warnings"] += [note for status in self.own for note in status.warnings]
        if self.everyone:
            owners = {one.target.host: one.host.user for one in self.hosts}
            result["endpoints"] = [row | {"owner": owners.get(row["host"]), "yours": True} for row in rows]
            result["endpoints"] += [row for one in self.hosts for row in _colleagues(one)]
            result["hosts"] = [_gpus(one) for one in self.hosts]
        if self.away:
            result["unreachable"] = [
                {"host": target.host, "health": "unreachable", "code": refusal.code, "message": refusal.message}
                for target, refusal in self.away
            ]
        if self.elsewhere:
            result["elsewhere"] = [{"name": one.plan.name, "host": one.targets[0].label} for one in self.elsewhere]
        return result


def overview(targets: Sequence[Target], connections: Connections, every_host: bool, everyone: bool) -> Overview:
    """With `every_host`, also the hosts of all launches from this machine."""
    recorded = records.named()
    known = [target for launch in recorded for target in launch.targets] if every_host else []
    targets = list({target.host: target for target in (*known, *targets)}.values())
    looks = background.each(lambda target: _host_or_refusal(target, connections), targets)
    # Two spellings of one host are one host.
    same = {(one.host.hostname, one.host.user, one.host.interfaces): one for one in looks if isinstance(one, HostFacts)}
    hosts = tuple(same.values())
    away = [(target, look) for target, look in zip(targets, looks, strict=True) if isinstance(look, Refusal)]
    if (len(targets) > 1 or recorded) and all(launch.targets[0].host for launch in recorded):
        away = [pair for pair in away if pair[0].host]  # a laptop that only launches elsewhere needs no engine
    launches = _launches(hosts)
    seen = {held.identity for one in hosts for held in own_reservations(one.host)}
    names = {(launch.plan.name, launch.targets[0].host) for launch in launches}
    rest = {
        (launch.plan.name, launch.targets[0].host): launch
        for launch in reversed(recorded)
        if not seen & {launch.jobs[0].id, *launch.plan.placement.replaces_ids}
    }
    unseen = [launch for key, launch in rest.items() if key not in names]
    gone, looked = {target.host for target, _ in away}, {target.host for target in targets}
    launches += [launch for launch in unseen if launch.targets[0].host in looked]
    own = background.each(lambda launch: _glance(launch, gone, connections), launches)
    elsewhere = [launch for launch in unseen if launch.targets[0].host not in looked and launch.state != "failed"]
    return Overview(tuple(own), hosts, tuple(away), tuple(elsewhere) if looked == {None} else (), everyone)


def _host_or_refusal(target: Target, connections: Connections) -> HostFacts | Refusal:
    try:
        return working_hosts([target], connections)[0]
    except Refusal as refusal:
        return refusal


def _launches(hosts: Sequence[HostFacts]) -> list[Launch]:
    """One for each name. During a change that is the new one, whose claim comes first."""
    found: dict[tuple[str, str], Launch] = {}
    for one in hosts:
        for held in sorted(own_reservations(one.host), key=lambda held: not held.live):
            key, among = ("", hosts) if held.node_count > 1 else (one.target.label, [one])
            if (held.name, key) not in found:
                found[held.name, key] = launch_of(held, among)
    return list(found.values())


def _glance(launch: Launch, gone: set[str | None], connections: Connections) -> Status:
    try:
        if not any(target.host in gone for target in launch.targets):
            return Follower(launch, connections, waiting=False, asking=False).follow(0)
    except Refusal as refusal:
        if refusal.code != "host_unreachable":  # it has just been stopped
            return Status(launch)
    # Nothing is known of it now, so its state is the last one that was.
    return replace(Status(launch), health="unreachable")


def _colleagues(one: HostFacts) -> list[dict[str, Any]]:
    """By their labels alone: no request is sent to a colleague's server, and no key is read."""
    theirs = {held.name: held for held in reservations(one.host) if held.owner != one.host.user and held.live}
    return [
        {"name": name, "state": "running" if held.container_id else "starting", "model_id": held.model_id}
        | {"host": one.target.host, "gpus": list(held.gpus), "port": held.port, "owner": held.owner, "yours": False}
        for name, held in theirs.items()
    ]


def _gpus(one: HostFacts) -> dict[str, Any]:
    taken = occupancy(one.host).gpus
    free = [gpu.index for gpu in one.host.gpus if gpu.index not in taken]
    return {"host": one.target.host, "free_gpus": free, "taken": describe_taken(taken)}
