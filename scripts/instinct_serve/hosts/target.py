"""Which machine to use, and how to reach it."""

import ipaddress
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from instinct_serve.errors import Refusal

BACKENDS = ("openssh", "paramiko")
# ssh puts both names into a ProxyCommand's shell line, so neither may hold what a shell acts on.
_NAME = re.compile(r"\w[\w.+-]{0,252}")
_USER = re.compile(r"\w[\w.+@:\\-]{0,252}")


@dataclass(frozen=True)
class Address:
    """A user or port that was not given stays None, so that ssh_config decides it."""

    name: str
    user: str | None = None
    port: int | None = None

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return (f"{self.user}@" if self.user else "") + name + (f":{self.port}" if self.port else "")


@dataclass(frozen=True)
class Target:
    host: str | None = None  # [user@]host[:port]; None is this machine
    ssh_config: str | None = None  # absolute
    backend: str | None = None

    @property
    def label(self) -> str:
        return self.host or "this machine"

    def flags(self) -> list[str]:
        if self.host is None:
            return []
        config = ["--ssh-config", self.ssh_config] if self.ssh_config else []
        return ["--host", self.host, *config, *(["--ssh-backend", self.backend] if self.backend else [])]

    def ssh_words(self) -> list[str]:
        """What follows `ssh` to reach it. The last word is the destination."""
        if self.host is None:
            return []
        address = parse_address(self.host)
        return [
            *(["-F", self.ssh_config] if self.ssh_config else []),
            *(["-p", str(address.port)] if address.port else []),
            f"{address.user}@{address.name}" if address.user else address.name,
        ]


def targets_of(hosts: Sequence[str], ssh_config: str | None, backend: str | None) -> tuple[Target, ...]:
    """The hosts that are named, else ROCM_SSH_HOST's, in order; this machine if there are none."""
    given = hosts or filter(None, [os.environ.get("ROCM_SSH_HOST", "").strip()])
    names = [normalise_host(text, os.environ) for value in given for text in value.split(",")]
    if backend not in (None, *BACKENDS):
        raise Refusal("usage", f"{backend!r} is not an SSH backend.", fix=f"Use {' or '.join(BACKENDS)}.")
    return tuple(Target(name, ssh_config, backend) for name in names) or (Target(),)


def host_flags(targets: Sequence[Target]) -> list[str]:
    """The flags that name these hosts on our own command line."""
    return [word for target in targets[:-1] for word in target.flags()[:2]] + targets[-1].flags()


def normalise_host(text: str, environment: Mapping[str, str]) -> str:
    """`text` as Target.host wants it. ROCM_SSH_USER and ROCM_SSH_PORT fill in what it leaves out."""
    address = parse_address(text)
    user, port = (environment.get(name, "").strip() for name in ("ROCM_SSH_USER", "ROCM_SSH_PORT"))
    return str(
        Address(
            address.name,
            address.user or (_user(user, "ROCM_SSH_USER") if user else None),
            address.port or (_port(port, "ROCM_SSH_PORT") if port else None),
        )
    )


def parse_address(text: str) -> Address:
    """Read [user@]host[:port], also as an ssh:// URL. Raises the Refusal `usage`."""
    source = f"the host {text[:80]!r}"
    user, at, rest = re.sub(r"(?i)^ssh://(.*?)/?$", r"\1", text.strip()).rpartition("@")
    port: str | None
    if bracketed := re.fullmatch(r"\[(.+)\](?::(.*))?", rest):
        name, port = bracketed[1], bracketed[2]
    elif rest.count(":") == 1:
        name, port = rest.split(":")
    else:
        name, port = rest, None
    if not (_NAME.fullmatch(name) or _is_ipv6(name)):
        raise _refusal(f"{text[:80]!r} is not a host name, an address or an ssh_config alias.")
    return Address(name, _user(user, source) if at else None, None if port is None else _port(port, source))


def _is_ipv6(name: str) -> bool:
    try:
        ipaddress.IPv6Address(name)
    except ValueError:
        return False
    return re.fullmatch(r"[\w:.%-]+", name) is not None


def _user(text: str, source: str) -> str:
    if not _USER.fullmatch(text):
        raise _refusal(f"{text[:80]!r} in {source} is not a user name.")
    return text


def _port(text: str, source: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise _refusal(f"{text[:80]!r} in {source} is not a port from 1 to 65535.")
    return int(text)


def _refusal(message: str) -> Refusal:
    return Refusal("usage", message, fix="Write it as [user@]host[:port], such as me@gpu-box or me@[fd00::7]:2222.")
