"""Write the plan as a file for Docker Compose, Kubernetes or Slurm."""

import argparse
import os
from collections.abc import Callable, Mapping
from typing import Any

from instinct_serve.cli.options import (
    add_plan_arguments,
    client_for,
    request_of,
    without,
)
from instinct_serve.cli.output import is_stdout, save_output
from instinct_serve.cli.parser import one_line
from instinct_serve.cli.text import Page
from instinct_serve.cli.views import plan
from instinct_serve.errors import Refusal

EXAMPLES = (
    "export compose Qwen/Qwen3-32B --host me@gpu-box --out compose.yaml",
    "export compose stack.yaml --out compose.yaml",
    "export slurm Qwen/Qwen3-32B --host me@login --account project_42 --out serve.sbatch",
    "export kubernetes deepseek-ai/DeepSeek-R1 --gpu mi300x --gpu-count 8 --nodes 2 --out vllm.yaml",
)
_STACK_FILES = (".yaml", ".yml", ".json")
_WITH_A_STACK = ("--out", "--host", "--ssh-config", "--ssh-backend", "--gpu", "--gpu-count", "--nodes")
_SHOWN = (
    "model_id",
    "precision",
    "image",
    "name",
    "port",
    "gpus",
    "tensor_parallel_size",
    "max_model_len",
    "changes",
    "known_faults",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", type=str.lower, choices=("compose", "kubernetes", "slurm"), help="the tool to write for"
    )
    add_plan_arguments(parser, hardware=True)
    parser.add_argument("--out", type=one_line, metavar="FILE", required=True, help="the file to write; - is stdout")


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.model and options.model.lower().endswith(_STACK_FILES) and not os.path.isdir(options.model):
        return _of_a_stack(options)
    with client_for(options) as client:
        export = client.export(request_of(options), options.target)
    shown = export.plan.to_dict()
    result = {key: shown[key] for key in _SHOWN} | {"secrets": export.secrets, "warnings": shown["warnings"]}
    result |= {"gpu_hours": shown["gpu_hours"]} if "gpu_hours" in shown else {}
    return _saved(result, export.text, export.command, options.out)


def _of_a_stack(options: argparse.Namespace) -> dict[str, Any]:
    if options.target == "slurm":
        raise Refusal("usage", "A batch script holds one model.", fix="Export each by its name, or `apply` the file.")
    words = without(options.argv, ("--offline", "--force"), _WITH_A_STACK)
    if extra := [word for word in words if word.startswith("-")]:
        message = f"A stack is exported as its file has it, so {extra[0].partition('=')[0]} cannot go with it."
        raise Refusal("usage", message, fix="Put that setting in the file.")
    if os.path.realpath(options.out) == os.path.realpath(options.model):
        raise Refusal("usage", "--out names the stack file itself.", fix="Name another file.")
    settings = {key: getattr(options, key) for key in ("gpu", "gpu_count", "nodes", "offline", "force")}
    with client_for(options, hosts_elsewhere=True) as client:
        export = client.export_stack(options.model, options.target, **settings)
    plans = {name: one.plan.to_dict() for name, one in export.services.items()}
    services = [{"service": name, **{key: plan[key] for key in _SHOWN}} for name, plan in plans.items()]
    warnings = dict.fromkeys([*export.warnings, *(line for plan in plans.values() for line in plan["warnings"])])
    result = {"services": services, "secrets": export.secrets, "warnings": list(warnings)}
    return _saved(result, export.text, export.command, options.out)


def _saved(result: dict[str, Any], text: str, command: Callable[[str], str | None], out: str) -> dict[str, Any]:
    if is_stdout(out):
        return {**result, "content": text}
    path = save_output(out, text)
    return {"file": path, **result, **({"next": then} if (then := command(path)) else {})}


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "secrets" not in result:
        plan.show(page, result)
        return
    if "services" in result:
        models = [(one["service"], one["model_id"]) for one in result["services"]]
        page.pairs(f"Wrote {result.get('file', 'to stdout')}", [*models, ("Secrets", ", ".join(result["secrets"]))])
        plan.show_notes(page, result)
        return
    rows = {"Model": "model_id", "Image": "image", "Name": "name", "Port": "port", "TP": "tensor_parallel_size"}
    rows["GPU hours"] = "gpu_hours"
    shown = [*((name, result.get(key)) for name, key in rows.items()), ("Secrets", ", ".join(result["secrets"]))]
    page.pairs(f"Wrote {result.get('file', 'to stdout')}", shown)
    plan.show_notes(page, result)
