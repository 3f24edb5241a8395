"""An endpoint's load, from two readings of vLLM's /metrics, and what it calls for."""

from collections.abc import Mapping
from typing import Any

_FULL_CACHE = 0.9
_SLOW_FIRST_TOKEN_MS = 10_000


def load(before: Mapping[str, float], after: Mapping[str, float], seconds: float, own: int) -> dict[str, Any] | None:
    """The gauges are read before our own request, and its `own` tokens are left out of the rate."""
    if "num_requests_running" not in before:
        return None
    firsts, made = before.get("time_to_first_token_seconds_count"), before.get("generation_tokens_total", 0)
    usage = before.get("kv_cache_usage_perc", before.get("gpu_cache_usage_perc"))
    waited = before.get("time_to_first_token_seconds_sum", 0)
    return {
        "running": round(before["num_requests_running"]),
        "waiting": round(before.get("num_requests_waiting", 0)),
        "kv_cache_usage": None if usage is None else round(usage, 3),
        "preemptions": round(before.get("num_preemptions_total", 0)),
        "time_to_first_token_ms": round(1000 * waited / firsts, 1) if firsts else None,
        "output_tokens_per_s": round(max(after.get("generation_tokens_total", 0) - made - own, 0) / seconds, 1),
    }


def advice(figures: Mapping[str, Any]) -> str | None:
    is_full = (figures["kv_cache_usage"] or 0) >= _FULL_CACHE
    if is_full and (figures["waiting"] or figures["preemptions"]):
        return "The cache is full and holds requests back: give it more GPUs, or try `-- --kv-cache-dtype fp8`."
    if figures["waiting"] > figures["running"] / 4 and figures["running"]:
        return "Requests wait though the cache has room: raise --max-num-seqs or --max-num-batched-tokens."
    if figures["preemptions"]:
        return "The cache has run full since the start, and requests were computed twice: more GPUs would end that."
    if (figures["time_to_first_token_ms"] or 0) > _SLOW_FIRST_TOKEN_MS:
        return "First tokens take over 10 s on average: prompts are long or have queued, and a replica would help."
    return None
