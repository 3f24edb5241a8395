"""What `models` lists."""

from collections import Counter
from typing import Any

from instinct_serve.diagnosis.needs import kinds_of
from instinct_serve.diagnosis.setup import Setup
from instinct_serve.hardware import Hardware
from instinct_serve.hosts.checks import gpu_refusal
from instinct_serve.hosts.facts import Host
from instinct_serve.models.speed_rough import rough_tokens_per_s
from instinct_serve.recipes.catalog import Catalog
from instinct_serve.recipes.listing import Offer, list_models
from instinct_serve.recipes.selection import suggest

_TOO_LARGE_SHOWN = 3


def listed(catalog: Catalog, hardware: Hardware, count: int, text: str) -> dict[str, Any]:
    listing = list_models(catalog, hardware, count, text)
    result: dict[str, Any] = {
        "product": hardware.product,
        "gpu_count": count,
        "models": [_entry(offer, hardware) for offer in listing.offers],
        "model_count": len(listing.offers),
        "too_large_count": len(listing.too_large),
        "warnings": list(catalog.warnings),
    }
    if not listing.offers:
        result["too_large"] = list(listing.too_large[:_TOO_LARGE_SHOWN])
        result["suggestions"] = [] if listing.too_large else list(suggest(catalog, text))
    return result


def usual_gpus(host: Host) -> tuple[Hardware, int]:
    """The commonest kind of GPU, and how many there are."""
    if refusal := gpu_refusal(host):
        refusal.fix += " For hardware that is not at hand, add --gpu mi300x."
        raise refusal
    usable = [gpu.hardware for gpu in host.gpus if gpu.allowed] or [gpu.hardware for gpu in host.gpus]
    kind, count = Counter((one.product, round(one.vram_gb)) for one in usable).most_common(1)[0]
    return next(one for one in usable if (one.product, round(one.vram_gb)) == kind), count


def _entry(offer: Offer, hardware: Hardware) -> dict[str, Any]:
    about, speed = offer.summary, None
    if about.parameters_b and about.active_b and offer.precision and offer.gpus:
        kinds = kinds_of(Setup(model=offer.model_id))
        speed = rough_tokens_per_s(about.parameters_b, about.active_b, offer.precision, hardware, offer.gpus, kinds)
    rare = {"variant": offer.variant, "emulated": offer.emulated, "needs_nightly": offer.needs_nightly}
    usual = {"model_id": offer.model_id, "precision": offer.precision, "gpus": offer.gpus, "verified": offer.verified}
    figures: dict[str, Any] = {"parameters_b": about.parameters_b, "context_length": about.context_length}
    figures |= {"tool_calling": about.tool_calling, "rough_tokens_per_s": speed}
    return usual | figures | {key: value for key, value in rare.items() if value}
