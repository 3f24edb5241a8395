"""What a Slurm cluster offers, as its login node tells it."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware, named_hardware


@dataclass(frozen=True)
class NodeKind:
    """The nodes of one partition that are alike."""

    partition: str
    count: int
    cpus: int
    memory_gb: int
    gpus: int  # in each node; 0 where Slurm does not count them
    gpu_type: str = ""  # the site's word, as in gpu:TYPE:8
    feature: str = ""  # one that names the GPU
    hardware: Hardware | None = None
    most_minutes: int | None = None
    is_default: bool = False
    is_up: bool = True


def minutes_of(text: str) -> int | None:
    """Slurm's M, M:S, H:M:S, D-H, D-H:M and D-H:M:S, or 90m, 4h and 2d."""
    seconds = seconds_of(text)
    return None if seconds is None else math.ceil(seconds / 60)


def seconds_of(text: str) -> int | None:
    text = text.strip().lower()
    if unit := re.fullmatch(r"(\d{1,6}(?:\.\d{1,6})?) ?(m|min|h|d)", text, re.ASCII):
        return round(float(unit[1]) * {"m": 60, "h": 3600, "d": 86400}[unit[2][0]])
    if not (match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,6}(?::\d{1,4}){0,2})", text, re.ASCII)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def slurm_time(minutes: int) -> str:
    days, hours = divmod(minutes // 60, 24)
    return f"{f'{days}-' * bool(days)}{hours:02}:{minutes % 60:02}:00"


def node_kinds(rows: Iterable[str]) -> Iterator[NodeKind]:
    """From `sinfo -e -o '%P|%a|%l|%D|%c|%m|%G|%f'`."""
    for row in rows:
        if len(fields := row.split("|")) != 8:
            continue
        name, state, limit, count, cpus, memory, gres, features = fields
        feature = next((word for word in features.split(",") if hardware_named_in(word)), "")
        for gpu_type, gpus in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=$|[(,])", gres) or [("", "0")]:
            # A type that names no Instinct may name another maker's GPU, whatever the partition is called.
            words = [gpu_type, feature, *[name] * (gpu_type in ("", "amd"))]
            yield NodeKind(
                partition=name.removesuffix("*"),
                count=_number(count),
                cpus=_number(cpus),
                memory_gb=_number(memory) // 1024,
                gpus=int(gpus),
                gpu_type=gpu_type,
                feature=feature,
                hardware=next(filter(None, map(hardware_named_in, words)), None),
                most_minutes=minutes_of(limit),
                is_default=name.endswith("*"),
                is_up=state == "up",
            )


def hardware_named_in(word: str) -> Hardware | None:
    match = re.search(r"(?<![a-z])(?:amd|instinct)*mi[-_]?(\d{3}[ax]?)(?![0-9])", word.lower())
    product = f"MI{match[1].upper()}" if match else ""
    return named_hardware(product) if product in bundled("gpus")["products"] else None


def hardware_seen(text: str) -> Hardware | None:
    """What a job read from the driver: the gfx version, the PCI id and the MiB of one device."""
    if not (match := re.fullmatch(r"\d+ (\d+) (\d+)", text.strip())):
        return None
    for product, known in bundled("gpus")["products"].items():
        if f"{int(match[1]):04x}" in known["device_ids"]:
            return Hardware(product, known["gfx"], round(int(match[2]) / 1024, 2))
    return None


def _number(text: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", text)) else 0
