"""What `apply` says of a stack once it has done what it could."""

from dataclasses import dataclass, field
from typing import Any

from instinct_serve import invocation
from instinct_serve.errors import Refusal
from instinct_serve.formats.status import Status, base_url_of, tunnel_to
from instinct_serve.hosts.target import host_flags
from instinct_serve.planning.plan import LOOPBACK
from instinct_serve.planning.stack.declared import Gateway
from instinct_serve.planning.stack.steps import Step

# `status NAME` has these.
_DETAILS = (
    "metrics",
    "restarts",
    "kv_cache",
    "answer",
    "checks",
    "product",
    "tool_call_parsed",
    "verified_tokens",
    "reused",
)


@dataclass(frozen=True)
class Outcome:
    """Of one step. With no status and no refusal, it was not taken."""

    step: Step = field(repr=False)
    status: Status | None = None
    refusal: Refusal | None = None
    has_begun: bool = False
    old_serves: bool = False  # after a failure beside it
    is_draining: bool = False
    is_stopped: bool = False

    @property
    def error(self) -> Refusal | None:
        status = self.status
        if self.refusal or not status or status.error:
            return self.refusal or (status.error if status else None)
        if status.health in ("hung", "crash_looping", "unreachable"):
            diagnose = invocation.command("diagnose", status.name, *host_flags(status.launch.targets))
            return Refusal("not_ready", f"It is {status.health.replace('_', ' ')}.", fix=f"Run: {diagnose}")
        return None

    @property
    def state(self) -> str:
        if self.error or self.is_stopped:
            return "failed" if self.error else "stopped"
        if self.step.action == "stop":  # not yet
            return "ready" if self.step.current and self.step.current.live else "failed"
        return self.status.state if self.status and not self.is_draining else "starting"

    @property
    def is_well(self) -> bool:
        return self.state == ("stopped" if self.step.action == "stop" else "ready")

    @property
    def rolled_back(self) -> bool:
        """A change has failed, and the server from before it answers."""
        is_untouched = self.old_serves or (self.step.plan is not None and not self.has_begun)
        return bool(self.error) and (is_untouched or bool(self.status and self.status.rolled_back))

    def to_dict(self) -> dict[str, Any]:
        step = self.step
        result: dict[str, Any] = {"service": step.service, "action": step.action}
        if self.status:
            result |= {key: value for key, value in self.status.to_dict().items() if key not in _DETAILS}
        else:
            result |= {"name": step.current.name if step.current else step.plan and step.plan.name}
        if step.action == "keep":
            result.pop("differences", None)
        result["state"] = self.state
        if error := self.error:
            result |= error.to_json() if not (self.status and self.status.error) else {}
            result |= {"rolled_back": self.rolled_back} if step.action == "update" else {}
        elif self.is_draining:
            result |= {"phase": "draining", "progress": "the old server still has requests"}
        elif step.action == "stop" and not self.is_stopped:
            result |= {"phase": "not stopped yet", "progress": "it stays until the others are well"}
        elif self.state == "starting" and not self.status:
            result |= {"phase": "waiting", "progress": "not begun, as it comes after the others"}
        return result


@dataclass(frozen=True)
class GatewayStatus:
    gateway: Gateway
    action: str
    api_key: str | None = field(repr=False)
    models: tuple[str, ...]

    @property
    def base_url(self) -> str:
        return base_url_of(self.gateway.target, self.gateway.expose or LOOPBACK, self.gateway.port)

    def to_dict(self) -> dict[str, Any]:
        gateway = self.gateway
        result = {"action": self.action, "host": gateway.target.host, "port": gateway.port, "base_url": self.base_url}
        tunnel = gateway.target.host and tunnel_to(gateway.target, gateway.expose or LOOPBACK, gateway.port)
        return result | {"api_key": self.api_key, "models": [*self.models]} | ({"tunnel": tunnel} if tunnel else {})


@dataclass(frozen=True)
class StackStatus:
    name: str
    services: tuple[Outcome, ...]
    gateway: GatewayStatus | None = None
    warnings: tuple[str, ...] = ()

    @property
    def state(self) -> str:
        """ready, starting or failed."""
        return "failed" if self.error else "ready" if all(one.is_well for one in self.services) else "starting"

    @property
    def error(self) -> Refusal | None:
        for one in self.services:
            if error := one.error:
                return Refusal(error.code, f"{one.step.service}: {error.message}", error.fix)
        return None

    @property
    def rolled_back(self) -> bool:
        """Something has failed, and all that answered before still does."""
        failed = [one for one in self.services if one.error]
        return bool(failed) and all(one.rolled_back or _took_nothing(one) for one in failed)

    def to_dict(self) -> dict[str, Any]:
        """What `apply` prints, less `next`."""
        services = [one.to_dict() for one in self.services]
        result: dict[str, Any] = {"name": self.name, "state": self.state, "services": services}
        result |= {"gateway": self.gateway and self.gateway.to_dict(), "warnings": [*self.warnings]}
        if error := self.error:
            cause = next((one["cause"] for one in services if "cause" in one), error.code)
            return result | {"cause": cause, "rolled_back": self.rolled_back} | error.to_json()
        return result


def _took_nothing(outcome: Outcome) -> bool:
    plan = outcome.status.launch.plan if outcome.status else outcome.step.plan
    return outcome.step.action == "start" and plan is not None and not plan.placement.replaces
