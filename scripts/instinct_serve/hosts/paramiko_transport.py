"""The SSH transport for machines without an `ssh` command."""

import contextlib
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import paramiko

from instinct_serve.errors import Refusal
from instinct_serve.hosts import process, unreachable
from instinct_serve.hosts.known_hosts import KnownKey, known_keys
from instinct_serve.hosts.ssh_config import ConfigError, Hop, resolve
from instinct_serve.hosts.target import Address, Target, parse_address

_CHUNK_BYTES = 2**16
_MAX_JUMPS = 8

# Otherwise paramiko's thread prints a traceback for each connection that fails.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class ParamikoTransport:
    def __init__(self, target: Target, command: str, connect_seconds: float, keep_alive_seconds: int) -> None:
        """Connect and start `command`. Raises the Refusal `host_unreachable`."""
        self._target, self._seconds, self._keep_alive_seconds = target, connect_seconds, keep_alive_seconds
        self._proxy_errors: IO[bytes] | None = None
        self._step = "ssh_config"
        with contextlib.ExitStack() as self._resources:
            try:
                self._transport = self._reach(parse_address(target.host or ""))
                self._channel = self._transport.open_session(timeout=connect_seconds)
                self._channel.exec_command(command)
            except ConfigError as error:
                raise unreachable.bad_config(target, str(error)) from error
            except (OSError, EOFError, UnicodeError, paramiko.SSHException) as error:
                raise self._failure(error) from error
            self._resources = self._resources.pop_all()

    def write(self, data: bytes) -> None:
        self._channel.sendall(data)

    def read_stdout(self) -> bytes:
        return self._channel.recv(_CHUNK_BYTES)

    def read_stderr(self) -> bytes:
        return self._channel.recv_stderr(_CHUNK_BYTES)

    def close(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            self._resources.close()

    def forward(self, host: str, port: int) -> "_Forward":
        """A connection to `host` that the SSH server makes. Raises OSError."""
        try:
            return _Forward(self._transport.open_channel("direct-tcpip", (host, port), ("", 0), timeout=self._seconds))
        except (EOFError, paramiko.SSHException) as error:
            raise OSError(getattr(error, "text", None) or str(error)) from error

    def _reach(self, address: Address, through: paramiko.Transport | None = None, depth: int = 0) -> paramiko.Transport:
        if depth > _MAX_JUMPS:
            raise ConfigError(f"ProxyJump leads in a circle, or through more than {_MAX_JUMPS} hosts")
        hop = resolve(address, self._target.ssh_config)
        for jump in () if through else hop.jumps:
            through = self._reach(_jump_address(jump), through, depth + 1)
        self._step = f"{hop.hostname} port {hop.port}"
        transport = paramiko.Transport(self._line_to(hop, through))
        self._resources.callback(transport.close)
        transport.banner_timeout = transport.handshake_timeout = self._seconds + 1
        transport.auth_timeout = self._seconds
        known = known_keys(hop.known_as, hop.known_hosts)
        _prefer_known_kinds(transport, known)
        transport.start_client(timeout=self._seconds)
        if transport.is_active() and not transport.initial_kex_done:
            raise TimeoutError("timed out")
        self._check_host_key(hop, transport.get_remote_server_key(), known)
        self._log_in(hop, transport)
        transport.set_keepalive(self._keep_alive_seconds)
        return transport

    def _line_to(self, hop: Hop, through: paramiko.Transport | None) -> socket.socket | paramiko.Channel:
        if through:
            return through.open_channel("direct-tcpip", (hop.hostname, hop.port), ("", 0), timeout=self._seconds)
        if hop.proxy_command:
            ours, theirs = socket.socketpair()
            self._proxy_errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with theirs:
                argv = ["/bin/sh", "-c", f"exec {hop.proxy_command}"]
                proxy = process.spawn(argv, stdin=theirs, stdout=theirs, stderr=self._proxy_errors)
            self._resources.callback(process.end, proxy)
            return self._resources.enter_context(ours)
        line = self._resources.enter_context(socket.create_connection((hop.hostname, hop.port), self._seconds))
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # paramiko's keep-alives ask for no answer, so the kernel has to notice that they go unacknowledged.
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 3000 * self._keep_alive_seconds)
        return line

    def _check_host_key(self, hop: Hop, offered: paramiko.PKey, known: list[KnownKey]) -> None:
        markers = {entry.marker for entry in known if entry.key == offered.get_base64()}
        if "@revoked" in markers:
            raise unreachable.revoked_host_key(self._target)
        if "" in markers:
            return
        if other := next((entry for entry in known if not entry.marker), None):
            raise unreachable.changed_host_key(self._target, hop.known_as, other.file)
        if any(entry.marker == "@cert-authority" for entry in known):
            why = f"only a certificate authority vouches for {hop.known_as}, and paramiko cannot check certificates"
            raise unreachable.unreachable(self._target, why, "Use --ssh-backend openssh.")
        if not hop.accept_new_key:
            raise unreachable.unknown_host_key(self._target, f" ({hop.known_as} offers {offered.fingerprint})")
        for file in hop.known_hosts[:1]:
            with contextlib.suppress(OSError):
                _append_line(Path(file), f"{hop.known_as} {offered.get_name()} {offered.get_base64()}")

    def _log_in(self, hop: Hop, transport: paramiko.Transport) -> None:
        for key in _keys(hop, self._agent_keys() if hop.use_agent else ()):
            with contextlib.suppress(paramiko.SSHException):
                transport.auth_publickey(hop.user, key)
            if transport.is_authenticated() or not transport.is_active():
                break
        if transport.is_active() and not transport.is_authenticated():
            # Some servers, such as Tailscale's, know the caller without a key.
            with contextlib.suppress(paramiko.SSHException):
                transport.auth_none(hop.user)
        if not transport.is_authenticated():
            missing = next((file for file in hop.key_files if not os.path.exists(file)), None)
            raise unreachable.no_accepted_key(self._target, f"{hop.user}@{hop.hostname}", missing)

    def _agent_keys(self) -> tuple[paramiko.PKey, ...]:
        try:
            return self._resources.enter_context(contextlib.closing(paramiko.Agent())).get_keys()
        except paramiko.SSHException:
            return ()

    def _failure(self, error: Exception) -> Refusal:
        said = f"{self._step}: {getattr(error, 'strerror', None) or str(error) or 'the connection closed'}"
        if self._proxy_errors:
            self._proxy_errors.seek(0)
            said = self._proxy_errors.read(8192).decode(errors="replace") + f"\n{said}"
        # A ProxyCommand is often ssh itself.
        return unreachable.explain_openssh(self._target, said)


class _Forward:
    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel

    def write(self, data: bytes) -> None:
        self._channel.sendall(data)

    def read_stdout(self) -> bytes:
        return self._channel.recv(_CHUNK_BYTES)

    def read_stderr(self) -> bytes:
        return b""

    def close(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            self._channel.close()


def _jump_address(text: str) -> Address:
    try:
        return parse_address(text)
    except Refusal as refusal:
        raise ConfigError(f"ProxyJump: {refusal.message}") from refusal


def _prefer_known_kinds(transport: paramiko.Transport, known: list[KnownKey]) -> None:
    """A host has keys of several kinds. Asking for one that is not on file would look like a change."""
    kinds = {entry.kind for entry in known if not entry.marker}
    if "ssh-rsa" in kinds:
        kinds |= {"rsa-sha2-512", "rsa-sha2-256"}
    options = transport.get_security_options()
    options.key_types = sorted(options.key_types, key=lambda kind: kind not in kinds)


def _append_line(file: Path, line: str) -> None:
    file.parent.mkdir(mode=0o700, exist_ok=True)
    unfinished = file.is_file() and file.read_bytes()[-1:] not in (b"", b"\n")
    with file.open("a", encoding="utf-8") as opened:
        opened.write("\n" * unfinished + line + "\n")


def _keys(hop: Hop, in_agent: tuple[paramiko.PKey, ...]) -> Iterator[paramiko.PKey]:
    """Named files come first: a server allows only a few tries."""
    yield from _readable_keys(hop.key_files)
    if hop.identities_only:
        named = "".join(_public_half(file) for file in hop.key_files + hop.default_key_files)
        in_agent = tuple(key for key in in_agent if key.get_base64() in named)
    yield from in_agent
    yield from _readable_keys(hop.default_key_files)


def _readable_keys(files: tuple[str, ...]) -> Iterator[paramiko.PKey]:
    for file in files:
        try:
            key = paramiko.PKey.from_path(file)
        except (OSError, ValueError, TypeError, paramiko.SSHException, paramiko.pkey.UnknownKeyType):
            # Missing, behind a passphrase, or on a hardware token: the agent may still have it.
            continue
        yield key


def _public_half(file: str) -> str:
    try:
        return Path(file.removesuffix(".pub") + ".pub").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
