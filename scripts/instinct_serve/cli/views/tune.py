"""A tune for people: what it would try, or what it has found."""

from collections.abc import Iterable, Mapping
from typing import Any

from instinct_serve.cli.text import Page
from instinct_serve.cli.views.chart import show_chart
from instinct_serve.formats.charts import points_of_trials

_ENDINGS = {
    "ideas": "nothing is left to try",
    "time": "the time would not hold another trial",
    "trials": "the number of trials is reached",
    "request": "--finish",
    "traffic": "other clients are using the endpoint",
    "failure": "the best settings failed once",
}


def show_tune(page: Page, result: Mapping[str, Any]) -> None:
    if work := result.get("workload"):
        asked = "your prompts" if work.get("prompts") else f"{work['input_len']} tokens"
        limit = f", {work['max_tpot_ms']:g} ms a token at most" if "max_tpot_ms" in work else ""
        page.text(
            f"{result['name']}: {work['concurrency']} at once, {asked} in, {work['output_len']} out{limit}", "bold"
        )
    if "planned" in result:
        made = f" ({result['trials_made']} made already)" if result["trials_made"] else ""
        planned = [f"{one['idea']}: {'; '.join(map(_change, one['differences']))}" for one in result["planned"]]
        _list(page, f"Trials, for about {result['minutes']:g} minutes at most{made}", planned or ["No further one."])
        _list(page, "Not tried", (f"{one['idea']}: {one['why']}" for one in result["skipped"]))
    if "trials" in result:
        _trials(page, result)
    offers = (f"{one['idea']}: {one['cost']} ({one['flags']})" for one in result.get("offers", ()))
    _list(page, "These cost accuracy, and are tried only with --lossy", offers)
    _list(page, "Warnings", result.get("warnings", ()))


def _trials(page: Page, result: Mapping[str, Any]) -> None:
    trials = [*enumerate(result["trials"])]
    rows = [(at, t["idea"], t["output_tokens_per_s"], t["tpot_ms"], t["verdict"].replace("_", " ")) for at, t in trials]
    page.line()
    page.table(["Trial", "Idea", "Tokens/s", "ms/token", "Verdict"], rows)
    _list(page, "Failures", (f"Trial {at}: {trial['detail']}" for at, trial in trials if "detail" in trial))
    show_chart(page, points_of_trials(result))
    if result.get("state") == "ready" and "error" not in result:
        best = result["best"]
        serves = (
            f"trial {best['trial']}, with {best['gain']:g} times the throughput" if best["trial"] else "the original"
        )
        more = [("Changed", "\n".join(map(_change, result["differences"])) or None), ("Chart", result["chart"])]
        undo = f"rollback {result['name']}" if best["trial"] else None
        page.pairs(
            "\nDone", [("Serving", serves), *more, ("Ended by", _ENDINGS.get(result["ended_by"])), ("Undo", undo)]
        )


def _change(one: Mapping[str, Any]) -> str:
    return f"{one['what']} {one['from'] or 'unset'} -> {one['to'] or 'unset'}"


def _list(page: Page, title: str, items: Iterable[str]) -> None:
    page.bullets(title, [*items])
