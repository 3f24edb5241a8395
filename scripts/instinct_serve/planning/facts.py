"""All that a decision may know."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.path_facts import HostPath
from instinct_serve.hosts.target import Target
from instinct_serve.models.checkpoint import Checkpoint, Unreadable
from instinct_serve.models.companions import Companion
from instinct_serve.models.names import is_folder
from instinct_serve.planning.fixes import Fix, Subject
from instinct_serve.planning.plan import Plan
from instinct_serve.recipes.catalog import Catalog


class Missing(Exception):
    """A decision needs these checkpoints or paths, which have not been gathered."""

    def __init__(
        self, models: Iterable[str] = (), companions: Iterable[Companion] = (), paths: Iterable[str] = ()
    ) -> None:
        self.models, self.companions, self.paths = tuple(models), tuple(companions), tuple(paths)


@dataclass(frozen=True)
class HostFacts:
    target: Target
    host: Host
    checkpoints: Mapping[str, Checkpoint] = field(default_factory=dict)  # those that are whole there
    files_held: Mapping[str, frozenset[str]] = field(default_factory=dict)  # of unfinished ones, where room is tight
    companions: frozenset[Companion] = frozenset()  # those that are whole there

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
    companions: Mapping[Companion, Checkpoint | Refusal] = field(default_factory=dict)
    paths: Mapping[str, tuple[HostPath, ...]] = field(default_factory=dict)  # on each host; with none, on this machine
    paths_in_image: frozenset[str] = frozenset()  # a server that runs has found them there

    def need(self, *models: str) -> None:
        if missing := [model for model in models if model not in self.checkpoints]:
            raise Missing(missing)

    def need_companions(self, *companions: Companion) -> None:
        if missing := [one for one in companions if one not in self.companions]:
            raise Missing(companions=missing)

    def need_paths(self, *paths: str) -> None:
        if missing := [path for path in paths if path not in self.paths]:
            raise Missing(paths=missing)

    def may_yet_work(self, refusal: Refusal) -> bool:
        """What could not be read from here may be within the host's reach."""
        only_hosts_have_token = not self.has_token and {one.host.has_token for one in self.hosts} == {True}
        return isinstance(refusal, Unreadable) or (refusal.code == "gated_model" and only_hosts_have_token)

    def checkpoint(self, model: str) -> Checkpoint:
        """Raises Unreadable where a launch may still work, and another Refusal where it cannot."""
        self.need(model)
        found = self.checkpoints[model]
        if isinstance(found, Checkpoint):
            return found
        if found.code == "gated_model" and self.may_yet_work(found):
            message = f"{model} is gated, and only the GPU host has a token."
            raise Unreadable(message, "Set HF_TOKEN here too, so that access and fit are checked first.")
        raise found

    def checkpoint_if_readable(self, model: str) -> Checkpoint | None:
        try:
            return self.checkpoint(model)
        except Unreadable:
            return None
