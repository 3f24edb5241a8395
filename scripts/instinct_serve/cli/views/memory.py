"""One GPU's memory as a bar."""

from collections.abc import Mapping
from typing import Any

from instinct_serve.cli.text import Page

_WIDTH = 60
# Each part has its own character, so that the bar needs no colour.
_MARKS = {"weights": ("#", "blue"), "overhead": ("+", "yellow"), "cache": ("=", "green"), "unused": (".", "dim")}


def draw_memory(page: Page, fit_json: Mapping[str, Any], slice_gb: float | None = None) -> None:
    vram, cache = slice_gb or fit_json["vram_gb"], fit_json["remaining_for_kv_gb"]
    sizes = {"weights": fit_json["weights_per_gpu_gb"], "overhead": fit_json["overhead_gb"], "cache": max(cache, 0)}
    sizes["unused"] = max(vram - sum(sizes.values()), 0) if cache > 0 else 0
    if cache > 0 and fit_json["full_length_requests"] and not fit_json["kv_cache_tokens"]:  # an encoder keeps none
        sizes |= {"cache": 0, "unused": sizes["unused"] + cache}
    sizes = {name: size for name, size in sizes.items() if size > 0}
    cells = _cells(sizes, max(12, min(_WIDTH, page.width - 4)))
    page.line(f"\nMemory of {'its slice' if slice_gb else 'one GPU'} ({vram:.1f} GiB)", "bold")
    bar = ((_MARKS[name][0] * count, _MARKS[name][1]) for name, count in cells.items())
    page.parts(("  [", None), *bar, ("]", None))
    page.line("  " + "   ".join(f"{_MARKS[name][0]} {name} {size:.1f}" for name, size in sizes.items()))
    page.line(f"  {_capacity(fit_json)}")


def _cells(sizes: Mapping[str, float], width: int) -> dict[str, int]:
    """Every part gets at least one cell; the largest absorbs the rounding."""
    cells = {name: max(1, round(width * size / sum(sizes.values()))) for name, size in sizes.items()}
    cells[max(cells, key=lambda name: cells[name])] += width - sum(cells.values())
    return cells


def _capacity(fit: Mapping[str, Any]) -> str:
    if not fit["weights_fit"]:
        return f"Weights and overhead need {-fit['remaining_for_kv_gb']:.1f} GiB more than vLLM may use."
    requests, length = fit["full_length_requests"], fit["recommended_max_model_len"]
    if not requests:
        return "The cache is too small for a request."
    fits = "request fits" if requests == 1 else "requests fit at once"
    return f"{requests:,} full-length {fits} ({length:,} tokens{'' if requests == 1 else ' each'})."
