"""The phase of a launch, how far it has got, and how long it may stand still."""

import math
from collections import deque

from instinct_serve.diagnosis.phases import read_phase, stall_seconds
from instinct_serve.hardware import GIB
from instinct_serve.launch import Step
from instinct_serve.runtimes.seam import Job, Observation

_PULL_STALL_SECONDS = 1800
# Some engines say nothing until a layer is whole, and one layer can be 10 GB.
_SILENT_PULL_SECONDS = 4 * 3600
_ENGINE_RESTART_SECONDS = 180
_DRAIN_STALL_SECONDS = 2100  # a slice may first wait half an hour for its turn
_RATE_SECONDS = 30


class Meter:
    """Follows one rank. It keeps what single looks cannot show: rates, and layers that have scrolled by."""

    def __init__(self) -> None:
        self._samples: dict[str, deque[tuple[float, float]]] = {}
        self._layers: dict[str, tuple[float, float]] = {}

    def steps(self, seen: Observation, job: Job, now: float) -> list[Step]:
        if seen.engine_down:
            return [Step("starting", "the container engine does not answer", None, _ENGINE_RESTART_SECONDS)]
        if not seen.preparing:
            phase = read_phase(seen.log)
            if phase.name == "downloading" and job.download_bytes:
                return [self._download(seen, job, now)]
            return [Step(phase.name, phase.detail, phase.fraction, stall_seconds(phase.name, seen.log))]
        if "queued" in seen.marks:
            job_id, start = seen.allocation.job_id, seen.allocation.expected_start
            parts = [f"job {job_id}", seen.allocation.reason, start and f"expected to start at {start}"]
            return [Step("queued", "; ".join(filter(None, parts)), None, math.inf)]
        steps = [self._pull(seen, now)] if "pulling" in seen.marks else []
        if "downloading" in seen.marks and (seen.downloaded_bytes or not steps):
            steps.append(self._download(seen, job, now))
        if "asking" in seen.marks and not steps:
            return [Step("checking", "the image's vLLM reads the settings", None, stall_seconds("starting", ()))]
        if "draining" in seen.marks:
            return [Step("draining", "the old server finishes its requests and stops", None, _DRAIN_STALL_SECONDS)]
        doing = "waiting for the other nodes" if "waiting" in seen.marks else "starting the container"
        return steps or [Step("starting", doing, None, stall_seconds("starting", ()))]

    def _download(self, seen: Observation, job: Job, now: float) -> Step:
        done = min(seen.downloaded_bytes, job.download_bytes or seen.downloaded_bytes)
        return self._transfer("downloading", done, job.download_bytes, now, stall_seconds("downloading", ()))

    def _pull(self, seen: Observation, now: float) -> Step:
        """A layer's size is known only once its pull begins, so the total can grow."""
        for layer, (done, size) in seen.layers.items():
            size = size or self._layers.get(layer, (0, 0))[1]
            self._layers[layer] = min(done, size), size
        done, total = (sum(sizes[part] for sizes in self._layers.values()) for part in (0, 1))
        return self._transfer("pulling", done, total, now, _PULL_STALL_SECONDS if total else _SILENT_PULL_SECONDS)

    def _transfer(self, phase: str, done: float, total: float, now: float, patience: float) -> Step:
        samples = self._samples.setdefault(phase, deque())
        samples.append((now, done))
        while len(samples) > 2 and now - samples[0][0] > _RATE_SECONDS:
            samples.popleft()
        rate = (done - samples[0][1]) / (now - samples[0][0]) if now > samples[0][0] else 0
        parts = [f"{_size(done)} of {_size(total)}" if total else _size(done) if done else "beginning"]
        if rate > 0:
            parts += [f"{_size(rate)}/s", *([f"{_duration((total - done) / rate)} left"] if total > done else [])]
        return Step(phase, ", ".join(parts), done / total if total else None, patience)


def _size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
