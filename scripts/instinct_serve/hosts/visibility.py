"""Which GPUs a scheduler's *_VISIBLE_DEVICES variables leave to this user."""

from collections.abc import Mapping, Sequence

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
VARIABLES = (ROCR, HIP, CUDA)


def visible_positions(variables: Mapping[str, str], uuids: Sequence[str | None]) -> set[int]:
    """`uuids` has an entry for each AMD GPU in HIP's order; the result holds positions in it.

    ROCR filters first. HIP, or else CUDA, then counts within what is left.
    """
    positions = after_rocr(variables, uuids)
    if (HIP in variables or CUDA in variables) and not repeats_rocr(variables):
        positions = _select(_second_filter(variables), positions, uuids)
    return set(positions)


def after_rocr(variables: Mapping[str, str], uuids: Sequence[str | None]) -> list[int]:
    """The positions that HIP's own list counts in, in the order in which it counts them."""
    positions = list(range(len(uuids)))
    return _select(variables[ROCR], positions, uuids) if ROCR in variables else positions


def repeats_rocr(variables: Mapping[str, str]) -> bool:
    """Slurm can give every variable the same list. That means those GPUs, not a selection from the selection."""
    return bool(variables.get(ROCR)) and items(variables[ROCR]) == items(_second_filter(variables))


def items(value: str) -> list[str]:
    return [item.strip().lower() for item in value.split(",") if item.strip()]


def _second_filter(variables: Mapping[str, str]) -> str:
    return variables.get(HIP) or variables.get(CUDA) or ""


def _select(value: str, positions: list[int], uuids: Sequence[str | None]) -> list[int]:
    """As in the runtime, the list ends at its first entry that names no GPU."""
    chosen: list[int] = []
    for item in items(value):
        if item.startswith("gpu-"):
            named = [position for position in positions if (uuids[position] or "").lower().startswith(item)]
            # Partitions of one GPU can share a UUID; a prefix of several different ones names none.
            named = named if len({uuids[position] for position in named}) == 1 else []
        else:
            named = positions[int(item) : int(item) + 1] if item.isdecimal() and len(item) < 9 else []
        if not named:
            break
        chosen += [position for position in named if position not in chosen]
    return chosen
