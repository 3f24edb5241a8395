"""Where a runtime does not work, name the one that the host does have."""

from dataclasses import replace

from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.findings import Finding

_HAS = {"docker": "Docker", "podman": "Podman", "process": "vLLM installed", "slurm": "Slurm"}


def offering_another(finding: Finding, host: Host, tried: str) -> Finding:
    offers: dict[tuple[str, ...], str] = {}
    for name, what in _HAS.items():
        if name in host.runtimes and name != tried:
            offers["--runtime", name] = f"The host has {what}: add --runtime {name}."
    if host.engine.state == "forbidden" and host.has_sudo and not host.engine.sudo:
        offers["--sudo",] = f"If you may run {tried} with sudo, add --sudo."
    if not offers:
        return finding
    return replace(finding, fix=" ".join([*offers.values(), "Otherwise:", finding.fix]), flags=next(iter(offers)))
