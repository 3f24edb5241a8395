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
_SHOWN = 32
_ROW = "{:>5}  {:<9}  {}  {}"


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
        choice = ["--variant", first["variant"]] if "variant" in first else []
        choice += ["--allow-nightly"] * ("needs_nightly" in first)
        result["next"] = invocation.command("plan", first["model_id"], *choice, *where)
    return result


def show(page: Page, result: dict[str, Any]) -> None:
    if "models" not in result:
        return
    hardware = f"{result['gpu_count']} x {result['product']}"
    if result["models"]:
        page.line(f"Models that fit {hardware}: {result['model_count']}", "bold")
        # Plain lines, since a table would fold long ids and they could not be copied.
        page.line(_ROW.format("GPUs", "Precision", "Model", "").rstrip(), "dim")
        for model in result["models"]:
            page.line(_row(model))
        page.line("\nSizes are the recipes' own; `plan MODEL` measures the checkpoint, and takes any other model too.")
        page.line("Verified means that upstream ran the recipe on this product.")
    else:
        page.line(f"No known chat model matches and fits {hardware}. `plan MODEL` takes any other model too.")
    if result["too_large_count"]:
        page.line(f"Too large for {hardware}: {result['too_large_count']}")
    page.bullets("Too large", result.get("too_large", []))
    page.bullets("Did you mean", result.get("suggestions", []))
    page.bullets("Warnings", result["warnings"], "yellow")


def _row(model: dict[str, Any]) -> str:
    notes = [key.replace("_", " ") for key in ("verified", "emulated", "needs_nightly") if model.get(key)]
    notes += [f"--variant {model['variant']}"] if "variant" in model else []
    remark = f"({', '.join(notes)})" if notes else ""
    return _ROW.format(model["gpus"] or "?", model["precision"] or "?", model["model_id"], remark).rstrip()
