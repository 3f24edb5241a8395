"""Checkpoints that are served beside a model: its draft model and its LoRA adapters."""

from dataclasses import dataclass, replace

from instinct_serve.models import on_host
from instinct_serve.models.checkpoint import Checkpoint, Unreadable
from instinct_serve.models.hub import ask_hub_for_adapter
from instinct_serve.models.names import is_folder
from instinct_serve.models.sources import checked_revision, from_hub, is_offline
from instinct_serve.shell import Shell

DRAFT, ADAPTER = "draft model", "adapter"


@dataclass(frozen=True)
class Companion:
    kind: str
    model: str  # a Hub id, or a folder on the host
    revision: str | None = None


def companion_on_host(wanted: Companion, shell: Shell | None, hub_cache: str | None, asked: str) -> Checkpoint | None:
    """A folder, or a whole copy in the host's cache. `asked` is the model that settles which folder is the cache."""
    if wanted.kind == ADAPTER:
        return on_host.read_adapter(wanted.model, shell, hub_cache, asked)
    if is_folder(wanted.model):
        return on_host.read_folder(wanted.model, shell)
    found = on_host.read_cache(wanted.model, shell, hub_cache, checked_revision(wanted.revision), asked)
    # A draft model needs no tokenizer of its own.
    return replace(found.checkpoint, on_host=True) if found and found.is_named else None


def companion_on_hub(wanted: Companion, offline: bool) -> Checkpoint:
    if wanted.kind == DRAFT:
        return from_hub(wanted.model, wanted.revision, offline)
    if is_offline(offline):
        message = f"{wanted.model} cannot be read offline: it is not in the host's cache."
        raise Unreadable(message, "Run once without --offline and HF_HUB_OFFLINE, or name a folder on the GPU host.")
    return ask_hub_for_adapter(wanted.model)
