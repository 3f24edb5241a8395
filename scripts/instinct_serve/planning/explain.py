"""Say why a model is not found or does not fit, and what would."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from instinct_serve.errors import Refusal
from instinct_serve.models.names import is_folder
from instinct_serve.planning.layout_fit import Candidate, Layout, LayoutFit
from instinct_serve.planning.pool import Pool
from instinct_serve.planning.request import Request
from instinct_serve.planning.search import climb, smallest_first
from instinct_serve.recipes.catalog import Catalog
from instinct_serve.recipes.selection import GPUS_IN_A_NODE, suggest

_MOST_NODES = 16


@dataclass(frozen=True)
class PassedOver:
    """A quantized checkpoint that was not taken. `advice` is for one that the user may still ask for."""

    model_id: str
    why: str
    advice: str = ""


def with_suggestions(refusal: Refusal, catalog: Catalog, text: str) -> Refusal:
    names = suggest(catalog, text) if refusal.code == "model_not_found" and not is_folder(text) else ()
    if text in names:
        fix = (
            f"A recipe has this id, so the Hub or its mirror may be at fault; --offline does without it. {refusal.fix}"
        )
        return Refusal(refusal.code, refusal.message, fix, **refusal.known)
    if not names:
        return refusal
    fix = f"{did_you_mean(names)} {refusal.fix}"
    return Refusal(refusal.code, refusal.message, fix, **refusal.known, suggestions=list(names))


def did_you_mean(names: Sequence[str]) -> str:
    return f"Did you mean {' or '.join(filter(None, (', '.join(names[:-1]), names[-1])))}?"


def does_not_fit(closest: LayoutFit, others: Sequence[PassedOver], request: Request, pool: Pool) -> Refusal:
    model, hardware = closest.candidate.selection.model_id, with_other_hardware(closest.candidate, request, pool)
    if closest.check.code == "tp_not_divisible":
        fix = " ".join(filter(None, (hardware, _with_stages(closest, request, pool), "--force tries it anyway.")))
        return Refusal(closest.check.code, f"vLLM cannot split {model} that way: {closest.check.problem}.", fix)
    gpus = f"{pool.free} {'free ' if pool.taken and not request.gpus else ''}{pool.hardware.product}"
    where = f"{pool.nodes} hosts of {gpus}" if pool.nodes > 1 else gpus
    quantized = " ".join(list(dict.fromkeys(other.advice for other in others if other.advice))[:2])
    ways_out = (*_shorter(closest), hardware, quantized, "`models` lists what fits here; --force tries it anyway.")
    tried = [PassedOver(model, f"{closest.layout}: {closest.check.problem}"), *others]
    return Refusal(
        "does_not_fit",
        f"{model} does not fit on {where} at {closest.layout}: {closest.check.problem}.",
        fix=" ".join(filter(None, ways_out)),
        tried=[{"model_id": one.model_id, "why": one.why} for one in tried],
    )


def with_other_hardware(candidate: Candidate, request: Request, pool: Pool, subject: str = "It") -> str | None:
    """The least change of layout or GPUs with which the candidate runs, as a sentence."""
    product, full, many = pool.hardware.product, max(pool.total, GPUS_IN_A_NODE), range(2, _MOST_NODES + 1)
    same_hosts = [(pool.free, pool.nodes), (pool.total, pool.nodes), (pool.total, 1)]
    found = _first_working(candidate, request, pool, [*same_hosts, (full, 1), *((full, nodes) for nodes in many)])
    if found is None:
        return None
    layout, nodes = found
    each = layout.gpus // nodes
    if nodes > 1 and (nodes != pool.nodes or each > pool.total):
        how = "give --host once for each" if pool.at_hand else f"plan with --gpu-count {each} --nodes {nodes}"
        return f"{subject} needs {nodes} nodes of {each} {product}: {how}."
    where = "" if pool.nodes == 1 else " of one host" if nodes == 1 else " of each host"
    fits = f"{subject} fits on {each} {product}{where} ({layout})"
    if each <= pool.total:
        return f"{fits}{_how_to_get(each, nodes, request, pool)}."
    more = _first_working(candidate, request, pool, [(pool.total, nodes) for nodes in many])
    return f"{fits}, or on {more[1]} nodes of {pool.total}." if more else f"{fits}."


def _first_working(
    candidate: Candidate, request: Request, pool: Pool, sizes: Sequence[tuple[int, int]]
) -> tuple[Layout, int] | None:
    """`sizes` are pairs of GPUs in a node and nodes. Gives the layout and its nodes."""
    free_to_choose = replace(request, tp=None, pp=None, dp=None, gpus=None, goal=None)
    for gpus, nodes in dict.fromkeys(sizes):
        if layout := _layout_if_any(candidate, free_to_choose, replace(pool, free=gpus, total=gpus, nodes=nodes)):
            return layout, nodes
    return None


def _layout_if_any(candidate: Candidate, request: Request, pool: Pool) -> Layout | None:
    """A refusal of what the user did not ask for must not hide the real one."""
    try:
        chosen = climb(candidate, request, pool)
    except Refusal:
        return None
    return chosen.layout if chosen.works else None


def _with_stages(closest: LayoutFit, request: Request, pool: Pool) -> str | None:
    unlisted = pool.nodes > 1 and not request.pp and not closest.candidate.selection.pipeline_parallel
    if unlisted and _layout_if_any(closest.candidate, replace(request, pp=pool.nodes), pool):
        return f"--pp {pool.nodes} would fit, but the recipe does not list pipeline stages."
    return None


def _how_to_get(each: int, nodes: int, request: Request, pool: Pool) -> str:
    if each > pool.free:
        return ": name more in --gpus" if request.gpus else f": wait for them ({pool.taken})"
    asked = {"--tp": request.tp, "--pp": request.pp, "--data-parallel-size": request.dp, "--goal": request.goal}
    given = " and ".join(flag for flag, value in asked.items() if value)
    return f": leave out {given}" if given and nodes == pool.nodes else ""


def _shorter(closest: LayoutFit) -> Iterator[str | None]:
    if closest.fit and closest.holds_weights:
        yield f"Use --max-model-len {closest.fit.recommended_max_model_len}."
        yield _with_fp8_cache(closest)


def context_warning(chosen: LayoutFit, length: int, request: Request, pool: Pool) -> str:
    def held(one: LayoutFit) -> int:
        return one.fit.recommended_max_model_len if one.fit and one.works else 0

    wider = replace(pool, free=max(pool.total, GPUS_IN_A_NODE))
    best = max(smallest_first(chosen.candidate, replace(request, tp=None, gpus=None), wider), key=held)
    more = f"{best.layout.gpus} GPUs (--tp {best.layout.tp}) would hold {held(best)}." * (held(best) > held(chosen))
    return " ".join(filter(None, (f"The context is limited to {length} tokens.", _with_fp8_cache(chosen), more)))


def _with_fp8_cache(chosen: LayoutFit) -> str | None:
    fit = chosen.fit
    if fit and fit.max_seq_len_fp8_kv > fit.recommended_max_model_len:
        return f"`-- --kv-cache-dtype fp8` would hold {fit.max_seq_len_fp8_kv} tokens, at a small cost in accuracy."
    return None
