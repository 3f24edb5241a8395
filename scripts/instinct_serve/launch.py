"""A Launch: a Plan under way, with all that a later process needs to carry on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

from instinct_serve.hosts.target import Target
from instinct_serve.planning.fixes import Fix
from instinct_serve.planning.plan import Plan
from instinct_serve.runtimes.seam import Allocation, Job


class Checks(TypedDict, total=False):
    """What was proved of one start of the container."""

    started_at: str
    served_model_name: str
    max_model_len: int | None
    chat: bool
    answer: dict[str, str]
    tool_call_parsed: bool | None
    logged_gb: float | None
    logged_tokens: int | None
    checks: list[dict[str, str]]
    verified_tokens: int | None
    warnings: list[str]


class FailureReport(TypedDict, total=False):
    code: str
    cause: str
    message: str
    fix: str
    evidence: list[str]
    details: dict[str, str]
    rank: int
    failed_host: str
    log: str
    rolled_back: bool  # set once it is known whether what a change replaced answers again
    next_plan: str
    offer: str
    report: str


@dataclass(frozen=True)
class Launch:
    plan: Plan
    id: str = ""  # empty when only the labels are known; such a launch is watched, never changed
    jobs: tuple[Job, ...] = ()
    asked_digest: str = ""
    state: str = "starting"  # starting, ready or failed
    retry: bool = True
    tried: tuple[str, ...] = ()  # one key for each try that failed
    fixes: tuple[Fix, ...] = ()
    hosts_not_named: int = 0  # of a group that is known only by its labels
    activity: str = ""  # changes when anything moves
    active_at: float = 0
    checks: Checks = field(default_factory=lambda: Checks())
    failure: FailureReport = field(default_factory=lambda: FailureReport())  # while starting: the next try is due
    previous: "Launch | None" = None  # what it replaces, which stays resumable until this one is ready
    before: Plan | None = None  # what `rollback` returns to
    start_seconds: float | None = None

    @property
    def targets(self) -> list[Target]:
        return [node.target or Target() for node in self.plan.nodes]

    def located(self, given: Allocation) -> "Launch":
        """With the job, the node and the port that a scheduler has given it."""
        if not given.job_id:
            return self
        node = replace(self.plan.nodes[0], address=given.address)
        plan = self.plan.with_placement(nodes=(node,), port=given.port or self.plan.placement.port)
        return replace(self, plan=plan, jobs=(replace(self.jobs[0], slurm_id=given.job_id, node=given.node),))

    def with_targets(self, targets: Sequence[Target]) -> "Launch":
        nodes = tuple(replace(node, target=target) for node, target in zip(self.plan.nodes, targets, strict=True))
        return replace(self, plan=self.plan.with_placement(nodes=nodes))


@dataclass(frozen=True)
class Step:
    """Something that a launch is doing now. A pull and a download can be two steps at once."""

    phase: str
    text: str
    fraction: float | None
    stall_seconds: float
