"""What the launch machine hears, and what it asks for."""

from dataclasses import dataclass

from instinct_serve.diagnosis.causes import Diagnosis
from instinct_serve.errors import Refusal
from instinct_serve.launch import Checks, FailureReport
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.reservations import Reservation
from instinct_serve.runtimes.seam import Claim, Job, Observation
from instinct_serve.serving.failure import Failure


@dataclass(frozen=True)
class Begun:
    own: tuple[Reservation, ...]  # what this user holds on any of the hosts


@dataclass(frozen=True)
class Placed:
    plan: Plan
    jobs: tuple[Job, ...]


@dataclass(frozen=True)
class Claimed:
    claims: tuple[Claim, ...]


@dataclass(frozen=True)
class Refused:
    refusal: Refusal


@dataclass(frozen=True)
class Kept:
    files: FailureReport


@dataclass(frozen=True)
class Accepted:
    in_time: bool


@dataclass(frozen=True)
class Stopped: ...


@dataclass(frozen=True)
class Seen:
    """Made with the record unlocked, so another process may have moved on from these jobs since."""

    jobs: tuple[Job, ...]
    ranks: tuple[Observation, ...]
    waiting: bool  # whoever only looks stops nothing


@dataclass(frozen=True)
class Observed(Seen):
    healthy: bool
    stall_seconds: float
    trouble: Failure | None = None  # it hangs or keeps crashing


@dataclass(frozen=True)
class Checked(Seen):
    outcome: Checks | Diagnosis
    start_seconds: float | None = None


@dataclass(frozen=True)
class Inspected(Seen):
    """With the whole logs. `suspected` stands unless they show a cause."""

    stalled: bool = False
    suspected: Failure | None = None


@dataclass(frozen=True)
class EndReplaced:
    held: Reservation


@dataclass(frozen=True)
class Place:
    """Fit and place the plan anew. With `releasing`, its GPUs may still hold the last try's memory."""

    releasing: bool = False


@dataclass(frozen=True)
class Start: ...


@dataclass(frozen=True)
class OpenBarrier:
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Check: ...


@dataclass(frozen=True)
class Accept: ...


@dataclass(frozen=True)
class Inspect:
    stalled: bool = False
    suspected: Failure | None = None


@dataclass(frozen=True)
class KeepLogs:
    ranks: tuple[Observation, ...]


@dataclass(frozen=True)
class Offer:
    plan: Plan


@dataclass(frozen=True)
class Remove:
    """Also brings back what the launch has put aside."""

    gently: bool = False


@dataclass(frozen=True)
class Forget:
    """Delete the launch's record, or those of the launches that it replaces."""

    replaced: bool = False


@dataclass(frozen=True)
class Conclude:
    """The endpoint is ready, or has a failure that is reported and not acted on."""

    failure: FailureReport | None = None


Event = Accepted | Begun | Placed | Claimed | Refused | Kept | Stopped | Observed | Checked | Inspected
Action = (
    Accept | EndReplaced | Place | Start | OpenBarrier | Check | Inspect | KeepLogs | Offer | Remove | Forget | Conclude
)
