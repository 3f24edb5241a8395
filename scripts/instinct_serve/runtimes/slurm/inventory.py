"""Read what a login node says of its cluster, and of this user's launches."""

import json
from collections.abc import Iterator
from dataclasses import replace

from instinct_serve.hosts.facts import Container, Engine, Host
from instinct_serve.hosts.findings import Finding
from instinct_serve.hosts.partitions import NodeKind, hardware_seen, node_kinds
from instinct_serve.hosts.probe import probe, read_host
from instinct_serve.hosts.readout import Part
from instinct_serve.planning.batch import SLURM
from instinct_serve.planning.reservations import PREFIX
from instinct_serve.shell import Shell

_HEARTBEAT_SECONDS = 120


def inspect_login(shell: Shell, label: str, hf_cache: str | None, model: str) -> Host:
    parts = probe(shell, label, ["runtimes/slurm/inventory.sh"], hf_cache, model)
    offer, tries = parts.get("partitions", Part()), parts.get("tries", Part())
    containers, claims = _launches(tries)
    # Its own GPUs and ports, if it has any, are not the jobs'.
    host = replace(read_host(parts, label, bool(hf_cache)), gpus=(), listening_ports=frozenset())
    kinds = tuple(_kinds(offer, tries))
    return replace(host, engine=_engine(label, offer, tries), node_kinds=kinds, containers=containers, claims=claims)


def _engine(label: str, offer: Part, tries: Part) -> Engine:
    if not offer.value("command") and offer.code == 0:
        state, detail = "absent", "There is no sbatch on its PATH."
        message, fix = f"{label} has no Slurm: there is no sbatch on its PATH.", "Give --host a cluster's login node."
    elif failed := next((part for part in (offer, tries) if part.code != 0), None):
        said = failed.text.strip().rpartition("\n")[2][:200]
        state, detail = "stopped", "it did not answer in time" if failed.code is None else said
        message, fix = f"Slurm does not answer on {label}: {detail}", "Try again later; `scontrol ping` tells when."
    else:
        return Engine("sbatch", SLURM)
    return Engine(
        "sbatch", SLURM, state, detail=detail, findings=(Finding(SLURM, message, fix, "slurm_unavailable", True),)
    )


def _kinds(offer: Part, tries: Part) -> Iterator[NodeKind]:
    """What an earlier job found counts for more than the site's name, where a partition has one kind of GPU."""
    kinds, usual = list(node_kinds(offer.values("nodes"))), offer.value("usual_partition")
    seen = {name: hardware_seen(text) for name, _, text in (row.partition(" ") for row in tries.values("hardware"))}
    for kind in kinds:
        others = {(one.gpu_type, one.hardware) for one in kinds if one.partition == kind.partition and one.gpus}
        found = seen.get(kind.partition) if len(others) <= 1 else None
        is_default = kind.partition == usual if usual else kind.is_default
        yield replace(kind, hardware=found or kind.hardware, is_default=is_default)


def _launches(tries: Part) -> tuple[tuple[Container, ...], tuple[dict[str, str], ...]]:
    """A try is a claim until its server starts, and while it is a change on trial. It is a container from its start."""
    jobs, now = set(tries.values("job")), int(tries.value("now") or 0)
    rows = [row.split("|", 5) for row in tries.values("try")]
    containers, claims = [], []
    for try_id, job_id, times, listed, fallback, text in rows:
        try:
            labels = json.loads(text)
        except ValueError:
            continue  # it is being written, or removed
        name, files, (created_at, *beat) = labels[f"{PREFIX}name"], listed.split(), map(int, times.split() or "0")
        is_fetching = any(now - at < _HEARTBEAT_SECONDS for at in beat)
        is_live = (is_fetching or f"{job_id} {name}" in jobs) and "exit" not in files
        if is_live and (fallback or "place" not in files):
            claims.append(labels)
        if "place" in files or not is_live:
            successor = next((row[0] for row in rows if row[4] == try_id), "") if "parked" in files else ""
            name += f".replaced.no.{successor}" if successor else f".failed.{try_id}" * bool(fallback and not is_live)
            running = is_live and "parked" not in files
            containers.append(Container(try_id, name, running, labels, created_at=created_at))
    return tuple(containers), tuple(claims)
