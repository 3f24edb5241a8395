"""What `detect` and `validate` say of a host."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from instinct_serve.errors import Refusal
from instinct_serve.hardware import Hardware
from instinct_serve.hosts import gpu_checks
from instinct_serve.hosts.autofix import AppliedFix
from instinct_serve.hosts.checks import gpu_refusal
from instinct_serve.hosts.facts import Gpu, Host
from instinct_serve.hosts.findings import Report
from instinct_serve.planning.reservations import given_gpus

# With more devices than this, each entry leaves out what the summary says, to keep the result short.
_LISTED_IN_FULL = 16


def detected(host: Host) -> dict[str, Any]:
    if refusal := gpu_refusal(host):
        raise Refusal(refusal.code, refusal.message, refusal.fix, **describe(host))
    return describe(host)


def validated(host: Host, report: Report, fixes: Sequence[AppliedFix]) -> dict[str, Any]:
    result = {
        "host": host.label,
        "ready": report.ready,
        "errors": [finding.to_json() for finding in report.errors],
        "warnings": [finding.to_json() for finding in report.warnings],
        "fixes_applied": [fix.to_json() for fix in fixes],
    }
    if not report.ready:
        raise report.errors[0].refusal(**result)
    return result


def describe(host: Host) -> dict[str, Any]:
    """The summary is of the commonest kind of device, with the size that every device of that kind has."""
    kinds = Counter(_kind(gpu) for gpu in host.gpus)
    usual = [gpu for gpu in host.gpus if _kind(gpu) == kinds.most_common(1)[0][0]]
    hardware = min((gpu.hardware for gpu in usual), key=lambda kind: kind.vram_gb, default=None)
    hardware = hardware or Hardware("unknown", "unknown", 0)
    brief = len(host.gpus) > _LISTED_IN_FULL
    notes = (*gpu_checks.products(host), *gpu_checks.visibility(host)) if host.gpus else ()
    given = {index: {"given_to": name} for index, name in given_gpus(host).items()}
    return {
        "host": host.label,
        "gfx_version": hardware.gfx,
        "product": hardware.product,
        "vram_gb": hardware.vram_gb,
        "gpu_count": len(host.gpus),
        "free_gpu_count": sum(gpu.allowed and not gpu.busy and gpu.index not in given for gpu in host.gpus),
        "partition": usual[0].partition if usual else None,
        "rocm_version": host.rocm_version or "unknown",
        "driver_version": host.driver.version,
        "gpus": [_entry(gpu, brief and gpu in usual) | given.get(gpu.index, {}) for gpu in host.gpus],
        "warnings": [note.message for note in notes],
    }


def _kind(gpu: Gpu) -> tuple[str, str | None]:
    return gpu.hardware.product, gpu.partition


def _entry(gpu: Gpu, brief: bool) -> dict[str, Any]:
    entry = {"index": gpu.index, "free_gb": gpu.free_gb, "render_node": gpu.render_node, "partition": gpu.partition}
    if brief:
        return entry | ({"busy": True} if gpu.busy else {}) | ({} if gpu.allowed else {"allowed": False})
    return entry | {
        "product": gpu.hardware.product,
        "gfx_version": gpu.hardware.gfx,
        "vram_gb": gpu.hardware.vram_gb,
        "busy": gpu.busy,
        "allowed": gpu.allowed,
        "hip_index": gpu.hip_index,
        "pci_address": gpu.pci_address,
    }
