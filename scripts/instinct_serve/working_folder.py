"""Relative paths on this machine. Typed in two folders, the same words name other files, and so another launch."""

import os
from dataclasses import replace

from instinct_serve.arguments import parse_arguments, render
from instinct_serve.models.names import is_folder
from instinct_serve.planning.path_values import PathValue, with_paths
from instinct_serve.planning.request import USER, Request, default_name


def from_working_folder(request: Request) -> Request:
    """What does not exist stays as typed: it is refused later, or lies in the image."""
    given = parse_arguments(request.vllm_args, USER)
    arguments = tuple(with_paths(one, _place) for one in given)
    model = _absolute(request.model) if is_folder(request.model) else request.model
    return replace(
        request,
        # The endpoint is named after the model's last part as typed, which may be a dot or a link.
        model=model if default_name(model) == default_name(request.model) else request.model,
        vllm_args=request.vllm_args if arguments == given else tuple(render(arguments)),
        lora={name: _absolute(source) if is_folder(source) else source for name, source in request.lora.items()},
        mount=tuple(str(replace(bind, source=_absolute(bind.source))) for bind in request.binds),
    )


def _place(value: PathValue) -> str:
    return value.path if value.is_written else _absolute(value.path)


def _absolute(path: str) -> str:
    if path.startswith(("/", "~")) or not os.path.exists(path):
        return path
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
