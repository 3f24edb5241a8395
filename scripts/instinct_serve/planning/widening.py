"""Weights that vLLM widens as it loads them, on a GPU that has no kernel for their precision."""

from collections.abc import Mapping
from dataclasses import replace

from instinct_serve.hardware import GIB, Hardware
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.recipes.gpus import gpu_config
from instinct_serve.recipes.workarounds import covers
from instinct_serve.versions import Version


def as_loaded(
    checkpoint: Checkpoint, hardware: Hardware, version: Version | None, env: Mapping[str, str]
) -> tuple[Checkpoint, tuple[str, ...]]:
    """The checkpoint with the size that it has in GPU memory, at most, and a warning if that is not its files'."""
    rule = gpu_config(hardware)["precision"].get("widened_at_load", {}).get(checkpoint.precision)
    if not (rule and covers(rule, version) and env.get(rule["variable"], "1").lower() in ("1", "true")):
        return checkpoint, ()
    loaded = round(checkpoint.weight_bytes * rule["factor"])
    warning = (
        f"vLLM widens these weights to BF16 as it loads them, so the fit counts {loaded / GIB:.0f} GiB. "
        f"--env {rule['variable']}=0 keeps them at {checkpoint.weight_bytes / GIB:.0f} GiB, and is much slower."
    )
    return replace(checkpoint, weight_bytes=loaded), (warning,)
