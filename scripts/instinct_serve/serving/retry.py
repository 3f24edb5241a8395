"""What to try after a failure, and what needs the user's yes first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from instinct_serve.changes import Change
from instinct_serve.diagnosis.remedies import remedies
from instinct_serve.launch import Launch
from instinct_serve.planning.fixes import Fix, memory_flags, overrides_user, with_remedy
from instinct_serve.planning.plan import Plan
from instinct_serve.serving.failure import Failure
from instinct_serve.serving.setup import setup_of

MOST_RETRIES = 3


@dataclass(frozen=True)
class NextStep:
    """The plan of the next try. With `needs_yes` it is only offered."""

    plan: Plan
    fix: Fix | None = None
    needs_yes: bool = False


def try_key(plan: Plan) -> str:
    """Tells tries apart. Starting again after an interruption counts as a plan of its own, once for each kind."""
    resumed = sorted({change.what for change in plan.explanation.changes if change.what in ("download", "launch")})
    return ":".join(
        [plan.digest, str(plan.placement.port), *(",".join(map(str, node.gpus)) for node in plan.nodes), *resumed]
    )


def next_step(launch: Launch, failure: Failure) -> NextStep | None:
    """`launch.tried` includes the try that just failed."""
    steps = [step for step in _steps(launch.plan, failure) if _is_new(step, launch, failure)]
    allowed = [step for step in steps if not step.needs_yes]
    if allowed and launch.retry and len(launch.tried) <= MOST_RETRIES:
        return allowed[0]
    return replace((allowed or steps)[0], needs_yes=True) if steps else None


def _is_new(step: NextStep, launch: Launch, failure: Failure) -> bool:
    # Other GPUs are found only by the next look at the host, which is checked then.
    return failure.diagnosis.cause == "gpu_memory_in_use" or try_key(step.plan) not in launch.tried


def _steps(plan: Plan, failure: Failure) -> Iterator[NextStep]:
    diagnosis, spec, place = failure.diagnosis, plan.spec, plan.placement
    if failure.interrupted:
        why = f"{diagnosis.message} It was started again, which costs the time so far."
        yield NextStep(plan.noting(Change("launch", why)))
    elif diagnosis.cause == "download_failed" and not diagnosis.details.get("lasting"):
        yield NextStep(plan.noting(Change("download", "The download failed and was resumed; finished files are kept.")))
    elif diagnosis.cause == "port_in_use":
        why = f"Port {place.port} was taken at the last moment, so the next free one is used."
        moved = plan.with_placement(port=place.port % 65535 + 1, master_port=place.master_port + plan.is_group)
        yield NextStep(moved.noting(Change("--port", why)), needs_yes="port" in place.pinned)
    elif diagnosis.cause == "gpu_memory_in_use":
        yield from [NextStep(plan)] * ("gpus" not in place.pinned)
    else:
        for remedy in remedies(diagnosis.cause, diagnosis.details, setup_of(plan, diagnosis.setup)):
            changed = replace(plan, spec=with_remedy(spec, remedy)).noting(Change(remedy.what, remedy.why))
            # On a GPU that was shared by force, a flag makes up for the neighbour, who may be gone next time.
            is_lasting = not (remedy.set_arguments and place.force and "gpus" in place.pinned)
            fix = Fix(remedy, spec.tp, memory_flags(spec.arguments)) if is_lasting else None
            yield NextStep(changed, fix, remedy.needs_consent or overrides_user(spec, remedy))
