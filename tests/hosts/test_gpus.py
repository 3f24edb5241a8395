import json
from dataclasses import replace

import pytest

from hosts.samples import MIB, NODES, host_with, kfd_node, smi_gpu
from instinct_serve.formats.reports import describe
from instinct_serve.hardware import Hardware
from instinct_serve.hosts.checks import gpu_refusal
from instinct_serve.hosts.facts import Container

MI300X = Hardware("MI300X", "gfx942", 191.98)
ONE = smi_gpu(0, "0000:05:00.0")
# HIP's order, 0 to 3, is amd-smi's 2, 0, 3, 1.
SHUFFLED = [kfd_node(8 + hip, bus, unique_id=0xA0 + hip) for hip, bus in enumerate((0x30, 0x10, 0x40, 0x20))]


def column(host, name):
    return [getattr(gpu, name) for gpu in host.gpus]


@pytest.mark.parametrize(
    "static",
    [
        {"gpu": 0, "asic": {"device_id": "0x74a1"}, "vram": {"vram_size_mb": 196592}},
        [ONE],
        {"cpu_data": [{"cpu": 0}], "gpu_data": [ONE]},
        f'[{{"cpu": 0}}]\n{json.dumps([ONE])}',
        f"[WARNING] old\n{{not json\n  • groups\n\n{json.dumps([ONE], indent=2)}\nbye",
        [ONE | {"vram": {"size": "196592 MB"}}],
        [ONE | {"vram": "N/A", "bus": "N/A", "partition": "N/A", "driver": "N/A"}],
        [smi_gpu(0, mib="N/A")],
        "CPU: 0\n    SMU:\n\nGPU: 0\n    ASIC:\n        DEVICE_ID: 0x74a1\n    VRAM:\n        SIZE: 196592 MB\n",
        [smi_gpu(0, device="N/A", name="MI300X-O")],
        [smi_gpu(0, name="AMD Radeon Graphics", gfx="gfx940")],
    ],
)
def test_every_shape_of_amd_smi_gives_the_same_gpu(static):
    assert column(host_with(static=static), "hardware") == [MI300X]


def test_a_reply_that_is_cut_short_is_not_a_host_with_fewer_gpus():
    whole = json.dumps({"gpu_data": [smi_gpu(index) for index in range(3)]}, indent=2)
    assert {len(host_with(static=whole[:end]).gpus) for end in range(0, len(whole), 7)} == {0}


@pytest.mark.parametrize(
    ("entry", "hardware", "virtual"),
    [
        (smi_gpu(0, device="0x74b9", mib=261824), Hardware("MI325X", "gfx942", 255.69), True),
        (smi_gpu(0, device="0x74a0", mib=96432), Hardware("MI300A", "gfx942", 94.17), False),
        (smi_gpu(0, device="0x738c", mib=32752, gfx="gfx9008"), Hardware("MI100", "gfx908", 31.98), False),
        (smi_gpu(0, device="0x7499", mib=65536, gfx="gfx9010"), Hardware("Instinct 7499", "gfx90a", 64), False),
        (smi_gpu(0, device="0x75a8", mib=147456, gfx="gfx950"), Hardware("MI350P", "gfx950", 144), False),
    ],
)
def test_the_product_comes_from_the_device_id(entry, hardware, virtual):
    (gpu,) = host_with(static=[entry]).gpus
    assert (gpu.hardware, gpu.virtual) == (hardware, virtual)


@pytest.mark.parametrize(
    ("version", "rocm", "module"),
    [
        ([{"rocm_version": "10.0.0", "amdgpu_version": "7.1.3.31500000"}], "10.0.0", "7.1.3.31500000"),
        ("AMDSMI Tool: 25.3.0 | ROCm version: 6.4.0 | amdgpu version: Linuxversion6.8.0-79", "6.4.0", None),
        ({"rocm_version": "N/A"}, "6.2.4", None),
    ],
)
def test_versions(version, rocm, module):
    host = host_with(static=[ONE], version=version, system="rocm_version 6.2.4-139")
    assert (host.rocm_version, host.driver.version) == (rocm, module)


def test_gpus_are_numbered_in_pci_order_and_keep_their_own_nodes():
    host = host_with(f"{NODES}/0/properties:simd_count 0", *SHUFFLED)
    assert column(host, "hip_index") == [1, 3, 0, 2]
    assert column(host, "render_node") == [f"/dev/dri/renderD{minor}" for minor in (135, 137, 134, 136)]


def test_an_integrated_gpu_takes_a_number_and_is_not_counted():
    radeon = kfd_node(3, 0x03, device=0x13C0, gfx=100306, mib=512)
    assert column(host_with(kfd_node(2, 0x10), radeon), "index") == [1]
    assert "gfx1036" in gpu_refusal(host_with(radeon)).message


def test_amd_smi_gives_its_numbers_and_memory_use_to_the_matching_nodes():
    static = [smi_gpu(0, "0000:20:00.0"), smi_gpu(1, "0000:10:00.0")]
    metric = [{"gpu": 0, "mem_usage": {"used_vram": {"value": 2531, "unit": "MB"}}}, {"gpu": 1, "mem_usage": "N/A"}]
    host = host_with(kfd_node(2, 0x10), kfd_node(3, 0x20), static=static, metric=metric)
    assert [(g.hip_index, g.free_gb, g.busy) for g in host.gpus] == [(1, 189.51, True), (0, None, False)]


def test_a_process_makes_a_gpu_busy_and_a_monitoring_agent_does_not():
    def held(amount):
        return [{"process_info": {"pid": 1, "mem_usage": {"value": amount, "unit": "B"}}}]

    lists = ([{"process_info": "No running processes detected"}], held(0), held(300 * MIB))
    process = [{"gpu": index, "process_list": found} for index, found in enumerate(lists)]
    assert column(host_with(static=list(map(smi_gpu, range(3))), process=process), "busy") == [False, False, True]


def partitions(count=8, card_used=283, bus=5, first=2, **more):
    return [
        kfd_node(first + n, bus, function=n, num_xcc=1, used=None if n else card_used, total=196592, **more)
        for n in range(count)
    ]


@pytest.mark.parametrize("mib", [24574, None])
def test_a_partition_has_its_own_share_even_when_one_is_missing(mib):
    host = host_with(*partitions(7, mib=mib), static=[smi_gpu(n, f"0000:05:00.{n}") for n in range(7)])
    assert {(gpu.hardware.vram_gb, gpu.partition, gpu.busy) for gpu in host.gpus} == {(24.0, "CPX", False)}


@pytest.mark.parametrize(
    "static",
    [
        [smi_gpu(n, partition={"compute_partition": "CPX"}) for n in range(8)],
        [smi_gpu(n, f"0000:05:00.{n}", mib=24574 if n else 196592) for n in range(8)],
        [ONE, *(smi_gpu(n, f"0000:05:00.{n}", device="N/A", mib="N/A") for n in range(1, 8))],
    ],
)
def test_amd_smi_alone_does_not_give_a_partition_the_whole_card(static):
    assert [gpu.hardware.vram_gb for gpu in host_with(static=static).gpus] == [24.0] * 8


def test_use_of_a_card_is_laid_on_its_partition_or_else_on_all():
    nodes = partitions(card_used=20000, mib=24574)
    process = f"/sys/class/kfd/kfd/proc/77/vram_1005:{19000 * MIB}"
    told = host_with(*nodes, process, system="kfd_processes listed")
    assert [gpu.index for gpu in told.gpus if gpu.busy] == [3]
    assert column(host_with(*nodes), "busy") == [True] * 8


def test_cards_that_differ_only_in_their_pci_domain_are_not_partitions():
    host = host_with(*(kfd_node(4 + n, 2, device=0x74A0, mib=96432, domain=n) for n in range(4)))
    assert {(gpu.hardware.vram_gb, gpu.partition) for gpu in host.gpus} == {(94.17, "SPX")}


@pytest.mark.parametrize(
    ("variables", "allowed"),
    [
        ({"HIP": "0,1"}, [0, 2]),
        ({"CUDA": " 3 "}, [1]),
        ({"HIP": "", "CUDA": "3"}, [1]),
        ({"ROCR": "2,3", "HIP": "1"}, [1]),
        ({"ROCR": "2,3", "CUDA": "2,3"}, [1, 3]),
        ({"ROCR": "GPU-00000000000000A1"}, [0]),
        ({"HIP": "0,9,1"}, [2]),
        ({"HIP": "-1"}, []),
        ({"ROCR": "", "HIP": "0"}, []),
        ({"CUDA": ""}, []),
    ],
)
def test_visibility_variables_count_in_hips_order(variables, allowed):
    account = "\n".join(f"{name}_VISIBLE_DEVICES {value}" for name, value in variables.items())
    assert [gpu.index for gpu in host_with(*SHUFFLED, account=account).gpus if gpu.allowed] == allowed


def test_a_job_confined_to_some_render_nodes_counts_within_them():
    lines = [f"device /dev/dri/renderD{minor} 993 660 render" for minor in range(134, 138)]
    system = "\n".join([*lines, "usable /dev/dri/renderD136", "usable /dev/dri/renderD137"])
    host = host_with(*SHUFFLED, system=system, account="ROCR_VISIBLE_DEVICES 0")
    assert [gpu.render_node for gpu in host.gpus if gpu.allowed] == ["/dev/dri/renderD136"]


@pytest.mark.parametrize(
    ("host", "code", "words"),
    [
        (host_with(static=[]), "no_gpu_visible", "lsmod | grep amdgpu"),
        (host_with("/sys/bus/pci/devices/0000:05:00.0/uevent:PCI_ID=1002:74A1"), "no_gpu_visible", "is not loaded"),
        (host_with(static="Traceback\nImportError: amdsmi"), "no_gpu_visible", "ImportError"),
        (host_with(static=[smi_gpu(0, device="N/A", mib="N/A")]), "device_permission", "usermod"),
        (host_with(static="User is missing the following required groups: render"), "device_permission", "usermod"),
        (host_with(f"grep: {NODES}/2/properties: Operation not permitted"), "device_permission", "usermod"),
    ],
)
def test_no_gpu_has_a_cause(host, code, words):
    refusal = gpu_refusal(host)
    assert refusal.code == code
    assert words in refusal.message + refusal.fix


def test_the_kernel_names_gpus_that_amd_smi_may_not_open():
    host = host_with(kfd_node(2, 5), static=[smi_gpu(0, "0000:05:00.0", device="N/A", mib="N/A")])
    assert (gpu_refusal(host), column(host, "hardware")) == (None, [MI300X])


def test_detect_does_not_call_a_gpu_free_that_a_container_was_given():
    theirs = Container("id", "theirs", running=True, render_nodes=("/dev/dri/renderD134",))
    result = describe(replace(host_with(*SHUFFLED), containers=(theirs,)))
    assert [gpu.get("given_to") for gpu in result["gpus"]] == [None, None, "theirs", None]
    assert result["free_gpu_count"] == 3


def test_sixty_four_partitions_are_described_briefly():
    nodes = [node for card in range(8) for node in partitions(bus=card + 1, first=2 + 8 * card, mib=24574)]
    result = describe(host_with(*nodes))
    assert (result["gpu_count"], result["vram_gb"], result["partition"]) == (64, 24.0, "CPX")
    assert len(json.dumps(result)) < 6500
