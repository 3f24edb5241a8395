"""Steer around known faults, where that takes only settings that are ours to change."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from instinct_serve.arguments import Argument, Arguments, find, layer, without
from instinct_serve.changes import Change
from instinct_serve.hardware import Hardware
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import merged
from instinct_serve.models.settings import json_flag
from instinct_serve.planning.fault_facts import LaunchFacts, facts_of
from instinct_serve.planning.fault_rules import Cure, Rule, verdict
from instinct_serve.planning.fixes import Fix
from instinct_serve.planning.known_faults import filled, gravity, rules_met
from instinct_serve.planning.plan import ServerSpec
from instinct_serve.planning.request import USER

_BACKEND = re.compile(r"\bbackend\b")


def cured(
    spec: ServerSpec, checkpoint: Checkpoint | None, hardware: Hardware, fixes: Sequence[Fix] = ()
) -> tuple[ServerSpec, tuple[Change, ...]]:
    """Each rule has one turn, the gravest first. A cure that brings a fault as grave is not taken."""
    facts, kept = facts_of(spec, checkpoint, hardware), _not_ours(spec, fixes)
    changes: dict[str, Change] = {}
    seen: set[str] = set()
    met = rules_met(facts)
    while rule := next((one for one in met if one.id not in seen), None):
        seen.add(rule.id)
        for cure in _open_to_us(rule, facts, kept):
            after = facts_of(_with_cure(facts, cure, rule), checkpoint, hardware)
            left = rules_met(after)
            brought = (one for one in left if one not in met)
            if rule not in left and all(gravity(one, after) < gravity(rule, facts) for one in brought):
                changes |= {change.what: change for change in _changes(rule, cure, facts, after.spec, changes)}
                facts, met = after, left
                break
    return facts.spec, tuple(changes.values())


def _root(name: str) -> str:
    return Argument(name).key.partition(".")[0]


def _not_ours(spec: ServerSpec, fixes: Sequence[Fix]) -> set[str]:
    """The user's choices, and what got an earlier launch started: that was seen here, and a rule was not."""
    names = [one.key for one in spec.arguments if one.origin == USER]
    names += [*spec.passed_env, *(name for name, origin in spec.env_origins.items() if origin == USER)]
    for remedy in (fix.remedy for fix in fixes):
        names += [*remedy.drop_keys, *remedy.set_env, *(one.key for one in remedy.set_arguments)]
    # vLLM refuses a backend that is named in both ways.
    if any(
        _root(one.flag) == "--attention-config" and _BACKEND.search(" ".join(one.tokens())) for one in spec.arguments
    ):
        names.append("--attention-backend")
    return set(map(_root, names))


def _open_to_us(rule: Rule, facts: LaunchFacts, kept: Collection[str]) -> Iterator[Cure]:
    for cure in rule.cures:
        needed = {name: value for name, value in cure.set.items() if not _is_so_already(name, value, facts)}
        # A flag whose JSON cannot be read is left for vLLM to judge.
        if verdict(cure.when, facts) and all(_root(name) not in kept and facts(name) is not None for name in needed):
            yield replace(cure, set=needed)


def _is_so_already(name: str, value: Any, facts: LaunchFacts) -> bool:
    if value is None:
        return bool(facts(name) == "")
    return bool(value and facts(name) == value)


def _with_cure(facts: LaunchFacts, cure: Cure, rule: Rule) -> ServerSpec:
    # A retry drops what is only there for speed first.
    origin = f"{'speed, ' * (rule.symptom == 'slow')}known fault: {rule.id}"
    spec = facts.spec
    arguments, env, origins = spec.arguments, dict(spec.env), dict(spec.env_origins)
    for name, given in cure.set.items():
        value = filled(given, facts) if isinstance(given, str) else given
        if name.startswith("--"):
            arguments = _with_flag(arguments, name, value, origin)
        elif value is None:
            del env[name], origins[name]
        else:
            env[name], origins[name] = value, origin
    return replace(spec, arguments=arguments, env=env, env_origins=origins)


def _with_flag(arguments: Arguments, name: str, value: Any, origin: str) -> Arguments:
    flag, *path = name.split(".")
    if not path:
        added = Argument(flag, (value,) if value else (), origin)
        return without(arguments, added.key) if value is None else layer(arguments, [added])
    for key in reversed(path):
        value = {key: value}
    # vLLM keeps only one form of a flag, so fields that were given one by one join the object.
    text = json.dumps(merged(json_flag(arguments, flag), value), separators=(",", ":"))
    whole = find(arguments, flag)
    # The flag holds more than our field, so it must not pass for a speed setting that can be dropped.
    joined = Argument(whole.flag if whole else flag, (text,), origin.removeprefix("speed, "))
    return (*(one for one in arguments if _root(one.flag) != flag), joined)


def _changes(
    rule: Rule, cure: Cure, facts: LaunchFacts, after: ServerSpec, earlier: dict[str, Change]
) -> Iterator[Change]:
    why = " ".join(filter(None, [filled(rule.what, facts), filled(cure.cost, facts), rule.source]))
    before = facts.spec
    differing = set(before.arguments) ^ set(after.arguments)
    flags = [one.flag for one in (*after.arguments, *before.arguments) if one in differing]
    first, *others = dict.fromkeys([*(name for name in cure.set if not name.startswith("--")), *flags])
    yield Change(first, f"{earlier[first].why} Also: {why}" if first in earlier else why)
    yield from (Change(name, f"Goes with {first}.") for name in others if name not in earlier)
