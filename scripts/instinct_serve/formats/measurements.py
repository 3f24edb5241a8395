"""What `bench` measured, kept for each model and kind of GPU to calibrate later predictions."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from instinct_serve import shapes
from instinct_serve.errors import Refusal
from instinct_serve.files import write_whole
from instinct_serve.models.speed import Workload
from instinct_serve.models.speed_calibration import Calibration, Measurement
from instinct_serve.paths import state_home
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.speed import measurement_of

MEASUREMENTS_FORMAT = 1
_MOST_KEPT = 48


@dataclass(frozen=True)
class _Stored:
    image: str
    vllm_args: tuple[str, ...]
    vram_gb: float
    concurrency: int
    input_len: int
    output_len: int
    tpot_ms: float
    output_tokens_per_s: float
    cache_gb: float | None = None


def calibration_for(plan: Plan) -> Calibration:
    """For `speed_of`. A file that cannot be read counts as empty: the prediction then has its usual range."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        stored = json.loads(_path(plan).read_bytes())
        if stored["format"] == MEASUREMENTS_FORMAT:
            return tuple(one for entry in stored["measurements"][-_MOST_KEPT:] for one in _from_json(entry))
    return ()


def remember_measurement(plan: Plan, workload: Workload, tpot_ms: float, output_tokens_per_s: float) -> None:
    """It replaces an earlier run of the same settings and workload. One that could calibrate nothing is not kept."""
    new = measurement_of(plan, workload, tpot_ms, output_tokens_per_s)
    # A launch that is known only by its labels has no image, and no arguments either.
    if plan.is_group or not plan.spec.image or not _is_sound(new):
        return
    earlier = (one for one in calibration_for(plan) if _setting(one) != _setting(new))
    kept = [_to_json(one) for one in (*earlier, new)][-_MOST_KEPT:]
    with contextlib.suppress(OSError):
        stored = {"format": MEASUREMENTS_FORMAT, **_subject(plan), "measurements": kept}
        write_whole(_path(plan), json.dumps(stored, indent=1), mode=0o600)


def _subject(plan: Plan) -> dict[str, str]:
    return {"model_id": plan.spec.model, "gpu": plan.placement.hardware.product}


def _path(plan: Plan) -> Path:
    name = hashlib.sha256(json.dumps(_subject(plan)).encode()).hexdigest()[:16]
    return state_home() / "measurements" / f"{name}.json"


def _setting(run: Measurement) -> Measurement:
    return replace(run, cache_gb=None, tpot_ms=0, output_tokens_per_s=0)


def _is_sound(run: Measurement) -> bool:
    return all(0 < figure < math.inf for figure in (run.tpot_ms, run.output_tokens_per_s, run.vram_gb))


def _to_json(run: Measurement) -> dict[str, object]:
    load = run.workload.concurrency, run.workload.input_len, run.workload.output_len
    return asdict(
        _Stored(run.image, run.arguments, run.vram_gb, *load, run.tpot_ms, run.output_tokens_per_s, run.cache_gb)
    )


def _from_json(entry: object) -> Iterator[Measurement]:
    with contextlib.suppress(ValueError, Refusal):
        one = shapes.read(_Stored, entry)
        load, figures = Workload(one.concurrency, one.input_len, one.output_len), (one.tpot_ms, one.output_tokens_per_s)
        if _is_sound(run := Measurement(one.image, one.vllm_args, one.vram_gb, one.cache_gb, load, *figures)):
            yield run
