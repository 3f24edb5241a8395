"""Show the user's endpoints, or one of them."""

import argparse
import contextlib
import time
from collections.abc import Mapping
from typing import Any

from instinct_serve import invocation
from instinct_serve.api import Client
from instinct_serve.cli import text
from instinct_serve.cli.commands import wait
from instinct_serve.cli.options import (
    add_name_arguments,
    client_for,
)
from instinct_serve.cli.text import Page
from instinct_serve.errors import Refusal

EXAMPLES = ("status", "status vllm-qwen3-32b", "status --all --watch", "status --check")
_WATCH_SECONDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_name_arguments(parser, optional=True)
    add = parser.add_argument
    add("--all", action="store_true", help="every host that you have launched on, with colleagues' endpoints")
    add("--check", action="store_true", help="exit with 1 unless all of yours are ready and healthy")
    add("--watch", action="store_true", help="keep it up to date, until Ctrl-C")


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.all and options.name is not None:
        raise Refusal("usage", "--all lists endpoints, and NAME names one.", fix="Give only one of them.")
    with client_for(options) as client:
        result = _look(client, options)
        with contextlib.suppress(KeyboardInterrupt):
            while options.watch:
                # A program's stdout holds only its one JSON object.
                page = text.page(stderr=not options.as_text)
                page.clear()
                show(page, result)
                page.text(result.get("error", {}).get("message", ""), "bold red")
                time.sleep(_WATCH_SECONDS)
                result = _look(client, options)
        return {} if options.watch and options.as_text else result


def _look(client: Client, options: argparse.Namespace) -> dict[str, Any]:
    try:
        if options.name is not None:
            endpoint = client.get(options.name)
            own = [endpoint.status()]
            result = wait.with_next(own[0], endpoint)
        else:
            found = client.overview(options.all or (options.check and not options.host), options.all)
            own, result = list(found.own), found.to_dict()
            result |= (
                {"next": invocation.command("status", *found.elsewhere[0].targets[0].flags())}
                if found.elsewhere
                else {}
            )
    except Refusal as refusal:
        is_away = refusal.code in ("host_unreachable", "docker_unavailable")
        if not (is_away and (options.check or options.watch)):
            raise
        return Refusal("unhealthy", refusal.message, refusal.fix, **{"endpoints": [], **refusal.known}).to_json()
    unwell = [f"{one.name} is {one.health or one.state}" for one in own if not one.is_well]
    unwell += [f"{one['host'] or 'this machine'} is unreachable" for one in result.get("unreachable", ())]
    if options.check and unwell and "error" not in result:
        return Refusal("unhealthy", f"{'; '.join(unwell)}.", "`status NAME` says more.", **result).to_json()
    return result


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "endpoints" not in result:
        wait.show(page, result)
        return
    rows, is_all = result["endpoints"], "hosts" in result
    if rows:
        headers = ("Name", *["Owner"] * is_all, "State", "Model", "Host", "GPUs", "Port")
        page.table(headers, ([row["name"], *[row.get("owner")] * is_all, *_cells(row)] for row in rows))
        if loads := [[row["name"], *_load(row["metrics"])] for row in rows if row.get("metrics")]:
            page.line()
            page.table(("Name", "Running", "Waiting", "Cache", "Tok/s"), loads)
    else:
        page.line("You have no endpoints on this host.")
    page.bullets("Needs a look", [f"{row['name']}: {note}" for row in rows for note in _notes(row)], "bold yellow")
    page.bullets("GPUs", [_gpus(host) for host in result.get("hosts", ())])
    page.bullets("Unreachable", [one["message"] for one in result.get("unreachable", ())], "bold red")
    page.bullets("Launched on other hosts", [f"{one['name']} on {one['host']}" for one in result.get("elsewhere", ())])
    page.bullets("Warnings", result.get("warnings", ()), "bold yellow")


def _cells(row: Mapping[str, Any]) -> list[object]:
    state = row["state"] if row.get("health") in (None, "ok") else row["health"]
    gpus = row["gpus"]
    is_range = len(gpus) > 2 and gpus == [*range(gpus[0], gpus[-1] + 1)]
    shown = f"{gpus[0]}-{gpus[-1]}" if is_range else ",".join(map(str, gpus))
    return [state, row["model_id"], row["host"], shown, row["port"]]


def _load(load: Mapping[str, Any]) -> list[object]:
    return [load["running"], load["waiting"], f"{load['kv_cache_usage'] or 0:.0%}", load["output_tokens_per_s"]]


def _notes(row: Mapping[str, Any]) -> list[str]:
    crash = row.get("last_crash")
    restarted = crash and f"restarts: {row['restarts']}, last for {crash['cause']}. {crash['message']}"
    return list(filter(None, [restarted, row.get("advice")]))


def _gpus(host: Mapping[str, Any]) -> str:
    free = f"free: {','.join(map(str, host['free_gpus'])) or 'none'}"
    return f"{host['host'] or 'this machine'}: " + "; ".join(filter(None, [host["taken"], free]))
