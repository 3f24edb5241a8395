"""Slurm's words for why a job waits, was refused or has ended, with what to do about each."""

import re
from collections.abc import Sequence

from instinct_serve.diagnosis.causes import Diagnosis
from instinct_serve.files import bundled


def goes_on(state: str) -> bool:
    """Also while Slurm has not been asked, and in a state that is new to us."""
    return state.partition(" ")[0] not in ("COMPLETED", "FAILED", *bundled("slurm")["endings"])


def why_waiting(reason: str) -> str:
    said = (words for pattern, words in bundled("slurm")["waits"].items() if re.search(pattern, reason))
    return ": ".join(filter(None, [reason if reason != "None" else "", next(said, "")]))


def rejection(output: Sequence[str]) -> Diagnosis:
    lines = [re.sub(r"^(sbatch: )?(error: )?(allocation failure: )?", "", line) for line in output if line.strip()]
    said = "; ".join(line.rstrip(".") for line in lines[-4:])[:400] or "no reason given"
    fix = next(fix for pattern, fix in bundled("slurm")["rejections"].items() if re.search(pattern, said))
    return Diagnosis("job_rejected", f"Slurm refuses the job: {said}.", tuple(output[-4:]), fix)


def ending(job_id: str, state: str, output: Sequence[str]) -> Diagnosis | None:
    """None if it goes on, or ended by itself. Of one that is being ended or is forgotten, only `output` tells."""
    rules, word = bundled("slurm")["endings"], state.partition(" ")[0]
    told = tuple(line for line in output if f"JOB {job_id} ON" in line)
    if word in ("COMPLETING", "GONE"):
        word = next((name for name, rule in rules.items() if re.search(rule.get("said", "$^x"), "\n".join(told))), word)
    if not (rule := rules.get(word)):
        return None
    by = f" by the user with id {who[1]}" if (who := re.search(r" by (\d+)", state)) else ""
    return Diagnosis(rule["cause"], f"Slurm job {job_id} {rule['what']}{by}.", told[-1:], rule["fix"])
