"""Find a checkpoint's facts: on the host, on the Hub, or in what we already know."""

import os
import re

from instinct_serve.errors import Refusal
from instinct_serve.models import on_host, remembered
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import Unreadable
from instinct_serve.models.hub import ask_hub
from instinct_serve.models.names import is_folder
from instinct_serve.shell import Shell

__all__ = ["Unreadable", "from_host", "from_hub", "load_checkpoint"]


def load_checkpoint(
    model: str,
    *,
    revision: str | None = None,
    offline: bool = False,
    shell: Shell | None = None,
    hub_cache: str | None = None,
) -> Checkpoint:
    """`model` comes from `normalize_model`. With no shell, the host is this machine."""
    if is_folder(model):
        return on_host.read_folder(model, shell)
    snapshot = on_host.read_cache(model, shell, hub_cache, checked_revision(revision))
    if snapshot is None:
        return from_hub(model, revision, offline)
    cached = snapshot.checkpoint
    if snapshot.is_named and cached.on_host:
        return cached
    try:
        published = from_hub(model, revision, offline)
    except Unreadable:
        return cached
    return cached if cached.on_host and published.revision in (cached.revision, None) else published


def from_host(
    model: str, shell: Shell | None = None, hub_cache: str | None = None, revision: str | None = None, asked: str = ""
) -> Checkpoint | None:
    """A folder, or a complete copy in the host's cache. None for a copy that is absent or incomplete."""
    if is_folder(model):
        return on_host.read_folder(model, shell)
    snapshot = on_host.read_cache(model, shell, hub_cache, checked_revision(revision), asked)
    return snapshot.checkpoint if snapshot and snapshot.is_named and snapshot.checkpoint.on_host else None


def from_hub(model: str, revision: str | None = None, offline: bool = False) -> Checkpoint:
    """The Hub's answer; failing that, its last answer, or the figures in data/checkpoints.json."""
    revision = checked_revision(revision)
    try:
        if is_offline(offline):
            raise Unreadable(
                f"{model} cannot be sized offline: it is not in the host's cache and was not looked up before.",
                "Run once without --offline and HF_HUB_OFFLINE, or name a folder on the GPU host.",
            )
        return ask_hub(model, revision)
    except Unreadable:
        known = remembered.recall(model, revision)
        if not known and revision in (None, "main"):
            known = remembered.from_bundle(model)
        if not known:
            raise
        return known


def is_offline(asked: bool) -> bool:
    return asked or os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def checked_revision(revision: str | None) -> str | None:
    revision = (revision or "").strip()
    if revision and (not re.fullmatch(r"\w[\w.+@/-]{0,199}", revision, re.ASCII) or ".." in revision):
        raise Refusal("usage", f"{revision[:80]!r} is not a revision.", "Give --revision a branch, a tag or a commit.")
    return revision or None
