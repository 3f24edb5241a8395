"""Measure an endpoint at several loads, and judge each against the predicted range."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from instinct_serve.diagnosis.fallbacks import FALLBACK_LINES, slow_fallbacks
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.formats.measurements import remember_measurement
from instinct_serve.formats.prediction_report import prediction_report
from instinct_serve.formats.prompts import Prompts
from instinct_serve.formats.status import Status
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.sources import load_checkpoint
from instinct_serve.models.speed import Speed, Workload
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.speed import speed_of
from instinct_serve.progress import report
from instinct_serve.serving.http import Server
from instinct_serve.serving.measuring import Measured, Run, check_run, measure
from instinct_serve.serving.observed import observed

if TYPE_CHECKING:
    from instinct_serve.serving.endpoint import Endpoint


@dataclass(frozen=True)
class Load:
    concurrencies: Sequence[int]
    input_tokens: int
    output_tokens: int
    rounds: int  # requests for each concurrent stream
    prompts: Prompts | None = None  # in place of random ones; an answer then has at most `output_tokens`


@dataclass(frozen=True)
class Level:
    concurrency: int
    measured: Measured
    predicted: Speed | None

    @property
    def verdict(self) -> str | None:
        """Where the throughput lies, against the predicted range."""
        if self.predicted is None:
            return None
        (low, high), found = self.predicted.output_tokens_per_s_range, self.measured.output_tokens_per_s
        return "below" if found < low else "above" if found > high else "within"


def bench_endpoint(endpoint: "Endpoint", load: Load, with_report: bool = False) -> dict[str, Any]:
    """The command's JSON."""
    server = ready_server(endpoint)[1]
    result = {"name": endpoint.name, "model_id": server.plan.spec.model, **bench(server, load)}
    if with_report:
        result["report"] = prediction_report(server.plan, observed(server, _checkpoint(server)), result)
    return result


def ready_server(endpoint: "Endpoint") -> tuple[Status, Server]:
    status, follower = endpoint._look()
    if status.state != "ready" or follower.server is None:
        then = endpoint.command("wait" if status.state == "starting" else "diagnose")
        message = f"The state of {endpoint.name} is {status.state}."
        raise Refusal("not_ready", message, "Only a ready endpoint can be measured.", next=then)
    return status, follower.server


def bench(server: Server, load: Load) -> dict[str, Any]:
    plan, lengths = server.plan, (load.input_tokens, load.output_tokens)
    runs = [Run(Workload(count, *lengths), load.rounds, load.prompts) for count in load.concurrencies]
    if not runs or load.rounds < 1:
        raise Refusal("usage", "There is nothing to measure.", "Give a concurrency, and 1 or more rounds.")
    check_run(server, max(runs, key=lambda run: run.requests))
    checkpoint, levels = _checkpoint(server), list[Level]()
    for run in runs:
        report(f"{run.workload.concurrency} at once", task="measuring", fraction=len(levels) / len(runs))
        levels.append(_level(server, run, checkpoint))
    last = levels[-1].measured
    single = next((level.measured.tpot_ms for level in levels if level.concurrency == 1), None)
    result = {"input_tokens": last.input_tokens, "output_tokens": last.output_tokens, "levels": [*map(_row, levels)]}
    result |= {**single_stream(plan, single), "warnings": [*_warnings(levels, load)]}
    # A doubt widens the range, so lying within it then says little.
    is_sound = all(one.predicted and not one.predicted.doubts and one.verdict != "below" for one in levels)
    # A launch known only by its labels has no arguments to judge.
    if plan.spec.image and not is_sound:
        lines = server.runtime.search_log(server.container, FALLBACK_LINES)
        result["slow_fallbacks"] = [*map(asdict, slow_fallbacks(lines, plan.spec.env, plan.spec.arguments))]
    return result


def single_stream(plan: Plan, time_per_token_ms: float | None) -> dict[str, float | None]:
    """Each token reads the active weights once. Tensor ranks read at the same time; pipeline stages take turns."""
    hardware, traffic = plan.placement.hardware, plan.explanation.bytes_read_per_token
    bandwidth = bundled("gpus")["products"].get(hardware.product, {})
    limit = None
    if bandwidth.get("bandwidth_gb_s") and traffic:
        share_of_card = min(1, hardware.vram_gb / bandwidth["vram_gb"])
        limit = bandwidth["bandwidth_gb_s"] * 1e9 * share_of_card * plan.spec.tp / traffic
    speed = 1000 / time_per_token_ms if time_per_token_ms else None
    return {
        "single_stream_tokens_per_s": speed and round(speed, 1),
        "bandwidth_limit_tokens_per_s": limit and round(limit, 1),
        "share_of_limit": round(speed / limit, 4) if speed and limit else None,
    }


def _checkpoint(server: Server) -> Checkpoint | None:
    spec, shell = server.plan.spec, server.runtime.shell
    if not spec.image:
        return None
    try:
        return load_checkpoint(spec.model, revision=spec.revision, offline=True, shell=shell, hub_cache=spec.hf_cache)
    except Refusal:
        return None


def _level(server: Server, run: Run, checkpoint: Checkpoint | None) -> Level:
    found = measure(server, run)
    assert found
    workload = Workload(run.workload.concurrency, max(1, found.input_tokens), max(1, found.output_tokens))
    # Real prompts share prefixes and differ in length, which the prediction knows nothing of.
    if not (found.failed or found.others or run.prompts):
        remember_measurement(server.plan, workload, found.tpot_ms, found.output_tokens_per_s)
    # Uncalibrated, or one slow run would make the next look healthy.
    return Level(workload.concurrency, found, speed_of(server.plan, checkpoint, workload))


def _row(level: Level) -> dict[str, Any]:
    found = level.measured
    return {
        "concurrency": level.concurrency,
        "requests": found.requests,
        "failed": found.failed,
        "time_to_first_token_ms": found.first_token_ms,
        "time_to_first_token_p99_ms": found.first_token_p99_ms,
        "time_per_token_ms": found.tpot_ms,
        "output_tokens_per_s": round(found.output_tokens_per_s, 1),
        "predicted_range": level.predicted and list(level.predicted.output_tokens_per_s_range),
        "verdict": level.verdict,
    }


def _warnings(levels: Sequence[Level], load: Load) -> Iterator[str]:
    widest = max(levels, key=lambda level: level.concurrency)
    if others := sum(level.measured.others for level in levels):
        yield f"About {others} requests of other clients ran meanwhile, so these figures are too low."
    elif any(level.verdict == "below" for level in levels):
        yield "It is slower than predicted for this model and GPU. `tune` searches for faster settings."
    if widest.predicted and (most := widest.predicted.most_requests or widest.concurrency) < widest.concurrency:
        yield f"Its cache or --max-num-seqs lets about {most} run at once, and the others wait."
    if load.prompts and len(load.prompts.items) < widest.concurrency * load.rounds:
        yield "The file has fewer prompts than a run has requests. The repeats hit the prefix cache, which flatters."
