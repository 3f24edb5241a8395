"""Decide from a host's facts whether it can serve. Only what is certain to stop a launch is an error."""

import re
import shlex
from collections.abc import Iterator, Sequence

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hosts import gpu_checks
from instinct_serve.hosts.engine import short_name
from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.findings import Finding, Needs, Report

__all__ = ["Finding", "Needs", "Report", "gpu_refusal", "has_image", "other_build", "validate"]

_NO_TRANSLATION = {"iommu=pt", "iommu.passthrough=1", "iommu=off", "amd_iommu=off", "intel_iommu=off"}


def validate(host: Host, needs: Needs) -> Report:
    findings = [
        *_gpus(host, needs),
        *_engine(host),
        *_image_space(host, needs),
        *_cache(host, needs),
        *_cache_space(host, needs),
        *_kernel_settings(host),
        *_token(host, needs),
    ]
    return Report(tuple(f for f in findings if f.blocks), tuple(f for f in findings if not f.blocks))


def gpu_refusal(host: Host) -> Refusal | None:
    """`no_gpu_visible` or `device_permission` for a host that shows no Instinct GPU."""
    finding = gpu_checks.no_gpu(host)
    return Refusal(finding.code, finding.message, finding.fix) if finding else None


def has_image(host: Host, image: str) -> bool:
    return _listed_as(host, image) is not None


def other_build(hosts: Sequence[Host], image: str) -> Finding | None:
    """Where a tag means different images on hosts that must run the same one."""
    held = [(host, build) for host in hosts if (build := host.image_builds.get(_listed_as(host, image) or ""))]
    for host, build in held[1:]:
        if not build & held[0][1]:
            message = f"{image} is one build on {held[0][0].label} and another on {host.label}."
            fix = f"Run `docker pull {image}` on each, or give --image a digest."
            return Finding("same_image", message, fix, "wrong_image", blocks=True)
    return None


def _listed_as(host: Host, image: str) -> str | None:
    name, _, digest = short_name(image).partition("@")
    tagged = re.fullmatch(r"(.+):([^:/]+)", name)
    repository, tag = (tagged[1], tagged[2]) if tagged else (name, "latest")
    reference = f"{repository}@{digest}" if digest else f"{repository}:{tag}"
    # Podman files what was built or loaded here under localhost/.
    spellings = (reference, f"localhost/{reference}") if host.engine.kind == "podman" else (reference,)
    return next((spelling for spelling in spellings if spelling in host.images), None)


def _gpus(host: Host, needs: Needs) -> Iterator[Finding]:
    if absent := gpu_checks.no_gpu(host):
        yield absent
        return
    yield from gpu_checks.driver(host)
    yield from gpu_checks.device_files(host)
    yield from gpu_checks.driver_age(host, needs)
    yield from gpu_checks.visibility(host)
    yield from gpu_checks.products(host)
    yield from gpu_checks.occupancy(host)


def _engine(host: Host) -> Iterator[Finding]:
    engine = host.engine
    name = engine.kind.capitalize()
    if engine.state == "running":
        return
    if engine.state == "absent":
        message = f"Neither Docker nor Podman is installed on {host.label}."
        fix = "Install Docker Engine: https://docs.docker.com/engine/install/"
    elif engine.kind == "podman":
        message, fix = f"Podman does not work for {host.user}: {engine.detail}", "See what is wrong with: podman info"
    elif engine.state == "forbidden":
        message = f"{host.user} is not permitted to use {name}: {engine.detail}"
        fix = f"Run this, then log in again: sudo usermod -aG docker {shlex.quote(host.user)}"
    else:
        message = f"{name} is installed but not running: {engine.detail}"
        fix = "Start it: sudo systemctl start docker. If it is running, check DOCKER_HOST and: docker context ls"
    yield Finding("docker", message, fix, "docker_unavailable", True)


def _image_sizes(host: Host, needs: Needs) -> tuple[float, float]:
    """The GiB that the image is sure to need, and the GiB that are sure to be enough."""
    sizes = bundled("host_checks")["disk_gb"]
    if needs.image is None:
        return 0, 0 if any("vllm" in image and "rocm" in image for image in host.images) else sizes["image_ample"]
    if has_image(host, needs.image):
        return 0, 0
    return sizes["image_least"] if "rocm" in needs.image else 0, sizes["image_ample"]


def _image_space(host: Host, needs: Needs) -> Iterator[Finding]:
    if not (disk := host.image_disk):
        return
    least, ample = _image_sizes(host, needs)
    least = max(least, bundled("host_checks")["disk_gb"]["container_least"])
    if disk.free_gb < max(least, ample):
        want = f"pulling {needs.image or 'the vLLM image'} can take {ample} GiB" if ample else "a container needs more"
        fix = f"Free space there. See what {host.engine.command} holds: {host.engine.command} system df"
        message = f"{disk.path} has {disk.free_gb:.1f} GiB free, and {want}."
        yield Finding("disk_image", message, fix, "disk_full", disk.free_gb < least)


def _cache_space(host: Host, needs: Needs) -> Iterator[Finding]:
    if not (disk := host.hub_cache_disk):
        return
    shared = host.image_disk is not None and host.image_disk.filesystem == disk.filesystem
    least, ample = _image_sizes(host, needs) if shared else (0, 0)
    have = f"The model cache {host.hub_cache} has {disk.free_gb:.1f} GiB free"
    fix = "Free space there, or give --hf-cache a folder on a larger disk."
    if needs.download_gb and disk.free_gb < needs.download_gb + ample:
        beside = f", and the image up to {ample} GiB of the same disk" if ample else ""
        message = f"{have}. The weights need {needs.download_gb:.1f} GiB{beside}."
        yield Finding("disk_weights", message, fix, "disk_full", disk.free_gb < needs.download_gb + least)
    elif needs.image is None and disk.free_gb < bundled("host_checks")["disk_gb"]["weights_ample"]:
        yield Finding("disk_weights", f"{have}, too little to download most models.", fix, "disk_full")


def _cache(host: Host, needs: Needs) -> Iterator[Finding]:
    def finding(problem: str, fix: str, blocks: bool) -> Finding:
        message = " ".join(filter(None, ["The model cache", host.hub_cache, problem]))
        return Finding("model_cache", message, fix, "download_failed", blocks)

    if host.hub_cache_state == "stuck":
        yield finding("is on a filesystem that does not answer.", "Check the mount, or give another --hf-cache.", True)
    elif host.hub_cache_state == "blocked":
        yield finding("cannot be a folder: a file or a dangling link is in its way.", "Give --hf-cache a folder.", True)
    elif not host.hub_cache_writable and (needs.download_gb or needs.image is None):
        # A container that runs as root can write where its user cannot.
        blocks = host.engine.rootless and needs.download_gb > 0
        yield finding(f"cannot be written by {host.user}.", "Give --hf-cache a folder of your own.", blocks)
    elif host.hub_cache_state == "absent" and host.hub_cache_chosen:
        yield finding("does not exist yet, so it holds no model.", "If it should, check --hf-cache.", False)


def _kernel_settings(host: Host) -> Iterator[Finding]:
    if not host.gpus:
        return
    if host.numa_balancing:
        message = "Automatic NUMA balancing is on. AMD warns that it can stall the GPUs."
        fix = "Run validate with --auto-fix, or: sudo sysctl kernel.numa_balancing=0"
        yield Finding("numa_balancing", message, fix, "host_setting")
    # A guest's IOMMU is its hypervisor's business.
    bare_metal = not any(gpu.virtual for gpu in host.gpus)
    if bare_metal and host.kernel_arguments is not None and not _NO_TRANSLATION & set(host.kernel_arguments):
        message = "The kernel was started without iommu=pt, which AMD asks for. Work across several GPUs can hang."
        fix = "Add iommu=pt to GRUB_CMDLINE_LINUX in /etc/default/grub, update GRUB and reboot."
        yield Finding("iommu", message, fix, "rccl_failure")


def _token(host: Host, needs: Needs) -> Iterator[Finding]:
    if not (needs.has_token or host.has_token):
        message = "There is no Hugging Face token. Public models work without one; gated models do not."
        yield Finding("hf_token", message, "Set HF_TOKEN, or run: hf auth login", "gated_model")
