from dataclasses import replace

import pytest

from instinct_serve.hardware import Hardware
from instinct_serve.hosts import autofix
from instinct_serve.hosts.checks import validate
from instinct_serve.hosts.facts import DeviceFile, Disk, Driver, Engine, Gpu, Host
from instinct_serve.hosts.findings import Needs
from instinct_serve.hosts.gpu_checks import image_rocm
from instinct_serve.hosts.images import has_image
from instinct_serve.runtimes.docker.inventory import engine_findings

IMAGE = "vllm/vllm-openai-rocm:v0.33.0"
GPU = Gpu(0, Hardware("MI300X", "gfx942", 191.98), render_node="/dev/dri/renderD128")
MI355X = replace(GPU, hardware=Hardware("MI355X", "gfx950", 287.98))
KFD, NODE = (DeviceFile(path, 993, "render", usable=True) for path in ("/dev/kfd", GPU.render_node))
CLOSED = (replace(KFD, usable=False), replace(NODE, usable=False))
DRIVER = Driver(version="6.16.13", kfd_gpu_nodes=1)
ROOTLESS = Engine("podman", "podman", rootless=True, runtime="crun")
HEALTHY = Host(
    "box",
    "me",
    "/home/me",
    gpus=(GPU,),
    driver=DRIVER,
    device_files=(KFD, NODE),
    has_token=True,
    kernel_arguments=("iommu=pt",),
    hub_cache_disk=Disk("/cache", 900, "1"),
    image_disk=Disk("/images", 900, "2"),
)


def verdict(**changes):
    """Errors as check:code, warnings as check."""
    host = replace(HEALTHY, **changes)
    host = replace(host, engine=replace(host.engine, findings=tuple(engine_findings(host))))
    report = validate(host, Needs(IMAGE, download_gb=100))
    assert all(finding.message and finding.fix for finding in report.errors + report.warnings)
    return [f"{error.check}:{error.code}" for error in report.errors] + [warning.check for warning in report.warnings]


def variables(**values):
    return {f"{name}_VISIBLE_DEVICES": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"gpus": ()}, ["driver:no_gpu_visible"]),
        ({"driver": replace(DRIVER, kfd_gpu_nodes=0)}, ["driver:no_gpu_visible"]),
        ({"driver": replace(DRIVER, smi_state="absent")}, ["amd_smi"]),
        ({"device_files": (NODE,)}, ["dev_kfd:no_gpu_visible"]),
        ({"device_files": (KFD,)}, ["dev_dri:no_gpu_visible"]),
        ({"gpus": (GPU, replace(GPU, render_node="/dev/dri/renderD136"))}, ["dev_dri"]),
        ({"device_files": CLOSED}, ["device_access"]),
        ({"device_files": CLOSED, "engine": ROOTLESS}, ["device_access:device_permission"]),
        ({"engine": ROOTLESS}, []),
        ({"engine": replace(ROOTLESS, runtime="runc")}, ["device_access"]),
        ({"engine": ROOTLESS, "selinux_blocks_devices": True}, ["selinux"]),
        *(({"engine": Engine(state=s)}, ["docker:docker_unavailable"]) for s in ("absent", "stopped", "forbidden")),
        ({"gpus": (MI355X,), "driver": replace(DRIVER, version="6.12.12")}, ["driver_version:driver_mismatch"]),
        ({"gpus": (MI355X,), "driver": replace(DRIVER, version="6.14.14"), "rocm_version": "6.2.0"}, []),
        ({"gpus": (MI355X,), "driver": replace(DRIVER, version=None), "rocm_version": "6.4.0"}, ["driver_version"]),
        ({"driver": replace(DRIVER, version="6.7.0")}, ["driver_version"]),
        (
            {"visibility": variables(CUDA=""), "gpus": (replace(GPU, allowed=False),)},
            ["visible_devices:no_gpu_visible"],
        ),
        ({"visibility": variables(HIP="0", CUDA="1")}, ["visible_devices:no_gpu_visible"]),
        ({"visibility": variables(HIP="0", CUDA="")}, ["visible_devices"]),
        ({"visibility": variables(ROCR="4,5", HIP="4,5")}, ["visible_devices"]),
        ({"visibility": variables(ROCR="0,1", HIP="0,1", CUDA="0,1")}, []),
        ({"image_disk": Disk("/images", 5, "2")}, ["disk_image:disk_full"]),
        ({"image_disk": Disk("/images", 30, "2")}, ["disk_image"]),
        ({"image_disk": Disk("/images", 5, "2"), "images": (IMAGE,)}, []),
        ({"hub_cache_disk": Disk("/cache", 99, "1")}, ["disk_weights:disk_full"]),
        ({"hub_cache_disk": Disk("/cache", 105, "1")}, []),
        ({"hub_cache_disk": Disk("/cache", 105, "2")}, ["disk_weights:disk_full"]),
        ({"hub_cache_disk": Disk("/cache", 120, "2")}, ["disk_weights"]),
        ({"hub_cache_disk": None, "image_disk": None}, []),
        ({"hub_cache_state": "blocked"}, ["model_cache:download_failed"]),
        ({"hub_cache_state": "stuck"}, ["model_cache:download_failed"]),
        ({"hub_cache_state": "absent"}, []),
        ({"hub_cache_state": "absent", "hub_cache_chosen": True}, ["model_cache"]),
        ({"hub_cache_writable": False}, ["model_cache"]),
        ({"numa_balancing": True}, ["numa_balancing"]),
        ({"kernel_arguments": ("quiet",)}, ["iommu"]),
        ({"kernel_arguments": ("quiet",), "gpus": (replace(GPU, virtual=True),)}, []),
        ({"has_token": False}, ["hf_token"]),
        ({"gpus": (replace(GPU, hardware=Hardware("MI210", "gfx90a", 64)),)}, ["gpu_generation"]),
        ({"gpus": (GPU, MI355X)}, ["mixed_gpus"]),
        ({"gpus": (replace(GPU, busy=True),)}, ["gpus_busy"]),
    ],
)
def test_each_fault_trips_its_own_check_and_no_other(changes, expected):
    assert verdict(**changes) == expected


@pytest.mark.parametrize(
    ("image", "present"),
    [
        ("docker.io/vllm/a:v1", True),
        ("vllm/a", False),
        ("index.docker.io/library/b", True),
        ("vllm/a:other@sha256:12", True),
        ("vllm/a:v1@sha256:34", False),
        ("lab:5000/c", True),
        ("d:1", False),
    ],
)
def test_an_image_is_recognised_under_any_of_its_names(image, present):
    images = ("vllm/a:v1", "vllm/a@sha256:12", "b:latest", "lab:5000/c:latest", "localhost/d:1")
    assert has_image(replace(HEALTHY, images=images), image) == present


@pytest.mark.parametrize(
    ("image", "rocm"),
    [
        ("rocm/vllm:rocm6.3.1_instinct_vllm0.8.3_20250415", (6, 3)),
        (f"{IMAGE}-rocm72", (7, 2)),
        (f"{IMAGE}-rocm714", (7, 14)),
        (f"{IMAGE}-rocm100", (10, 0)),
        (IMAGE, (10, 0)),
        ("vllm/vllm-openai-rocm:v0.18.1", (7, 0)),
        ("vllm/vllm-openai-rocm:v0.32.0", (7, 2)),
        ("vllm/vllm-openai-rocm:nightly", (10, 1)),
        ("vllm/vllm-openai-rocm:gemma4", (7, 0)),
        ("team/serving:1", ()),
    ],
)
def test_an_images_rocm_is_read_from_its_tag(image, rocm):
    assert image_rocm(image) == rocm


@pytest.mark.parametrize(("module", "tag"), [("6.10.5", "v0.18.1"), ("6.12.12", "v0.33.0-rocm72")])
def test_an_old_driver_is_offered_the_last_image_that_it_supports(module, tag):
    host, older = replace(HEALTHY, driver=replace(DRIVER, version=module)), f"vllm/vllm-openai-rocm:{tag}"
    (warning,) = validate(host, Needs(IMAGE)).warnings
    assert f"--image {older}." in warning.fix
    assert not validate(host, Needs(older)).warnings


@pytest.mark.parametrize(
    ("docker", "tag", "warns"),
    [("20.10.24", "v0.35.0", True), ("23.0.1", "v0.35.0", False), ("20.10.24", "v0.32.0", False)],
)
def test_an_old_docker_cannot_unpack_the_newer_images(docker, tag, warns):
    report = validate(replace(HEALTHY, engine=Engine(version=docker)), Needs(f"vllm/vllm-openai-rocm:{tag}"))
    assert [warning.check for warning in report.warnings] == ["docker_version"] * warns


def test_auto_fix_says_how_to_get_the_old_value_back(local_shell, tmp_path, monkeypatch):
    setting = tmp_path / "numa_balancing"
    monkeypatch.setattr(autofix, "_NUMA_BALANCING", str(setting))
    report = validate(replace(HEALTHY, numa_balancing=True, has_token=False), Needs())

    left, fixes = autofix.auto_fix(local_shell, report)
    assert (fixes, len(left.warnings)) == ([], 2)
    assert "needs root" in left.warnings[0].message

    setting.write_text("2\n")
    left, (fix,) = autofix.auto_fix(local_shell, report)
    assert (setting.read_text(), fix.undo) == ("0\n", "sudo sysctl kernel.numa_balancing=2")
    assert [warning.check for warning in left.warnings] == ["hf_token"]
