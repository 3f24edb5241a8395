"""Reach all the ranks of a launch at once. Each is tried before an error from one of them is raised."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from instinct_serve import background
from instinct_serve.formats import records
from instinct_serve.hosts.connect import Connections
from instinct_serve.launch import Launch
from instinct_serve.planning.plan import API_KEY
from instinct_serve.runtimes.seam import GLANCE, Job, Observation, Runtime, runtime_for
from instinct_serve.serving.secrets import masked

Value = TypeVar("Value")


def runtime_of(launch: Launch, rank: int, connections: Connections) -> Runtime:
    return runtime_for(launch.plan.nodes[rank], connections.to(launch.targets[rank]), connections.deadline)


def on_each(launch: Launch, connections: Connections, work: Callable[[Runtime, Job], Value]) -> tuple[Value, ...]:
    pairs = [(runtime_of(launch, rank, connections), job) for rank, job in enumerate(launch.jobs)]
    return tuple(background.each(lambda pair: work(*pair), pairs))


def observe(
    launch: Launch, connections: Connections, patience: float = 0, log: tuple[int, int] = GLANCE, lease: float = 0
) -> tuple[Observation, ...]:
    seen = on_each(
        launch, connections, lambda runtime, job: runtime.observe(job, launch.plan.spec.model, patience, log, lease)
    )
    # The runtime masks what a container was given. Before there is one, only this machine knows the secrets.
    key = records.api_key(launch) if any(rank.job_output for rank in seen) else None
    return tuple(
        replace(one, job_output=tuple(masked("\n".join(one.job_output), launch.plan, key).splitlines())) for one in seen
    )


def secrets_of(launch: Launch, connections: Connections) -> dict[str, str]:
    """The values that its container was given. With no container, only the key is left."""
    head, key = observe(launch, connections, log=(1, 1))[0], records.api_key(launch)
    variables = runtime_of(launch, 0, connections).variables(head.container) if head.container else {}
    return variables | ({API_KEY: key} if key else {})
