"""A stack as its file declares it."""

import hashlib
import json
from dataclasses import dataclass, field

from instinct_serve.hosts.facts import Access
from instinct_serve.hosts.target import Target
from instinct_serve.planning.request import Request

GATEWAY = "gateway"
SPARE = ".next"  # ends the name of a changed service while it is proved beside the old one
# These say how to run the command, and nothing about the server. Request.digest covers the others in one spelling.
_NOT_OF_THE_SERVER = ("offline", "force", "replace", "sudo")
_IN_THE_REQUESTS_DIGEST = ("model", "env", "vllm_args", "max_model_len", "lora", "mount", "enable", "disable")


@dataclass(frozen=True)
class Service:
    name: str
    request: Request  # with the container's name
    targets: tuple[Target, ...]

    @property
    def container(self) -> str:
        return self.request.name or self.name

    @property
    def digest(self) -> str:
        """Equal for entries that ask for the same, however they are written."""
        request, usual = self.request, Request()
        names = sorted(set(Request.__dataclass_fields__) - {*_NOT_OF_THE_SERVER, *_IN_THE_REQUESTS_DIGEST})
        given = {name: value for name in names if (value := getattr(request, name)) and value != getattr(usual, name)}
        return _digest([request.digest, len(self.targets), given])


@dataclass(frozen=True)
class Gateway:
    target: Target
    image: str
    port: int = 8080
    expose: str | None = None
    origins: tuple[str, ...] = ()  # of web pages that may call it
    access: Access = field(default_factory=Access)  # to its engine


@dataclass(frozen=True)
class Stack:
    name: str
    services: tuple[Service, ...]
    gateway: Gateway | None = None
    other_targets: tuple[Target, ...] = ()  # named at the top of the file, so its services are looked for there too

    @property
    def targets(self) -> tuple[Target, ...]:
        own = [target for service in self.services for target in service.targets]
        return tuple(dict.fromkeys([*own, *([self.gateway.target] if self.gateway else []), *self.other_targets]))

    @property
    def gateway_name(self) -> str:
        return f"{self.name}-{GATEWAY}"

    def access_to(self, target: Target) -> Access:
        """The runtime by which to look at a host. The look shows the launches of the others too."""
        if self.gateway and self.gateway.target == target:
            return self.gateway.access
        return next((one for one in self.services if target in one.targets), self.services[0]).request.access

    def label(self, service: str) -> str:
        return f"{self.name}/{service}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
