"""A free loopback port here that leads to a port on the far side of an SSH login.

`ssh -L` would not do: it needs a port chosen ahead, brings up the alias's own forwardings too, and through a master
connection outlives its command. So we listen, and carry each connection on a channel of one login.
"""

import contextlib
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass

from instinct_serve.errors import Refusal
from instinct_serve.hosts.connect import dial, remote_shell, ssh_command
from instinct_serve.hosts.process import ProcessTransport
from instinct_serve.hosts.session import Transport
from instinct_serve.hosts.target import Address, Target

_CHUNK_BYTES = 2**16
_ANSWER_SECONDS = 30
# A pipe that has been closed raises ValueError.
_BROKEN = (OSError, EOFError, ValueError)


@dataclass(frozen=True)
class Route:
    """A port as `target` reaches it."""

    target: Target
    host: str
    port: int

    @property
    def address(self) -> str:
        return str(Address(self.host, port=self.port))


class Tunnel:
    """Leads `port` to an HTTP server. A login that is lost is made again for the next connection."""

    def __init__(self, route: Route) -> None:
        """Raises the Refusal `host_unreachable`, or `tunnel_failed` if the login works and the route does not."""
        self._route = route
        self._streams: set[Transport] = set()
        self._closed = threading.Event()
        self._lock = threading.Lock()
        with contextlib.ExitStack() as self._resources:
            # A socket's path holds about 100 bytes, which TMPDIR may use up.
            self._folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="instinct-", dir="/tmp"))
            self._shell = remote_shell(route.target, self._log_in)
            self._resources.callback(self._shell.close)
            self._prove()
            self._listener = self._resources.enter_context(socket.create_server(("127.0.0.1", 0)))
            self._resources = self._resources.pop_all()
        self.port: int = self._listener.getsockname()[1]
        _in_background(self._accept)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for stream in list(self._streams):
            stream.close()
        self._resources.close()

    def _log_in(self) -> Transport:
        # The user's own master connection may be the only way in, as where a login needs a second factor.
        self._sharing = [] if _has_master(self._route.target) else ["-S", f"{self._folder}/ssh"]
        master = ["-o", "ControlMaster=auto", "-o", "ControlPersist=no"] if self._sharing else []
        self._login = dial(self._route.target, [*self._sharing, *master])
        return self._login

    def _open(self) -> Transport:
        try:
            self._shell.run(["true"], timeout=5)
        except Refusal:
            if self._closed.is_set():
                raise
            self._shell.run(["true"], timeout=5)
        forward: Callable[[str, int], Transport] | None = getattr(self._login, "forward", None)
        if forward:
            return forward(self._route.host, self._route.port)
        return ProcessTransport(ssh_command(self._route.target, [*self._sharing, "-W", self._route.address]))

    def _prove(self) -> None:
        """Any answer will do. Without this, a client would retry for minutes and never say why."""
        self._shell.run(["true"])
        try:
            with contextlib.closing(self._open()) as stream:
                patience = threading.Timer(_ANSWER_SECONDS, stream.close)
                patience.daemon = True
                patience.start()
                with contextlib.suppress(*_BROKEN):
                    stream.write(b"GET /health HTTP/1.0\r\n\r\n")
                answer = stream.read_stdout()
                patience.cancel()
                if answer:
                    return
                said = stream.read_stderr().decode(errors="replace")
        except _BROKEN as error:
            said = str(error)
        why = said.strip().rpartition("\n")[2][-200:] or "no answer"
        raise Refusal(
            "tunnel_failed",
            f"{self._route.target.label} does not forward connections to {self._route.address} ({why}).",
            "Its sshd needs AllowTcpForwarding. Otherwise run this command on that host, or serve with --expose.",
        )

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                _in_background(self._carry, self._listener.accept()[0])
            except OSError:
                self._closed.wait(0.1)

    def _carry(self, client: socket.socket) -> None:
        """When either side ends, so does the other: that is how vLLM learns to drop a request."""
        with client, contextlib.suppress(Refusal, *_BROKEN), contextlib.closing(self._open()) as stream:
            with self._lock:
                if self._closed.is_set():
                    return
                self._streams.add(stream)
            try:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _in_background(_reply, stream, client)
                while chunk := client.recv(_CHUNK_BYTES):
                    stream.write(chunk)
            finally:
                self._streams.discard(stream)


def _reply(stream: Transport, client: socket.socket) -> None:
    with contextlib.suppress(*_BROKEN):
        while chunk := stream.read_stdout():
            client.sendall(chunk)
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)


def _has_master(target: Target) -> bool:
    if target.backend == "paramiko":
        return False
    try:
        check = ssh_command(target, ["-O", "check"])
        return subprocess.run(check, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
