"""From the chosen layout to a Plan that has no place on a host yet."""

from collections.abc import Iterator

from instinct_serve.arguments import Argument, find
from instinct_serve.changes import Change
from instinct_serve.files import bundled
from instinct_serve.hardware import GIB
from instinct_serve.hosts.facts import Engine
from instinct_serve.models.bandwidth import bytes_read_per_token
from instinct_serve.models.names import is_folder
from instinct_serve.models.settings import settings_from
from instinct_serve.planning.explain import context_warning
from instinct_serve.planning.fit import with_fit
from instinct_serve.planning.known_faults import judged
from instinct_serve.planning.layout_fit import LayoutFit
from instinct_serve.planning.plan import DEFAULT_PORT, RESTART, Explanation, Node, Placement, Plan, ServerSpec
from instinct_serve.planning.pool import Pool
from instinct_serve.planning.request import Request, default_name


def draft_plan(chosen: LayoutFit, request: Request, pool: Pool) -> Plan:
    candidate, settings, fit = chosen.candidate, chosen.settings, chosen.fit
    selection, checkpoint, image = candidate.selection, candidate.checkpoint, candidate.image
    model = checkpoint.model_id if checkpoint else selection.model_id
    # A command for hardware that is not at hand is pasted where the weights may still have to be fetched.
    offline = {"HF_HUB_OFFLINE": "1"} if request.offline and pool.at_hand else {}
    each = chosen.layout.gpus // pool.nodes
    pins = {"gpus": request.gpus, "port": request.port, "name": request.name}
    spec = ServerSpec(
        model=model,
        image=image.image,
        arguments=settings.arguments,
        env={**offline, **settings.env},
        env_origins={**dict.fromkeys(offline, "--offline"), **settings.env_origins},
        passed_env=request.passed_env,
        expose=request.address,
        hf_cache=request.hf_cache,
        compile_cache=not request.no_compile_cache,
        restart=request.restart or RESTART,
        memory_gb=request.memory,
        task=selection.task,
        mounts=request.binds,
        vllm=request.vllm,
    )
    runtime = request.runtime or "docker"
    engine = Engine(runtime, runtime, sudo=request.sudo)
    placement = Placement(
        name=request.name or default_name(request.model),
        hardware=pool.hardware,
        nodes=(Node(tuple(request.gpus or range(each))[:each], engine=engine),) * pool.nodes,
        port=request.port or DEFAULT_PORT,
        pinned=frozenset(what for what, given in pins.items() if given is not None),
        force=request.force,
        offline=request.offline,
        runtime=request.runtime,
    )
    explanation = Explanation(
        variant=selection.variant,
        recipe=selection.recipe_id,
        goal=request.goal,
        enable=tuple(request.enable),
        disable=tuple(request.disable),
        request=request.digest,
        precision=candidate.precision,
        precision_reason=selection.precision_reason,
        weight_memory_gb=round(checkpoint.weight_bytes / GIB, 2) if checkpoint else None,
        bytes_read_per_token=bytes_read_per_token(checkpoint) if checkpoint else None,
        max_model_len=settings_from(settings.arguments, image.version).max_model_len,
        warnings=(*selection.warnings, *candidate.warnings, *image.warnings, *settings.warnings),
        changes=(*selection.changes, *image.changes, *_layout_changes(chosen, request, pool), *settings.changes),
    )
    plan = Plan(spec, placement, explanation)
    if fit:
        plan = with_fit(plan, fit, may_cap=True).noting(*fit.warnings)
        if (length := plan.explanation.max_model_len or 0) < fit.max_model_len:
            plan = plan.noting(context_warning(chosen, length, request, pool))
    if not find(settings.arguments, "--served-model-name"):
        # Offline, vLLM would otherwise answer to the snapshot's path.
        served = model.rstrip("/").rpartition("/")[2] if is_folder(model) else model
        plan = plan.with_spec(arguments=(*plan.spec.arguments, Argument("--served-model-name", (served,), "launch")))
    return judged(plan.noting(*_fit_warnings(chosen, pool)), checkpoint)


def _fit_warnings(chosen: LayoutFit, pool: Pool) -> Iterator[str]:
    needed = chosen.candidate.selection.vram_minimum_gb or 0
    if not chosen.works:
        yield f"--force: this is expected to fail, since {chosen.check.problem}."
    elif chosen.fit and chosen.fit.verdict == "tight":
        yield (
            f"A tight fit: {chosen.remaining_gb:.1f} GiB is left{' for the cache' * bool(chosen.fit.kv_cache_tokens)}. "
            "If graph capture runs out of memory, the launch is tried again with --enforce-eager."
        )
    elif not chosen.fit and needed > chosen.layout.tp * chosen.layout.pp * round(pool.hardware.vram_gb):
        yield f"The recipe asks for {needed:.0f} GB of GPU memory, more than {chosen.layout} gives."


def _layout_changes(chosen: LayoutFit, request: Request, pool: Pool) -> Iterator[Change]:
    layout = chosen.layout
    advice = bundled("goals")["layout"]
    if request.goal and pool.nodes > 1:
        yield Change("--goal", f"Across nodes it changes settings only: the layout stays {layout}.")
    elif request.goal == "throughput" and not request.dp:
        has_experts = chosen.candidate.checkpoint and chosen.candidate.checkpoint.is_moe
        rule = advice["throughput_with_experts" if has_experts else "throughput"]
        why = rule["why"] if layout.dp > 1 else "The free GPUs hold no second replica."
        yield Change("--data-parallel-size", f"{layout} for --goal throughput. {why}")
    elif request.goal == "latency" and not request.tp:
        why = advice["latency"]["why"] if layout.tp > 1 else "No wider layout works on the free GPUs."
        yield Change("--tensor-parallel-size", f"{layout} for --goal latency. {why}")
    if request.gpus and (each := layout.gpus // pool.nodes) < len(request.gpus):
        yield Change("--gpus", f"{layout} takes the first {each} of the {len(request.gpus)} GPUs named.")
