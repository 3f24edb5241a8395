"""What runs of a stack, and the steps that make it match its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from instinct_serve.hosts.target import Target
from instinct_serve.planning.change import Running
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.stack.declared import SPARE, Service, Stack


@dataclass(frozen=True)
class Instance:
    """What has one name and one service's label: a launch, with the change to it that may be under way."""

    service: str
    name: str
    targets: tuple[Target, ...]
    identities: frozenset[str]  # of every rank
    declared: str  # of the newest launch
    model: str
    gpus: tuple[int, ...] = ()
    port: int | None = None
    memory_gb: float | None = None
    live: bool = False
    pending: bool = False  # nobody has seen how its start ended
    is_changing: bool = False
    created_at: float = 0
    running: Running | None = None  # read only where the file asks for something else


@dataclass(frozen=True)
class Step:
    service: str
    action: str  # start, keep, update or stop
    targets: tuple[Target, ...]
    current: Instance | None = None
    plan: Plan | None = None  # what to launch
    successor: Instance | None = None  # launched already, beside the current one
    beside: bool = False  # the current one serves until the new one is proved

    @property
    def subject(self) -> Instance | None:
        """What the step follows, when it launches nothing."""
        return None if self.plan else self.successor or self.current


@dataclass(frozen=True)
class GatewayStep:
    action: str
    target: Target
    port: int
    new_key: bool = False
    new_origins: tuple[str, ...] | None = None


@dataclass(frozen=True)
class StackPlan:
    stack: Stack
    steps: tuple[Step, ...]
    gateways: tuple[GatewayStep, ...] = ()  # more than one when it moves to another host
    vram_gb: Mapping[str, float] = field(default_factory=dict)  # of one GPU, by host
    warnings: tuple[str, ...] = ()

    @property
    def changes_nothing(self) -> bool:
        gateways_stay = all(
            one.action == "keep" and not one.new_key and one.new_origins is None for one in self.gateways
        )
        return gateways_stay and all(step.action == "keep" for step in self.steps)

    def to_dict(self) -> dict[str, object]:
        """What `apply` shows before the yes."""
        from instinct_serve.formats.stack_reports import planned

        return planned(self)


def settled_step(service: Service, instances: Sequence[Instance]) -> Step:
    """What the labels alone decide. A start or an update that follows no launch has yet to be planned."""
    own = sorted((one for one in instances if is_of(one, service)), key=lambda one: (not one.live, one.created_at))
    serving = [one for one in own if one.live or one.pending]
    current = next(iter(serving), None) or next((one for one in own if one.name == service.container), None)
    if current and current in serving:
        if successor := next((one for one in serving[1:] if one.declared == service.digest), None):
            return Step(service.name, "update", service.targets, current, successor=successor, beside=True)
        if current.declared == service.digest:
            action = "update" if current.is_changing else "start" if current.pending else "keep"
            return Step(service.name, action, service.targets, current)
    return Step(service.name, "update" if current and current.live else "start", service.targets, current)


def needs_plan(step: Step, service: Service) -> bool:
    subject = step.subject
    return not (subject and subject.declared == service.digest and (subject.live or subject.pending))


def is_of(instance: Instance, service: Service) -> bool:
    hosts = [target.host for target in instance.targets]
    return instance.service == service.name and hosts == [target.host for target in service.targets]


def surplus(steps: Sequence[Step], instances: Sequence[Instance]) -> list[Instance]:
    """What no service has a use for. One launch is seen twice where a host goes by two names."""
    seen = {name for step in steps for one in (step.current, step.successor) if one for name in one.identities}
    found = []
    for one in instances:
        if not one.identities & seen:
            found.append(one)
            seen |= one.identities
    return found


def spare_name(service: Service, current: Instance) -> str:
    return service.container + SPARE * (current.name == service.container)
