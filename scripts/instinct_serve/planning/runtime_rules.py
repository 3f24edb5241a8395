"""What a plan's runtime cannot do: refused, or said in a warning."""

from collections.abc import Iterator, Sequence

from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import Host, installed_image
from instinct_serve.hosts.findings import Finding
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import Request
from instinct_serve.planning.reservations import own_reservations
from instinct_serve.versions import format_version, image_version

_STAYS_DOWN = "It restarts after a crash, but not after a reboot: "
_LIFETIME = {
    "": f"{_STAYS_DOWN}the host has no systemd user manager.",
    "systemd": f"{_STAYS_DOWN}your systemd user manager does not linger, and logind may also end it at your last "
    "logout. Run `loginctl enable-linger` there first.",
    "scheduled": "It restarts after a crash, and ends with the scheduler's job in which it is started.",
}


def asked_image(request: Request, facts: Facts) -> str | None:
    """A process has no choice of image. A name that states the installed version takes its place."""
    if request.runtime != "process":
        return request.image
    if not facts.hosts:
        newest = image_version(facts.catalog.docker_image)
        return installed_image(format_version(newest) if newest else "")
    for host in (one.host for one in facts.hosts):
        if not host.vllm:
            raise host.engine.findings[0].refusal()
    return facts.hosts[0].host.images[0]


def for_runtime(plan: Plan, facts: Facts) -> Plan:
    if plan.runtime != "process":
        return plan
    if moved := next((bind for bind in plan.spec.mounts if bind.named and bind.target != bind.source), None):
        message = f"A plain process has no mounts, so it cannot see {moved.source} at {moved.target}."
        raise Refusal("usage", message, fix="Leave out --mount, and give vLLM the host's own path.")
    installed = [one.host.vllm for one in facts.hosts if one.host.vllm]
    if len({(one.path, one.version) for one in installed}) > 1:
        found = "; ".join(f"{o.host.label} has {v.version} at {v.path}" for o in facts.hosts if (v := o.host.vllm))
        raise Refusal("wrong_image", f"A group needs one vLLM at one path: {found}.", "Install the same on each.")
    vllm = installed[0] if installed else None
    changes = tuple(change for change in plan.explanation.changes if change.what != "image")
    restarts = plan.spec.restart != "no" and not plan.is_group
    return (
        plan.with_spec(vllm=vllm.path if vllm else plan.spec.vllm)
        .with_explanation(changes=changes)
        .noting(
            "The recipe pins an image for this model, which may have fixes that the installed vLLM lacks."
            if changes != plan.explanation.changes
            else None,
            _LIFETIME.get(vllm.kept_by) if vllm and restarts else None,
            None if vllm else "No host was read, so the plan is for the newest stable vLLM.",
            "A plain process can read and write all that you can: --mount limits nothing."
            if plan.spec.named_mounts
            else None,
        )
    )


def other_version(plan: Plan, host: Host) -> Iterator[Finding]:
    """A saved plan, or the settings to restart or roll back to, may be older than an upgrade."""
    if plan.runtime == "process" and host.vllm and host.vllm.image != plan.spec.image:
        message = f"The settings are for {plan.spec.image}, and {host.vllm.path} is {host.vllm.version} now."
        yield Finding("vllm", message, "Plan for that version: run `up` again, with --replace.", "wrong_image", True)


def refuse_other_runtime(plan: Plan, hosts: Sequence[Host]) -> None:
    """Only the runtime that holds a launch can put it aside and bring it back, or make its neighbours take turns."""
    for host, node in zip(hosts, plan.nodes, strict=True):
        for held in own_reservations(host):
            if held.live and held.runtime not in ("", node.engine.kind):
                where = f"{held.name} runs with --runtime {held.runtime}"
                if held.name in plan.placement.replaces:
                    message = f"{where}, and a change cannot move it to {node.engine.kind}."
                    raise Refusal("usage", message, fix=f"Run `stop {held.name}`, then `up`.")
                if plan.spec.memory_gb and held.memory_gb and {*held.gpus} & {*node.gpus}:
                    message = f"{where}, and slices of one GPU need one runtime."
                    raise Refusal("gpu_memory_in_use", message, fix="Choose a free GPU with --gpus.")
