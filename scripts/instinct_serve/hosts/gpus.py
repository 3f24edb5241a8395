"""Join what the KFD tree and amd-smi say into one list of Instinct GPUs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from instinct_serve.files import bundled
from instinct_serve.hardware import GIB, Hardware
from instinct_serve.hosts.device import Device
from instinct_serve.hosts.facts import DeviceFile, Gpu
from instinct_serve.hosts.visibility import after_rocr, visible_positions

_MIB = 2**20
_PARTS = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4}  # and CPX: one for each compute die


def join(kfd: Sequence[Device], smi: Sequence[Device]) -> list[Device]:
    """Every AMD GPU, each with its amd-smi number. Where both sources speak, the kernel's word stands."""
    if not kfd:
        return [_with_identity_of_card(device, smi) for device in smi]
    in_pci_order = sorted(kfd, key=lambda device: (device.pci_address or "", device.hip_index))
    twins = _twins(in_pci_order, smi)
    numbered = all(twins)
    return [
        replace(_filled(device, twin), smi_index=twin.smi_index if numbered and twin else position)
        for position, (device, twin) in enumerate(zip(in_pci_order, twins, strict=True))
    ]


def instinct_gpus(
    devices: Sequence[Device], variables: Mapping[str, str], device_files: Sequence[DeviceFile]
) -> tuple[Gpu, ...]:
    in_hip_order = sorted(_within_reach(devices, device_files), key=lambda device: device.hip_index or 0)
    uuids = [device.uuid for device in in_hip_order]
    visible = visible_positions(variables, uuids)
    numbers = {in_hip_order[position].smi_index: at for at, position in enumerate(after_rocr(variables, uuids))}
    allowed = {in_hip_order[position].smi_index for position in visible}
    gpus = []
    for device in devices:
        siblings = [other for other in devices if device.card and other.card == device.card] or [device]
        if gpu := _gpu(device, siblings, allowed=device.smi_index in allowed):
            gpus.append(replace(gpu, process_index=None if gpu.hip_index is None else numbers.get(device.smi_index)))
    return tuple(sorted(gpus, key=lambda gpu: gpu.index))


def _within_reach(devices: Sequence[Device], device_files: Sequence[DeviceFile]) -> Sequence[Device]:
    """A scheduler or a container may leave only some render nodes. The runtime then numbers those from 0."""
    for paths in ({file.path for file in device_files if file.usable}, {file.path for file in device_files}):
        left = [device for device in devices if device.render_node in paths]
        if any(map(_product, left)):
            return left
    return devices


def other_gpus(devices: Sequence[Device]) -> tuple[str, ...]:
    return tuple(name for device in devices if not _product(device) and (name := device.name or device.gfx))


def product_with_id(device_id: str | None) -> str | None:
    table = bundled("gpus")
    listed = (product for product, facts in table["products"].items() if device_id in facts["device_ids"])
    product: str | None = next(listed, table["other_device_ids"].get(device_id))
    return product


def _twins(kfd: Sequence[Device], smi: Sequence[Device]) -> list[Device | None]:
    """amd-smi's entry for each KFD node. It may give no addresses, or one address to all partitions of a card."""
    by_address = {device.pci_address: device for device in smi if device.pci_address}
    if len(by_address) == len(smi) and all(device.pci_address in by_address for device in kfd):
        return [by_address[device.pci_address or ""] for device in kfd]
    if len(kfd) == len(smi) and all(twin.card in (None, device.card) for device, twin in zip(kfd, smi, strict=True)):
        return list(smi)
    return [by_address.get(device.pci_address or "") if len(by_address) == len(smi) else None for device in kfd]


def _filled(device: Device, twin: Device | None) -> Device:
    if twin is None:
        return device
    gaps: dict[str, Any] = {f.name: getattr(twin, f.name) for f in fields(Device) if getattr(device, f.name) is None}
    return replace(device, **gaps, usage=device.usage + twin.usage)


def _with_identity_of_card(device: Device, devices: Sequence[Device]) -> Device:
    """amd-smi may describe only the first partition of a card."""
    first = next((other for other in devices if device.card and other.card == device.card and other.device_id), device)
    return replace(device, device_id=device.device_id or first.device_id, gfx=device.gfx or first.gfx)


def _product(device: Device) -> str | None:
    """By PCI id. An id that is newer than data/gpus.json still counts when its architecture is an Instinct one."""
    if product := product_with_id(device.device_id):
        return product
    products = bundled("gpus")["products"]
    named = re.search(r"MI\d{3}[A-Z]?(?![A-Z])", (device.name or "").upper())
    if named and (named[0] in products or device.gfx):
        return named[0]
    if any(device.gfx == facts["gfx"] for facts in products.values()):
        return f"Instinct {device.device_id or device.gfx}"
    return None


def _gpu(device: Device, siblings: Sequence[Device], allowed: bool) -> Gpu | None:
    product = _product(device)
    table = bundled("gpus")
    facts = table["products"].get(product, {})
    gfx = facts.get("gfx") or device.gfx
    if not product or not gfx:
        return None
    mode, parts = _partitioning(device, siblings, facts.get("xcds"))
    vram = _vram_bytes(device, parts, facts.get("vram_gb", 0) * GIB)
    used, busy = _use(device, siblings, parts, vram)
    return Gpu(
        index=device.smi_index or 0,
        hardware=Hardware(product, gfx, round(vram / GIB, 2)),
        free_gb=None if used is None else round(max(0, vram - used) / GIB, 2),
        busy=busy,
        allowed=allowed,
        render_node=device.render_node,
        hip_index=device.hip_index,
        pci_address=device.pci_address,
        partition=mode,
        virtual=device.device_id in table["virtual_function_ids"],
    )


def _partitioning(device: Device, siblings: Sequence[Device], xcds: int | None) -> tuple[str | None, int]:
    """The compute mode, and how many devices it makes of the card."""
    stated = next((sibling.partition for sibling in siblings if sibling.partition), None)
    if not xcds:
        return stated, _PARTS.get(stated or "", 1)
    if stated:
        return stated, _PARTS.get(stated, xcds)
    if device.xcds:
        parts = max(1, xcds // device.xcds)
    else:
        # Not every partition need be listed.
        parts = next((count for count in range(len(siblings), xcds) if xcds % count == 0), xcds)
    modes = {count: mode for mode, count in _PARTS.items()} | {xcds: "CPX"}
    return modes.get(parts), parts


def _vram_bytes(device: Device, parts: int, card_bytes: float) -> float:
    reported = device.vram_bytes or next((total for _, total in device.usage if total), None) or card_bytes
    # amd-smi and the DRM files can give a partition the size of its whole card.
    return reported / parts if parts > 1 and reported > 0.9 * card_bytes else reported


def _use(device: Device, siblings: Sequence[Device], parts: int, vram: float) -> tuple[int | None, bool]:
    """Bytes in use, if known, and whether that is more than an idle device uses."""
    limits = bundled("host_checks")["busy"]
    idle_bytes = limits["used_mib"] * _MIB

    def of_card(total: int | None) -> bool:
        return parts > 1 and (total is None or total > 1.5 * vram)

    own = [used for used, total in device.usage if not of_card(total)]
    if device.process_bytes is not None:
        own.append(device.process_bytes)
    if own:
        return max(own), max(own) > idle_bytes or (device.process_bytes or 0) > limits["process_mib"] * _MIB
    card = max((used for sibling in siblings for used, total in sibling.usage if of_card(total)), default=None)
    if card is not None and card <= idle_bytes:
        return card, False
    # Memory in use somewhere on the card may be in this partition.
    return None, card is not None
