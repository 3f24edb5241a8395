"""Decide from a host's facts whether it can serve. Only what is certain to stop a launch is an error."""

from collections.abc import Iterator

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hosts import gpu_checks
from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.findings import Finding, Needs, Report
from instinct_serve.hosts.images import has_image
from instinct_serve.versions import parse_version

_NO_TRANSLATION = {"iommu=pt", "iommu.passthrough=1", "iommu=off", "amd_iommu=off", "intel_iommu=off"}


def validate(host: Host, needs: Needs) -> Report:
    findings = [
        *(_gpus(host, needs) if host.node_kinds is None else ()),
        *host.engine.findings,
        *_image_format(host, needs),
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
    return finding.refusal() if finding else None


def refuse_without_gpus(*hosts: Host) -> None:
    """A login node needs none, but it needs its Slurm."""
    for host in hosts:
        if host.node_kinds is not None and host.engine.findings:
            raise host.engine.findings[0].refusal()
        if host.node_kinds is None and (refusal := gpu_refusal(host)):
            raise refusal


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


def _image_format(host: Host, needs: Needs) -> Iterator[Finding]:
    """Only a warning: a mirror may hold the image packed in another way."""
    rule, engine, image = bundled("host_checks")["zstd_layers"], host.engine, needs.image
    major = engine.version.partition(".")[0]
    if not image or engine.kind != "docker" or not major.isdecimal() or has_image(host, image):
        return
    if int(major) < rule["docker"] and gpu_checks.official_release(image) >= (parse_version(rule["vllm"]) or ())[:2]:
        message = f"Docker {engine.version} cannot unpack the zstd layers of {image}, so the pull will probably fail."
        fix = f"Install Docker {rule['docker']} or later, or give --image a release before {rule['vllm']}."
        yield Finding("docker_version", message, fix, "download_failed")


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
        blocks = (host.engine.rootless or host.node_kinds is not None) and needs.download_gb > 0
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
