"""Refresh the recipe cache. Whatever goes wrong, the old cache stays whole."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from instinct_serve import packages
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.progress import report
from instinct_serve.recipes.cache import Cache, Notes, cache_path, now, read_cache, read_notes, write_cache, write_notes
from instinct_serve.recipes.checkout import NoRecipes, fetch_recipes, is_remote
from instinct_serve.recipes.references import users_reference

UPSTREAM = "https://github.com/vllm-project/recipes.git"
SOURCE = "INSTINCT_RECIPES_SOURCE"
CLONE_SECONDS = 90
_SKIPPED_SHOWN = 20


@dataclass(frozen=True)
class Synced:
    cache: Cache
    refreshed: bool
    warnings: tuple[str, ...] = ()


def sync(
    source: str | None = None,
    image: str | None = None,
    *,
    force: bool = False,
    offline: bool = False,
    seconds: float = CLONE_SECONDS,
) -> Synced:
    """A source and an image, once given, hold for later refreshes; `force` or a source forgets the image.

    Raises the Refusal `sync_failed`.
    """
    old, notes = read_cache(), read_notes()
    wanted = Notes(
        source=notes.source if source is None else _users_source(source),
        image=("" if force or source else notes.image) if image is None else users_reference(image),
    )
    if old and old.is_fresh and not (force or source or image):
        return Synced(old, refreshed=False)
    try:
        return _refresh(wanted, old, offline, seconds)
    except Refusal as refusal:
        # Only a failure of the remembered source is a reason to leave that source alone for a while.
        if wanted.source == notes.source and not offline:
            with contextlib.suppress(OSError):
                write_notes(replace(notes, failed_at=time.time(), failure=refusal.message))
        raise


def sync_and_report(source: str | None, image: str | None, force: bool, offline: bool) -> dict[str, Any]:
    try:
        synced = sync(source, image, force=force, offline=offline)
    except Refusal as refusal:
        if refusal.code != "usage" and (old := read_cache()):
            refusal.message += " The old cache stays in use."
            refusal.known |= _describe(old, refreshed=False)
        raise
    return _describe(synced.cache, synced.refreshed) | {"warnings": list(synced.warnings)}


def _describe(cache: Cache, refreshed: bool) -> dict[str, Any]:
    return {
        "refreshed": refreshed,
        "fetched_at": cache.fetched_at,
        "docker_image": cache.docker_image,
        "model_count": len(cache.recipes),
        "skipped": list(cache.skipped[:_SKIPPED_SHOWN]),
        "skipped_count": len(cache.skipped),
        "cache": str(cache_path()),
    }


def _refresh(wanted: Notes, old: Cache | None, offline: bool, seconds: float) -> Synced:
    source = wanted.source or _users_source(os.environ.get(SOURCE, "").strip() or UPSTREAM)
    if offline and is_remote(source) and not source.startswith("file://"):
        raise _failure(f"--offline forbids fetching {source}.", "Leave out --offline, or give --source a folder.")
    report(f"Syncing recipes from {source}.")
    last_good = old.docker_image if old else bundled("gpu_overrides")["docker_image"]
    newest = None if wanted.image or offline else _look_up_image(last_good)
    try:
        recipes, skipped = fetch_recipes(source, seconds)
    except NoRecipes as error:
        fix = "Check the network, or give --source a checkout of vllm-project/recipes."
        raise _failure(f"No recipes came from {source}: {error}.", fix) from None
    image, warnings = newest() if newest else (wanted.image or last_good, ())
    cache = Cache(now(), image, recipes, tuple(skipped))
    try:
        write_cache(cache)
        write_notes(wanted)
    except OSError as error:
        fix = "Free some space there, or set INSTINCT_HOME to a folder that you can write."
        raise _failure(f"{cache_path()} could not be written: {error.strerror}.", fix) from None
    return Synced(cache, refreshed=True, warnings=warnings)


def _look_up_image(last_good: str) -> Callable[[], tuple[str, tuple[str, ...]]]:
    """Start asking Docker Hub. The returned function waits a bounded time for the image and a warning."""
    packages.require("requests")
    packages.require("packaging")
    from instinct_serve.recipes import docker_hub

    def kept(why: object) -> tuple[str, tuple[str, ...]]:
        return last_good, (f"Docker Hub gave no newer tag ({why}), so the default image stays {last_good}.",)

    outcomes = [kept("it did not answer in time")]

    def ask() -> None:
        try:
            outcomes.append((docker_hub.newest_stable_image(), ()))
        except docker_hub.NoTag as error:
            outcomes.append(kept(error))

    def wait() -> tuple[str, tuple[str, ...]]:
        thread.join(docker_hub.SECONDS)
        return outcomes[-1]

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    return wait


def _users_source(text: str) -> str:
    source = text.strip()
    if not source:
        raise Refusal("usage", "--source is empty.", fix=f"Give it a folder or a git URL, such as {UPSTREAM}.")
    if re.match(r"https?://[^/]*@", source, re.IGNORECASE):
        fix = "Leave them out of the URL, and let git's credential helper supply them."
        raise Refusal("usage", "The recipes URL holds credentials, which would be logged and stored.", fix)
    return source if is_remote(source) else os.path.abspath(os.path.expanduser(source))


def _failure(message: str, fix: str) -> Refusal:
    return Refusal("sync_failed", message, fix)
