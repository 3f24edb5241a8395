"""vLLM's --config file, read into the request, so that the plan and the fit see its settings."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from instinct_serve import packages
from instinct_serve.arguments import Argument, layer, parse_arguments, render, value_of, without
from instinct_serve.errors import Refusal
from instinct_serve.planning.binds import check_path, on_the_host, read_bind
from instinct_serve.planning.request import USER, Request
from instinct_serve.progress import report
from instinct_serve.recipes.names import flags_in

CONFIG = "--config"
MOST_BYTES = 512 * 1024
_PLAIN_SWITCHES = (
    *("--disable-log-stats", "--aggregate-engine-logging", "--headless", "--grpc"),
    "--data-parallel-multi-port-external-lb",
)
# Flags of ours that win over the file, as vLLM's command line does.
_OURS = {
    "--tensor-parallel-size": "tp",
    "--pipeline-parallel-size": "pp",
    "--data-parallel-size": "dp",
    "--port": "port",
    "--max-model-len": "max_model_len",
    "--gpu-memory-utilization": "memory",
}


def with_config(request: Request, read: Callable[[str, int], bytes | None]) -> Request:
    """`read` gives the start of a file on the GPU host. The command line wins over the file."""
    given = parse_arguments(request.vllm_args, USER)
    if not (files := [one.values for one in given if one.key == CONFIG]):
        return request
    if len(files) > 1 or len(files[0]) != 1:
        raise Refusal("usage", f"vLLM's {CONFIG} takes one file.", fix="Give it once, with the file's path.")
    check_path(path := files[0][0])
    content = read(on_the_host(map(read_bind, request.mount), path), MOST_BYTES + 1)
    if content is None:
        message = f"{path} ({CONFIG}) is not a file that this user can read on the GPU host."
        raise Refusal("file_not_found", message, fix="Copy it there, or correct the path.")
    stated = tuple(_arguments(_settings(path, content)))
    if value_of(stated, "--host") not in (None, "127.0.0.1", "localhost") and request.address is None:
        report(f"The host in {path} is left out: the port stays on loopback unless you add --expose.")
    ours = [flag for flag, name in _OURS.items() if getattr(request, name)]
    arguments = layer(without(stated, "--model", "--host", *ours), without(given, CONFIG))
    if any(one.key == CONFIG for one in arguments):
        raise Refusal("usage", f"{path} names another config file.", fix="Put all settings into one file.")
    return replace(request, model=request.model or value_of(stated, "--model") or "", vllm_args=render(arguments))


def _settings(path: str, content: bytes) -> dict[Any, Any]:
    packages.require("yaml")
    from instinct_serve.recipes.safe_yaml import parse_yaml
    from instinct_serve.recipes.schema import BadRecipe

    fix = "Write one of vLLM's flags on each line, such as `max-model-len: 8192`."
    try:
        settings = parse_yaml(content, typed=True)
    except BadRecipe as error:
        raise Refusal("usage", f"{path} cannot be read: {error}.", fix) from None
    if not isinstance(settings, dict | None):
        raise Refusal("usage", f"{path} holds no settings.", fix)
    return settings or {}


def _arguments(settings: dict[Any, Any]) -> Iterator[Argument]:
    """As vLLM turns the file into flags. A key with no value is left out."""
    for key, value in settings.items():
        parsed = parse_arguments([f"--{str(key).lstrip('-')}"], USER) if str(key).lstrip("-")[:1].isalpha() else ()
        if not parsed or parsed[0].values:
            message = f"{str(key).split()[0][:60] if str(key).strip() else key!r} in the config file is no flag."
            raise Refusal("usage", message, fix="Write each setting as `flag: value`.")
        flag = parsed[0].flag
        if value is True:
            yield Argument(flag, (), USER)
        elif value is False:
            has_opposite = flag not in _PLAIN_SWITCHES and f"--no-{flag[2:]}" in flags_in(None)
            yield from [Argument(f"--no-{flag[2:]}", (), USER)] * has_opposite
        elif value not in (None, []):
            yield Argument(flag, tuple(map(_text, value if isinstance(value, list) else [value])), USER)


def _text(value: object) -> str:
    try:
        return json.dumps(value, separators=(",", ":"), default=str) if isinstance(value, dict) else str(value)
    except TypeError:
        raise Refusal("usage", "A key in the config file is a date.", fix="Put it in quotes.") from None
