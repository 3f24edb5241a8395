"""What a client is started with, and what that is decided from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Surroundings:
    """The user's side."""

    profile: PurePath  # lasts, and is ours: a client may keep its history there
    folder: PurePath  # for this run's files
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    limits: Mapping[str, Any] = field(default_factory=dict)  # what is kept of Claude Code's `permissions`


@dataclass(frozen=True)
class Setup:
    """The key may be in `env` and `files`, and is never in `command`."""

    command: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    files: Mapping[str, str] = field(default_factory=dict, repr=False)  # path: text
    unset: tuple[str, ...] = ()


def past_proxies(url: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Exempts the endpoint alone, since an agent's own commands may need the proxy."""
    host = urlsplit(url).hostname or ""
    listed = [word for name in ("no_proxy", "NO_PROXY") for word in environ.get(name, "").replace(",", " ").split()]
    # Clients disagree on how to list an IPv6 address, and some read * only when it stands alone.
    value = "*" if ":" in host or "*" in listed else ",".join(dict.fromkeys([host, *listed]))
    return {"NO_PROXY": value, "no_proxy": value}
