"""All that a client must know of an endpoint, or of a gateway before several."""

import ipaddress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from instinct_serve import invocation
from instinct_serve.arguments import is_on
from instinct_serve.errors import Refusal
from instinct_serve.hosts.target import host_flags
from instinct_serve.hosts.tunnel import Route
from instinct_serve.planning.container import host_origin
from instinct_serve.versions import Version, image_version

if TYPE_CHECKING:
    from instinct_serve.formats.status import Status

_MOST_OUTPUT_TOKENS = 32_000


@dataclass(frozen=True)
class Access:
    name: str
    base_url: str  # ends in /v1; behind a tunnel, as it would be with the same port number here
    model: str
    api_key: str | None = field(default=None, repr=False)
    context: int | None = None
    tools_enabled: bool = True
    tools_parsed: bool | None = None  # in a test call; None if that is not known
    route: Route | None = None  # None on this machine
    exposed: bool = False  # base_url works without the route
    task: str = "chat"  # or embed, rerank, and completion for a model with no chat template
    vllm_version: Version | None = None

    @property
    def origin(self) -> str:
        return self.base_url.removesuffix("/v1")

    @property
    def key(self) -> str:
        """Clients will not start without one, or go looking for the user's own."""
        return self.api_key or "unused"

    @property
    def output_tokens(self) -> int:
        """vLLM refuses a request whose answer could outgrow the context, and agents ask for 32,000 tokens."""
        return min(self.context // 4, _MOST_OUTPUT_TOKENS) if self.context else _MOST_OUTPUT_TOKENS


def access_of(status: "Status") -> Access:
    """Raises the Refusal `not_ready`."""
    launch, plan = status.launch, status.launch.plan
    if status.state != "ready" or status.health not in (None, "ok"):
        verb = "wait" if status.state == "starting" else "diagnose"
        how = f"health of {status.name} is {status.health}"
        how = how if status.state == "ready" else f"state of {status.name} is {status.state}"
        then = invocation.command(verb, status.name, *host_flags(launch.targets))
        raise Refusal("not_ready", f"The {how}.", "A client needs an endpoint that answers.", next=then)
    head, far = launch.targets[0], urlsplit(host_origin(plan))
    task, base_url = plan.spec.task, status.base_url
    # A host whose ssh is a forwarded port of this machine has no address that a client could use.
    is_behind_ssh = plan.nodes[0].batch or urlsplit(base_url).hostname in ("127.0.0.1", "::1", "localhost")
    return Access(
        name=status.name,
        base_url=base_url,
        model=status.served_model_name,
        api_key=status.api_key,
        context=launch.checks.get("max_model_len") or plan.explanation.max_model_len,
        tools_enabled=is_on(plan.spec.arguments, "--enable-auto-tool-choice"),
        tools_parsed=launch.checks.get("tool_call_parsed"),
        route=Route(head, far.hostname or "", plan.placement.port) if head.host else None,
        exposed=not (ipaddress.ip_address(plan.spec.address).is_loopback or (head.host and is_behind_ssh)),
        task="completion" if task == "chat" and not launch.checks.get("chat", True) else task,
        vllm_version=image_version(plan.spec.image),
    )
