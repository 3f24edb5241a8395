"""Where a runtime does not work, name the one that the host does have."""

from dataclasses import replace

from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.findings import Finding

_HAS = {"docker": "Docker", "podman": "Podman", "slurm": "Slurm", "process": "vLLM installed"}


def offering_another(finding: Finding, host: Host, tried: str) -> Finding:
    # A host with both Slurm and GPUs hands those out through Slurm.
    if other := next((name for name in _HAS if name in host.runtimes and name != tried), None):
        fix = f"The host has {_HAS[other]}: add --runtime {other}. Otherwise: {finding.fix}"
        return replace(finding, fix=fix, flags=("--runtime", other))
    if host.engine.state == "forbidden" and host.has_sudo and not host.engine.sudo:
        fix = f"If you may run it with sudo, add --sudo. Otherwise: {finding.fix}"
        return replace(finding, fix=fix, flags=("--sudo",))
    return finding
