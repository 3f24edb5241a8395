"""The clients in data/clients.json, and whether an endpoint suits one."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from instinct_serve.clients.access import Access
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.versions import format_version, parse_version

_KINDS = {"embed": "an embedder", "rerank": "a reranker", "completion": "a model with no chat template"}


@dataclass(frozen=True)
class Kind:
    name: str
    title: str
    tasks: Sequence[str]
    install: str | None = None  # None if it is only printed
    needs_tools: bool = False
    least_context: int = 0
    least_vllm: str = "0.0"
    drops: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    managed_settings: Sequence[str] = ()
    routing: Sequence[str] = ()


def kinds() -> dict[str, Kind]:
    return {name: Kind(name, **facts) for name, facts in bundled("clients")["clients"].items()}


def kind_of(client: str) -> Kind:
    known, name = kinds(), client.strip().lower()
    if name in known:
        return known[name]
    guess = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(name[:60], known, 1))
    fix = f"{guess}Give the endpoint's name, then one of: {', '.join(known)}."
    raise Refusal("usage", f"{client[:60]!r} is not a client.", fix)


def check_task(kind: Kind, access: Access) -> None:
    if access.task not in kind.tasks:
        others = ", ".join(one.name for one in kinds().values() if access.task in one.tasks)
        message = f"{kind.title} cannot use {access.name}, which serves {_KINDS.get(access.task, access.task)}."
        raise Refusal("not_a_chat_model", message, f"Name a chat endpoint, or one of these clients: {others}.")


def warnings_for(kind: Kind, access: Access) -> list[str]:
    warnings = []
    if kind.least_context and access.context is None:
        warnings.append(f"The context length is not known, so {kind.title} may send more than fits.")
    elif access.context and access.context < kind.least_context:
        warnings.append(
            f"{kind.title} needs a context of about {kind.least_context:,} tokens, and this one holds "
            f"{access.context:,}. Raise --max-model-len with `update`, if the model allows."
        )
    if kind.needs_tools and not access.tools_enabled:
        warnings.append(
            f"Tool calling is off, so vLLM may refuse {kind.title}'s requests. Give `update` "
            "`-- --enable-auto-tool-choice --tool-call-parser PARSER`, or use aider, which needs no tools."
        )
    elif kind.needs_tools and access.tools_parsed is False:
        warnings.append(
            f"A test tool call did not parse, so {kind.title} may be unable to read or edit files. "
            "Check --tool-call-parser and the chat template, or use aider, which needs no tools."
        )
    least = parse_version(kind.least_vllm)
    if least and access.vllm_version and access.vllm_version < least:
        warnings.append(
            f"{kind.title} needs vLLM {kind.least_vllm} or later, and this is {format_version(access.vllm_version)}. "
            "Give `update` a newer --image."
        )
    if kind.name == "claude" and access.model.lower().startswith("claude-"):
        warnings.append("Claude Code ignores the context limit of a model named claude-*. Change --served-model-name.")
    return warnings
