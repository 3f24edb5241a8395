"""From the bytes of a set-up to its services, its findings and its stack file."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from instinct_serve import packages
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hardware import named_hardware
from instinct_serve.importing import batch, compose, source
from instinct_serve.importing.found import Finding, refusal
from instinct_serve.importing.reading import Reading
from instinct_serve.importing.review import review
from instinct_serve.importing.scope import Scope
from instinct_serve.importing.script import Script
from instinct_serve.importing.service import Service, service_of
from instinct_serve.importing.syntax import too_complex
from instinct_serve.importing.translation import translated
from instinct_serve.importing.unknowns import MARKS, spelled
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.names import is_hub_id
from instinct_serve.models.sources import from_hub
from instinct_serve.runtimes.yaml_text import yaml_text

_STACK_FORMAT = 1


@dataclass(frozen=True)
class Imported:
    services: Mapping[str, Service]  # as they run today
    findings: tuple[tuple[Finding, tuple[str, ...]], ...]  # each with its services, where it is not about all
    stack: Mapping[str, Any]

    @property
    def stack_text(self) -> str:
        return yaml_text([self.stack])

    def to_dict(self) -> dict[str, Any]:
        return {
            "services": [{"service": name, **service.to_dict()} for name, service in self.services.items()],
            "findings": [asdict(one) | ({"services": list(names)} if names else {}) for one, names in self.findings],
        }


def import_setup(
    content: bytes,
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
    gpu: str | None = None,
    offline: bool = False,
) -> Imported:
    """Read a script, a command line or a Compose file, and run none of it. Raises the Refusal `cannot_import`.

    `folder` is where it lies, with its .env and the like. `variables` are all that it sees of an environment.
    """
    gpus = [named_hardware(name) for name in ([gpu] if gpu else bundled("importing")["usual_gpus"])]
    reading = Reading(folder)
    try:
        project = _read(source.unwrapped(source.text_of(content)), variables or {}, reading)
        services = _named(_services(reading))
        found, entries = {}, {}
        for name, service in services.items():
            checkpoint = _checkpoint(service.model, offline)
            entries[name], lost = translated(service, checkpoint, os.path.abspath(folder or "."))
            clashes = _parted(name, entries)
            found[name] = [*review(service, checkpoint, gpus), *service.findings, *lost, *clashes]
    except RecursionError:
        raise too_complex() from None
    except Refusal as error:
        raise Refusal(error.code, _shown(error.message, reading), _shown(error.fix, reading)) from None
    project = "" if reading.secrets.are_in(project) else project
    stack = {"format": _STACK_FORMAT, "name": _slug(project) or next(iter(services)), "services": entries}
    reading.notes += _refused_by_apply(stack)
    return Imported(services, _joined(found, reading), stack)


def _read(text: str, variables: Mapping[str, str], reading: Reading) -> str:
    """Returns the set-up's own name, if it has one."""
    for name, value in variables.items():
        reading.secrets.see(name, value)
    for pattern, kind in bundled("importing")["other_formats"].items():
        if re.search(pattern, text, re.MULTILINE) and not re.search(r"\A\s*#!|<<-? ?\S", text):
            raise refusal(f"{kind} cannot be imported.", "Give the `vllm serve` line in it, with its variables.")
    if compose.is_compose(text):
        return compose.read_compose(text, variables, reading)
    text, notes = source.as_typed(text)
    reading.notes += notes
    header = batch.header(text)
    scope = Scope(values={**batch.job_variables(header), **variables}, job=header or None)
    Script(reading, is_pasted=not text.lstrip().startswith("#!")).run_text(text, scope)
    return ""


def _services(reading: Reading) -> list[Service]:
    if not reading.servers:
        causes = "".join(f" {one.what}: {one.why}" for one in (reading.unread or reading.notes)[:3])
        fix = "Give the `vllm serve` or `docker run` line, or the script or Compose file that holds it."
        raise refusal(f"No vLLM server was found.{causes}", fix)
    # A script may start one server in several places, as when it tries again.
    servers = [one for at, one in enumerate(reading.servers) if one not in reading.servers[:at]]
    for server in servers:
        for before, word in zip(("", *server.words), server.words, strict=False):
            reading.secrets.see(before if before.startswith("-") else "", word)
            reading.secrets.see(*word.partition("=")[::2])
    return [service_of(server, reading) for server in servers]


def _named(services: Sequence[Service]) -> dict[str, Service]:
    named: dict[str, Service] = {}
    for service in services:
        own = spelled(service.container.name) if service.container else ""
        model = re.sub(r"/snapshots/.*", "", service.model).rstrip("/").rpartition("/")[2].rpartition("--")[2]
        first = _slug("" if "$" in own else own) or _slug(model) or "model"
        first = "vllm-gateway" if first == "gateway" else first  # a stack's own has that name
        names = (first if count == 1 else f"{first}-{count}" for count in range(1, len(services) + 1))
        named[next(name for name in names if name not in named)] = service
    return named


def _slug(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")[:32].strip("-")


def _checkpoint(model: str, offline: bool) -> Checkpoint | None:
    try:
        return from_hub(model, offline=offline) if is_hub_id(model) else None
    except Refusal:
        return None


def _parted(name: str, entries: Mapping[str, dict[str, Any]]) -> Iterator[Finding]:
    """Takes from this service what an earlier one holds, since a stack runs all of them at once."""
    entry = entries[name]
    for other, earlier in entries.items():
        if other != name and "port" in entry and entry["port"] == earlier.get("port"):
            del entry["port"]
            yield Finding(
                "--port", f"{other} has the same, so this one gets a free port. Remove one if they take turns."
            )
        if other != name and set(entry.get("gpus", ())) & set(earlier.get("gpus", ())):
            del entry["gpus"]
            yield Finding("gpus", f"{other} uses them too, so this one takes free GPUs. To share, give each `memory`.")


def _refused_by_apply(stack: Mapping[str, Any]) -> Iterator[Finding]:
    packages.require("yaml")
    from instinct_serve.formats.stack import parse_stack

    try:
        parse_stack(yaml_text([stack]).encode(), Path("The stack"))
    except Refusal as error:
        yield Finding("stack", f"Correct this before `apply`. {error.message} {error.fix}")


def _joined(found: Mapping[str, list[Finding]], reading: Reading) -> tuple[tuple[Finding, tuple[str, ...]], ...]:
    """One finding for each subject of a service, and each only once for all services that have it."""
    general = [*reading.unread, *reading.notes]
    if names := [f"${name}" for name in reading.assumed]:
        why = "Read as not set, so the input's own defaults hold; --set NAME=VALUE gives another"
        general.append(Finding("defaults", f"{why}: {', '.join(names[:20])}{', ...' * (len(names) > 20)}."))
    owners: dict[Finding, list[str]] = {}
    for name, findings in found.items():
        subjects: dict[tuple[str, str], dict[str, None]] = {}
        for one in findings:
            subjects.setdefault((one.what, one.why * (one.what == "known_fault")), {})[one.why] = None
        for (what, _), reasons in subjects.items():
            owners.setdefault(Finding(what, " ".join(reasons)), []).append(name)
    owners |= {one: list(found) for one in general}
    return tuple(
        (Finding(_shown(one.what, reading), _shown(one.why, reading)), tuple(names) * (len(names) < len(found)))
        for one, names in owners.items()
    )


def _shown(text: str, reading: Reading) -> str:
    return re.sub(f"[{MARKS}]", "", reading.secrets.hidden(spelled(text)))
