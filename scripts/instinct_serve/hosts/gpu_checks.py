"""Checks of the GPUs, their driver and their device files."""

import re
import shlex
from collections.abc import Iterator, Sequence

from instinct_serve.files import bundled
from instinct_serve.hosts.facts import DeviceFile, Host
from instinct_serve.hosts.findings import Finding, Needs
from instinct_serve.hosts.visibility import CUDA, HIP, ROCR, items, repeats_rocr
from instinct_serve.versions import image_version

_LOAD_DRIVER = "See whether the driver is loaded: lsmod | grep amdgpu. If not: sudo modprobe amdgpu"
_INSTALL_DRIVER = "Install a current amdgpu driver (https://rocm.docs.amd.com/projects/install-on-linux) and reboot."


def no_gpu(host: Host) -> Finding | None:
    """Why the host shows no Instinct GPU."""
    if host.gpus:
        return None
    if host.node_kinds is not None:
        kinds = (f"{one.partition} has {one.gpus} {one.hardware.product}" for one in host.node_kinds if one.hardware)
        offer = ", ".join(list(dict.fromkeys(kinds))[:12]) or "Slurm names no Instinct GPU"
        message = f"{host.label} is a login node, and the GPUs are its jobs'. In each node, {offer}."
        fix = "`plan` and `up` ask Slurm. For `models` and `size`, give --gpu NAME --gpu-count N in place of --host"
        return Finding("driver", message, f"{fix} and --runtime.", "no_gpu_visible", True)
    driver = host.driver
    # Access is not the cause when all that is there could be identified, and none of it is an Instinct.
    if driver.denied and (driver.on_pci_bus or not driver.other_gpus):
        message = f"{host.user} may not open the GPU devices on {host.label}, so they cannot be identified."
        return Finding("device_access", message, _join_groups(host, host.device_files), "device_permission", True)
    message, fix = f"No AMD Instinct GPU was found on {host.label}.", _LOAD_DRIVER
    if driver.on_pci_bus:
        message += f" Its PCI bus has {len(driver.on_pci_bus)} x {driver.on_pci_bus[0]}, but the amdgpu driver "
        message += "has not started them." if driver.loaded else "is not loaded."
        fix += ". If it is, read why it failed: sudo dmesg | grep amdgpu"
    else:
        if driver.other_gpus:
            message += f" It has {', '.join(dict.fromkeys(driver.other_gpus))}, which this tool does not serve on."
        fix += ". If the GPUs are in another machine, name it with --host user@host."
        if "slurm" in host.runtimes and host.engine.kind != "slurm":
            fix = f"It has Slurm, so it may be a login node: add --runtime slurm. Otherwise: {fix}"
            return Finding("driver", message, fix, "no_gpu_visible", True, ("--runtime", "slurm"))
    if driver.smi_state == "failed":
        message += f" amd-smi failed: {driver.smi_detail}"
    return Finding("driver", message, fix, "no_gpu_visible", True)


def driver(host: Host) -> Iterator[Finding]:
    facts = host.driver
    if not facts.kfd_gpu_nodes:
        certain = facts.kfd_gpu_nodes == 0 or not facts.loaded
        message = "amd-smi lists GPUs, but the driver's KFD tree (/sys/class/kfd) shows none to compute on."
        yield Finding("driver", message, _LOAD_DRIVER, "no_gpu_visible", certain and not facts.denied)
    if facts.smi_state != "working":
        problem = "is not installed" if facts.smi_state == "absent" else f"failed ({facts.smi_detail})"
        fix = "Serving does not need it. To watch the GPUs, " + (
            "join the render and video groups." if facts.denied else "install or repair the amd-smi-lib package."
        )
        yield Finding("amd_smi", f"amd-smi {problem}; the GPUs were read from the kernel.", fix, "no_gpu_visible")


def device_files(host: Host) -> Iterator[Finding]:
    present = {file.path: file for file in host.device_files}
    wanted = [gpu.render_node for gpu in host.gpus if gpu.render_node]
    missing = [node for node in wanted if node not in present]
    fix = f"{_LOAD_DRIVER}. Inside a container, start it with --device /dev/kfd --device /dev/dri."
    if "/dev/kfd" not in present:
        yield Finding("dev_kfd", "/dev/kfd, the GPUs' compute interface, is missing.", fix, "no_gpu_visible", True)
    if not present.keys() - {"/dev/kfd"} or (missing and missing == wanted):
        yield Finding("dev_dri", "/dev/dri has no render node for any Instinct GPU.", fix, "no_gpu_visible", True)
    elif missing:
        message = f"The render nodes of {len(missing)} of {len(wanted)} GPUs are missing, such as {missing[0]}."
        yield Finding("dev_dri", f"{message} Those GPUs are not used.", fix, "no_gpu_visible")
    yield from _access(host, [present[path] for path in ("/dev/kfd", *(wanted or present)) if path in present])


def _access(host: Host, files: Sequence[DeviceFile]) -> Iterator[Finding]:
    engine, closed = host.engine, [file for file in files if not file.usable]
    if closed:
        if closed[0].path != "/dev/kfd" and any(file.usable for file in files if file.path != "/dev/kfd"):
            effect, blocks = "Only the GPUs that do open are used.", False
        elif engine.kind == "process":
            effect, blocks = "A plain process has no more rights.", True
        elif engine.rootless:
            effect, blocks = f"A rootless {engine.kind} container has no more rights.", True
        else:
            effect, blocks = "A container started by an engine that runs as root can, so serving still works.", False
        message = f"{host.user} may not open {closed[0].path}. {effect}"
        yield Finding("device_access", message, _join_groups(host, closed), "device_permission", blocks)


def _join_groups(host: Host, files: Sequence[DeviceFile]) -> str:
    groups = ",".join(dict.fromkeys(file.group for file in files if file.group_id)) or "render,video"
    return f"Run this, then log in again: {shlex.join(['sudo', 'usermod', '-aG', groups, host.user])}"


def driver_age(host: Host, needs: Needs) -> Iterator[Finding]:
    """The image brings its own ROCm, so the kernel module decides. The host's ROCm only hints at its age."""
    table = bundled("host_checks")
    module = _release(host.driver.version)
    version, column = (module, "module") if module else (_release(host.rocm_version), "release")
    if not version:
        return
    rows = table["drivers"]
    row = next((row for row in reversed(rows) if _release(row[column]) <= version), rows[0])
    have = (
        f"The amdgpu driver {host.driver.version} dates from ROCm {row['release']}"
        if module
        else f"The host has ROCm {host.rocm_version}, and its driver may be as old"
    )
    for product in dict.fromkeys(gpu.hardware.product for gpu in host.gpus):
        least = table["min_rocm"].get(product)
        if least and _release(row["release"]) < _release(least):
            message = f"{have}; the {product} needs {least} or later."
            yield Finding("driver_version", message, _INSTALL_DRIVER, "driver_mismatch", bool(module))
            return
    wanted = image_rocm(needs.image)
    if wanted and row["newest_rocm"] and wanted > _release(row["newest_rocm"]):
        message = f"{have}. AMD supports ROCm up to {row['newest_rocm']} on it, and {needs.image or 'the vLLM image'} "
        message += f"has {wanted[0]}.{wanted[1]} or later."
        suited = [
            one["last"] for one in table["official_images"] if _release(one["rocm"]) <= _release(row["newest_rocm"])
        ]
        fix = f"{_INSTALL_DRIVER} Or " + (
            f"use --image {suited[-1]}." if suited else "choose an --image with an older ROCm."
        )
        yield Finding("driver_version", message, fix, "driver_mismatch")


def image_rocm(image: str | None) -> tuple[int, ...]:
    """The oldest ROCm that the image can hold, from tags such as rocm7.0.0_vllm_0.11.1 and v0.33.0-rocm72."""
    tag = (image or "").rpartition("/")[2].partition(":")[2]
    if stated := re.search(r"rocm(\d+)\.(\d+)", tag) or re.search(r"rocm([1-4]\d|[5-9])(\d{1,2})(?!\d)", tag):
        return int(stated[1]), int(stated[2])
    if not (release := official_release(image or bundled("gpu_overrides")["docker_image"])):
        return ()
    rows = bundled("host_checks")["official_images"]
    return _release(next((row for row in reversed(rows) if _release(row["vllm"]) <= release), rows[0])["rocm"])


def official_release(image: str) -> tuple[int, ...]:
    """The oldest vLLM, as major and minor, that one of its own ROCm images can hold. Empty for other images."""
    name, _, tag = image.partition("@")[0].rpartition("/")[2].partition(":")
    if name != "vllm-openai-rocm":
        return ()
    rows, version = bundled("host_checks")["official_images"], image_version(image)
    is_moving = tag in ("latest", "nightly") or not (tag or "@" in image)
    return version[:2] if version else _release(rows[-1 if is_moving else 0]["vllm"])


def _release(version: str | None) -> tuple[int, ...]:
    match = re.match(r"(\d+)(?:\.(\d+))?", version or "")
    return (int(match[1]), int(match[2] or 0)) if match else ()


def visibility(host: Host) -> Iterator[Finding]:
    """The container inherits none of these variables. They matter because they say which GPUs are this user's."""
    variables = host.visibility
    if not variables:
        return
    shown = " and ".join(f"{name}={shlex.quote(value[:80])}" for name, value in variables.items())
    empty = [name for name, value in variables.items() if not items(value)]

    def finding(message: str, unset: Sequence[str], blocks: bool) -> Finding:
        fix = f"Under a scheduler, ask it for GPUs. Otherwise, in your shell on the host: unset {' '.join(unset)}"
        return Finding("visible_devices", message, fix, "no_gpu_visible", blocks)

    if not any(gpu.allowed for gpu in host.gpus):
        why = f"{empty[0]} is set but empty, which hides every GPU." if empty else f"No GPU is left by {shown}."
        yield finding(why, empty or list(variables), True)
    elif empty:
        yield finding(f"{empty[0]} is set but empty, which hides every GPU from some programs.", empty, False)
    elif HIP in variables and CUDA in variables and items(variables[HIP]) != items(variables[CUDA]):
        yield finding(f"{shown} conflict, so it is not clear which GPUs are yours.", [CUDA], True)
    elif repeats_rocr(variables) and items(variables[ROCR]) != list(map(str, range(len(items(variables[ROCR]))))):
        message = f"{shown} conflict: the second counts within the first. They are taken to mean the same GPUs."
        yield finding(message, [name for name in variables if name != ROCR], False)


def products(host: Host) -> Iterator[Finding]:
    kinds = {gpu.hardware.product: gpu.hardware.gfx for gpu in host.gpus}
    for product, gfx in kinds.items():
        if gfx in bundled("host_checks")["older_gfx"]:
            message = f"The {product} ({gfx}) has no FP8 and no AITER kernels, and vLLM's recipes are not made for it."
            yield Finding("gpu_generation", message, "Prefer BF16 or FP16 checkpoints.", "unsupported_hardware")
        elif product not in bundled("gpus")["products"]:
            message = f"This tool has no figures for the {product}; it is treated like other {gfx} GPUs."
            yield Finding("gpu_generation", message, "Check the plan's memory figures.", "unsupported_hardware")
    if len({(gpu.hardware.product, round(gpu.hardware.vram_gb)) for gpu in host.gpus}) > 1:
        message = "The GPUs differ in product or size. One model needs GPUs of one kind."
        yield Finding("mixed_gpus", message, "Choose among them with --gpus.", "not_enough_gpus")


def occupancy(host: Host) -> Iterator[Finding]:
    allowed = [gpu for gpu in host.gpus if gpu.allowed]
    if busy := [str(gpu.index) for gpu in allowed if gpu.busy]:
        which = "Every GPU is" if len(busy) == len(allowed) else f"GPU {', '.join(busy)}:"
        fix = "A launch takes only free GPUs. See who holds them: amd-smi process"
        yield Finding("gpus_busy", f"{which} in use.", fix, "gpu_memory_in_use")
