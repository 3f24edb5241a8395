"""List the host's Instinct GPUs."""

import argparse
from typing import Any

from instinct_serve import invocation
from instinct_serve.cli.options import (
    add_host_arguments,
    client_for,
)
from instinct_serve.cli.text import Page
from instinct_serve.hosts.target import host_flags

EXAMPLES = ("detect", "detect --host me@gpu-box", "detect --host gpu-box --ssh-config ./ssh_config")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_host_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options) as client:
        return client.detect() | {"next": invocation.command("validate", *host_flags(client.targets))}


def show(page: Page, result: dict[str, Any]) -> None:
    if not result.get("gpus"):
        return
    page.pairs(
        f"{result['gpu_count']} Instinct {'device' if result['gpu_count'] == 1 else 'devices'} on {result['host']}",
        [
            ("Product", f"{result['product']} ({result['gfx_version']}), {result['vram_gb']:.0f} GiB each"),
            ("Free", result["free_gpu_count"]),
            ("ROCm", result["rocm_version"]),
            ("Driver", result["driver_version"]),
        ],
    )
    page.line()
    page.table(
        ("GPU", "Product", "GiB", "Free GiB", "State", "Mode", "Render node"),
        (_row(result | gpu) for gpu in result["gpus"]),
    )
    page.bullets("Warnings", result["warnings"], "yellow")


def _row(gpu: dict[str, Any]) -> tuple[object, ...]:
    state = "hidden" if not gpu.get("allowed", True) else "busy" if gpu.get("busy") else "free"
    if gpu.get("given_to"):
        state = f"given to {gpu['given_to']}"
    free = None if gpu["free_gb"] is None else f"{gpu['free_gb']:.1f}"
    return gpu["index"], gpu["product"], f"{gpu['vram_gb']:.1f}", free, state, gpu["partition"], gpu["render_node"]
