"""A stack's plan and its outcome, for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from instinct_serve.cli.text import Page
from instinct_serve.cli.views.plan import show_notes

_WIDTH = 40
_MARKS = (("#", "blue"), ("=", "green"), ("+", "yellow"), ("*", "magenta"))


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "services" not in result:
        page.bullets("Evidence", result.get("evidence", ()))
        return
    services, gateway, is_plan = result["services"], result["gateway"], "state" not in result
    page.line(f"{'Plan for' if is_plan else result['state'].capitalize() + ':'} {result['name']}", "bold")
    several = len({one.get("host") for one in services}) > 1
    rows = [_row(one, several, is_plan) for one in services]
    if gateway:
        rows.append(_row({**gateway, "service": "(gateway)", "state": "ready"}, several, is_plan))
    page.table(
        ("Service", "Action", "Model", *["Host"] * several, "GPUs", "Port", "Downtime" if is_plan else "State"), rows
    )
    _draw_gpus(page, result.get("gpus", ()), several)
    if jobs := [one for one in services if "gpu_hours" in one]:
        costs = ((one, f"up to {one['gpu_hours']:g} GPU hours") for one in jobs)
        page.pairs(
            "\nJobs",
            [(one["service"], f"{cost}; start: {one.get('expected_start', 'unknown')}") for one, cost in costs],
        )
    if changed := [[one["service"], *_sides(change)] for one in services for change in one.get("differences", ())]:
        page.line()
        page.table(("Service", "What changes", "From", "To"), changed)
    show_notes(page, _notes(result, is_plan))
    if gateway and not is_plan:
        shown = {"Base URL": "base_url", "API key": "api_key", "Tunnel": "tunnel"}
        pairs = [*((name, gateway.get(key)) for name, key in shown.items()), ("Models", ", ".join(gateway["models"]))]
        page.pairs("\nGateway", pairs)
    elif urls := [(one["service"], _access(one)) for one in services if one.get("state") == "ready"]:
        page.pairs("\nBase URLs", urls)


def _row(one: Mapping[str, Any], with_host: bool, is_plan: bool) -> list[object]:
    gpus = ",".join(map(str, one.get("gpus", ()))) or None
    seconds = one.get("downtime_s")
    downtime = None if seconds is None else f"{seconds} s" if seconds else "none"
    state = "rolled back" if one.get("rolled_back") else one.get("phase") or one.get("state")
    host = [one.get("host") or "here"] * with_host
    return [
        one["service"],
        one["action"],
        one.get("model_id"),
        *host,
        gpus,
        one.get("port"),
        downtime if is_plan else state,
    ]


def _sides(change: Mapping[str, Any]) -> list[object]:
    return [change["what"], change["from"], change["to"]]


def _draw_gpus(page: Page, gpus: Sequence[Mapping[str, Any]], with_host: bool) -> None:
    if gpus:
        page.line("\nMemory of each GPU, in GiB", "bold")
    for gpu in gpus:
        marks = {name: _MARKS[at % len(_MARKS)] for at, name in enumerate(gpu["services"])}
        bar, cells, total = [], 0, 0.0
        for name, size in gpu["services"].items():
            total += size
            count = max(1, round(_WIDTH * total / gpu["vram_gb"]) - cells)
            cells += count
            bar.append((marks[name][0] * count, marks[name][1]))
        where = f"{gpu['host'] + ' ' if with_host else ''}GPU {gpu['gpu']}"
        page.parts((f"  {where} [", None), *bar, ("." * (_WIDTH - cells), "dim"), ("]", None))
        legend = [f"{marks[name][0]} {name} {size:g}" for name, size in gpu["services"].items()]
        free = gpu["vram_gb"] - total
        page.line(f"  {' ' * len(where)}  " + "   ".join([*legend, *[f". free {free:.0f}"] * (free >= 1)]))


def _notes(result: Mapping[str, Any], is_plan: bool) -> dict[str, list[Any]]:
    """Each service's notes under its name. A warning that several share stands once."""
    holders: dict[str, list[str]] = {}
    changes, faults = [], []
    for one in result["services"]:
        name = one["service"]
        for warning in one.get("warnings", ()):
            holders.setdefault(warning, []).append(name)
        changes += [{**change, "what": f"{name} {change['what']}"} for change in one.get("changes", ()) if is_plan]
        faults += [{**fault, "what": f"({name}) {fault['what']}"} for fault in one.get("known_faults", ())]
    warnings = [*result["warnings"], *(f"{', '.join(names)}: {warning}" for warning, names in holders.items())]
    failed = [one for one in result["services"] if "error" in one][1:]
    warnings += [f"{one['service']} failed too: {one['error']['message']} {one['error']['fix']}" for one in failed]
    return {"changes": changes, "warnings": warnings, "known_faults": faults}


def _access(status: Mapping[str, Any]) -> str:
    key = f"\nkey: {status['api_key']}" if status.get("api_key") else ""
    return f"{status['base_url']}{key}" + (f"\nthrough: {status['tunnel']}" if "tunnel" in status else "")
