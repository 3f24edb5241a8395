"""Show the user's endpoints on a host, or one of them."""

import argparse
from collections.abc import Mapping
from typing import Any

from instinct_serve import invocation
from instinct_serve.cli.commands import wait
from instinct_serve.cli.commands.wait import with_next
from instinct_serve.cli.options import (
    add_name_arguments,
    client_for,
)
from instinct_serve.cli.text import Page
from instinct_serve.formats import records
from instinct_serve.serving.listing import recorded_elsewhere

EXAMPLES = ("status", "status --host me@gpu-box", "status vllm-qwen3-32b")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser, optional=True)


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options) as client:
        if options.name is not None:
            endpoint = client.get(options.name)
            return with_next(endpoint.status(), endpoint)
        result: dict[str, Any] = {"endpoints": [status.to_row() for status in client.list()]}
    if damage := records.damage():
        result["warnings"] = list(damage)
    if elsewhere := recorded_elsewhere(client.targets):
        result["elsewhere"] = [{"name": one.plan.name, "host": one.targets[0].label} for one in elsewhere]
        result["next"] = invocation.command("status", *elsewhere[0].targets[0].flags())
    return result


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "endpoints" not in result:
        wait.show(page, result)
        return
    if result["endpoints"]:
        rows = (
            (row["name"], row["state"], row["model_id"], row["host"], ",".join(map(str, row["gpus"])), row["port"])
            for row in result["endpoints"]
        )
        page.table(("Name", "State", "Model", "Host", "GPUs", "Port"), rows)
    else:
        page.line("You have no endpoints on this host.")
    page.bullets("Launched on other hosts", [f"{one['name']} on {one['host']}" for one in result.get("elsewhere", ())])
    page.bullets("Warnings", result.get("warnings", ()), "bold yellow")
