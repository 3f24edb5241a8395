"""What is gathered while one input is read, across all its shells and containers."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from instinct_serve import packages
from instinct_serve.importing.found import Container, Finding, Invocation, located, on_host, refusal
from instinct_serve.importing.secrets import Secrets
from instinct_serve.importing.source import beside
from instinct_serve.importing.syntax import too_complex

_MOST_STEPS = 20_000
_MOST_SERVERS = 32


@dataclass
class Reading:
    folder: Path | None  # the input's; None for standard input
    secrets: Secrets = field(default_factory=Secrets)
    servers: list[Invocation] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    unread: list[Finding] = field(default_factory=list)  # what may start a server, and could not be followed
    assumed: dict[str, None] = field(default_factory=dict)  # the variables taken not to be set, in order
    written: dict[str, str] = field(default_factory=dict)  # the files that the script writes, by `key_of`
    containers: dict[str, Container] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)  # of `module load`
    steps: int = 0

    def step(self, cost: int = 1) -> None:
        self.steps += cost
        if self.steps > _MOST_STEPS:
            raise too_complex()

    def add(self, server: Invocation) -> None:
        self.servers.append(server)
        if len(self.servers) > _MOST_SERVERS:
            raise refusal(f"The input starts more than {_MOST_SERVERS} servers.", "Import a part of it.")

    def file(self, path: str, folder: str, container: Container | None) -> str | None:
        key = key_of(path, folder, container)
        return self.written[key] if key in self.written else beside(self.folder, key)

    def env_file(self, path: str, folder: str, option: str) -> dict[str, str]:
        """Docker's --env-file takes each line as it stands. Compose and Apptainer heed quotes."""
        text = self.file(path, folder, None)
        if text is None:
            why = "It is not beside the input, so its variables are missing here, and so is any key that it sets."
            self.notes.append(Finding(option, f"{path[:80]}: {why}"))
            return {}
        if option == "--env-file":
            return dict(re.findall(r"(?m)^[ \t]*([A-Za-z_]\w*)=(.*)$", text))
        return {name: value for name, (value, _) in dotenv(text, path).items()}


def key_of(path: str, folder: str, container: Container | None) -> str:
    """One name for a file, whether the host or a container speaks of it."""
    whole = located(path, folder)
    return on_host(whole, container) or f"image:{whole}"


def dotenv(text: str, name: str) -> Mapping[str, tuple[str, bool]]:
    """Each value, and whether single quotes keep it from being interpolated."""
    packages.require("dotenv")
    from dotenv.parser import parse_stream

    found = {}
    for entry in parse_stream(io.StringIO(text)):
        if entry.error:
            raise refusal(f"Line {entry.original.line} of {name[:80]} is not NAME=VALUE.", "Correct it.")
        if entry.key and entry.value is not None:
            found[entry.key] = entry.value, entry.original.string.partition("=")[2].lstrip().startswith("'")
    return found
