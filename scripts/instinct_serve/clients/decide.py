"""Decide how a client is started. Nothing here reads or writes."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from instinct_serve.clients import agents, printed
from instinct_serve.clients.access import Access
from instinct_serve.clients.catalog import Kind
from instinct_serve.clients.setup import Setup, Surroundings, past_proxies

_SETUPS = {
    "claude": agents.claude,
    "codex": agents.codex,
    "opencode": agents.opencode,
    "aider": agents.aider,
    "openai": printed.openai,
    "anthropic": printed.anthropic,
    "continue": printed.continue_,
    "open-webui": printed.open_webui,
    "litellm": printed.litellm,
}


def decide(kind: Kind, access: Access, around: Surroundings, args: Sequence[str] = ()) -> Setup:
    own = _SETUPS[kind.name](access, around)
    env = {**own.env, **kind.env, **past_proxies(access.base_url, around.environ)}
    unset = tuple(name for name in matching(around.environ, kind.drops) if name not in env)
    return Setup((*own.command, *args), env, own.files, unset)


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))
