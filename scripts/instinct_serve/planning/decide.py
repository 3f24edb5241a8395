"""From a request and the facts to a placed Plan. Raises Missing to name checkpoints that must be gathered first."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.hardware import named_hardware
from instinct_serve.hosts.checks import refuse_without_gpus
from instinct_serve.hosts.images import has_image
from instinct_serve.models.checkpoint import Unreadable
from instinct_serve.models.config import Shape
from instinct_serve.models.names import is_folder, quantized_ids
from instinct_serve.planning.adapters import adapters_for
from instinct_serve.planning.batch import SLURM
from instinct_serve.planning.batch_place import with_own_port
from instinct_serve.planning.batch_sizing import draft_job
from instinct_serve.planning.companions import companions_of, read_draft
from instinct_serve.planning.draft import draft_plan
from instinct_serve.planning.explain import (
    PassedOver,
    did_you_mean,
    does_not_fit,
    with_other_hardware,
    with_suggestions,
)
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.fixes import LENGTH, subject_of
from instinct_serve.planning.host_files import with_files
from instinct_serve.planning.layout_fit import Candidate, LayoutFit, traits_of
from instinct_serve.planning.placement import already_running, identities, place, to_replace
from instinct_serve.planning.plan import Plan, ServerSpec
from instinct_serve.planning.pool import Pool, pool_of
from instinct_serve.planning.request import USER, Request, default_name
from instinct_serve.planning.reservations import own_reservations
from instinct_serve.planning.runtime_rules import asked_image, for_runtime
from instinct_serve.planning.search import climb
from instinct_serve.planning.slices import forced_slice
from instinct_serve.planning.widening import as_loaded
from instinct_serve.recipes.bases import with_base_recipe
from instinct_serve.recipes.blacklist import objection_by_architecture
from instinct_serve.recipes.gates import check_checkpoint, overrule, precision_support
from instinct_serve.recipes.images import choose_image
from instinct_serve.recipes.removed import image_that_has, removal_of
from instinct_serve.recipes.selection import Selection, alternatives, select, suggest

_NEWER_RULES = ("speed: attention", "speed: benchmarked", "speed, known fault", "known fault")
_GROUP_STAYS_DOWN = "A group does not come back after a crash or a reboot."


def decide(request: Request, facts: Facts) -> Plan:
    if request.runtime == SLURM and not facts.hosts:
        return with_own_port(draft_job(request, None, lambda asked, pool: _draft(asked, facts, pool)))
    if request.gpu is not None and request.describes_hardware:
        count, cache = len(request.gpus or ()) or request.gpu_count or 1, request.hf_cache
        plan = _draft(request, facts, Pool(named_hardware(request.gpu), count, count, request.nodes or 1))
        unseen = f"{cache} is taken to hold the models--* folders. If they lie in its hub/, name that."
        return plan.noting(unseen if cache and posixpath.basename(cache.rstrip("/")) != "hub" else None)
    hosts, name = [one.host for one in facts.hosts], request.name or default_name(request.model)
    refuse_without_gpus(*hosts)
    if not request.replace and (running := _running(request, facts, name)):
        return running
    leaving = to_replace(hosts, name, request.port, request.gpus, bool(request.memory)) if request.replace else ()
    draft = _draft_on_hosts(request, facts, leaving)
    return place(
        draft.with_placement(replaces=leaving, replaces_ids=identities(hosts, leaving)), facts.hosts, request.interface
    )


def _running(request: Request, facts: Facts, name: str) -> Plan | None:
    """Plan as if each of the user's launches of this model were not there, and see whether it comes out again."""
    for held in own_reservations(facts.hosts[0].host):
        recorded = facts.launched.get(held.identity) if held.live and held.request == request.digest else None
        recorded = recorded if recorded and request.runtime in (None, recorded.runtime) else None
        if recorded and (running := already_running(_as_asked(recorded, request), facts.hosts)):
            facts.need(running.spec.model)
            facts.need_companions(*companions_of(running.spec))
            return running
        if held.live and (
            held.request == request.digest
            or held.name.startswith(name)
            or held.model_id.lower() == request.model.lower()
        ):
            # A fix may have been remembered since it started.
            for known in (facts, replace(facts, fixes={})) if facts.fixes else (facts,):
                try:
                    draft = _draft_on_hosts(request, known, [held.name])
                except Refusal:
                    continue
                if running := already_running(draft, facts.hosts):
                    return running
                earlier = _before_newer_rules(draft, facts.launched.get(held.identity))
                if not held.request and (running := already_running(earlier, facts.hosts)):
                    return running.noting("It lacks settings that a new launch gets. `up --replace` would add them.")
    return None


def _before_newer_rules(draft: Plan, recorded: Plan | None) -> Plan:
    """A launch of the first release has no label for its request, and neither a chosen backend nor a fault's cure."""
    spec, was = draft.spec, recorded.spec if recorded else ServerSpec("", "")
    flags = {one.key for one in spec.arguments if one.origin.startswith(_NEWER_RULES)}
    names = {name for name, origin in spec.env_origins.items() if origin.startswith(_NEWER_RULES)}
    return draft.with_spec(
        arguments=(
            *(one for one in spec.arguments if one.key not in flags),
            *(one for one in was.arguments if one.key in flags and one.origin != USER),
        ),
        env={name: value for name, value in spec.env.items() if name not in names}
        | {name: value for name, value in was.env.items() if name in names and was.env_origins.get(name) != USER},
    ).with_explanation(changes=tuple(one for one in draft.explanation.changes if one.what not in flags | names))


def _as_asked(recorded: Plan, request: Request) -> Plan:
    """A running plan, in the place that this request asks for."""
    pins = {"gpus": request.gpus, "port": request.port, "name": request.name}
    asked = recorded.with_spec(hf_cache=request.hf_cache, compile_cache=not request.no_compile_cache).with_placement(
        nodes=tuple(replace(node, gpus=tuple(request.gpus or node.gpus)) for node in recorded.nodes),
        port=request.port or recorded.placement.port,
        name=request.name or recorded.name,
        pinned=frozenset(what for what, given in pins.items() if given is not None),
        replaces=(),
        replaces_ids=(),
    )
    return asked.with_explanation(differences=(), downtime_s=None, downtime_basis="")


def _draft_on_hosts(request: Request, facts: Facts, leaving: Sequence[str]) -> Plan:
    hosts = [one.host for one in facts.hosts]
    if request.runtime == SLURM:
        if len(hosts) > 1:
            raise Refusal(
                "usage", "With Slurm, --host is the one login node.", fix="Ask for several nodes with --nodes."
            )
        return draft_job(request, hosts[0], lambda asked, pool: _draft(asked, facts, pool))
    pool = pool_of(hosts, request.gpus, leaving, request.force, request.memory)
    if not (left := forced_slice(request, hosts, leaving)):
        return _draft(request, facts, pool)
    why = Change("--memory", f"The GPU is in use, so the plan is for the {left:g} GiB that are free on it.")
    return _draft(replace(request, memory=left), facts, pool).with_explanation(request=request.digest).noting(why)


def _draft(request: Request, facts: Facts, pool: Pool) -> Plan:
    if request.memory and pool.nodes > 1:
        raise Refusal("usage", "A group of several nodes cannot share its GPUs.", fix="Leave out --memory.")
    if request.memory and not (request.tp or request.gpus):
        pool = replace(pool, free=min(pool.free, (request.pp or 1) * (request.dp or 1)))
    selection = select(
        facts.catalog,
        request.model,
        pool.hardware,
        variant=request.variant,
        force=request.force,
        nodes=pool.nodes,
        task=request.task or "chat",
    )
    chosen = _climb(_candidate(selection, request, facts, pool), request, facts, pool)
    if not request.force:
        _refuse_beyond_native(chosen)
        chosen = chosen if chosen.works else _substitute(chosen, request, facts, pool)
    plan = for_runtime(with_files(draft_plan(chosen, request, pool), facts), facts)
    plan = plan.noting(
        _GROUP_STAYS_DOWN if plan.is_group and request.restart != "no" and request.runtime != SLURM else None
    )
    return plan.with_explanation(warnings=(*facts.catalog.warnings, *plan.explanation.warnings))


def _climb(candidate: Candidate, request: Request, facts: Facts, pool: Pool) -> LayoutFit:
    """A recipe may name a draft model too, so that is known only once the settings are layered."""
    chosen = climb(candidate, request, pool)
    draft = read_draft(chosen.settings.arguments, request.binds, facts, request.force)
    if not (draft and candidate.checkpoint):
        return chosen
    return climb(replace(candidate, checkpoint=replace(candidate.checkpoint, draft=draft)), request, pool)


def _candidate(selection: Selection, request: Request, facts: Facts, pool: Pool) -> Candidate:
    checkpoint, warnings = None, list[str]()
    try:
        checkpoint = facts.checkpoint(selection.model_id)
    except Unreadable as unreadable:
        warnings += _unread(selection, unreadable, request, facts)
    except Refusal as refusal:
        raise with_suggestions(refusal, facts.catalog, selection.model_id) from None
    if traits := traits_of(checkpoint):
        selection = with_base_recipe(
            facts.catalog, selection, traits, pool.hardware, pool.nodes, lambda base: _published_shape(base, facts)
        )
    warnings += check_checkpoint(selection, traits, pool.hardware, request.force, request.arguments)
    hosts = [one.host for one in facts.hosts]
    asked = asked_image(request, facts)
    image = choose_image(
        facts.catalog,
        selection,
        pool.hardware,
        asked=asked,
        on_host=[image for host in hosts[:1] for image in host.images if all(has_image(h, image) for h in hosts[1:])],
        allow_nightly=request.allow_nightly,
        force=request.force,
    )
    architectures, method = (checkpoint.architectures, checkpoint.quantization.method) if checkpoint else ((), "")
    removal = removal_of(selection.model_id, architectures, method, request.arguments)
    image = image_that_has(removal, selection.model_id, image, asked is not None, request.force)
    if checkpoint:
        checkpoint, widened = as_loaded(checkpoint, pool.hardware, image.version, request.variables)
        warnings += widened
    subject = subject_of(checkpoint.model_id if checkpoint else selection.model_id, image.image, pool.hardware)
    adapters = adapters_for(selection.model_id, checkpoint, request, facts)
    warnings += adapters.warnings
    return Candidate(selection, checkpoint, image, tuple(warnings), facts.fixes.get(subject, ()), adapters.arguments)


def _published_shape(model: str, facts: Facts) -> Shape | None:
    try:
        return facts.checkpoint(model).shape
    except Refusal:
        return None


def _unread(selection: Selection, unreadable: Unreadable, request: Request, facts: Facts) -> Iterator[str]:
    """A config that gives no sizes may still show that the model does not chat."""
    name, architectures = selection.model_id, Shape(unreadable.config).items("architectures")
    if selection.task == "chat":
        yield from overrule(objection_by_architecture(name, list(map(str, architectures))), request.force)
    yield f"The fit is not checked. {unreadable.message} {unreadable.fix}"
    is_unknown = not (selection.recipe or unreadable.config or is_folder(name))
    if is_unknown and (names := suggest(facts.catalog, name)[:3]):
        yield f"Nothing confirms that {name} exists. {did_you_mean(names)}"


def _refuse_beyond_native(chosen: LayoutFit) -> None:
    if (fit := chosen.fit) and chosen.check.too_long:
        model, native = chosen.candidate.selection.model_id, fit.native_max_model_len
        fix = f"Use {LENGTH} {native} or less, or extend it with rope scaling in --hf-overrides."
        message = f"{model} has a context of {native} tokens, not {fit.max_model_len}."
        raise Refusal("max_len_exceeds_model", message, fix)


def _substitute(closest: LayoutFit, request: Request, facts: Facts, pool: Pool) -> LayoutFit:
    """The first quantized checkpoint that fits. A variant, revision or folder that the user named stays."""
    passed = list[PassedOver]()
    if closest.check.code == "does_not_fit" and not (request.variant or request.revision or is_folder(request.model)):
        for candidate in _quantized(closest.candidate.selection, request, facts, pool, passed):
            chosen, name = _climb(candidate, request, facts, pool), candidate.selection.model_id
            if not chosen.works:
                passed.append(PassedOver(name, f"{chosen.layout}: {chosen.check.problem}"))
            elif chosen.fit is None:
                advice = f"--variant {candidate.selection.variant} should fit, by its recipe's figure."
                passed.append(PassedOver(name, "it cannot be read, so it was not estimated", advice))
            elif closest.holds_weights:
                # Whether to give up context or precision is for the user to say.
                advice = f"{name} ({candidate.precision}) would hold the whole context."
                passed.insert(0, PassedOver(name, "it fits, but is not swapped in just for a longer context", advice))
                break
            else:
                _refuse_beyond_native(chosen)
                way_back = with_other_hardware(closest.candidate, request, pool, "The original")
                return _as_substitute(chosen, closest, way_back, passed)
    refusal = does_not_fit(closest, passed, request, pool)
    if request.memory and refusal.code == "does_not_fit":
        refusal.message += f" That is within a slice of {request.memory:g} GiB."
        refusal.fix = "Raise --memory, or leave it out to take whole GPUs. A shorter --max-model-len needs less."
    raise refusal


def _quantized(
    original: Selection, request: Request, facts: Facts, pool: Pool, passed: list[PassedOver]
) -> Iterator[Candidate]:
    """The recipe's variants, the publisher's, then AMD's; those in an emulated precision come last."""
    emulated = []
    for selection in _quantized_selections(original, facts, pool, passed):
        try:
            candidate = _candidate(selection, request, facts, pool)
        except Refusal as refusal:
            passed.append(PassedOver(selection.model_id, refusal.message.rstrip(".")))
            continue
        if precision_support(candidate.precision or "", pool.hardware) == "native":
            yield candidate
        else:
            emulated.append(candidate)
    yield from emulated


def _quantized_selections(
    original: Selection, facts: Facts, pool: Pool, passed: list[PassedOver]
) -> Iterator[Selection]:
    variants = alternatives(facts.catalog, original, pool.hardware)
    yield from variants
    seen = {selection.model_id.lower() for selection in (original, *variants)}
    guesses = [guess for guess in quantized_ids(original.model_id) if guess.lower() not in seen]
    facts.need(*guesses)
    for guess in guesses:
        try:
            copy = facts.checkpoint(guess)
        except Unreadable as unreadable:
            advice = f"A quantized checkpoint may fit, but not all could be looked up. {unreadable.fix}"
            passed.append(PassedOver(guess, "it is not known whether it exists", advice))
        except Refusal as refusal:
            passed += [PassedOver(guess, refusal.message.rstrip("."))] * (refusal.code != "model_not_found")
        else:
            if copy.model_id.lower() not in seen:
                # The original's recipe still names the right parsers for its quantized copy.
                yield replace(original, model_id=copy.model_id, precision=copy.precision, exact=False)


def _as_substitute(chosen: LayoutFit, original: LayoutFit, way_back: str | None, passed: list[PassedOver]) -> LayoutFit:
    selection, asked = chosen.candidate.selection, original.candidate.selection.model_id
    why = (
        f"{selection.model_id} ({chosen.candidate.precision}) stands in for {asked}, "
        f"which does not fit at {original.layout}: {original.check.problem}."
    )
    change = Change("model_id", f"{why} {way_back}" if way_back else why)
    selection = replace(
        selection,
        precision_reason=f"quantized, since {asked} does not fit",
        warnings=(
            *selection.warnings,
            *(f"{one.model_id} was passed over: {one.why}." for one in passed if one.advice),
        ),
        changes=(change, *(other for other in selection.changes if other.what != "model_id")),
    )
    return replace(chosen, candidate=replace(chosen.candidate, selection=selection))
