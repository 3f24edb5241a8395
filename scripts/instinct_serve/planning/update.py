"""Change what is named in a running plan, and keep the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from instinct_serve.arguments import Argument, Arguments, find, layer, parse_arguments, render, without
from instinct_serve.errors import Refusal
from instinct_serve.planning.batch_sizing import in_same_job
from instinct_serve.planning.binds import Bind
from instinct_serve.planning.change import by_setting, chosen_image
from instinct_serve.planning.companions import checkpoint_of, companions_of
from instinct_serve.planning.decide import decide
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.fit import fitted_again
from instinct_serve.planning.host_files import unmounted_paths, with_files
from instinct_serve.planning.lora_modules import MODULES, entries
from instinct_serve.planning.placement import identities, place, to_replace
from instinct_serve.planning.plan import API_KEY, Plan
from instinct_serve.planning.request import SLURM_FIELDS, UNKNOWN, USER, Request
from instinct_serve.planning.slices import CACHE_BYTES, SHARE

Value = TypeVar("Value")
_LAYOUT = {"--tensor-parallel-size": "tp", "--pipeline-parallel-size": "pp", "--data-parallel-size": "dp"}
_FIELDS = (
    "variant",
    "tp",
    "pp",
    "dp",
    "gpus",
    "image",
    "hf_cache",
    "goal",
    "expose",
    "restart",
    "no_compile_cache",
    "memory",
    "task",
    "vllm",
    "nodes",
    *SLURM_FIELDS,
)
_PLACE = ("port", "interface", "allow_nightly", "offline", "force", "runtime", "sudo")


def request_of(plan: Plan) -> Request:
    """The request that would give this plan again, as far as the user's own choices go."""
    spec, about = plan.spec, plan.explanation
    own = {name: value for name, value in spec.env.items() if spec.env_origins.get(name) == USER}
    users = [one for one in spec.arguments if one.origin == USER or (one.origin, one.key) == (UNKNOWN, MODULES)]
    derived = [SHARE] if spec.memory_gb else []
    request = Request(
        spec.model,
        tp=spec.tp,
        pp=spec.pp if plan.is_group or spec.pp > 1 else None,
        dp=spec.dp,
        gpus=plan.nodes[0].gpus if "gpus" in plan.placement.pinned else None,
        port=plan.placement.port,
        name=plan.name,
        image=chosen_image(plan),
        hf_cache=spec.hf_cache,
        interface=plan.nodes[0].interface or None,
        env={**own, **dict.fromkeys(spec.passed_env)},
        enable=about.enable,
        disable=about.disable,
        goal=about.goal,
        expose=spec.expose,
        vllm_args=render(without(users, *_LAYOUT, *derived)),
        task=spec.task,
        mount=spec.named_mounts,
        memory=spec.memory_gb,
        restart=spec.restart,
        no_compile_cache=not spec.compile_cache,
        replace=True,
        force=plan.placement.force,
    )
    return in_same_job(request.reached_by(plan.access), plan)


def decide_update(running: Plan, asked: Request, unset: Sequence[str], facts: Facts) -> Plan:
    """Plan it as it was and as it is to be, and carry only what differs between the two into the running plan.

    So neither newer recipes nor newer rules change anything that was not named.
    """
    facts = replace(facts, paths_in_image=unmounted_paths(running.spec))
    running = with_origins(running, facts)
    keys = [_unset_key(word, running) for word in unset]
    base = request_of(running)
    if base.force and _or_none(replace(base, force=False, offline=asked.offline), facts):
        base = replace(base, force=False)
    wanted = _merged(base, asked, keys)
    is_other_model = bool(asked.variant or (asked.model and asked.model.lower() != base.model.lower()))
    plan = _renamed(_decided(wanted, asked, is_other_model, facts), asked.name or running.name, facts)
    if base.force and not asked.force:
        plan = plan.noting(f"{running.name} could not be planned without --force, so that holds for this change too.")
    if others := [name for name in plan.placement.replaces if name != running.name and not asked.replace]:
        message = f"Your {others[0]} holds that port, GPU or name."
        raise Refusal("name_in_use", message, fix="Choose another, or add --replace to end that one too.")
    plan = on_its_gpus(plan.with_explanation(request=""), running, facts)
    if plan.spec.model != running.spec.model:
        if is_other_model:
            return plan
        fix = f"Change less, give it more GPUs with --tp, or name {plan.spec.model} as the model."
        raise Refusal("does_not_fit", f"{running.spec.model} does not fit with these settings.", fix)
    before = _or_none(replace(base, force=True, offline=asked.offline), facts) or running
    return _carried_over(running, before, plan, keys, facts)


def again(plan: Plan, running: Plan, facts: Facts) -> Plan:
    """An earlier plan, in place of the running one. It keeps the name, and its GPUs if they are free."""
    hosts = [one.host for one in facts.hosts]
    names = to_replace(hosts, running.name, None, None)
    nodes = tuple(replace(node, target=one.target) for node, one in zip(plan.nodes, facts.hosts, strict=True))
    plan = plan.with_placement(nodes=nodes, name=running.name, replaces=names, replaces_ids=identities(hosts, names))
    plan = plan.with_placement(pinned=plan.placement.pinned | {"name", "port"})
    kept = tuple(change for change in plan.explanation.changes if change.what not in ("--name", "--port"))
    plan = plan.with_explanation(warnings=(), changes=kept)
    return place(plan, facts.hosts)


def _renamed(plan: Plan, name: str, facts: Facts) -> Plan:
    """It was planned under the old name, which is what makes it take the old launch's place."""
    if name == plan.name:
        return plan
    hosts = [one.host for one in facts.hosts]
    names = (*plan.placement.replaces, *{*to_replace(hosts, name, None, None)} - {*plan.placement.replaces})
    return place(plan.with_placement(name=name, replaces=names, replaces_ids=identities(hosts, names)), facts.hosts)


def _merged(base: Request, asked: Request, unset: Sequence[str]) -> Request:
    cleared = {name: getattr(Request, name) for name in _FIELDS if f"--{name.replace('_', '-')}" in unset}
    cleared |= {name: None for flag, name in _LAYOUT.items() if flag in unset}
    named = {name: value for name in (*_FIELDS, *_PLACE) if (value := getattr(asked, name))}
    if asked.goal or asked.gpus:
        cleared |= {"tp": None, "pp": None, "dp": None} if asked.goal or len(asked.gpus or ()) != _size(base) else {}
    merged = replace(base, **cleared | named)
    if merged.memory and (other := find(asked.arguments, SHARE) or find(asked.arguments, CACHE_BYTES)):
        raise Refusal("usage", f"{base.name} has a slice, which sets {other.flag}.", fix="Change --memory instead.")
    unset = [*unset, *[SHARE, CACHE_BYTES] * bool(asked.memory)]
    features = {name.partition("=")[0] for name in (*asked.enable, *asked.disable)}
    return replace(
        merged,
        model=asked.model or base.model,
        gpus=merged.gpus if asked.gpus or _size(merged) == _size(base) else None,
        env={name: value for name, value in base.env.items() if name not in unset} | dict(asked.env),
        enable=(*(name for name in base.enable if name.partition("=")[0] not in features), *asked.enable),
        disable=(*(name for name in base.disable if name not in features), *asked.disable),
        vllm_args=render(layer(_without_unset(base.arguments, unset), replace(asked, lora={}).arguments)),
        lora=asked.lora,
        mount=(*(str(bind) for bind in base.binds if _stays(bind, asked, unset)), *asked.mount),
    )


def _without_unset(arguments: Arguments, unset: Sequence[str]) -> Arguments:
    names = [word.removeprefix("--lora ") for word in unset if word.startswith("--lora ")]
    left = entries(arguments, {}, names) if MODULES not in unset else ()
    return (*without(arguments, MODULES, *unset), *[Argument(MODULES, left, USER)] * bool(left))


def _stays(bind: Bind, asked: Request, unset: Sequence[str]) -> bool:
    is_replaced = any(bind.target == new.target for new in asked.binds)
    return not (is_replaced or "--mount" in unset or f"--mount {bind}" in unset)


def _size(request: Request) -> int:
    return (request.tp or 0) * (request.pp or 1) * (request.dp or 1)


def _decided(wanted: Request, asked: Request, is_other_model: bool, facts: Facts) -> Plan:
    """Another model keeps the layout only if it runs there as it is."""
    if not is_other_model or asked.tp or asked.gpus:
        return decide(wanted, facts)
    kept = _or_none(wanted, facts)
    if kept and not any(change.what == "model_id" and "stands in" in change.why for change in kept.explanation.changes):
        return kept
    return decide(replace(wanted, tp=None, pp=asked.pp, dp=asked.dp, gpus=None), facts)


def _or_none(request: Request, facts: Facts) -> Plan | None:
    try:
        return decide(request, facts)
    except Refusal:
        return None


def on_its_gpus(plan: Plan, running: Plan, facts: Facts) -> Plan:
    if "gpus" in plan.placement.pinned or [len(n.gpus) for n in plan.nodes] != [len(n.gpus) for n in running.nodes]:
        return plan
    nodes = tuple(replace(node, gpus=old.gpus) for node, old in zip(plan.nodes, running.nodes, strict=True))
    return place(plan.with_placement(nodes=nodes), facts.hosts)


def _carried_over(running: Plan, before: Plan, after: Plan, unset: Sequence[str], facts: Facts) -> Plan:
    old, was, now = (by_setting(plan.spec.arguments) for plan in (running, before, after))
    arguments = [one for one in _three_way(old, was, now).values() if one.key not in unset or _is_users(old, one.key)]
    old_env, was_env, now_env = (
        {name: (value, plan.spec.env_origins.get(name, "")) for name, value in plan.spec.env.items()}
        for plan in (running, before, after)
    )
    env = _three_way(old_env, was_env, now_env)
    env = {name: pair for name, pair in env.items() if name not in unset or old_env[name][1] == USER}
    plan = after.with_spec(
        arguments=tuple(arguments),
        env={name: value for name, (value, _) in env.items()},
        env_origins={name: origin for name, (_, origin) in env.items()},
    )
    changed = {what for what in (*was, *now) if was.get(what) != now.get(what)} | set(unset)
    changed |= {name for name in (*was_env, *now_env) if was_env.get(name) != now_env.get(name)}
    still = [change for change in running.explanation.changes if change.what in (*old, *old_env, "model_id")]
    changes = [one for one in still if one.what not in changed]
    changes += [one for one in after.explanation.changes if one.what in changed]
    plan = plan.with_explanation(changes=tuple(changes))
    facts.need_companions(*companions_of(plan.spec))
    plan = with_files(plan, facts)
    plan, check = fitted_again(plan, checkpoint_of(plan.spec, facts), may_cap=True)
    if check.code and not plan.placement.force:
        message = f"With the settings that {running.name} keeps, {check.problem}."
        raise Refusal(check.code, message, fix="Take one of them away with --unset. --force tries it anyway.")
    return plan


def _is_users(arguments: Mapping[str, object], key: str) -> bool:
    return getattr(arguments.get(key), "origin", "") == USER


def _three_way(
    running: Mapping[str, Value], before: Mapping[str, Value], after: Mapping[str, Value]
) -> dict[str, Value]:
    changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    kept = {key: value for key, value in running.items() if key not in changed}
    return kept | {key: after[key] for key in changed if key in after}


def with_origins(running: Plan, facts: Facts) -> Plan:
    """Of a container's settings, those that a plain plan would not have are the user's."""
    spec = running.spec
    if all(argument.origin != UNKNOWN for argument in spec.arguments):
        return running
    plain = _or_none(replace(request_of(running), force=True), facts)
    usual, env = (by_setting(plain.spec.arguments), plain.spec.env) if plain else ({}, {})
    arguments = [
        usual[name] if name in usual and usual[name].tokens() == one.tokens() else replace(one, origin=USER)
        for name, one in by_setting(spec.arguments).items()
    ]
    origins = {name: UNKNOWN if env.get(name) == value else USER for name, value in spec.env.items()}
    return running.with_spec(arguments=tuple(arguments), env_origins=origins)


def _unset_key(word: str, running: Plan) -> str:
    spec = running.spec
    if word in (*spec.env, *spec.passed_env, API_KEY):
        return word
    if word in spec.adapters:
        return f"--lora {word}"
    if bind := next((one for one in spec.mounts if one.named and word in (str(one), one.source, one.target)), None):
        return f"--mount {bind}"
    if whole := {"lora": spec.adapters and MODULES, "mount": spec.named_mounts and "--mount"}.get(word.lstrip("-")):
        return str(whole)
    flags = [*(one.key for one in spec.arguments), *(f"--{name.replace('_', '-')}" for name in _FIELDS)]
    spelled = word if word.startswith("-") else f"--{word}"
    key = parse_arguments([spelled], USER)[0].key if spelled.lstrip("-")[:1].isalpha() else spelled
    for flag in (spelled, key):
        if flag in flags:
            return flag
    has = ", ".join([*(one.flag for one in spec.arguments), *spec.env, *spec.passed_env, *spec.adapters])
    raise Refusal("usage", f"{running.name} has no flag or variable {word[:80]!r} to unset.", fix=f"It has: {has}.")
