"""Take one look at a host: run probe.sh there, and read what it prints."""

import os
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence

from instinct_serve.errors import Refusal
from instinct_serve.files import source
from instinct_serve.hosts import amd_smi, gpus, kfd, visibility
from instinct_serve.hosts.device import Device
from instinct_serve.hosts.facts import DeviceFile, Driver, Host, Interface
from instinct_serve.hosts.readout import Part, split_parts
from instinct_serve.shell import Shell

SECONDS_FOR_EACH_PART = 20
_RUN = 'PROBE=$(cat); export PROBE MARK="$1" SECONDS_EACH="$2" CHOSEN_CACHE="$3" MODEL="$4"; eval "$PROBE"; everything'
_RUNTIME_OF = {"docker": "docker", "podman": "podman", "vllm": "process", "sbatch": "slurm"}
_NOT_A_NETWORK = re.compile(r"lo$|docker|br-[0-9a-f]{12}|veth|podman|cni|virbr|lx[cd]br|flannel|cali|cilium|kube-")


def probe(
    shell: Shell,
    label: str,
    scripts: Sequence[str],
    hf_cache: str | None,
    model: str,
    settings: Mapping[str, str] | None = None,
) -> dict[str, Part]:
    """One round trip, which changes nothing. `hf_cache` is --hf-cache, and `model` the Hub id that was asked for.

    `scripts` are the runtime's, which get `settings` as variables.
    """
    if hf_cache and re.search(r"[\x00-\x1f]", hf_cache):
        raise Refusal("usage", f"--hf-cache {hf_cache!r} holds a control character.", fix="Give the folder's path.")
    mark = os.urandom(12).hex()
    variables = "".join(f"{name}={shlex.quote(value)}\n" for name, value in (settings or {}).items())
    result = shell.run(
        ["sh", "-c", _RUN, "probe", mark, str(SECONDS_FOR_EACH_PART), hf_cache or "", model],
        stdin=variables + source("paths.sh", "hosts/probe.sh", *scripts),
        timeout=SECONDS_FOR_EACH_PART + 10,
    )
    parts = split_parts(result.stdout, mark)
    unread = [name for name in ("account", "system", "sysfs") if name not in parts or parts[name].code != 0]
    if unread or not result.ok:
        detail = result.stderr.strip()[-200:] or f"no answer for: {', '.join(unread) or 'the end of it'}"
        raise Refusal(
            "host_unreachable",
            f"The look at {label} did not finish ({detail}), so nothing is known of it.",
            fix="Try again. If it stays so, look for a hung GPU or network filesystem there: sudo dmesg | tail",
        )
    return parts


def read_host(parts: Mapping[str, Part], label: str, cache_chosen: bool = False) -> Host:
    def part(name: str) -> Part:
        return parts.get(name, Part())

    account, system, cache = part("account"), part("system"), part("cache")
    files = kfd.parse_files(part("sysfs").text)
    in_kfd = kfd.kfd_devices(files, processes_listed=bool(system.value("kfd_processes")))
    in_smi = amd_smi.smi_devices(*(part(f"smi_{name}").text for name in ("static", "metric", "process", "list")))
    devices = gpus.join(in_kfd, in_smi)
    device_files = _device_files(system)
    variables = {name: value.strip() for name in visibility.VARIABLES if (value := account.value(name)) is not None}
    found = gpus.instinct_gpus(devices, variables, device_files)
    installed_rocm = re.match(r"\d+(\.\d+)+", system.value("rocm_version") or "")
    arguments = system.value("kernel_arguments")
    return Host(
        label=label,
        user=account.value("user") or "",
        home=account.value("home") or "",
        hostname=account.value("hostname") or "",
        gpus=found,
        rocm_version=amd_smi.rocm_version(part("smi_version").text) or (installed_rocm[0] if installed_rocm else None),
        driver=_driver(parts, files, len(in_kfd), devices),
        device_files=device_files,
        device_groups=_device_groups(system, device_files),
        visibility=variables,
        listening_ports=frozenset(int(port, 16) for port in system.values("listening")),
        hub_cache=posixpath.normpath(path) if (path := cache.value("hub_cache")) else "",
        hub_cache_state=cache.value("state") or "stuck",
        hub_cache_chosen=cache_chosen,
        hub_cache_writable=bool(cache.value("writable")),
        hub_cache_disk=cache.disk(),
        state_folder=account.value("state_folder") or "",
        has_token=bool(account.value("token_variable") or account.value("token_file")),
        token_file=account.value("token_file"),
        downloaders=tuple(account.values("downloader")),
        runtimes=tuple(_RUNTIME_OF[name] for name in account.values("program") if name in _RUNTIME_OF),
        has_sudo="sudo" in account.values("program"),
        proxies={row.split()[0]: row.endswith("loopback") for row in account.values("proxy")},
        interfaces=_interfaces(system),
        rdma_devices=tuple(system.values("rdma")),
        numa_balancing=system.value("numa_balancing") not in (None, "0"),
        kernel_arguments=None if arguments is None else tuple(arguments.split()),
        selinux_blocks_devices=system.value("selinux_enforcing") == "1"
        and (system.value("selinux_devices") or "").startswith("0"),
    )


def _driver(parts: Mapping[str, Part], files: kfd.Files, kfd_gpu_nodes: int, devices: Sequence[Device]) -> Driver:
    system, static = parts["system"], parts.get("smi_static")
    said = static.text if static else ""
    if static is None:
        state, detail = "absent", ""
    elif amd_smi.answered(said):
        state, detail = "working", ""
    else:
        last_line = said.strip().rpartition("\n")[2].strip()[:200]
        state, detail = "failed", "it did not answer in time" if static.code is None else last_line or "it said nothing"
    # Without access, amd-smi still lists each GPU, with "N/A" for all that would identify it.
    nameless = any(not (device.device_id or device.gfx or device.name) for device in devices)
    return Driver(
        loaded=bool(system.value("module") or kfd_gpu_nodes),
        version=system.value("module_version")
        or amd_smi.module_version(parts.get("smi_version", Part()).text, static=said),
        kfd_gpu_nodes=kfd_gpu_nodes if system.value("kfd_tree") else None,
        denied=nameless or amd_smi.denied(said) or kfd.kfd_denied(parts["sysfs"].text),
        smi_state=state,
        smi_detail=detail,
        other_gpus=gpus.other_gpus(devices),
        on_pci_bus=tuple(filter(None, map(gpus.product_with_id, kfd.pci_device_ids(files)))),
    )


def _device_files(system: Part) -> tuple[DeviceFile, ...]:
    usable = set(system.values("usable"))
    rows = (row.split(" ", 3) for row in system.values("device"))
    return tuple(
        DeviceFile(path, int(gid), gid if group == "UNKNOWN" else group, path in usable, int(mode, 8) & 6 == 6)
        for path, gid, mode, group in rows
    )


def _device_groups(system: Part, device_files: Sequence[DeviceFile]) -> tuple[int, ...]:
    named = (re.match(r"(?:video|render):[^:]*:(\d+):", row) for row in system.values("group"))
    return tuple(sorted(({file.group_id for file in device_files} | {int(row[1]) for row in named if row}) - {0}))


def _interfaces(system: Part) -> tuple[Interface, ...]:
    rows = (re.fullmatch(r"([^\s@]+)\S* ([\d.]+)(?:/(\d+))?", row) for row in system.values("interface"))
    return tuple(
        Interface(row[1], row[2], int(row[3] or 32)) for row in rows if row and not _NOT_A_NETWORK.match(row[1])
    )
