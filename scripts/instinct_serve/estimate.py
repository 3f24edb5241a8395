"""Predict a model's memory without downloading it."""

from dataclasses import dataclass, replace
from typing import Any

from instinct_serve.arguments import Argument, Arguments, layer
from instinct_serve.errors import Refusal
from instinct_serve.gather import configured
from instinct_serve.hardware import GIB, Hardware, named_hardware
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.companions import ADAPTER, Companion, companion_on_host, companion_on_hub
from instinct_serve.models.fit import Demand, EngineSettings, demand_of, settings_from
from instinct_serve.models.lora import rank_of
from instinct_serve.models.names import DEFAULT_MODEL, is_folder, normalize_model
from instinct_serve.models.overhead import utilization
from instinct_serve.models.parallel import split_problem
from instinct_serve.models.sources import load_checkpoint
from instinct_serve.planning.adapters import lora_arguments
from instinct_serve.planning.companions import companion, draft_of
from instinct_serve.planning.fit import FitCheck, check_fit
from instinct_serve.planning.lora_modules import adapters_in
from instinct_serve.planning.request import USER, Request
from instinct_serve.planning.widening import as_loaded
from instinct_serve.runtimes import inspect_host
from instinct_serve.shell import Shell
from instinct_serve.versions import Version, format_version, image_version, parse_version

# No device is near this; a larger figure was given in MiB or bytes.
_MOST_VRAM_GB = 4096


@dataclass(frozen=True)
class Estimate:
    checkpoint: Checkpoint
    arguments: Arguments
    settings: EngineSettings
    demand: Demand
    check: FitCheck  # with no fit where there is no GPU
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        checkpoint, settings, demand, fit = self.checkpoint, self.settings, self.demand, self.check.fit
        no_gpu = "No Instinct GPU was found, so there is no fit. Give --gpu NAME, --vram-gb N or --host."
        refused = [f"vLLM would not start. {why}"] if (why := split_problem(checkpoint, settings)) else []
        return {
            "model_id": checkpoint.model_id,
            "revision": checkpoint.revision,
            "source": checkpoint.source,
            "precision": checkpoint.precision,
            "weight_memory_gb": round(checkpoint.weight_bytes / GIB, 2),
            "cache_layout": demand.layout.describe(),
            "kv_cache_bytes_per_token": demand.kv_cache_bytes_per_token,
            "kv_cache_bytes_per_request_per_gpu": demand.kv_cache_bytes_per_request_per_gpu,
            "max_model_len": demand.max_model_len,
            "tensor_parallel_size": settings.tp,
            "gpu_memory_utilization": utilization(settings),
            "vllm_version": format_version(settings.vllm_version) if settings.vllm_version else None,
            "fit": fit.to_json() | ({"verdict": "no"} if refused else {}) if fit else None,
            "warnings": [*refused, *self.warnings, *(fit.warnings if fit else (*demand.warnings, no_gpu))],
        }


def estimate(
    request: Request,
    vram_gb: float | None,
    version: str | None,
    target: Target,
    is_named: bool,
    connections: Connections,
) -> Estimate:
    request = configured(request, [target], connections)
    model = normalize_model(request.model or DEFAULT_MODEL)
    sizes = {"tensor": request.tp, "pipeline": request.pp, "data": request.dp}
    layout = [Argument(f"--{kind}-parallel-size", (str(size),), USER) for kind, size in sizes.items() if size]
    task = [Argument("--runner", ("pooling",), USER)] * (request.task not in (None, "chat"))
    arguments = layer(layout, task, request.arguments)
    settings = settings_from(arguments, _version(version or request.image), request.variables)
    hardware = named_hardware(request.gpu) if request.gpu is not None else None
    if vram_gb:
        if not 0 < vram_gb <= _MOST_VRAM_GB:
            raise Refusal("usage", f"--vram-gb is above {_MOST_VRAM_GB}.", "Give one GPU's memory in GiB, such as 192.")
        hardware = Hardware("unknown", "unknown", vram_gb)
    # With the GPU given, only a folder or --host itself is a reason to connect.
    shell = connections.to(target) if not hardware or is_named or (is_folder(model) and target.host) else None
    if shell and not hardware:
        gpus = inspect_host(shell, target.label).gpus
        usable = [gpu for gpu in gpus if gpu.allowed] or gpus
        hardware = min((gpu.hardware for gpu in usable), key=lambda kind: kind.vram_gb, default=None)
    checkpoint = load_checkpoint(
        model, revision=request.revision, offline=request.offline, shell=shell, hub_cache=request.hf_cache
    )
    draft = _read(draft_of(arguments, request.binds), request, shell)
    checkpoint = replace(checkpoint, draft=draft)
    if adapters := adapters_in(arguments):
        read = {name: _read(companion(ADAPTER, one, request.binds), request, shell) for name, one in adapters.items()}
        ranks = {name: rank_of(found.config) if found else 0 for name, found in read.items()}
        engine = layer(arguments, lora_arguments(ranks, arguments))
        settings = settings_from(engine, settings.vllm_version, request.variables)
    widened: tuple[str, ...] = ()
    if hardware:
        checkpoint, widened = as_loaded(checkpoint, hardware, settings.vllm_version, request.variables)
    demand = demand_of(checkpoint, settings, *([hardware.vram_gb] if hardware else []))
    check = check_fit(checkpoint, hardware, settings, bool(settings.max_model_len)) if hardware else FitCheck()
    return Estimate(checkpoint, arguments, settings, demand, check, widened)


def _read(wanted: Companion | None, request: Request, shell: Shell | None) -> Checkpoint | None:
    """None where an allowance must stand in for it."""
    if wanted is None:
        return None
    try:
        held = companion_on_host(wanted, shell, request.hf_cache, request.model)
        return held or companion_on_hub(wanted, request.offline)
    except Refusal as refusal:
        if refusal.code == "host_unreachable":
            raise
        return None


def _version(text: str | None) -> Version | None:
    if text is None or text.strip().lower().rpartition(":")[2] in ("latest", "nightly"):
        return None
    if version := parse_version(text) or image_version(text):
        return version
    raise Refusal("usage", f"{text[:80]!r} is not a vLLM version.", "Give --vllm-version one such as 0.33.0.")
