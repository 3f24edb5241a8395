"""Choose a partition, and size a job from the plan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from instinct_serve.arguments import find
from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware, named_hardware
from instinct_serve.hosts.facts import Engine, Host
from instinct_serve.hosts.partitions import NodeKind, slurm_time
from instinct_serve.models.names import is_folder
from instinct_serve.planning.batch import SLURM, Batch, sets, time_limit
from instinct_serve.planning.plan import Node, Plan
from instinct_serve.planning.pool import Pool, describe
from instinct_serve.planning.request import Request

Draft = Callable[[Request, Pool], Plan]
_EVERY_ADDRESS = "0.0.0.0"


def draft_job(request: Request, login: Host | None, draft: Draft) -> Plan:
    """With no `login`, the cluster is not at hand. The plan has one Node, however many the job has."""
    _refuse_unsupported(request)
    kind, is_mixed = _kind(request, login)
    assert kind.hardware
    plan = _on_fewest_nodes(replace(request, expose=_EVERY_ADDRESS), kind, login is not None, draft)
    batch = _batch(request, kind, is_mixed, len(plan.nodes[0].gpus), len(plan.nodes))
    node = Node(plan.nodes[0].gpus, engine=Engine("sbatch", SLURM), interface=request.interface or "", batch=batch)
    plan = _offline(plan.with_placement(nodes=(node,)).with_explanation(request=request.digest))
    limit = f"The endpoint ends after {slurm_time(batch.minutes)}; --time sets another limit."
    return plan.noting(
        None if request.time else Change("--time", limit),
        "A crashed server restarts within its job, but nothing comes back once the job has ended.",
        "vLLM's ports between the nodes have no key, and are open to the cluster." if batch.nodes > 1 else None,
    )


def _refuse_unsupported(request: Request) -> None:
    refusals = (
        (request.gpus, "Slurm chooses the GPUs, so --gpus cannot.", "Say how many with --tp."),
        (request.memory, "Slurm gives out whole GPUs, so --memory cannot share one.", "Leave it out."),
        (
            request.address not in (None, _EVERY_ADDRESS),
            "Slurm chooses the node, so --expose can name no address.",
            "Leave it out: the port is open to the cluster, with a key.",
        ),
        (
            request.restart == "always",
            "Nothing can restart a server once its Slurm job has ended.",
            "Leave out --restart: within its job, it restarts after a crash.",
        ),
    )
    for is_asked, message, fix in refusals:
        if is_asked:
            raise Refusal("usage", message, fix)


def _kind(request: Request, login: Host | None) -> tuple[NodeKind, bool]:
    """The nodes to ask for, and whether their partition has others."""
    named = named_hardware(request.gpu) if request.gpu else None
    if login is None:
        count = request.gpu_count or 1
        return NodeKind(
            request.partition or "", bundled("slurm")["most_nodes_unasked"], 0, 0, count, hardware=named
        ), False
    offered = login.node_kinds or ()
    partition = request.partition or _usual_partition(offered, named)
    if not (kinds := [kind for kind in offered if kind.partition == partition]):
        message = f"{login.label} has no partition {partition} that {login.user} can see."
        raise Refusal("job_rejected", message, fix=f"Give --partition one of: {_listed(offered)}.")
    is_mixed = len({(kind.gpu_type, kind.hardware) for kind in kinds if kind.gpus}) > 1
    suitable = [kind for kind in kinds if _suits(kind, named)] or [kind for kind in kinds if not kind.hardware]
    if not suitable and not request.force:
        message = f"The partition {partition} has no {named and named.product}. There are: {_listed(offered)}."
        raise Refusal("unsupported_hardware", message, fix="Correct --gpu, or leave it out. --force takes your word.")
    kind = max(suitable or kinds, key=lambda kind: (kind.gpus, kind.count))
    hardware = kind.hardware if kind.hardware and _suits(kind, named) else named
    gpus = min(filter(None, [kind.gpus, request.gpu_count]), default=0)
    if not (hardware and gpus):
        what = (
            f"which GPUs{f' (its word is {kind.gpu_type})' * bool(kind.gpu_type)}" if not hardware else "how many GPUs"
        )
        fix = "If they are Instinct GPUs, give --gpu NAME and --gpu-count N; an MI250X card counts as two."
        raise Refusal("no_gpu_visible", f"Slurm does not say {what} the partition {partition} has.", fix)
    alike = [
        one for one in kinds if (one.gpus, one.gpu_type, one.hardware) == (kind.gpus, kind.gpu_type, kind.hardware)
    ]
    return replace(
        kind,
        hardware=hardware,
        gpus=gpus,
        count=sum(one.count for one in alike),
        # The share of the GPUs that may be used, on the smallest such node.
        cpus=min(one.cpus for one in alike) * gpus // (kind.gpus or gpus),
        memory_gb=min(one.memory_gb for one in alike) * gpus // (kind.gpus or gpus),
    ), is_mixed


def _suits(kind: NodeKind, named: Hardware | None) -> bool:
    """Sites call an MI250X mi250, and the two are alike for a plan."""
    if not (kind.hardware and named):
        return bool(kind.hardware)
    is_alike = (kind.hardware.gfx, kind.hardware.vram_gb) == (named.gfx, named.vram_gb)
    return is_alike or kind.hardware.product == named.product


def _usual_partition(offered: Sequence[NodeKind], named: Hardware | None) -> str:
    """Partitions differ in price and in rules, so none is guessed among several."""
    open_ones = [kind for kind in offered if kind.is_up]
    kinds = (
        [kind for kind in open_ones if _suits(kind, named)] or [kind for kind in open_ones if kind.gpus] or open_ones
    )
    names = {kind.partition for kind in kinds if kind.is_default} or {kind.partition for kind in kinds}
    if len(names) != 1:
        fix = f"Give --partition one of: {_listed(kinds or offered)}."
        raise Refusal("usage", "No default partition has such GPUs, so one must be chosen.", fix)
    return names.pop()


def _listed(kinds: Sequence[NodeKind]) -> str:
    with_gpus = [kind for kind in kinds if kind.hardware or kind.gpus] or kinds
    names = (f"{kind.partition} ({kind.hardware.product})" if kind.hardware else kind.partition for kind in with_gpus)
    return ", ".join(list(dict.fromkeys(names))[:20])


def _on_fewest_nodes(request: Request, kind: NodeKind, at_hand: bool, draft: Draft) -> Plan:
    assert kind.hardware
    least = math.ceil((request.tp or 1) * (request.pp or 1) * (request.dp or 1) / kind.gpus)
    most = least if request.tp or not at_hand else min(kind.count, bundled("slurm")["most_nodes_unasked"])
    counts = [request.nodes] if request.nodes else range(least, max(least, most) + 1)
    if at_hand and counts[0] > kind.count:
        message = f"That takes {counts[0]} nodes; {kind.partition} has {kind.count} with {describe(kind.hardware)}."
        raise Refusal("not_enough_gpus", message, fix="Lower --nodes or --tp, or choose another --partition.")
    refusals = []
    for nodes in counts:
        try:
            return draft(request, Pool(kind.hardware, kind.gpus, kind.gpus, nodes))
        except Refusal as refusal:
            refusals.append(refusal)
            if refusals[0].code != "does_not_fit":
                break
    raise refusals[0]


def _batch(request: Request, kind: NodeKind, is_mixed: bool, gpus: int, nodes: int) -> Batch:
    assert kind.hardware
    rules, options, most = bundled("slurm"), tuple(request.sbatch), kind.most_minutes
    usual: int = rules["default_minutes"]
    minutes = time_limit(request.time) if request.time else min(usual, most or usual)
    # Slurm may accept such a job, and never start it. A QOS can lift the limit.
    if most and minutes > most and not (request.force or sets(options, "--qos", "--reservation")):
        message = f"The partition {kind.partition} allows {slurm_time(most)}, not {slurm_time(minutes)}."
        raise Refusal("job_rejected", message, fix="Give a shorter --time, or another --partition.")

    def share(of_node: int, most_for_each: float) -> int:
        own = max(1, int(of_node * rules["share"] * gpus / kind.gpus)) if of_node else math.inf
        return 0 if math.isinf(size := min(own, most_for_each * gpus)) else int(size)

    memory_for_each = math.inf if kind.hardware.product in rules["unified_memory"] else rules["memory_gb_per_gpu"]
    cpus, memory = share(kind.cpus, rules["cpus_per_gpu"]), share(kind.memory_gb, memory_for_each)
    if not kind.cpus:
        cpus, memory = int(cpus * rules["share"]), int(memory * rules["share"])
    return Batch(
        product=kind.hardware.product,
        gpus=gpus,
        nodes=nodes,
        node_gpus=kind.gpus,
        partition=kind.partition,
        account=request.account or "",
        minutes=minutes,
        cpus=0 if sets(options, "--cpus-per-task", "--cpus-per-gpu") else cpus,
        # A cluster that does not count memory gives its nodes 1 MiB.
        memory_gb=0
        if sets(options, "--mem", "--mem-per-cpu", "--mem-per-gpu") or kind.cpus > kind.memory_gb == 0
        else memory,
        gpu_type=kind.gpu_type * is_mixed,
        constraint=kind.feature * (is_mixed and not kind.gpu_type and not sets(options, "--constraint")),
        options=options,
        modules=tuple(request.module),
        image_dir=request.image_dir or "",
    )


def _offline(plan: Plan) -> Plan:
    """Compute nodes may have no internet. All is fetched beforehand, unless it is not known what vLLM will want."""
    spec = plan.spec
    if "HF_HUB_OFFLINE" in spec.env:
        return plan
    if (plan.explanation.fit is None and not is_folder(spec.model)) or find(spec.arguments, "--tokenizer"):
        return plan.noting("vLLM may need the Hub from the compute node, where not every cluster reaches it.")
    origins = {**spec.env_origins, "HF_HUB_OFFLINE": SLURM}
    return plan.with_spec(env={**spec.env, "HF_HUB_OFFLINE": "1"}, env_origins=origins)


def in_same_job(request: Request, running: Plan) -> Request:
    """What the request does not say of the job is as the running plan has it."""
    if not (batch := running.nodes[0].batch) or request.runtime != SLURM:
        return request
    return replace(
        request,
        gpu=request.gpu or batch.product,
        gpu_count=request.gpu_count or batch.node_gpus,
        nodes=request.nodes or batch.nodes,
        partition=request.partition or batch.partition,
        account=request.account or batch.account,
        time=request.time or batch.minutes,
        sbatch=request.sbatch or batch.options,
        module=request.module or batch.modules,
        image_dir=request.image_dir or batch.image_dir,
    )
