"""One server as it runs today: its model, port, arguments and variables, with no secret among them."""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from instinct_serve.arguments import Argument, Arguments, find, layer, parse_arguments, render, value_of, without
from instinct_serve.errors import Refusal
from instinct_serve.importing.compose import load_yaml
from instinct_serve.importing.found import Container, Finding, Invocation, Words, is_flag, is_variable, refusal
from instinct_serve.importing.reading import Reading, key_of
from instinct_serve.importing.secrets import Secrets, is_secret_name
from instinct_serve.importing.source import beside
from instinct_serve.importing.unknowns import cause_in, is_known, require_known, spelled, unknown
from instinct_serve.planning.config_file import with_config
from instinct_serve.planning.plan import API_KEY, DEFAULT_PORT
from instinct_serve.planning.request import USER, Request
from instinct_serve.recipes.names import is_removed_flag, spans

TP = "--tensor-parallel-size"
_SHOWN = "is written out, where every reader of the file or the process list sees it. It is left out: set"
_NOT_TYPED = re.compile(r"^[\u2010-\u2015\u2018\u2019\u201c\u201d\u2026]|^(&&|\|\|?|;|>>?|2>&1|#|\^|\\|\.\.\.)$|\ufffd")


@dataclass(frozen=True)
class Service:
    """Paths are still those that vLLM sees."""

    model: str
    tp: int | None  # None if a config file that was not read may set it
    port: int | None  # on the host; None if it is not published, or not known
    address: str | None  # of the host, where clients reach it
    has_key: bool
    arguments: Arguments
    env: Mapping[str, str | None]  # None for a secret, or a value that the input does not give
    container: Container | None
    job: Mapping[str, str] | None  # Slurm's options
    modules: Words
    folder: str
    findings: tuple[Finding, ...]

    @property
    def image(self) -> str | None:
        return (self.container and self.container.image) or None

    @property
    def is_open(self) -> bool:
        return self.address is not None and not is_loopback(self.address)

    def to_dict(self) -> dict[str, Any]:
        binds = self.container.binds if self.container else ()
        return {
            "model": self.model,
            "tp": self.tp,
            "port": self.port,
            "image": self.image,
            "env": dict(self.env),
            "vllm_args": render(self.arguments),
            "mounts": [spelled(bind.source) for bind in binds if bind.source],
        }


def service_of(server: Invocation, reading: Reading) -> Service:
    what, secrets, container = f"The server at {server.place}", reading.secrets, server.container
    model, arguments = _parsed(server.words, what)
    findings = [*server.notes, *_repeated(arguments)]
    model, arguments, about_config = _with_config(model, arguments, server, reading)
    is_whole = find(arguments, "--config") is None
    has_key = bool(value_of(arguments, "--api-key") or server.env.get(API_KEY))
    arguments, about_secrets = _without_secrets(layer(arguments), secrets)
    model = model or value_of(arguments, "--model") or ""
    arguments = tuple(map(_spelled_if_unused, arguments))
    host, arguments = value_of(arguments, "--host") or "0.0.0.0", without(arguments, "--host")
    require_known([model, *render(arguments), container.image if container else ""], what)
    if not model:
        raise refusal(f"{what} names no model.", "Put the model right after `vllm serve`.")
    if secrets.are_in(model) or (container and secrets.are_in(container.image)):
        raise refusal(f"{what} has a secret in the name of its model or image.", "Take it out.")
    if any(map(_NOT_TYPED.search, [model, *render(arguments)])):
        message = f"{what} has a typographic dash or quote, a stray sign, or bytes that are not UTF-8 in its arguments."
        raise refusal(message, "Type them again with plain hyphens and quotes, and save the file as UTF-8.")
    inner = _number(arguments, "--port", what, 2**16) or (DEFAULT_PORT if is_whole else None)
    address, port, about_port = _reach(host, inner, container, what)
    env, about_env = _variables(server.env, secrets)
    if container:
        binds = tuple(one for one in container.binds if not secrets.are_in(f"{one.source}:{one.target}"))
        findings += [Finding("--volume", "One with a secret in its path is left out.")] * (binds != container.binds)
        container = replace(container, binds=binds, name="" if secrets.are_in(container.name) else container.name)
    return Service(
        model=model,
        tp=_number(arguments, TP, what, 1025) or (1 if is_whole else None),
        port=None if find(arguments, "--uds") else port,
        address=None if find(arguments, "--uds") else address,
        has_key=has_key,
        arguments=without(arguments, "--model", "--port", TP),
        env=env,
        container=container,
        job=server.job and {name: value for name, value in server.job.items() if not secrets.are_in(value)},
        modules=tuple(one for one in reading.modules if re.fullmatch(r"\w[\w.+/-]*", one) and not secrets.are_in(one)),
        folder=server.folder,
        findings=(*findings, *about_config, *about_secrets, *about_port, *about_env),
    )


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _parsed(words: Words, what: str) -> tuple[str, Arguments]:
    model, words = (words[0], words[1:]) if words and not words[0].startswith("-") else ("", words)
    if words and not re.match(r"--?[A-Za-z]", words[0]):
        require_known([model, words[0]], what)
        raise refusal(f"{what} has a word after its model that is no flag.", "Correct it; a quote may be missing.")
    require_known((word.partition("=")[0] for word in words if word.startswith("-")), what)
    try:
        arguments = tuple(map(_in_full, parse_arguments(words, USER)))
    except Refusal:
        raise refusal(f"{what} has a word after its model that is no flag.", "Correct it.") from None
    return (model, arguments) if model or find(arguments, "--model") else _late_model(arguments)


def _late_model(arguments: Arguments) -> tuple[str, Arguments]:
    """vLLM also takes the model after a flag that has all its values."""
    holders = [
        one
        for one in arguments
        if len(one.values) == (1 if is_flag("switches", one.flag) else 2) and not is_flag("lists", one.key)
        if "/" in one.values[-1] and not is_secret_name(one.key)
    ]
    if len(holders) != 1:
        return "", arguments
    rest = (replace(one, values=one.values[:-1]) if one is holders[0] else one for one in arguments)
    return holders[0].values[-1], tuple(rest)


def _in_full(argument: Argument) -> Argument:
    """vLLM takes any beginning of a flag that fits no other."""
    flag = argument.flag
    if not flag.startswith("--") or flag in spans("flags") or is_removed_flag(flag, None):
        return argument
    longer = [name for name in spans("flags") if name.startswith(flag)]
    return replace(argument, flag=longer[0]) if len(longer) == 1 else argument


def _spelled_if_unused(argument: Argument) -> Argument:
    is_unused = is_flag("never_kept", argument.key)
    return replace(argument, values=tuple(map(spelled, argument.values))) if is_unused else argument


def _repeated(arguments: Arguments) -> Iterator[Finding]:
    kept = set(layer(arguments))
    for key in dict.fromkeys(argument.key for argument in arguments if argument not in kept):
        yield Finding(key, "It is given more than once. vLLM heeds the last, and only that is kept.")


def _with_config(
    model: str, arguments: Arguments, server: Invocation, reading: Reading
) -> tuple[str, Arguments, list[Finding]]:
    if not (path := value_of(arguments, "--config")):
        return model, arguments, []
    if any(word.startswith("--config=") for word in server.words):
        why = "vLLM does not read a file that is given with an equals sign, so it is left out."
        return model, without(arguments, "--config"), [Finding("--config", why)]
    key = key_of(path, server.folder, server.container)
    text = server.files[key] if key in server.files else beside(reading.folder, key)
    if text is None:
        why = "The file is not beside the input. What it sets, such as tp, the port or a key, is not known here."
        if not (model or find(arguments, "--model")):
            raise refusal(f"The model is named in the --config file. {why}", "Put the model after `vllm serve`.")
        return model, arguments, [Finding("--config", why)]
    require_known([text], "The --config file")
    try:
        stated = with_config(Request(vllm_args=["--config", "file"], expose=True), lambda *_: text.encode())
    except Refusal:
        raise refusal("The --config file cannot be read as vLLM's flags.", "Write each as `flag: value`.") from None
    host = (load_yaml(text, "The --config file") or {}).get("host")
    first = [Argument(flag, (str(it),), USER) for flag, it in (("--model", stated.model), ("--host", host)) if it]
    return model, (*first, *parse_arguments(stated.vllm_args, USER), *without(arguments, "--config")), []


def _without_secrets(arguments: Arguments, secrets: Secrets) -> tuple[Arguments, list[Finding]]:
    for argument in arguments:
        for value in argument.values:
            secrets.see(argument.key, value)
    kept, findings = [], []
    for argument in arguments:
        if argument.key in ("--api-key", "--hf-token"):
            # Words that could not be read may stand for more flags.
            require_known(argument.values[1:], f"What follows {argument.key}")
            name = API_KEY if argument.key == "--api-key" else "HF_TOKEN"
            why = f"Every user of the host sees it in the process list. It is left out: set {name} in your shell."
            findings.append(Finding(argument.key, why))
        elif (argument.values and is_secret_name(argument.key)) or any(map(secrets.are_in, argument.tokens())):
            findings.append(Finding(argument.key, "Its value holds a secret, so the whole flag is left out."))
        else:
            kept.append(argument)
    return tuple(kept), findings


def _number(arguments: Arguments, flag: str, what: str, limit: int) -> int | None:
    argument = find(arguments, flag)
    return None if argument is None else _whole(" ".join(argument.values), f"{what} has a {flag}", limit)


def _whole(text: str, subject: str, limit: int) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < limit:
        raise refusal(f"{subject} that is not one number from 1 to {limit - 1}.", "Correct it.")
    return int(text)


def _reach(
    host: str, inner: int | None, container: Container | None, what: str
) -> tuple[str | None, int | None, list[Finding]]:
    """The address and port on the host."""
    if container is None or container.on_host_network:
        return host, inner, []
    require_known((part for one in container.ports for part in (one.address, one.outer, one.inner)), what)
    ours = []
    for one in container.ports:
        first, _, last = one.inner.partition("-")
        if inner and first.isdecimal() and (last or first).isdecimal() and len(one.inner) < 12:
            offset, outer = inner - int(first), one.outer.partition("-")[0]
            if 0 <= offset <= int(last or first) - int(first):
                port = _whole(outer, f"{what} has a published port", 2**16) + offset if outer.strip("0") else None
                ours.append((one.address, port))
    findings = []
    if not ours:
        why = f"vLLM's port{f' {inner}' if inner else ''} is not seen to be published. The stack serves it on loopback."
        return None, None, [Finding("--port", why)]
    if len(container.ports) > 1:
        findings.append(Finding("--publish", "Several ports are published. The stack publishes one, for vLLM's API."))
    if is_loopback(host):
        why = "vLLM listens on the container's own loopback, so the published port does not reach it."
        return None, ours[0][1], [*findings, Finding("--host", f"{why} The stack serves it on the host's loopback.")]
    address, port = min(ours, key=lambda one: is_loopback(one[0]))
    return address, port, findings


def _variables(given: Mapping[str, str], secrets: Secrets) -> tuple[dict[str, str | None], list[Finding]]:
    env: dict[str, str | None] = {}
    findings = []
    for name, value in given.items():
        if not re.fullmatch(r"[A-Za-z_]\w{0,120}", name, re.ASCII) or secrets.are_in(name):
            findings.append(Finding("--env", "One is not a variable's name, and is left out."))
        elif is_secret_name(name) or secrets.are_in(value):
            env |= {name: None} if value else {}
            if value and (is_known(value) or secrets.are_in(value)):
                findings.append(Finding(name, f"This secret {_SHOWN} it in your shell."))
        elif is_known(value):
            env[name] = value
        elif value == unknown("unset", name) or is_variable("for_the_server", name):
            env[name] = None
            findings.append(Finding(name, f"Its value is {cause_in(value)}. Set it in your shell, or in the stack."))
        else:
            findings.append(Finding(name, f"Its value needs {cause_in(value)}. It is left out."))
    return env, findings
