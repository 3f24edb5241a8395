"""All that a decision may know."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.target import Target
from instinct_serve.models.checkpoint import Checkpoint, Unreadable
from instinct_serve.models.names import is_folder
from instinct_serve.planning.fixes import Fix, Subject
from instinct_serve.planning.plan import Plan
from instinct_serve.recipes.catalog import Catalog


class Missing(Exception):
    """A decision needs these checkpoints, which have not been gathered."""

    def __init__(self, models: Iterable[str]) -> None:
        self.models = tuple(models)


@dataclass(frozen=True)
class HostFacts:
    target: Target
    host: Host
    checkpoints: Mapping[str, Checkpoint] = field(default_factory=dict)  # those that are whole there
    files_held: Mapping[str, frozenset[str]] = field(default_factory=dict)  # of unfinished ones, where room is tight

    def missing_files(self, checkpoint: Checkpoint | None) -> tuple[tuple[str, int], ...]:
        """The files to download there. Empty also when they are unknown: vLLM then fetches them itself."""
        if checkpoint is None or is_folder(checkpoint.model_id) or checkpoint.model_id in self.checkpoints:
            return ()
        return checkpoint.files


@dataclass(frozen=True)
class Facts:
    hosts: tuple[HostFacts, ...] = ()  # none for hardware that is not at hand
    catalog: Catalog = field(default_factory=lambda: Catalog(""))
    fixes: Mapping[Subject, tuple[Fix, ...]] = field(default_factory=dict)
    checkpoints: Mapping[str, Checkpoint | Refusal] = field(default_factory=dict)  # a failure keeps its reason
    has_token: bool = False
    launched: Mapping[str, Plan] = field(default_factory=dict)  # by job, the plans of which there is a record

    def need(self, *models: str) -> None:
        if missing := [model for model in models if model not in self.checkpoints]:
            raise Missing(missing)

    def checkpoint(self, model: str) -> Checkpoint:
        """Raises Unreadable where a launch may still work, and another Refusal where it cannot."""
        self.need(model)
        found = self.checkpoints[model]
        if isinstance(found, Checkpoint):
            return found
        if found.code == "gated_model" and not self.has_token and {one.host.has_token for one in self.hosts} == {True}:
            message = f"{model} is gated, and only the GPU host has a token."
            raise Unreadable(message, "Set HF_TOKEN here too, so that access and fit are checked first.")
        raise found

    def checkpoint_if_readable(self, model: str) -> Checkpoint | None:
        try:
            return self.checkpoint(model)
        except Unreadable:
            return None
