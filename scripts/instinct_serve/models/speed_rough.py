"""One user's speed from a count of parameters alone, for a list whose checkpoints have not been read."""

from collections.abc import Collection

from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.models.speed_work import item_bytes

# Typical depths: a dense model of 8B parameters has about 36 layers and one of 70B 80; a MoE of 30B 40, and of 1T 70.
_DENSE_DEPTH, _MOE_DEPTH = (19, 0.33), (25, 0.15)
_MORE_IN_A_LAYER = {"mla": "latent_attention_ms", **dict.fromkeys(("sparse_mla", "minimax_m3"), "sparse_attention_ms")}


def rough_tokens_per_s(
    parameters_b: float, active_b: float, precision: str, hardware: Hardware, gpus: int, kinds: Collection[str] = ()
) -> int | None:
    """The terms of `speed.timed` that matter for one short request. None where the GPU's bandwidth is unknown.

    `kinds` are those of data/model_needs.json.
    """
    card, fitted = bundled("gpus")["products"].get(hardware.product), bundled("speed")["constants"]
    if not (card and card["bandwidth_gb_s"]):
        return None
    is_moe = active_b < parameters_b
    gb_per_ms = card["bandwidth_gb_s"] / 1000 * min(1, hardware.vram_gb / card["vram_gb"]) * gpus
    read_ms = active_b * item_bytes(precision) / gb_per_ms
    if not is_moe:
        read_ms *= fitted["dense_int4" if precision == "int4" else "shared_read"]
    else:
        # About half of what a token reads is experts. Where those have 4 bits, the rest keeps 16.
        shared_ms = read_ms if item_bytes(precision) >= 1 else 2 * active_b / gb_per_ms
        is_slow = precision == "int4" and hardware.gfx != "gfx950"
        read_ms = (
            fitted["shared_read"] * shared_ms + fitted["int4_experts" if is_slow else "expert_read"] * read_ms
        ) / 2
    scale, power = _MOE_DEPTH if is_moe else _DENSE_DEPTH
    layer_ms = fitted["layer_ms"] + fitted["all_reduce_ms"] * (gpus > 1) + fitted["routing_ms"] * is_moe
    layer_ms += sum(fitted[name] for kind, name in _MORE_IN_A_LAYER.items() if kind in kinds)
    slowdown = fitted["compressed_attention"] if "deepseek_v4" in kinds else 1
    return round(float(f"{1000 / slowdown / (read_ms + scale * parameters_b**power * layer_ms):.2g}"))
