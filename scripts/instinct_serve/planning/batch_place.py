"""Give a job's plan its login node, its name and a port. Slurm gives it the rest."""

import zlib
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hosts.facts import Engine
from instinct_serve.planning.batch import SLURM
from instinct_serve.planning.facts import HostFacts
from instinct_serve.planning.plan import DEFAULT_PORT, Node, Plan
from instinct_serve.planning.reservations import own_reservations


def login_node(plan: Plan, login: HostFacts) -> Node:
    host, folder, node = login.host, login.checkpoints.get(plan.spec.model), plan.nodes[0]
    if not node.batch:
        raise Refusal("usage", "This plan was not made for Slurm.", fix="Make a new one, with --runtime slurm.")
    return replace(
        node,
        target=login.target,
        owner=host.user,
        address="",
        engine=Engine(host.engine.command, SLURM),
        hub_cache=host.hub_cache,
        state_folder=host.state_folder,
        model_mount=(folder.mount_root or folder.model_id) if folder and folder.source == "folder" else None,
    )


def with_own_port(plan: Plan) -> Plan:
    """vLLM listens only once it has loaded, so jobs that share a node cannot see that they want one port."""
    if "port" in plan.placement.pinned or plan.placement.port != DEFAULT_PORT:
        return plan
    first, end = bundled("slurm")["ports"]
    return plan.with_placement(port=first + zlib.crc32(f"{plan.nodes[0].owner} {plan.name}".encode()) % (end - first))


def refuse_other_job(plan: Plan, login: HostFacts) -> None:
    """A server that answers is not ended for a job that has yet to queue."""
    batch = plan.nodes[0].batch
    assert batch
    for held in own_reservations(login.host):
        if not (held.live and held.container_id and held.batch and held.name in plan.placement.replaces):
            continue
        was, now = ({*one.sbatch_options} for one in (held.batch, batch))
        if held.name != plan.name or was != now:
            what = " ".join(sorted(now - was) or [f"no {one}" for one in was - now]) or f"the name {plan.name}"
            message = f"{held.name} can only be changed within its job, and this needs another, with {what}."
            raise Refusal("job_rejected", message, fix=f"Run `stop {held.name}`, then `up` with the new settings.")


def loses_its_place(plan: Plan, login: HostFacts) -> str | None:
    replaced = [held for held in own_reservations(login.host) if held.live and held.name in plan.placement.replaces]
    if replaced and not any(held.container_id for held in replaced):
        return f"{replaced[0].name} has not started yet. Its job is cancelled, and loses its place in the queue."
    return None
