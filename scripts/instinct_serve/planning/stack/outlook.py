"""The hosts as they will be once the steps planned so far are done."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from instinct_serve.hosts.facts import Container, Gpu, Host
from instinct_serve.planning.facts import Facts, HostFacts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.reservations import JOB, OWNER, PLAN, PREFIX, Reservation, ports_of, reservations


@dataclass(frozen=True)
class Hold:
    """A place on one host that a launch will have."""

    host: str  # its label
    name: str
    gpus: Sequence[int] = ()
    port: int | None = None
    memory_gb: float | None = None
    master_port: int | None = None


@dataclass(frozen=True)
class Outlook:
    gone: frozenset[str] = frozenset()  # the identities of launches
    holds: tuple[Hold, ...] = ()

    def without(self, identities: Iterable[str]) -> "Outlook":
        return replace(self, gone=self.gone.union(identities))

    def holding(self, holds: Iterable[Hold]) -> "Outlook":
        return replace(self, holds=(*self.holds, *holds))

    def of(self, facts: Facts) -> Facts:
        return replace(facts, hosts=tuple(map(self._of_host, facts.hosts)))

    def _of_host(self, one: HostFacts) -> HostFacts:
        host = _without(one.host, self.gone)
        held = (_container(hold, host.user) for hold in self.holds if hold.host == one.target.label)
        return replace(one, host=replace(host, containers=(*host.containers, *held)))


def holds_of(plan: Plan) -> list[Hold]:
    ports = plan.placement.port, plan.placement.master_port if plan.is_group else None
    return [
        Hold(node.target.label, plan.name, node.gpus, None if rank else ports[0], plan.spec.memory_gb, ports[1])
        for rank, node in enumerate(plan.nodes)
        if node.target
    ]


def idle(facts: Facts) -> Facts:
    """With nothing running, so that a size depends on the hardware alone."""

    def emptied(host: Host) -> Host:
        gpus = tuple(replace(gpu, busy=False, free_gb=None) for gpu in host.gpus)
        return replace(host, gpus=gpus, containers=(), claims=(), listening_ports=frozenset())

    return replace(facts, hosts=tuple(replace(one, host=emptied(one.host)) for one in facts.hosts))


def _without(host: Host, gone: Collection[str]) -> Host:
    everyone = reservations(host)
    going = [held for held in everyone if held.identity in gone]
    live, staying = [held for held in going if held.live], [one for one in everyone if one.live and one not in going]
    return replace(
        host,
        gpus=tuple(_freed(gpu, live, staying) for gpu in host.gpus),
        containers=tuple(one for one in host.containers if one.id not in {held.container_id for held in going}),
        claims=tuple(labels for labels in host.claims if labels.get(JOB) not in gone),
        listening_ports=host.listening_ports - {port for held in live for port in ports_of(held)},
    )


def _freed(gpu: Gpu, going: Sequence[Reservation], staying: Sequence[Reservation]) -> Gpu:
    whole = gpu.hardware.vram_gb
    if not (back := sum(held.memory_gb or whole for held in going if gpu.index in held.gpus)):
        return gpu
    free = None if gpu.free_gb is None else min(whole, gpu.free_gb + back)
    return replace(gpu, free_gb=free, busy=gpu.busy and any(gpu.index in held.gpus for held in staying))


def _container(hold: Hold, owner: str) -> Container:
    figures = {"gpus": ",".join(map(str, hold.gpus)), "port": hold.port, "master-port": hold.master_port}
    figures["memory-mib"] = round((hold.memory_gb or 0) * 1024)
    labels = {PREFIX + key: str(value) for key, value in figures.items() if value}
    return Container(hold.name, hold.name, True, {OWNER: owner, PLAN: "", JOB: f"planned {hold.name}", **labels})
