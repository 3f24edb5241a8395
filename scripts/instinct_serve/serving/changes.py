"""Plan a change to an endpoint: find it, read what it runs, and decide."""

from collections.abc import Sequence
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.gather import Gatherer, completed, configured, gather_for, inspect_hosts
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.models.names import DEFAULT_MODEL
from instinct_serve.planning.change import Running, as_change, inheriting, with_drops
from instinct_serve.planning.decide import decide
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.placement import already_running
from instinct_serve.planning.plan import API_KEY, Plan
from instinct_serve.planning.request import Request, checked, default_name
from instinct_serve.planning.reservations import own_reservations
from instinct_serve.planning.resume import resume
from instinct_serve.planning.update import again, decide_update, on_its_gpus, with_origins
from instinct_serve.serving.beginning import running_of
from instinct_serve.serving.endpoint import Endpoint
from instinct_serve.serving.lookup import launch_of, previous_of, recorded_launch
from instinct_serve.serving.ranks import observe

Decided = tuple[Plan, Facts]


def plan_replace(request: Request, targets: Sequence[Target], connections: Connections) -> Decided:
    """`up --replace`."""
    request = configured(request, targets, connections)
    asked = completed(request, targets)
    asked = asked if request.model else replace(asked, model="")
    launch = _to_be_replaced(asked, targets, connections)
    running = running_of(launch, connections) if launch else None
    wanted = completed(inheriting(asked, running.plan) if running else asked, targets)
    gatherer = Gatherer(wanted, targets, connections)

    def decided(facts: Facts) -> Plan:
        plan = decide(wanted, facts)
        if not (running and running.plan.spec.image):
            return plan
        plan = on_its_gpus(plan, running.plan, facts)
        return with_drops(as_change(plan, running, asked), with_origins(running.plan, facts))

    return gatherer.answer(decided), gatherer.facts


def plan_update(
    endpoint: Endpoint, change: Plan | Request, unset: Sequence[str], rotate_key: bool, connections: Connections
) -> Decided:
    launch, running = _changeable(endpoint, connections)
    before = running.plan
    if isinstance(change, Plan):
        return _again(_reached_like(change, before), launch, running, connections, rotate_key)
    asked = checked(configured(change.reached_by(replace(before.access, vllm=None)), launch.targets, connections))
    if asked.gpu or asked.gpu_count:
        raise Refusal("usage", "An endpoint is changed on its own hosts.", fix="Leave out --gpu.")
    if asked.hf_cache or asked.runtime == "slurm":
        whole = completed(asked, launch.targets)
        asked = replace(asked, hf_cache=whole.hf_cache, image=whole.image, image_dir=whole.image_dir)
    where = replace(asked, model=asked.model or before.spec.model, hf_cache=asked.hf_cache or before.spec.hf_cache)
    if (revision := before.spec.revision) and not (asked.model or asked.revision or "--revision" in unset):
        where = replace(where, vllm_args=["--revision", revision])
    where = where if {"--vllm", "vllm"} & {*unset} else where.reached_by(before.access)
    gatherer = Gatherer(where, launch.targets, connections)
    plan = gatherer.answer(lambda facts: decide_update(before, asked, unset, facts))
    if rotate_key and not plan.spec.has_key:
        raise Refusal("usage", f"{before.name} has no key.", fix=f"--expose or --env {API_KEY} gives it one.")
    plan = as_change(plan, running, asked, rotate_key)
    same = (
        running.is_live
        and not plan.explanation.differences
        and before.with_placement(replaces=(), pinned=frozenset({"name"}))
    )
    return (same and already_running(same, gatherer.facts.hosts)) or plan, gatherer.facts


def saved_as_change(plan: Plan, facts: Facts, saved_at: float | None, connections: Connections) -> Plan | None:
    """`up --plan FILE --replace`, where a live launch has the plan's name."""
    own = (held for held in own_reservations(facts.hosts[0].host) if held.live and held.name == plan.name)
    held = min(own, key=lambda held: held.created_at, default=None)
    if held is None:
        return None
    running = running_of(launch_of(held, facts.hosts), connections)
    if not running.plan.spec.image:
        return None
    resumed = resume(_reached_like(plan, running.plan), facts, saved_at, replacing=True)
    return as_change(resumed, running, Request())


def plan_restart(endpoint: Endpoint, connections: Connections) -> Decided:
    launch, running = _changeable(endpoint, connections)
    return _again(running.plan, launch, running, connections)


def plan_rollback(endpoint: Endpoint, connections: Connections) -> Decided:
    launch, running = _changeable(endpoint, connections)
    if not launch.before or len(launch.before.nodes) != len(launch.plan.nodes):
        message = f"No earlier settings of {endpoint.name} on these hosts are recorded on this machine."
        raise Refusal("nothing_to_roll_back", message, fix="Use `update` to name the settings that you want.")
    return _again(launch.before, launch, running, connections)


def _again(plan: Plan, launch: Launch, running: Running, connections: Connections, rotate_key: bool = False) -> Decided:
    if len(plan.nodes) != len(launch.targets):
        raise Refusal("usage", f"The plan is not for as many hosts as {launch.plan.name}.", fix="Use `up --replace`.")
    facts = gather_for(plan, launch.targets, connections)
    return as_change(again(plan, running.plan, facts), running, Request(), rotate_key), facts


def _reached_like(plan: Plan, before: Plan) -> Plan:
    """Clients must find the new server where the old one was, unless the plan says otherwise."""
    passed = (*plan.spec.passed_env, *{API_KEY} & {*before.spec.passed_env} - {*plan.spec.passed_env})
    plan = plan.with_spec(expose=plan.spec.expose or before.spec.expose, passed_env=passed)
    place = plan.placement
    same_size = "gpus" not in place.pinned and len(plan.nodes[0].gpus) == len(before.nodes[0].gpus)
    return plan.with_placement(
        port=place.port if "port" in place.pinned else before.placement.port,
        nodes=before.nodes if same_size and len(plan.nodes) == len(before.nodes) else plan.nodes,
    ).with_explanation(changes=tuple(one for one in plan.explanation.changes if one.what not in ("--name", "--port")))


def _changeable(endpoint: Endpoint, connections: Connections) -> tuple[Launch, Running]:
    launch = endpoint.serving()
    if launch.hosts_not_named:
        raise Refusal("usage", f"{endpoint.name} also runs on other hosts.", fix="Give --host once for each of them.")
    under_way = previous_of(launch) and any(rank.marks for rank in observe(launch, connections, log=(1, 1)))
    running = running_of(launch, connections)
    if under_way or not running.plan.spec.image:
        message, fix = f"A change to {endpoint.name} is under way.", "Wait for it, or end it with `stop`."
        raise Refusal("not_ready", message, fix, next=endpoint.command("wait"))
    return launch, running


def _to_be_replaced(asked: Request, targets: Sequence[Target], connections: Connections) -> Launch | None:
    """The launch that has the name, else the port, else the GPUs. One that has failed may have only its record."""
    hosts, name = (
        inspect_hosts(targets, connections, access=asked.access),
        asked.name or default_name(asked.model or DEFAULT_MODEL),
    )
    own = [held for one in hosts for held in own_reservations(one.host) if held.rank == 0]
    own.sort(key=lambda held: held.created_at)  # during a change, the older one is what clients know
    found = [held for held in own if held.name == name]
    found += [held for held in own if held.live and asked.port and held.port == asked.port]
    found += [
        held
        for held in own
        if held.live and {*held.gpus} & {*(asked.gpus or ())} and not (asked.memory and held.memory_gb)
    ]
    if found:
        return launch_of(found[0], hosts)
    recorded = recorded_launch(name, targets)
    return recorded if recorded and recorded.targets[0].host == targets[0].host else None
