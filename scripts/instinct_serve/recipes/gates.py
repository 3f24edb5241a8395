"""Refuse a checkpoint that cannot work on this GPU, and warn of one that works badly."""

from typing import TYPE_CHECKING, Literal

from instinct_serve.arguments import Arguments
from instinct_serve.errors import Refusal
from instinct_serve.hardware import Hardware
from instinct_serve.recipes.gpus import gpu_config
from instinct_serve.recipes.tasks import objection_to_task
from instinct_serve.recipes.traits import ModelTraits

if TYPE_CHECKING:
    from instinct_serve.recipes.selection import Selection

Support = Literal["native", "emulated", "unsupported"]


def precision_support(precision: str, hardware: Hardware) -> Support:
    """A precision that the data does not know counts as emulated: it may run, but nothing says that it is fast."""
    table = gpu_config(hardware)["precision"]
    if precision.lower() in table["unsupported"]:
        return "unsupported"
    return "native" if precision.lower() in table["native"] else "emulated"


def objection_to_precision(model_id: str, precision: str | None, hardware: Hardware) -> Refusal | None:
    if not precision or precision_support(precision, hardware) != "unsupported":
        return None
    usable = [name for name in ("bf16", "fp8", "mxfp4") if precision_support(name, hardware) == "native"]
    return Refusal(
        "unsupported_precision",
        f"{model_id} is {precision.upper()}, which the {hardware.product} does not support.",
        fix=f"Serve a checkpoint in {' or '.join(usable).upper()}. --force tries it anyway.",
    )


def overrule(objection: Refusal | None, force: bool) -> tuple[str, ...]:
    """Raise the objection, or under --force turn it into a warning."""
    if objection and not force:
        raise objection
    return (f"Forced: {objection.message}",) if objection else ()


def check_checkpoint(
    selection: "Selection", traits: ModelTraits | None, hardware: Hardware, force: bool, arguments: Arguments = ()
) -> tuple[str, ...]:
    """The warnings that are not in `selection.warnings` already."""
    precision = (traits.precision if traits else None) or selection.precision
    warnings = [
        *overrule(objection_to_task(selection, traits, arguments), force),
        *overrule(objection_to_precision(selection.model_id, precision, hardware), force),
    ]
    config = gpu_config(hardware)
    if precision and precision.lower() in config["precision"].get("widened_at_load", {}):
        warnings.append(f"{precision.upper()} is emulated on the {hardware.product}; an FP8 checkpoint runs natively.")
    elif precision and precision.lower() in config["precision"]["emulated"]:
        warnings.append(
            f"{precision.upper()} is emulated on the {hardware.product}: the weights stay compressed, "
            "but are widened at every step, which is slower than a native precision."
        )
    elif precision and precision_support(precision, hardware) == "emulated":
        warnings.append(f"vLLM may have no ROCm kernel for {precision} weights.")
    if "warning" in config:
        warnings.append(config["warning"])
    return tuple(warning for warning in warnings if warning not in selection.warnings)
