"""What a plan tells the diagnosis: the settings to cure, and what the model cannot do without."""

from dataclasses import replace

from instinct_serve.diagnosis.causes import Diagnosis
from instinct_serve.diagnosis.setup import Setup
from instinct_serve.launch import Launch
from instinct_serve.models.settings import MEDIUM_GPU_GB, default_utilization, settings_from
from instinct_serve.planning.plan import Plan

_NO_IMAGE = "A plain process has no image: install that vLLM, and name it with --vllm."


def for_launch(launch: Launch, found: Diagnosis) -> Diagnosis:
    """Labels do not hold the settings, so for a launch without a record those are the log's."""
    setup = setup_of(launch.plan, found.setup)
    found = found.knowing(setup if launch.id else replace(setup, arguments=found.setup.arguments, env=None))
    lacks_note = launch.plan.runtime == "process" and "--image" in found.fix and _NO_IMAGE not in found.fix
    return replace(found, fix=f"{found.fix} {_NO_IMAGE}") if lacks_note else found


def setup_of(plan: Plan, logged: Setup) -> Setup:
    """`logged` keeps what only the log can tell, such as the architecture and the version behind `latest`."""
    spec, hardware = plan.spec, plan.placement.hardware
    setup = replace(
        logged,
        model=spec.model or logged.model,
        recipe=plan.explanation.recipe or "",
        precision=plan.explanation.precision or "",
        image=spec.image,
        gpu=f"{sum(len(node.gpus) for node in plan.nodes)} x {hardware.product}",
        gfx=hardware.gfx or logged.gfx,
        arguments=spec.arguments,
        env=spec.env,
        env_origins=spec.env_origins,
    )
    engine = settings_from(spec.arguments, setup.version, spec.env)
    defaults = {
        "--gpu-memory-utilization": default_utilization(engine),
        "--max-num-batched-tokens": engine.batch_tokens(hardware.vram_gb, plan.explanation.max_model_len or 0),
        "--max-num-seqs": (1024 if hardware.vram_gb >= MEDIUM_GPU_GB else 256) * (2 if engine.for_throughput else 1),
    }
    return replace(setup, defaults=defaults)
