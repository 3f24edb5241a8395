"""The draft model and the adapters that a plan's arguments name: what to read, size and download."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from instinct_serve.arguments import Arguments
from instinct_serve.errors import Refusal
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.companions import ADAPTER, DRAFT, Companion
from instinct_serve.models.names import is_folder, is_hub_id
from instinct_serve.models.settings import settings_from
from instinct_serve.planning.binds import Bind, on_the_host
from instinct_serve.planning.facts import Facts, HostFacts
from instinct_serve.planning.lora_modules import adapters_in
from instinct_serve.planning.path_values import as_folder
from instinct_serve.planning.plan import ServerSpec
from instinct_serve.planning.request import USER


def companion(kind: str, source: str, binds: Iterable[Bind], revision: str | None = None) -> Companion | None:
    """None for what is neither a folder nor a Hub id, such as a bucket."""
    if folder := as_folder(source):
        return Companion(kind, on_the_host(binds, folder))
    return Companion(kind, source, revision) if is_hub_id(source) else None


def draft_of(arguments: Arguments, binds: Iterable[Bind]) -> Companion | None:
    engine = settings_from(arguments, None)
    if engine.drafter != "separate":
        return None
    revision = engine.speculative_config.get("revision")
    return companion(DRAFT, str(engine.speculative_config["model"]), binds, str(revision) if revision else None)


def companions_of(spec: ServerSpec) -> list[Companion]:
    adapters = (companion(ADAPTER, source, spec.mounts) for source in adapters_in(spec.arguments).values())
    return list(dict.fromkeys(filter(None, [draft_of(spec.arguments, spec.mounts), *adapters])))


def read_draft(arguments: Arguments, binds: Sequence[Bind], facts: Facts, force: bool) -> Checkpoint | None:
    """Refuses one of the user's that is surely not to be had. Whether a folder exists is checked with the paths."""
    if not (wanted := draft_of(arguments, binds)):
        return None
    facts.need_companions(wanted)
    found = facts.companions[wanted]
    if isinstance(found, Checkpoint):
        return found
    is_users = any(one.origin == USER and one.key.startswith("--spec") for one in arguments)
    is_unseen = is_folder(wanted.model) and not facts.hosts
    if is_users and not (force or is_unseen or facts.may_yet_work(found)):
        raise Refusal(found.code, f"The draft model: {found.message}", f"{found.fix} --force tries it anyway.")
    return None


def checkpoint_of(spec: ServerSpec, facts: Facts) -> Checkpoint | None:
    """The plan's checkpoint with its draft model, as far as they have been read."""
    checkpoint, wanted = facts.checkpoint_if_readable(spec.model), draft_of(spec.arguments, spec.mounts)
    draft = facts.companions.get(wanted) if wanted else None
    return replace(checkpoint, draft=draft) if checkpoint and isinstance(draft, Checkpoint) else checkpoint


def absent_companions(spec: ServerSpec, facts: Facts, host: HostFacts) -> dict[Companion, tuple[tuple[str, int], ...]]:
    """Those that this host must download, with their files. With none listed, vLLM fetches them itself."""
    absent = (one for one in companions_of(spec) if not is_folder(one.model) and one not in host.companions)
    return {one: found.files if isinstance(found := facts.companions.get(one), Checkpoint) else () for one in absent}
