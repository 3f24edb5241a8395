"""Settings of our own that hold only under conditions: workarounds, and the advice for a goal."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instinct_serve.arguments import parse_arguments
from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.recipes.draft import Draft
from instinct_serve.recipes.gpus import gpu_config
from instinct_serve.recipes.traits import ModelTraits
from instinct_serve.versions import Version, parse_version


@dataclass(frozen=True)
class Situation:
    model_id: str
    traits: ModelTraits | None
    hardware: Hardware
    version: Version | None
    gpus_per_replica: int
    replicas: int

    def meets(self, rule: Mapping[str, Any]) -> bool:
        names = " ".join([self.model_id, *(self.traits.model_types if self.traits else ())])
        return (
            covers(rule, self.version)
            and rule.get("gfx", self.hardware.gfx) == self.hardware.gfx
            and rule.get("product", self.hardware.product) == self.hardware.product
            and self.gpus_per_replica >= rule.get("min_gpus", 1)
            and self.replicas >= rule.get("min_replicas", 1)
            and re.search(rule.get("models", ""), names, re.IGNORECASE) is not None
            and (not rule.get("mla") or self._has_latent_attention())
        )

    def _has_latent_attention(self) -> bool:
        if self.traits:
            return self.traits.has_latent_attention
        return re.search(bundled("recipe_rules")["mla_models"], self.model_id, re.IGNORECASE) is not None


def apply_workarounds(draft: Draft, situation: Situation) -> None:
    """A workaround beats the recipe, unless any value will do."""
    for rule in filter(situation.meets, gpu_config(situation.hardware)["workarounds"]):
        origin = f"workaround: {rule['source']}"
        for argument in parse_arguments(rule.get("args", ()), origin):
            present = draft.get(argument.key)
            if present is None or (present.values != argument.values and not rule.get("unless_set")):
                draft.put(argument, rule["reason"])
        for name, value in rule.get("env", {}).items():
            if draft.env.get(name) != value:
                draft.put_env(name, value, origin, rule["reason"])


def apply_goal(draft: Draft, situation: Situation, goal: str) -> None:
    """General advice yields to a value that the recipe sets for this very model."""
    for rule in filter(situation.meets, bundled("goals")["settings"][goal]):
        # A retry drops speed settings first, which must not undo one that the fit has counted.
        origin = f"{'speed: ' * (not rule.get('in_the_fit'))}goal {goal}, {rule['source']}"
        for argument in parse_arguments(rule.get("args", ()), origin):
            if draft.get(argument.key) is None:
                draft.put(argument, rule["why"])
        for name, value in rule.get("env", {}).items():
            if name not in draft.env:
                draft.put_env(name, value, origin, rule["why"])


def asks_for_block_size(hardware: Hardware, version: Version | None) -> bool:
    rules = gpu_config(hardware)["workarounds"]
    return any("--block-size" in rule.get("args", ()) and covers(rule, version) for rule in rules)


def covers(rule: Mapping[str, Any], version: Version | None) -> bool:
    """An image that states no version counts as the newest."""
    since, before = (parse_version(rule.get("vllm", {}).get(bound, "")) for bound in ("since", "before"))
    if version is None:
        return before is None
    return (since is None or version >= since) and (before is None or version < before)
