"""Which published faults a plan meets, and whether one of them is sure to stop it."""

from collections.abc import Iterator
from dataclasses import replace
from string import Template

from instinct_serve.errors import Refusal
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.planning.fault_facts import UNSTATED, LaunchFacts, facts_of
from instinct_serve.planning.fault_rules import SYMPTOMS, Rule, releases_covered, rules, verdict
from instinct_serve.planning.plan import KnownFault, Plan
from instinct_serve.recipes.references import is_stable_release, split_reference
from instinct_serve.versions import Version, format_version

# Begins each warning about the rules' reach, so that a plan that is judged again sheds the old ones.
_REACH = "Known faults: "


def rules_met(facts: LaunchFacts) -> list[Rule]:
    """The gravest first."""
    met = (rule for rule in rules() if rule.covers(facts.version) and verdict(rule.when, facts))
    return sorted(met, key=lambda rule: gravity(rule, facts), reverse=True)


def gravity(rule: Rule, facts: LaunchFacts) -> tuple[bool, int]:
    return _fails_by_source(rule, facts), -SYMPTOMS.index(rule.symptom)


def judged(plan: Plan, checkpoint: Checkpoint | None) -> Plan:
    """The plan with the faults that its settings meet now."""
    facts = facts_of(plan.spec, checkpoint, plan.placement.hardware)
    faults = [_fault(rule, facts) for rule in rules_met(facts)]
    faults += _not_ruled_out(plan.explanation.known_faults, facts)
    others = (warning for warning in plan.explanation.warnings if not warning.startswith(_REACH))
    warnings = (*others, *(_REACH + limit for limit in _limits(facts)))
    return plan.with_explanation(known_faults=tuple(faults), warnings=warnings)


def refuse_sure_failure(plan: Plan) -> None:
    fault = next((fault for fault in plan.explanation.known_faults if fault.sure), None)
    if fault and not (plan.placement.force or plan.placement.already_running):
        message = f"This launch is sure to fail. {fault.what}"
        raise Refusal("known_fault", message, f"{fault.fix} --force tries it anyway.", **plan.to_dict())


def filled(text: str, facts: LaunchFacts) -> str:
    """With each $name replaced by that fact."""
    return Template(text).substitute(facts.values)


def _fails_by_source(rule: Rule, facts: LaunchFacts) -> bool:
    return rule.sure is not None and bool(verdict(rule.sure, facts))


def _fault(rule: Rule, facts: LaunchFacts) -> KnownFault:
    # Only the releases' source was read. A nightly, a vendor's build or a later release may differ.
    was_read = is_stable_release(facts.spec.image) and facts.version < releases_covered()[1]
    fix = f"{filled(rule.fix, facts)} {_release_advice(rule, facts)}".strip()
    is_sure = was_read and _fails_by_source(rule, facts)
    return KnownFault(rule.id, rule.symptom, filled(rule.what, facts), fix, rule.source, is_sure)


def _release_advice(rule: Rule, facts: LaunchFacts) -> str:
    """The release that fixed one fault often has the next, so look on for one that meets none."""
    if not (rule.fixed and rule.before):
        return ""
    major, minor, _ = rule.before
    later = [rule.before, *((major, each, 0) for each in range(minor + 1, releases_covered()[1][1]))]
    clear = next((one for one in later if all(met.symptom == "slow" for met in rules_met(facts.on(one)))), rule.before)
    fixed = f"{'Fixed' if rule.fixed == 'fixed' else 'Probably fixed'} in vLLM {_short(rule.before)}"
    if clear == rule.before:
        return f"{fixed}; --image chooses the release."
    return f"{fixed}, but these settings meet other faults before {_short(clear)}; --image chooses the release."


def _not_ruled_out(earlier: tuple[KnownFault, ...], facts: LaunchFacts) -> Iterator[KnownFault]:
    """A checkpoint that cannot be read today does not clear what was found while it could."""
    by_id = {rule.id: rule for rule in rules()} if earlier else {}
    for fault in earlier:
        if (rule := by_id.get(fault.id)) and rule.covers(facts.version) and verdict(rule.when, facts) is None:
            yield replace(fault, sure=False)


def _limits(facts: LaunchFacts) -> Iterator[str]:
    (first, beyond), version = releases_covered(), facts.version
    if facts("architecture") is None:
        yield "without the model's config, only those of the settings were looked for."
    if version == UNSTATED:
        past = [rule.before for rule in rules() if rule.before and _answered_wrongly(rule, facts)]
        if past and split_reference(facts.spec.image)[1] not in ("latest", "nightly", ""):
            yield (
                "the image's tag states no version, so it is taken for the newest vLLM. "
                f"Some builds before {_short(max(past))} answer wrongly with these settings."
            )
    elif version >= beyond:
        last = _short((beyond[0], beyond[1] - 1, 0))
        yield f"vLLM {format_version(version)} is newer than the rules, which end at {last}. It may have others."
    elif version < first:
        yield f"vLLM {format_version(version)} is older than the rules, which begin at {_short(first)}."


def _answered_wrongly(rule: Rule, facts: LaunchFacts) -> bool:
    return rule.symptom.startswith("wrong") and bool(verdict(rule.when, facts.on(rule.since)))


def _short(version: Version) -> str:
    return format_version(version).removesuffix(".0")
