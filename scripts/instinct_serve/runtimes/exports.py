"""A Plan as a file for another tool."""

import shlex
from dataclasses import dataclass

from instinct_serve.errors import Refusal
from instinct_serve.planning.container import container_of
from instinct_serve.planning.plan import Plan
from instinct_serve.runtimes.compose import compose_file, compose_notes
from instinct_serve.runtimes.kubernetes import kubernetes_notes, kubernetes_objects, object_name
from instinct_serve.runtimes.slurm.export import batch_script
from instinct_serve.runtimes.yaml_text import yaml_text


@dataclass(frozen=True)
class Export:
    plan: Plan  # under the name that the tool gives it, and with the warnings for that tool
    text: str
    apply: str | None  # the command that runs the saved file from this machine, with {} for its path

    @property
    def secrets(self) -> list[str]:
        return list(container_of(self.plan, 0).secret_names)

    def command(self, path: str) -> str | None:
        return self.apply and self.apply.format(shlex.quote(path))


def export(plan: Plan, tool: str, has_weights: bool) -> Export:
    if tool == plan.runtime == "slurm":
        is_remote = (target := plan.nodes[0].target) and target.host
        fetch = "The script downloads nothing, and its first comment tells how to fetch what it needs."
        return Export(plan.noting(fetch), batch_script(plan), None if is_remote else "sbatch {}")
    if plan.runtime in ("process", "slurm"):
        raise Refusal("usage", f"A file for {tool} is not for that runtime.", f"Leave out --runtime {plan.runtime}.")
    if not (tool == "compose" and has_weights):
        # --offline holds for this command. With an empty cache, a server that kept to it could never start.
        plan = plan.with_spec(
            env={k: v for k, v in plan.spec.env.items() if plan.spec.env_origins.get(k) != "--offline"}
        )
    if tool == "kubernetes":
        named = plan.with_placement(name=object_name(plan)).noting(*kubernetes_notes(plan))
        return Export(named, yaml_text(kubernetes_objects(plan)), "kubectl apply -f {}")
    if tool != "compose":
        raise Refusal("usage", f"There is no export for {tool!r}.", fix="Use compose, kubernetes or slurm.")
    # Compose here would start a remote host's file on the wrong machine.
    apply = None if (target := plan.nodes[0].target) and target.host else "docker compose -f {} up -d"
    return Export(plan.noting(*compose_notes(plan)), yaml_text([compose_file(plan)]), apply)
