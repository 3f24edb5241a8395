"""Reach all the ranks of a launch at once. Each is tried before an error from one of them is raised."""

from collections.abc import Callable
from typing import TypeVar

from instinct_serve import background
from instinct_serve.hosts.connect import Connections
from instinct_serve.launch import Launch
from instinct_serve.runtimes.seam import GLANCE, Job, Observation, Runtime, runtime_for

Value = TypeVar("Value")


def runtime_of(launch: Launch, rank: int, connections: Connections) -> Runtime:
    return runtime_for(launch.plan.nodes[rank], connections.to(launch.targets[rank]))


def on_each(launch: Launch, connections: Connections, work: Callable[[Runtime, Job], Value]) -> tuple[Value, ...]:
    pairs = [(runtime_of(launch, rank, connections), job) for rank, job in enumerate(launch.jobs)]
    return tuple(background.each(lambda pair: work(*pair), pairs))


def observe(
    launch: Launch, connections: Connections, patience: float = 0, log: tuple[int, int] = GLANCE
) -> tuple[Observation, ...]:
    return on_each(
        launch, connections, lambda runtime, job: runtime.observe(job, launch.plan.spec.model, patience, log)
    )
