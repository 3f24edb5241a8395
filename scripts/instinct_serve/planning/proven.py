"""What a goal takes from settings that were benchmarked in public. The facts: `proven` in goals.json."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from instinct_serve.arguments import Argument, layer
from instinct_serve.changes import Change
from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.planning.fault_facts import LaunchFacts, facts_of
from instinct_serve.planning.fault_rules import verdict
from instinct_serve.planning.known_faults import rules_met
from instinct_serve.planning.plan import ServerSpec

# A retry drops what is only there for speed first.
ORIGIN = "speed: benchmarked"


def with_proven(
    spec: ServerSpec, goal: str, checkpoint: Checkpoint | None, hardware: Hardware
) -> tuple[ServerSpec, tuple[Change, ...]]:
    """It only fills gaps, and never with a setting that meets a known fault."""
    facts, changes = facts_of(spec, checkpoint, hardware), list[Change]()
    for rule in bundled("goals")["proven"]:
        if goal in rule["goals"] and all(facts(name) == "" for name in rule["set"]) and verdict(rule["when"], facts):
            after = facts_of(_with(facts.spec, rule["set"], f"{ORIGIN}, {rule['source']}"), checkpoint, hardware)
            if not _brings_a_fault(facts, after):
                facts = after
                changes += [Change(name, rule["why"]) for name in rule["set"]]
    return facts.spec, tuple(changes)


def accuracy_trades(spec: ServerSpec, checkpoint: Checkpoint | None, hardware: Hardware) -> Iterator[str]:
    """As flags. They are for the user to choose."""
    facts = facts_of(spec, checkpoint, hardware)
    for idea in bundled("tuning")["ideas"]:
        is_open = idea.get("lossy") and verdict(idea["when"], facts)
        if is_open and not _brings_a_fault(facts, facts_of(_with(spec, idea["set"], ORIGIN), checkpoint, hardware)):
            for name, value in idea["set"].items():
                yield f"-- {name} {value}" if name.startswith("-") else f"--env {name}={value}"


def _brings_a_fault(before: LaunchFacts, after: LaunchFacts) -> bool:
    return not {rule.id for rule in rules_met(after)} <= {rule.id for rule in rules_met(before)}


def _with(spec: ServerSpec, settings: Mapping[str, str], origin: str) -> ServerSpec:
    env = {name: value for name, value in settings.items() if not name.startswith("-")}
    flags = [Argument(name, (value,) if value else (), origin) for name, value in settings.items() if name not in env]
    return replace(
        spec,
        arguments=layer(spec.arguments, flags),
        env={**spec.env, **env},
        env_origins={**spec.env_origins, **dict.fromkeys(env, origin)},
    )
