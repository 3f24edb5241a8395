"""The state of one shell while its script is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from instinct_serve.importing.found import Container, Finding, Words
from instinct_serve.importing.unknowns import unknown

Value = str | Words


@dataclass
class Scope:
    values: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    arguments: Words | None = None  # None for the input's own, which are not known
    folder: str = "."
    container: Container | None = None
    job: Mapping[str, str] | None = None  # Slurm's options, inside a job
    sudo: bool = False
    exports_all: bool = False
    notes: tuple[Finding, ...] = ()  # about every server that starts from here
    output: list[str] = field(default_factory=list)

    @property
    def env(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if name in self.exported and isinstance(value, str)}

    @property
    def home(self) -> str:
        return "/root" if self.container and not self.container.shares_host else "~"

    def copy(self) -> "Scope":
        return replace(self, values=dict(self.values), exported=set(self.exported))

    def with_env(self, env: Mapping[str, str]) -> "Scope":
        return replace(self, values={**self.values, **env}, exported={*self.exported, *env})

    def child(self, env: Mapping[str, str]) -> "Scope":
        """A new process, which has only `env`."""
        return replace(self, values=dict(env), exported=set(env), arguments=(), exports_all=False)

    def become(self, outcomes: Sequence["Scope"]) -> None:
        """One of these came about. What differs among them is not known."""
        first, values = outcomes[0], {}
        for name in dict.fromkeys(name for one in outcomes for name in one.values):
            is_same = all(one.values.get(name) == first.values.get(name) for one in outcomes)
            is_exported = {name in one.exported for one in outcomes}
            values[name] = first.values[name] if is_same and len(is_exported) == 1 else unknown("varies", name)
        self.exported = {name for one in outcomes for name in one.exported}
        self.folder = first.folder if all(one.folder == first.folder for one in outcomes) else unknown("varies", "PWD")
        is_same = all(one.arguments == first.arguments for one in outcomes)
        self.arguments = first.arguments if is_same else (unknown("varies", "1"),)
        self.notes = tuple(dict.fromkeys(note for one in outcomes for note in one.notes))
        self.values, self.container, self.exports_all = values, first.container, first.exports_all
