"""Read a stack file. docs/stacks.md describes it, and data/stack.schema.json does so for editors."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from yaml import MappingNode, Node, ScalarNode

from instinct_serve.arguments import find
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.formats.stack_values import PLANNING, address_or_switch, number, separated, switch, word
from instinct_serve.formats.yaml_nodes import Mistake, is_empty, pairs_of, root_of, settings_of
from instinct_serve.hosts.facts import ENGINES, Access
from instinct_serve.hosts.target import Target, targets_of
from instinct_serve.planning.lora_modules import adapters_in
from instinct_serve.planning.request import Request, check_address, checked
from instinct_serve.planning.stack.declared import GATEWAY, SPARE, Gateway, Service, Stack
from instinct_serve.recipes.safe_yaml import MAX_BYTES

STACK_FORMAT = 1
MOST_SERVICES = 100
HOST_KEYS = {"host": separated, "ssh_config": word, "ssh_backend": word}
SERVICE_KEYS = PLANNING | HOST_KEYS
TOP_KEYS = ("format", "name", "services", GATEWAY, *SERVICE_KEYS)
GATEWAY_KEYS = {"port": number, "expose": address_or_switch, "image": word, "origins": separated, **HOST_KEYS}
_SYNONYMS = {"hosts": "host", "vllm_args": "args", "environment": "env", "mounts": "mount", "loras": "lora"}
_SYNONYMS |= {"tensor_parallel_size": "tp", "pipeline_parallel_size": "pp", "data_parallel_size": "dp"}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,45}")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/]+")
_IMAGE = re.compile(r"[A-Za-z0-9][\w./:@-]*")
Settings = Mapping[str, Any]


def read_stack(path: Path, flags: Settings | None = None) -> Stack:
    """`flags` are the command line's, and win over the top of the file. Raises the Refusal `usage`."""
    try:
        with path.open("rb") as file:
            return parse_stack(file.read(MAX_BYTES + 1), path, flags)
    except OSError as error:
        message = f"The stack file {path} cannot be read: {error.strerror}."
        raise Refusal("usage", message, "Name a stack file. `import` writes one from a command you have.") from None


def parse_stack(content: bytes, path: Path, flags: Settings | None = None) -> Stack:
    try:
        return _stack(root_of(content), path.parent, flags or {})
    except Mistake as mistake:
        where, known = (f", line {mistake.line}", {"line": mistake.line}) if mistake.line else ("", {})
        raise Refusal("usage", f"{path.name}{where}: {mistake.message.rstrip('.')}.", mistake.fix, **known) from None


def _stack(root: Node | None, folder: Path, flags: Settings) -> Stack:
    if not isinstance(root, MappingNode):
        raise Mistake(root, "this is not a stack file", "It needs `format: 1`, a `name` and `services`.")
    if (given := pairs_of(root, "the file").get("format")) and word(given[1], "format") != str(STACK_FORMAT):
        raise Mistake(given[1], f"this release reads only format {STACK_FORMAT}", "Correct it, or upgrade the tool.")
    top = settings_of(root, "a stack file", TOP_KEYS, _SYNONYMS, may_be_empty=[GATEWAY])
    for key, example in (("name", "name: support"), ("services", "services: {chat: {model: Qwen/Qwen3-32B}}")):
        if key not in top:
            raise Mistake(None, f"it has no {key}", f"Add a line such as `{example}`.")
    name = _name(word(top["name"], "name"), top["name"], "stack")
    shared = _values({key: node for key, node in top.items() if key != "name"}, SERVICE_KEYS, folder) | dict(flags)
    entries = pairs_of(top["services"], "services")
    if not 0 < len(entries) <= MOST_SERVICES:
        fix = "`down` stops all of a stack. Split a larger one into several files."
        raise Mistake(top["services"], f"a stack has 1 to {MOST_SERVICES} services", fix)
    services = tuple(_service(name, *nodes, shared, folder) for nodes in entries.values())
    gateway = _gateway(top[GATEWAY], shared, services, folder) if GATEWAY in top else None
    with _at(root):
        stack = Stack(name, services, gateway, _targets(shared) if "host" in shared else ())
    _refuse_clashes(stack, [key for key, _ in entries.values()])
    return stack


def _service(stack: str, key: Node, entry: Node, shared: Settings, folder: Path) -> Service:
    name = _name(word(key, "a service's name"), key, "service")
    nodes = {} if is_empty(entry) else {"model": entry}
    if not isinstance(entry, ScalarNode):
        nodes = settings_of(entry, "a service", SERVICE_KEYS, _SYNONYMS)
    own = _values(nodes, SERVICE_KEYS, folder)
    settings = {"name": f"{stack}-{name}", **shared}
    for setting, value in own.items():
        if isinstance(value, dict):
            value = settings.get(setting, {}) | value
        elif isinstance(value, tuple) and setting not in ("gpus", "host"):
            value = (*settings.get(setting, ()), *value)
        settings[setting] = value
    if "model" not in settings:
        raise Mistake(key, f"{name} has no model", "Add `model:` with a Hub id or a folder on the host.")
    try:
        return Service(name, _request(settings), _targets(settings))
    except Refusal as refusal:
        at = next((node for setting, node in nodes.items() if _fails_alone(setting, own[setting], refusal)), key)
        raise Mistake(at, f"in {name}: {refusal.message}", refusal.fix) from None


def _request(settings: Settings) -> Request:
    given = {"vllm_args" if key == "args" else key: value for key, value in settings.items() if key in PLANNING}
    return checked(Request(**given))


def _fails_alone(setting: str, value: object, refusal: Refusal) -> bool:
    try:
        _request({setting: value}), _targets({setting: value})
    except Refusal as alone:
        return alone.message == refusal.message
    return False


def _gateway(node: Node, shared: Settings, services: tuple[Service, ...], folder: Path) -> Gateway | None:
    if isinstance(node, ScalarNode):
        if not (is_empty(node) or node.value.strip().isdecimal() or switch(node, GATEWAY)):
            return None
        nodes: dict[str, Node] = {"port": node} if node.value.strip().isdecimal() else {}
    else:
        nodes = settings_of(node, "the gateway", GATEWAY_KEYS, _SYNONYMS)
    own, usual = _values(nodes, GATEWAY_KEYS, folder), bundled("gateway")
    if not 1024 <= own.get("port", usual["port"]) < 2**16:
        raise Mistake(nodes["port"], "the gateway's port is not from 1024 to 65535", "It runs without privileges.")
    origins = tuple(origin.rstrip("/").lower() for origin in own.get("origins", ()))
    if not all(map(_ORIGIN.fullmatch, origins)):
        raise Mistake(nodes["origins"], "an origin is a scheme and a host, or *", "For example: https://chat.example")
    if not _IMAGE.fullmatch(own.get("image", usual["image"])):
        raise Mistake(nodes["image"], "that is not an image's name", f"For example: {usual['image']}")
    expose = own.get("expose", shared.get("expose"))
    with _at(node):
        target = _targets({**shared, **own})[0] if "host" in {*shared, *own} else services[0].targets[0]
        address = "0.0.0.0" if expose is True else check_address(expose) if expose else None
    beside = (one.request.access for one in services if target in one.targets)
    engines = [
        one
        for one in (*beside, Access(shared.get("runtime"), shared.get("sudo", False)))
        if one.runtime in (None, *ENGINES)
    ]
    image, port = own.get("image", usual["image"]), own.get("port", usual["port"])
    return Gateway(target, image, port, address, origins, next(iter(engines), Access()))


def _values(nodes: Mapping[str, Node], readers: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    values = {key: readers[key](node, key) for key, node in nodes.items() if key in readers}
    if "ssh_config" in values:  # the one path that is on this machine
        values["ssh_config"] = os.path.abspath(folder / os.path.expanduser(values["ssh_config"]))
    return values


def _targets(settings: Settings) -> tuple[Target, ...]:
    targets = targets_of(settings.get("host", ()), settings.get("ssh_config"), settings.get("ssh_backend"))
    if len(set(targets)) < len(targets):
        raise Refusal("usage", "The same host is named twice.", fix="Name each node once.")
    return targets


def _name(text: str, node: Node, kind: str) -> str:
    if not _NAME.fullmatch(text) or text.endswith(SPARE):
        fix = f"Use up to 46 letters from A to Z, digits, dots, dashes or underscores, not ending in {SPARE}."
        raise Mistake(node, f"that is no name for a {kind}", fix)
    return text


def _refuse_clashes(stack: Stack, keys: list[Node]) -> None:
    """A request's `model` must lead to one service, and a container's name or a port to one holder."""
    held: dict[tuple[object, ...], str] = {("name", stack.gateway_name): "the gateway"}
    models = {one.request.model: one.request.model for one in stack.services}
    models |= {one.name: one.request.model for one in stack.services}
    if stack.gateway:
        held["port", stack.gateway.port, stack.gateway.target.host] = "the gateway"
    for service, key in zip(stack.services, keys, strict=True):
        request = service.request
        names = [service.name, *(adapters_in(request.arguments) if stack.gateway else ())]
        wanted: list[tuple[object, ...]] = [("name", service.container), *(("model name", name) for name in names)]
        served = find(request.arguments, "--served-model-name")
        for name in served.values if stack.gateway and served else ():
            # Services of one model may share a name for it.
            if models.setdefault(name, request.model) != request.model:
                raise Mistake(key, f"{service.name} and another model both answer to {name}", "Change one.")
        wanted += [("port", request.port, service.targets[0].host)] * bool(request.port)
        for one in wanted:
            if one in held:
                raise Mistake(key, f"{service.name} and {held[one]} both have the {one[0]} {one[1]}", "Change one.")
            held[one] = service.name


@contextlib.contextmanager
def _at(node: Node) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Mistake(node, refusal.message, refusal.fix) from None
