"""Read a Compose file's services as containers."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from instinct_serve import packages
from instinct_serve.files import bundled
from instinct_serve.importing import containers
from instinct_serve.importing.found import Bind, Container, Finding, Published, Words, located, refusal
from instinct_serve.importing.reading import Reading, dotenv
from instinct_serve.importing.scope import Scope
from instinct_serve.importing.script import Script
from instinct_serve.importing.source import MAX_BYTES
from instinct_serve.importing.syntax import too_complex
from instinct_serve.importing.unknowns import is_known, unknown

_REFERENCE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(:?[-?+]|(?=\}))|\{)", re.ASCII)
_READ = ("image", "command", "entrypoint", "environment", "env_file", "volumes", "ports", "extends")


def is_compose(text: str) -> bool:
    return not text.startswith("#!") and bool(re.search(r"""(?m)^["']?services["']?[ \t]*:|\A\s*\{\s*["']""", text))


def load_yaml(text: str, what: str) -> Any:
    """Every scalar is text."""
    packages.require("yaml")
    from instinct_serve.recipes.safe_yaml import parse_yaml
    from instinct_serve.recipes.schema import BadRecipe

    try:
        return parse_yaml(text.encode(errors="replace"))
    except BadRecipe as error:
        raise refusal(f"{what} cannot be read: {error}.", "Correct it. YAML is indented with spaces.") from None


def read_compose(text: str, given: Mapping[str, str], reading: Reading) -> str:
    """Returns the project's name, if it has one."""
    document = load_yaml(text, "The Compose file")
    if not isinstance(document, dict) or not isinstance(document.get("services"), dict):
        raise refusal("The file has no map of `services`.", "Give a Compose file, a script or a command line.")
    if "format" in document:
        raise refusal("This is a stack file already.", "Give it to `apply`.")
    if "include" in document:
        reading.unread.append(Finding("include", "The files that it names are not read. Import each by itself."))
    project = _Project(document, given, reading)
    others = [str(name)[:40] for name in document["services"] if not project.read(str(name))]
    if others:
        why = "No vLLM server was found in these, so they are left out. They cannot reach the stack by service name."
        reading.notes.append(Finding(", ".join(others[:8]), why))
    name = document.get("name")
    return name if isinstance(name, str) and "$" not in name else ""


class _Project:
    def __init__(self, document: Mapping[str, Any], given: Mapping[str, str], reading: Reading) -> None:
        self._services, self._reading = {str(name): one for name, one in document["services"].items()}, reading
        self._volumes = document["volumes"] if isinstance(document.get("volumes"), dict) else {}
        self._variables = {"HOME": "~", "PWD": ".", **given}
        self._name = ""
        for name, (value, is_literal) in dotenv(reading.file(".env", ".", None) or "", ".env").items():
            self._variables[name] = given.get(name, value if is_literal else self._interpolated(value))
            reading.secrets.see(name, self._variables[name])

    def read(self, name: str) -> bool:
        """Whether the service runs vLLM."""
        reading, self._name = self._reading, name[:60]
        count, notes, assumed = len(reading.servers), len(reading.notes), dict(reading.assumed)
        unread = len(reading.unread)
        service = self._extended(name)
        if not re.search(r"(?i)vllm|--model|/dev/kfd|--tensor-parallel", f"{name} {service}"):
            return False
        container = self._container(service)
        Script(reading, place=f"the service {self._name}").programs.enter(container, Scope())
        if len(reading.servers) > count:
            return True
        del reading.notes[notes:]
        reading.assumed = assumed
        if "vllm" in container.image and len(reading.unread) == unread:
            why = "Its command does not show a vLLM server. One that the image itself starts cannot be read."
            reading.unread.append(Finding(self._name, why))
        return False

    def _extended(self, name: str, seen: Words = ()) -> dict[str, Any]:
        service = self._services.get(name)
        if not isinstance(service, dict) or name in seen:
            raise self._wrong("extends" if seen else "definition")
        if (base := service.get("extends")) is None:
            return service
        if isinstance(base, dict) and "file" in base:
            fix = "Import the merged file: docker compose config | instinct-serve import -"
            raise refusal(f"The service {self._name} extends one in another file.", fix)
        merged = dict(self._extended(str(base.get("service") if isinstance(base, dict) else base), (*seen, name)))
        for key, value in service.items():
            is_list = isinstance(value, list) and isinstance(merged.get(key), list)
            if key == "environment":
                value = [*self._pairs(merged.get(key)), *self._pairs(value)]
            elif is_list and key not in ("command", "entrypoint"):
                value = merged[key] + value
            merged[key] = value
        return merged

    def _container(self, service: Mapping[str, Any]) -> Container:
        env: dict[str, str] = {}
        for entry in _each(service.get("env_file")):
            path = self._text(entry.get("path") if isinstance(entry, dict) else entry, "env_file")
            found = self._reading.env_file(path, ".", "env_file")
            env |= {name: self._interpolated(value) if "${" in value else value for name, value in found.items()}
        pairs = (self._text(pair, "environment") for pair in self._pairs(service.get("environment")))
        env |= containers.assignments(pairs, self._variables)
        entrypoint = service.get("entrypoint")
        binds = {bind.target: bind for bind in map(self._bind, _each(service.get("volumes")))}
        return Container(
            image=self._text(service.get("image") or "", "image"),
            name=self._name,
            entrypoint=None if entrypoint is None else self._words(entrypoint, "entrypoint"),
            command=self._words(service.get("command"), "command"),
            env=env,
            binds=tuple(binds.values()),
            ports=tuple(map(self._port, _each(service.get("ports")))),
            options=tuple(self._options(service)),
        )

    def _options(self, service: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        keys = bundled("importing")["compose_keys"]
        for key, value in service.items():
            if key in keys["options"]:
                plain = (one.get("source", "") if isinstance(one, dict) else one for one in _each(value))
                texts = (self._text(one, key) for one in plain)
                yield from ((keys["options"][key], text) for text in texts if text.lower() != "false")
            elif key == "gpus" or (key == "deploy" and "nvidia" in str(value)):
                yield "--gpus", ""
            elif key not in (*_READ, *keys["same"].split()) and not str(key).startswith("x-"):
                yield str(key)[:40], ""

    def _pairs(self, value: Any) -> list[Any]:
        if not isinstance(value, dict):
            return _each(value)
        if not all(isinstance(one, str | None) for one in value.values()):
            raise self._wrong("environment")
        return [name if one is None else f"{name}={one}" for name, one in value.items()]

    def _words(self, value: Any, key: str) -> Words:
        if not isinstance(value, str):
            return tuple(self._text(one, key) for one in _each(value))
        # Compose splits a string by a shell's quotes, and expands nothing more.
        try:
            words = shlex.split(self._text(value, key))
        except ValueError:
            raise self._wrong(key) from None
        # A backslash that was meant to continue a line leaves a space or a line break before the next word.
        return tuple(word.lstrip() for word in words if word.strip() or not word)

    def _bind(self, entry: Any) -> Bind:
        if isinstance(entry, dict):
            source, target = (self._text(entry.get(key) or "", "volumes") for key in ("source", "target"))
            is_path, is_writable = entry.get("type") == "bind", str(entry.get("read_only")).lower() != "true"
            bind = Bind(located(source, ".") if is_path else source, located(target, "/"), is_writable, not is_path)
        else:
            bind = containers.volume(self._text(entry, "volumes"), ".")
        declared = self._volumes.get(bind.source) if bind.is_volume else None
        driver = declared.get("driver_opts") if isinstance(declared, dict) else None
        if isinstance(driver, dict) and "bind" in str(driver.get("o")):
            return Bind(located(self._text(driver.get("device"), "volumes"), "."), bind.target, bind.writable)
        return bind

    def _port(self, entry: Any) -> Published:
        if not isinstance(entry, dict):
            return containers.published(self._text(entry, "ports"))
        address, outer, inner = (
            self._text(entry.get(key) or "", "ports") for key in ("host_ip", "published", "target")
        )
        return Published(address or "0.0.0.0", outer, inner)

    def _text(self, value: Any, key: str) -> str:
        if not isinstance(value, str):
            raise self._wrong(key)
        return self._interpolated(value)

    def _interpolated(self, text: str) -> str:
        done = ""
        while found := _REFERENCE.search(text):
            self._reading.step()
            done, text = done + text[: found.start()], text[found.end() :]
            if found[1] or found[2]:
                done += found[1] or self._variables.get(found[2], unknown("unset", found[2]))
            else:
                end = _closing_brace(text)
                if not found[3] or end is None:
                    fix = "Write ${NAME} or ${NAME:-default}, and $$ for a dollar sign that is meant for the container."
                    raise refusal(f"A ${{...}} in {self._name or '.env'} is not one that Compose can fill in.", fix)
                done, text = done + self._filled(found[3], found[4], text[:end]), text[end + 1 :]
            if len(done) > MAX_BYTES:
                raise too_complex()
        return done + text

    def _filled(self, name: str, sign: str, operand: str) -> str:
        value = self._variables.get(name)
        if sign[-1:] not in ("-", "+") or not is_known(value or ""):
            return unknown("unset", name) if value is None else value
        if value is None:
            self._reading.assumed[name] = None
        is_set = value is not None and (value != "" or not sign.startswith(":"))
        if is_set == sign.endswith("+"):
            self._reading.secrets.see(name, filled := self._interpolated(operand))
            return filled
        return "" if sign.endswith("+") else value or ""

    def _wrong(self, key: str) -> Exception:
        message = f"The {key} of the service {self._name} is not in a form that Compose takes."
        return refusal(message, "Correct it; `docker compose config` shows where.")


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _closing_brace(text: str) -> int | None:
    depth = 0
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth < 0:
            return brace.start()
    return None
