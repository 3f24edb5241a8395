"""What was being run when it failed: from the plan where there is one, and otherwise from the log."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from instinct_serve.arguments import Argument, Arguments
from instinct_serve.diagnosis.entries import Passage
from instinct_serve.files import bundled
from instinct_serve.versions import Version, image_version, parse_version

# One entry of vLLM's "non-default args", which is a Python dict. Nested values are passed over.
_LOGGED_ARGUMENT = re.compile(r"'(\w+)': (?:'([^']*)'|(True|False|[\d.]+)(?=[,}])|<\w+\.(\w+)|(?=[{\[A-Z]))")
_BRACKET = re.compile(r"'[^']*'|[{\[(]|[}\])]")
_NOT_FLAGS = ("model", "model_tag")


@dataclass(frozen=True)
class Setup:
    """Empty text and None mean not known. `shown` are the kinds of model that the log gives away."""

    model: str = ""
    recipe: str = ""
    architecture: str = ""
    precision: str = ""
    image: str = ""
    software: Mapping[str, str] = field(default_factory=dict)  # name to version
    gpu: str = ""
    gfx: str = ""
    arguments: Arguments | None = None
    env: Mapping[str, str] | None = None
    env_origins: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, float] = field(default_factory=dict)  # vLLM's, for this version and GPU
    shown: frozenset[str] = frozenset()

    @property
    def version(self) -> Version | None:
        return image_version(self.image) or parse_version(self.software.get("vLLM", ""))

    @property
    def names_its_model(self) -> bool:
        """A folder's name may be anything."""
        return bool(self.architecture or self.recipe or re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.model))


def read_setup(log: Passage) -> Setup:
    signs = bundled("model_needs")

    def newest(sources: list[str]) -> str:
        for source in sources:
            if hits := list(log.hits(source)):
                return hits[-1].groups.get("value", "")
        return ""

    said = {name: newest(sources) for name, sources in signs["setup"].items()}
    software = {name: version for name, sources in signs["software"].items() if (version := newest(sources))}
    # A draft model's architecture is logged after the model's own.
    architecture = log.first(signs["architecture"])
    return Setup(
        model=said["model"],
        architecture=architecture.groups["value"] if architecture else "",
        software=software,
        gpu=said["gpu"],
        gfx=said["gfx"].lower(),
        arguments=_logged_arguments(said["arguments"]) if said["arguments"] else None,
        shown=frozenset(name for name, kind in signs["kinds"].items() if log.first(kind.get("lines", ()))),
    )


def _logged_arguments(text: str) -> Arguments:
    found = []
    for entry in _LOGGED_ARGUMENT.finditer(_outer_level(text)):
        flag, value = entry[1].replace("_", "-"), entry[2] or entry[3] or entry[4] or "{...}"
        if entry[1] not in _NOT_FLAGS:
            values = () if value in ("True", "False") else (value,)
            found.append(Argument(f"--no-{flag}" if value == "False" else f"--{flag}", values, "log"))
    return tuple(found)


def _outer_level(text: str) -> str:
    """Without what stands in inner brackets."""
    kept, depth, start = [], 0, 0
    for mark in _BRACKET.finditer(text):
        if mark[0] in "{[(":
            depth += 1
            if depth == 2:
                kept.append(text[start : mark.end()])
        elif mark[0] in "}])":
            depth -= 1
            if depth == 1:
                start = mark.start()
    return "".join(kept) + (text[start:] if depth < 2 else "")
