"""The #SBATCH lines of a batch script."""

import re
from collections.abc import Mapping

from instinct_serve.importing.options import option_name

_LONG = {"-N": "--nodes", "-c": "--cpus-per-task", "-p": "--partition", "-A": "--account", "-t": "--time"}
_OPTION = re.compile(r"(--[A-Za-z][\w-]*|-[A-Za-z])(?:[= \t]*([^\s#-]\S*))?")


def header(text: str) -> dict[str, str]:
    lines = re.findall(r"(?m)^#SBATCH[ \t]+([^#\n]*)", text)
    pairs = (pair for line in lines for pair in _OPTION.findall(line))
    return {_LONG.get(option, option_name(option)): value.strip("\"'") for option, value in pairs}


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
