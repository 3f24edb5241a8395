"""List what can be served on this hardware."""

import argparse
from typing import Any

from instinct_serve import invocation
from instinct_serve.cli.options import (
    add_host_arguments,
    client_for,
)
from instinct_serve.cli.parser import positive_int
from instinct_serve.cli.text import Page
from instinct_serve.hosts.target import host_flags

EXAMPLES = ("models", "models qwen --host me@gpu-box", "models --gpu mi355x --gpu-count 8 --all")
# As many as keep the JSON near 4 KB.
_SHOWN = 19
_FIGURES = " {:>5} {:<6} {:>4} {:>7} {:>5} {:>5}"
_LEGEND = (
    "Size is in parameters. Tok/s is a rough prediction for one user, from the size alone. * is emulated on this GPU, "
    "and ? is not stated in the recipe. `plan MODEL` and `size MODEL` read the checkpoint, and take other models too."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="*", metavar="TEXT", help="only models whose id holds each of these words")
    parser.add_argument("--gpu", metavar="NAME", help="for hardware that is not at hand, such as mi300x")
    parser.add_argument("--gpu-count", type=positive_int, metavar="N", help="how many of --gpu (default: 1)")
    parser.add_argument("--all", action="store_true", help=f"list them all; JSON otherwise holds the first {_SHOWN}")
    add_host_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options) as client:
        result = client.models(" ".join(options.text), options.gpu, options.gpu_count, options.offline)
    described = ["--gpu", result["product"].lower(), "--gpu-count", str(result["gpu_count"])]
    where = (described if options.gpu else host_flags(client.targets)) + ["--offline"] * options.offline
    if (hidden := len(result["models"]) - _SHOWN) > 0 and not (options.all or options.as_text):
        everything = invocation.command("models", *options.text, *where, "--all")
        result["more"] = f"{hidden} more; narrow the list with a word of the name, or run: {everything}"
        del result["models"][_SHOWN:]
    for first in result["models"][:1] if " ".join(options.text) else ():
        result["next"] = invocation.command("plan", *_name(first).split(), *where)
    return result


def show(page: Page, result: dict[str, Any]) -> None:
    if "models" not in result:
        return
    hardware = f"{result['gpu_count']} x {result['product']}"
    if result["models"]:
        page.line(f"Models that fit {hardware}: {result['model_count']}", "bold")
        for is_verified, title in (
            (True, "Upstream has run these on this GPU"),
            (False, "Not run by upstream on this GPU"),
        ):
            _list(page, title, [model for model in result["models"] if model["verified"] == is_verified])
        page.text(f"\n{_LEGEND}")
    else:
        page.text(f"No known chat model matches and fits {hardware}. `plan MODEL` takes any other model too.")
    if result["too_large_count"]:
        page.line(f"Too large for {hardware}: {result['too_large_count']}")
    page.bullets("Too large", result.get("too_large", []))
    page.bullets("Did you mean", result.get("suggestions", []))
    page.bullets("Warnings", result["warnings"], "yellow")


def _list(page: Page, title: str, models: list[dict[str, Any]]) -> None:
    """An id is never cut, so that it can be copied: a long one has its figures on the next line."""
    if not models:
        return
    header, names = _FIGURES.format("Size", "Type", "GPUs", "Context", "Tools", "Tok/s"), [*map(_name, models)]
    width = min(max(map(len, [title, *names])), max(len(title), page.room - len(header)))
    page.line(f"\n{title:<{width}}{header}", "bold")
    for name, model in zip(names, models, strict=True):
        page.line((name.ljust(width) if len(name) <= width else f"{name}\n{' ' * width}") + _figures(model))


def _name(model: dict[str, Any]) -> str:
    flags = ["--variant", model["variant"]] if "variant" in model else []
    return " ".join([model["model_id"], *flags, *["--allow-nightly"] * ("needs_nightly" in model)])


def _figures(model: dict[str, Any]) -> str:
    size, length = model["parameters_b"], model["context_length"]
    cells = (
        size and (f"{size / 1000:.2g}T" if size >= 1000 else f"{size:.3g}B"),
        model["precision"] and model["precision"] + "*" * ("emulated" in model),
        model["gpus"],
        length and _tokens(length),
        model["tool_calling"] and "yes",
        model["rough_tokens_per_s"],
    )
    return _FIGURES.format(*(cell or "?" for cell in cells))


def _tokens(length: int) -> str:
    """Rounded down, in the units that --max-model-len takes."""
    return f"{length // 2**20}M" if length % 2**20 == 0 else f"{length // 1024}K" if length >= 1024 else str(length)
