"""Published measurements of vLLM on Instinct, read from a folder with cases/speeds.json and configs/."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from instinct_serve.arguments import parse_arguments
from instinct_serve.hardware import GIB, named_hardware
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.fit import estimate_fit, settings_from
from instinct_serve.models.speed import Workload
from instinct_serve.planning.plan import Explanation, Node, Placement, Plan, ServerSpec
from instinct_serve.versions import image_version


@dataclass(frozen=True)
class Run:
    plan: Plan
    checkpoint: Checkpoint
    workload: Workload
    tpot_ms: float
    output_tokens_per_s: float

    @property
    def model(self):
        """The same for every precision of a model, and for models of one build, such as two sizes of Gemma."""
        return re.sub(r"_text$", "", self.checkpoint.shape.model_type)


def read_runs(folder):
    plans, runs = {}, []
    for case in json.loads(Path(folder, "cases/speeds.json").read_text()):
        key = tuple(case[name] for name in ("model", "gpu", "tp", "ep", "vllm"))
        if key not in plans:
            plans[key] = _plan(case, json.loads(Path(folder, "configs", case["config"]).read_text()))
        workload = Workload(case["concurrency"], case["input_tokens"], case["output_tokens"])
        runs.append(Run(*plans[key], workload, case["tpot_ms"], case["output_tokens_per_s"]))
    return runs


def _plan(case, config):
    checkpoint = Checkpoint(case["model"], None, "folder", config, round(case["weights_gib"] * GIB))
    words = ["--tensor-parallel-size", str(case["tp"]), *["--enable-expert-parallel"] * case["ep"]]
    spec = ServerSpec(case["model"], f"vllm:v{case['vllm']}" if case["vllm"] else "vllm", parse_arguments(words, "run"))
    hardware = named_hardware(case["gpu"])
    fit = estimate_fit(checkpoint, hardware.vram_gb, settings_from(spec.arguments, image_version(spec.image)))
    placement = Placement("run", hardware, (Node(tuple(range(case["tp"]))),))
    return Plan(spec, placement, Explanation(fit=fit.to_json())), checkpoint
