"""What is wrong with a server as it runs today, by the rules that plans are held to."""

import re
from collections.abc import Iterator, Sequence

from instinct_serve.arguments import Argument, Arguments, value_of
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.importing.found import Container, Finding, is_flag
from instinct_serve.importing.options import option_name
from instinct_serve.importing.service import TP, Service
from instinct_serve.importing.unknowns import is_known
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.planning.fault_facts import facts_of
from instinct_serve.planning.known_faults import filled, rules_met
from instinct_serve.planning.plan import ServerSpec
from instinct_serve.recipes.json_flags import json_object
from instinct_serve.recipes.names import is_removed_flag, spans
from instinct_serve.recipes.references import REPOSITORY, split_reference
from instinct_serve.recipes.removed import removal_of
from instinct_serve.recipes.user_checks import check_users
from instinct_serve.versions import format_version, image_version

_MOST_FAULTS = 2


def review(service: Service, checkpoint: Checkpoint | None, gpus: Sequence[Hardware]) -> Iterator[Finding]:
    if service.is_open and not service.has_key:
        verb = "is" if is_known(service.address or "") else "may be"
        why = f"The port {verb} open beyond loopback with no key, so whoever reaches it can use the server."
        yield Finding("--api-key", f"{why} The stack never opens a port without a key.")
    yield from _about_settings(service)
    if service.container:
        yield from _about_container(service.container, service)
    yield from _about_removal(service, checkpoint)
    yield from _known_faults(service, checkpoint, gpus)


def is_cuda_image(image: str) -> bool:
    return re.search(bundled("importing")["cuda_images"], split_reference(image)[0]) is not None


def _about_settings(service: Service) -> Iterator[Finding]:
    version = image_version(service.image or "")
    plugins = tuple(one for one in service.arguments if one.key.endswith("-plugin"))

    def judged(what: str, arguments: Arguments, env: dict[str, str], is_gone: bool) -> Iterator[Finding]:
        # A plugin brings parsers of its own, so each flag is judged beside it.
        warnings = check_users(arguments + plugins, env, version)
        own = [one for one in warnings if set(arguments) & set(plugins) or one not in check_users(plugins, {}, version)]
        if not own and is_gone:
            own = [f"It matters once the image is updated. {one}" for one in check_users(arguments, env, None)]
        return (Finding(what, why.replace(" after `--`", "")) for why in own[:1])

    for argument in service.arguments:
        name = argument.flag if argument.flag.startswith("--") else argument.key
        yield from judged(name, (argument,), {}, is_removed_flag(name, None))
        if is_flag("json", argument.key) and re.search("[{=]", argument.value or "") and json_object(argument) is None:
            why = "Its value is not a JSON object, so vLLM will not start."
            yield Finding(name, f"{why} A shell or Compose removes double quotes that are not inside single ones.")
    for name, value in service.env.items():
        span = spans("variables").get(name)
        is_gone = span.is_gone(None) if span else name.startswith("VLLM_")
        yield from judged(name, (), {name: value or ""}, is_gone)


def _about_container(container: Container, service: Service) -> Iterator[Finding]:
    rules = bundled("importing")["container_options"]
    nvidia, lost = [], []
    for option, value in container.options:
        setting = f"{option}={value}"
        if re.search(rules["rights"], setting):
            why = "gives the container more power over the host than the GPUs need. The stack does without it."
            yield Finding(option, f"{value if value not in ('', 'true') else 'It'} {why}")
        elif re.search(rules["nvidia"], setting):
            nvidia.append(option)
        elif option in ("--network", "--net") and value == "host":
            why = "Host networking opens vLLM's internal ports too. The stack publishes the API's port alone."
            yield Finding(option, why)
        elif option == "--device" and value.startswith("/dev/dri/"):
            yield Finding(
                option, "It picks GPUs by device file. The stack takes free ones; `gpus` picks them by number."
            )
        elif option not in ("--restart", "-w", "--workdir") and not re.search(rules["same"], setting):
            lost.append(option_name(option) if option.startswith("-") else option)
    yield from (Finding(one, "It asks for NVIDIA GPUs. The stack passes in AMD's devices itself.") for one in nvidia)
    yield from (Finding(option, "A stack has no such setting, so it is left out.") for option in lost)
    if is_cuda_image(container.image):
        yield Finding("image", f"It is built for NVIDIA GPUs. The stack leaves the choice to the plan: {REPOSITORY}.")
    if container.shares_host:
        return
    devices = " ".join(value for option, value in container.options if option in ("--device", "--runtime"))
    if not (nvidia or re.search("/dev/kfd|amd", devices) or container.option("--privileged") is not None):
        yield Finding("--device", "/dev/kfd is not passed in, so ROCm finds no GPU. The stack passes it in.")
    has_memory = container.option("--ipc", "--shm-size") or any(bind.target == "/dev/shm" for bind in container.binds)
    if (service.tp or 1) > 1 and not has_memory:
        yield Finding("--ipc", "Several GPUs need more shared memory than a container's 64 MB. The stack provides it.")


def _about_removal(service: Service, checkpoint: Checkpoint | None) -> Iterator[Finding]:
    architectures, method = (checkpoint.architectures, checkpoint.quantization.method) if checkpoint else ((), "")
    removal = removal_of(service.model, architectures, method or "", service.arguments)
    version = image_version(service.image or "")
    if removal and not (removal.last and version and version[:2] <= removal.last[:2]):
        release = f"vLLM {format_version(version)}" if version else "the newest vLLM"
        what = "--quantization" if value_of(service.arguments, "--quantization") else "model"
        yield Finding(what, f"It needs {removal.what}, which {release} lacks: {removal.why}.")


def _known_faults(service: Service, checkpoint: Checkpoint | None, gpus: Sequence[Hardware]) -> Iterator[Finding]:
    spec = ServerSpec(
        service.model,
        service.image or "",
        (*service.arguments, Argument(TP, (str(service.tp or 1),))),
        {name: value for name, value in service.env.items() if value is not None},
        passed_env=tuple(name for name, value in service.env.items() if value is None),
    )
    met: dict[str, list[str]] = {}
    for hardware in gpus:
        try:
            facts = facts_of(spec, checkpoint, hardware)
        except Refusal as refusal:
            yield Finding("vllm_args", refusal.message)
            return
        for rule in rules_met(facts):
            text = f"{filled(rule.what, facts)} {filled(rule.fix, facts)}".strip()
            met.setdefault(f"({rule.symptom}): {text} {rule.source}", []).append(hardware.product)
    for text, products in list(met.items())[:_MOST_FAULTS]:
        yield Finding("known_fault", f"On {' and '.join(products)} {text}")
    if len(met) > _MOST_FAULTS:
        yield Finding("known_fault", f"{len(met) - _MOST_FAULTS} more. `apply` lists those that the stack still meets.")
