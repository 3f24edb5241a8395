"""Write the plan as a file for Docker Compose or Kubernetes."""

import argparse
from collections.abc import Mapping
from typing import Any

from instinct_serve.cli.options import (
    add_plan_arguments,
    client_for,
    request_of,
)
from instinct_serve.cli.output import is_stdout, save_output
from instinct_serve.cli.parser import one_line
from instinct_serve.cli.text import Page
from instinct_serve.cli.views import plan

EXAMPLES = (
    "export compose Qwen/Qwen3-32B --host me@gpu-box --out compose.yaml",
    "export kubernetes deepseek-ai/DeepSeek-R1 --gpu mi300x --gpu-count 8 --nodes 2 --out vllm.yaml",
)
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
    parser.add_argument("target", type=str.lower, choices=("compose", "kubernetes"), help="the tool to write for")
    add_plan_arguments(parser, hardware=True)
    parser.add_argument("--out", type=one_line, metavar="FILE", required=True, help="the file to write; - is stdout")


def run(options: argparse.Namespace) -> dict[str, Any]:
    with client_for(options) as client:
        export = client.export(request_of(options), options.target)
    shown = export.plan.to_dict()
    result = {key: shown[key] for key in _SHOWN} | {"secrets": export.secrets, "warnings": shown["warnings"]}
    if is_stdout(options.out):
        return {**result, "content": export.text}
    path = save_output(options.out, export.text)
    return {"file": path, **result, **({"next": export.command(path)} if export.apply else {})}


def show(page: Page, result: Mapping[str, Any]) -> None:
    if "secrets" not in result:
        plan.show(page, result)
        return
    rows = {"Model": "model_id", "Image": "image", "Name": "name", "Port": "port", "TP": "tensor_parallel_size"}
    shown = [*((name, result[key]) for name, key in rows.items()), ("Secrets", ", ".join(result["secrets"]))]
    page.pairs(f"Wrote {result.get('file', 'to stdout')}", shown)
    plan.show_notes(page, result)
