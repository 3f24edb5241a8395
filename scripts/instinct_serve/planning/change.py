"""A plan as a change to a running launch: what it keeps, what differs, and how long nothing answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from instinct_serve.arguments import ACCUMULATING, Argument, Arguments
from instinct_serve.changes import Change
from instinct_serve.planning.batch_sizing import in_same_job
from instinct_serve.planning.plan import API_KEY, Plan
from instinct_serve.planning.request import USER, Request

# A guess for a server whose start nobody has timed: setting up and compiling, and loading from a local disk.
_START_SECONDS, _SECONDS_FOR_A_GIB, _STOP_SECONDS = 180, 1, 5


@dataclass(frozen=True)
class Running:
    """What is known of the launch that is to be changed."""

    plan: Plan
    is_live: bool = True
    start_seconds: float | None = None
    is_shells_key: bool | None = None  # whether its key is the VLLM_API_KEY of the user's shell; None if that has none
    manager: str = ""  # another tool that made its container


def inheriting(request: Request, running: Plan) -> Request:
    """What `up --replace` keeps unless told otherwise: how clients reach it, and with no model named, the model."""
    spec = running.spec
    request = in_same_job(request.reached_by(running.access), running)
    if not request.model:
        image, cache = request.image or chosen_image(running), request.hf_cache or spec.hf_cache
        request = replace(request, model=spec.model, name=request.name or running.name, image=image, hf_cache=cache)
    if request.model.lower() == spec.model.lower():
        request = replace(request, task=request.task or spec.task)
    return replace(
        request,
        port=request.port or running.placement.port or None,
        expose=spec.expose if request.expose is None else request.expose,
        env={**dict.fromkeys([API_KEY] * (API_KEY in spec.passed_env)), **request.env},
        restart=request.restart or spec.restart,
    )


def chosen_image(plan: Plan) -> str | None:
    """As --image would name it. A plain process runs whatever is installed."""
    return None if plan.runtime == "process" else plan.spec.image


def as_change(plan: Plan, running: Running, asked: Request, rotate_key: bool = False) -> Plan:
    """`asked` is what the user named this time."""
    before = running.plan
    names_key = rotate_key or asked.address is not None or API_KEY in asked.env
    both_keyed = before.spec.has_key and plan.spec.has_key
    new_key = both_keyed and (rotate_key or (names_key and running.is_shells_key is False))
    kept = [name for name in before.spec.passed_env if name in plan.spec.passed_env and name not in asked.env]
    kept = [name for name in kept if name != API_KEY] + [API_KEY] * (both_keyed and not new_key)
    found = list(differences(before, plan))
    if new_key or before.spec.has_key != plan.spec.has_key:
        found.append(_difference("api_key", "the present key" * before.spec.has_key, "a new key" * plan.spec.has_key))
    for name in (name for name in asked.passed_env if name in before.spec.passed_env and name != API_KEY):
        found.append(_difference(name, "(secret)", "(secret, from this shell)"))
    seconds, basis = _downtime(plan, running) if running.is_live else (None, "")
    plan = plan.with_placement(kept_secrets=tuple(kept), rotates_key=rotate_key)
    plan = plan.with_explanation(differences=tuple(found), downtime_s=seconds, downtime_basis=basis)
    unused_key = both_keyed and not new_key and running.is_shells_key is False
    managed = f"{running.manager} made {before.name} and will not manage it any more."
    had, has = before.explanation.max_model_len, plan.explanation.max_model_len
    return plan.noting(
        f"The context shrinks from {had:,} to {has:,} tokens, so longer requests will be refused."
        if had and has and has < had
        else None,
        f"The key stays as it is. To take this shell's {API_KEY}, add --env {API_KEY}." if unused_key else None,
        f"{managed} Its restart policy is set again once it is ready." if running.manager else None,
    )


def with_drops(plan: Plan, before: Plan) -> Plan:
    """`up --replace` starts from the recipe again, so name each of the user's own settings that goes."""
    old, new = _settings(before), _settings(plan)
    own = [_name(one) for one in before.spec.arguments if one.origin == USER]
    own += [*(name for name, origin in before.spec.env_origins.items() if origin == USER), *before.spec.passed_env]
    own += ["--goal", "--enable", "--disable", "--hf-cache", "--no-compile-cache", "--memory", "--mount"]
    mine = {_name(one) for one in plan.spec.arguments if one.origin == USER}
    mine |= {name for name, origin in plan.spec.env_origins.items() if origin == USER}
    dropped = [what for what in own if what in old and old[what] != new.get(what) and what not in mine]
    dropped = [what for what in dropped if what not in new or not what.startswith(("--goal", "--hf-cache", "--memory"))]
    why = "Dropped: {} had it, and this command does not name it. `update` would keep it."
    return plan.noting(*(Change(what, why.format(before.name)) for what in dropped))


def differences(before: Plan, after: Plan) -> Iterator[dict[str, Any]]:
    old, new = _settings(before), _settings(after)
    return (_difference(what, old.get(what), new.get(what)) for what in old | new if old.get(what) != new.get(what))


def by_setting(arguments: Arguments) -> dict[str, Argument]:
    return {_name(argument): argument for argument in arguments}


def _name(argument: Argument) -> str:
    return " ".join([argument.key, *argument.values]) if argument.key in ACCUMULATING else argument.key


def _settings(plan: Plan) -> dict[str, Any]:
    spec, about, batch = plan.spec, plan.explanation, plan.nodes[0].batch
    ours = {
        "model_id": spec.model,
        "image": spec.image,
        "--vllm": spec.vllm,
        "name": plan.name,
        "port": plan.placement.port,
        "gpus": [list(node.gpus) for node in plan.nodes] if plan.is_group else list(plan.nodes[0].gpus),
        "--expose": spec.expose,
        "--restart": spec.restart,
        "--hf-cache": spec.hf_cache,
        "--no-compile-cache": not spec.compile_cache,
        "--memory": spec.memory_gb,
        "--task": spec.task if spec.task != "chat" else None,
        "--mount": sorted(spec.named_mounts),
        "--module": batch and list(batch.modules),
        "--image-dir": batch and batch.image_dir,
        "slurm": batch and " ".join(batch.sbatch_options),
        "--goal": about.goal,
        "--enable": list(about.enable),
        "--disable": list(about.disable),
    }
    flags = {
        name: " ".join(one.values) or ("off" if one.flag.startswith("--no-") else "on")
        for name, one in by_setting(spec.arguments).items()
    }
    secrets = {name: "(secret)" for name in spec.passed_env if name != API_KEY}
    return {what: value for what, value in ours.items() if value} | flags | dict(spec.env) | secrets


def _difference(what: str, before: Any, after: Any) -> dict[str, Any]:
    return {"what": what, "from": before or None, "to": after or None}


def _downtime(plan: Plan, running: Running) -> tuple[int, str]:
    if running.start_seconds and running.plan.spec.model == plan.spec.model:
        return round(running.start_seconds) + _STOP_SECONDS, "as long as its last start took"
    seconds = _START_SECONDS + _SECONDS_FOR_A_GIB * (plan.explanation.weight_memory_gb or 0)
    return round(seconds) + _STOP_SECONDS, "a guess from the size of the weights"
