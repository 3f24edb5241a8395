"""What the checks take and give."""

from dataclasses import dataclass
from typing import Any

from instinct_serve.errors import Refusal


@dataclass(frozen=True)
class Finding:
    check: str
    message: str
    fix: str
    code: str  # the cause, as `diagnose` would name it
    blocks: bool = False  # certain to stop a launch
    flags: tuple[str, ...] = ()  # with these, the same command may work

    def refusal(self, **known: Any) -> Refusal:
        known |= {"add_flags": list(self.flags)} if self.flags else {}
        return Refusal(self.code, self.message, self.fix, **known)

    def to_json(self) -> dict[str, str]:
        return {"check": self.check, "message": self.message, "fix": self.fix}


@dataclass(frozen=True)
class Needs:
    """What a launch will ask of the host. Without an image, no particular launch is meant."""

    image: str | None = None
    download_gb: float = 0
    has_token: bool = False  # on the machine that runs this tool


@dataclass(frozen=True)
class Report:
    errors: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()

    @property
    def ready(self) -> bool:
        return not self.errors
