"""What a launch asks of Slurm, and the user's flags for that."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hosts.partitions import minutes_of, slurm_time

SLURM = "slurm"
_WORD = re.compile(r"[\w.+@/:][\w.+@/:-]{0,199}", re.ASCII)
_MOST_OPTIONS = 64


@dataclass(frozen=True)
class Batch:
    """One job. Counts are for each of its nodes."""

    product: str
    gpus: int
    nodes: int = 1
    node_gpus: int = 1  # that a node has
    partition: str = ""
    account: str = ""
    minutes: int = 0
    cpus: int = 0  # 0 leaves it to the site, or to `options`
    memory_gb: int = 0
    gpu_type: str = ""
    constraint: str = ""
    options: tuple[str, ...] = ()  # the user's own, for sbatch
    modules: tuple[str, ...] = ()
    image_dir: str = ""
    expected_start: str = field(default="", compare=False)  # by Slurm's estimate

    @property
    def gpu_hours(self) -> float:
        """If the job runs to its time limit."""
        return round(self.gpus * self.nodes * self.minutes / 60, 2)

    @property
    def sbatch_options(self) -> list[str]:
        """The user's come last, and so win."""
        ours = {
            "--partition": self.partition,
            "--account": self.account,
            "--time": slurm_time(self.minutes),
            "--nodes": self.nodes,
            "--ntasks-per-node": 1,
            "--gpus-per-node": f"{self.gpu_type}:{self.gpus}".lstrip(":"),
            "--cpus-per-task": self.cpus,
            "--mem": self.memory_gb and f"{self.memory_gb}G",
            "--constraint": self.constraint,
        }
        return [*(f"{flag}={value}" for flag, value in ours.items() if value), "--no-requeue", *self.options]

    @property
    def shape(self) -> str:
        """Equal for launches that can run in the same job."""
        return hashlib.sha256(json.dumps(self.sbatch_options).encode()).hexdigest()[:12]

    def to_json(self) -> dict[str, object]:
        return {key: value for key, value in asdict(self).items() if value and key != "expected_start"}


def check_batch(batch: Batch) -> None:
    """For one that was read from a file."""
    if min(batch.gpus, batch.nodes, batch.minutes) < 1 or min(batch.cpus, batch.memory_gb) < 0:
        raise Refusal("usage", "A count in `slurm` is too small.", fix="Correct it.")
    check_words("slurm", [batch.partition, batch.account, batch.gpu_type, batch.constraint, *batch.modules])
    if sbatch_options(batch.options) != batch.options:
        raise Refusal("usage", "An option in `slurm` is not written as --name=value.", fix="Correct it.")


def check_words(flag: str, words: Iterable[str | None]) -> None:
    for word in filter(None, words):
        if not _WORD.fullmatch(word):
            raise Refusal("usage", f"{word[:80]!r} is not a name that {flag} takes.", fix="Give one name, as it is.")


def time_limit(text: str | int) -> int:
    if not (minutes := minutes_of(str(text))):
        fix = "Write it as Slurm does, such as 90, 4:00:00 or 1-12, or as 90m, 4h or 2d."
        raise Refusal("usage", f"--time {str(text)[:40]!r} is not a length of time.", fix)
    return minutes


def sbatch_options(given: Iterable[str]) -> tuple[str, ...]:
    """Each as one word, --name or --name=value."""
    options = tuple(map(_option, given))
    if len(options) > _MOST_OPTIONS:
        raise Refusal("usage", f"--sbatch can be given at most {_MOST_OPTIONS} times.", fix="Leave some out.")
    return options


def sets(options: Iterable[str], *names: str) -> bool:
    return any(option.partition("=")[0] in names for option in options)


def _option(text: str) -> str:
    rules, text = bundled("slurm")["options"], text.strip()
    if short := re.fullmatch(r"-([A-Za-z])[ =]?(.*)", text):
        if short[1] not in rules["short"]:
            raise Refusal("usage", f"--sbatch does not know -{short[1]}.", fix="Give the option's long name.")
        text = f"--{rules['short'][short[1]]}={short[2]}".removesuffix("=")
    match = re.fullmatch(r"(?:--)?([a-z][a-z0-9-]*)(?:(?:=| +)([^\n\r\"\\]*))?", text)
    if not match or re.search(r"\s-", match[2] or ""):
        fix = "Give one option each time, with no quotes or line breaks in it: --sbatch=--qos=high"
        raise Refusal("usage", f"{shlex.quote(text[:80])} is not an option of sbatch.", fix)
    for names, fix in rules["ours"].items():
        # sbatch takes abbreviations.
        if match[1] not in rules["whole"] and any(name.startswith(match[1]) for name in names.split()):
            raise Refusal("usage", f"--sbatch cannot set --{match[1]}.", fix)
    return f"--{match[1]}" + (f"={match[2]}" if match[2] is not None else "")
