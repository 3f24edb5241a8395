"""Add to a host's facts the launches that only their notices show: see notices.sh."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from instinct_serve import shapes
from instinct_serve.hosts.facts import RUNTIMES, Container, Host
from instinct_serve.hosts.readout import Part
from instinct_serve.planning.reservations import JOB, OWNER, PLAN, PREFIX, RUNTIME


def held_by(runtime: str, host: Host) -> Host:
    """With each launch marked as that runtime's."""

    def marked(labels: Mapping[str, str]) -> Mapping[str, str]:
        return {**labels, RUNTIME: runtime} if OWNER in labels else labels

    containers = tuple(replace(one, labels=marked(one.labels)) for one in host.containers)
    return replace(host, containers=containers, claims=tuple(map(marked, host.claims)))


def with_notices(host: Host, listing: Part) -> Host:
    """An engine's own word on a launch stands."""
    jobs = {labels.get(JOB) for labels in (*host.claims, *(one.labels for one in host.containers))}
    claims, containers = list(host.claims), list(host.containers)
    for kind, one in _notices(listing, host.user):
        is_listed = one.labels[JOB] in jobs
        if kind == "claim" and (not is_listed or one.labels[RUNTIME] == "process"):  # which lists no claims
            claims.append(one.labels)
        elif kind == "server" and not is_listed:
            containers.append(one)
    return replace(host, claims=tuple(claims), containers=tuple(containers))


def _notices(listing: Part, user: str) -> Iterator[tuple[str, Container]]:
    """Any user can write one, so a notice is the user's own only if its file is."""
    for row in listing.values("notice"):
        try:
            job, kind, whose, text = row.split(" ", 3)
            *words, stated = json.loads(text)
            runtime, identifier, name = shapes.read(tuple[str, ...], words)
            labels = shapes.read(dict[str, str], stated)
        except (ValueError, TypeError, RecursionError):
            continue
        if runtime.removeprefix("sudo ") not in RUNTIMES:
            continue
        owner = labels.get(OWNER, "")
        owner = user if whose == "mine" else "another user" if owner == user else owner
        labels = {PLAN: "", f"{PREFIX}name": name, **labels, OWNER: owner, JOB: job, RUNTIME: runtime}
        yield kind, Container(identifier or job, name.lstrip("/"), True, labels, status="running")
