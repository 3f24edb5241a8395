"""A change of settings, in the terms of `update`."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from instinct_serve.planning.fault_facts import LaunchFacts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import Request


@dataclass(frozen=True)
class Edit:
    """`settings` holds flags and variables. A switch's value is "", and None takes the setting away."""

    settings: Mapping[str, str | None] = field(default_factory=dict)
    enable: tuple[str, ...] = ()

    def then(self, later: "Edit") -> "Edit":
        return Edit({**self.settings, **later.settings}, tuple(dict.fromkeys((*self.enable, *later.enable))))

    def request(self, offline: bool = False) -> Request:
        given = {name: value for name, value in self.settings.items() if value is not None}
        flags = [f"{name}={value}" if value else name for name, value in given.items() if name.startswith("-")]
        env = {name: value for name, value in given.items() if not name.startswith("-")}
        return Request(env=env, enable=self.enable, vllm_args=flags, offline=offline)

    def unset(self, plan: Plan) -> list[str]:
        """Only what the plan has can be taken away."""
        return [name for name, value in self.settings.items() if value is None and name in origins(plan)]

    def holds_in(self, plan: Plan) -> bool:
        facts = LaunchFacts(plan.spec, {})
        sizes = {"--tensor-parallel-size": plan.spec.tp, "--data-parallel-size": plan.spec.dp}
        given = {name: value or "1" for name, value in self.settings.items() if value is not None}
        is_set = all(str(sizes.get(name) or facts(name)) == value for name, value in given.items())
        return is_set and not self.unset(plan) and {*self.enable} <= {*plan.explanation.enable}

    def words(self, plan: Plan) -> str:
        """What to give `update` for this."""
        request = self.request()
        words = [word for name in self.unset(plan) for word in ("--unset", name)]
        words += [word for pair in request.variables.items() for word in ("--env", "=".join(pair))]
        words += [word for feature in self.enable for word in ("--enable", feature)]
        return shlex.join([*words, *["--"] * bool(request.vllm_args), *request.vllm_args])


def origins(plan: Plan) -> dict[str, str]:
    """Each flag and variable, with the layer that set it."""
    spec = plan.spec
    return {one.key: one.origin for one in spec.arguments} | {name: spec.env_origins.get(name, "") for name in spec.env}
