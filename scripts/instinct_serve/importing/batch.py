"""A Slurm job's options: from the #SBATCH lines to the keys of a stack file."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from instinct_serve.files import bundled
from instinct_serve.importing.found import listed
from instinct_serve.importing.options import option_name
from instinct_serve.importing.unknowns import is_known

_OWN_KEYS = ("--partition", "--account", "--time")
_OPTION = re.compile(r"(--[A-Za-z][\w-]*|-[A-Za-z])(?:[= \t]*([^\s#-]\S*))?")


def header(text: str) -> dict[str, str]:
    lines = re.findall(r"(?m)^#SBATCH[ \t]+([^#\n]*)", text)
    return spelled_out(pair for line in lines for pair in _OPTION.findall(line))


def spelled_out(options: Iterable[tuple[str, str]]) -> dict[str, str]:
    long = {f"-{letter}": f"--{name}" for letter, name in bundled("slurm")["options"]["short"].items()}
    return {long.get(option, option_name(option)): value.strip("\"'") for option, value in options}


def job_keys(options: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The stack's keys, and the options that it leaves out."""
    usable = {option: value for option, value in options.items() if is_known(value) and "$" not in value}
    keys: dict[str, Any] = {option[2:]: usable[option] for option in _OWN_KEYS if option in usable}
    passed = [option for option in usable if option in listed("sbatch_options")]
    keys["sbatch"] = [f"{option}={usable[option]}".removesuffix("=") for option in passed]
    return keys, [option for option in options if option not in passed and option[2:] not in keys]


def job_variables(options: Mapping[str, str]) -> dict[str, str]:
    """Those that Slurm would set, where the header alone decides them."""
    gres = re.search(r"\bgpu:(?:\w+:)?(\d+)\b", options.get("--gres", ""))
    gpus = options.get("--gpus-per-node", "").rpartition(":")[2] or (gres[1] if gres else "")
    stated = {
        "SLURM_NNODES": options.get("--nodes", ""),
        "SLURM_JOB_NUM_NODES": options.get("--nodes", ""),
        "SLURM_CPUS_PER_TASK": options.get("--cpus-per-task", ""),
        "SLURM_GPUS_PER_NODE": options.get("--gpus-per-node", ""),
        # An exclusive job gets all of the node's GPUs.
        "SLURM_GPUS_ON_NODE": "" if "--exclusive" in options else gpus,
    }
    return {name: value for name, value in stated.items() if value.isdecimal()}
