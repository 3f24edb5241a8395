"""Open a shell on a target."""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import partial

from instinct_serve import packages
from instinct_serve.errors import Refusal
from instinct_serve.hosts import unreachable
from instinct_serve.hosts.facts import Access
from instinct_serve.hosts.process import ProcessTransport
from instinct_serve.hosts.session import Dial, Session, Transport
from instinct_serve.hosts.target import Target
from instinct_serve.shell import Shell

# Every login shell understands this, csh and fish too. All else is said to the `sh` that it starts.
_START_SHELL = "exec sh"
_CONNECT_SECONDS = 15
_KEEP_ALIVE_SECONDS = 10
_LEAST_SECONDS = 10
_OPENSSH_OPTIONS = (
    "BatchMode=yes",
    f"ConnectTimeout={_CONNECT_SECONDS}",
    f"ServerAliveInterval={_KEEP_ALIVE_SECONDS}",
    "ServerAliveCountMax=3",
    # The level at which ssh names a missing key file, and says nothing once it is connected.
    "LogLevel=INFO",
    # Use a master connection that the user has open, but never become one: it would end with us.
    "ControlMaster=no",
    # An alias may be set up for interactive work.
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "PermitLocalCommand=no",
    "ForwardAgent=no",
    "ForwardX11=no",
)


def open_shell(target: Target) -> Shell:
    """Returns at once. A connection that fails raises `host_unreachable` from the first run()."""
    if target.host is None:
        return Session(target.label, partial(ProcessTransport, ["/bin/sh"]), _no_local_shell)
    return remote_shell(target, partial(dial, target))


def remote_shell(target: Target, dialing: Dial) -> Shell:
    # With `StrictHostKeyChecking no`, ssh only warns of a changed key.
    return Session(target.label, dialing, partial(unreachable.explain_openssh, target), [unreachable.CHANGED_KEY])


def dial(target: Target, ssh_flags: Sequence[str] = ()) -> Transport:
    """Log in with the target's backend, and start `sh`."""
    config = target.ssh_config
    if config and (os.path.isdir(config) or not os.access(config, os.R_OK)):
        why = f"the ssh_config file {config} " + ("cannot be read" if os.path.exists(config) else "does not exist")
        raise unreachable.unreachable(target, why, "Correct the path given to --ssh-config.")
    ssh = shutil.which("ssh")
    if target.backend == "paramiko" or not (ssh or target.backend):
        packages.require("paramiko")
        from instinct_serve.hosts.paramiko_transport import ParamikoTransport

        return ParamikoTransport(target, _START_SHELL, _CONNECT_SECONDS, _KEEP_ALIVE_SECONDS)
    if not ssh:
        fix = "Install the OpenSSH client, or use --ssh-backend paramiko."
        raise unreachable.unreachable(target, "there is no ssh command on this machine", fix)
    return ProcessTransport([*ssh_command(target, ssh_flags), _START_SHELL])


def ssh_command(target: Target, ssh_flags: Sequence[str] = ()) -> list[str]:
    """Up to the destination. ssh keeps an option's first value, so `ssh_flags` win."""
    *flags, destination = target.ssh_words()
    options = [word for option in _OPENSSH_OPTIONS for word in ("-o", option)]
    return ["ssh", "-T", *ssh_flags, *options, *flags, "--", destination]


def _no_local_shell(said: str) -> Refusal:
    return Refusal("host_unreachable", f"/bin/sh did not answer: {said.strip()[-200:]}", "Check that /bin/sh runs.")


class Connections:
    """One shell for each host, opened at its first use."""

    def __init__(self, access: Access | None = None) -> None:
        self.access = access or Access()  # for whatever names no runtime of its own
        self._shells: dict[Target, Shell] = {}
        self.deadline = math.inf  # of the command that uses them
        self._opened_at = time.monotonic()

    def to(self, target: Target | None) -> Shell:
        target = target or Target()
        if target not in self._shells:
            self._shells[target] = open_shell(target)
        return self._shells[target]

    @contextlib.contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """Bound the waits for a container engine. Even the shortest timeout leaves time to begin and to look once."""
        self.deadline = deadline if deadline > self._opened_at + _LEAST_SECONDS else time.monotonic() + _LEAST_SECONDS
        try:
            yield
        finally:
            self.deadline = math.inf

    def close(self) -> None:
        for shell in self._shells.values():
            shell.close()
