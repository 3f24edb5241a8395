"""One long-lived `sh` on the host. Requests and replies are framed by a random marker, whatever carries them."""

import contextlib
import os
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from instinct_serve.errors import Refusal
from instinct_serve.shell import TIMED_OUT, Result

MAX_OUTPUT_BYTES = 16 * 2**20
_LOGIN_SECONDS = 60
# How long after a command's timeout its reply may still come.
_GRACE_SECONDS = 5
# What `timeout` exits with: coreutils' own code, or the signal that it sent.
_ENDED_BY_TIMEOUT = (TIMED_OUT, 128 + 9, 128 + 15)
_MARKER_ROOM = 256
_PREAMBLE = """
set +euvx
export INSTINCT_SESSION=$$
if timeout -k 1 9 true </dev/null >/dev/null 2>&1
then limited() { timeout -k 2 "$@"; }
else limited() { shift; (exec "$@"); }
fi
"""


class Transport(Protocol):
    """The three streams of a `sh`. A read blocks, and gives b"" at the end."""

    def write(self, data: bytes) -> None: ...

    def read_stdout(self) -> bytes: ...

    def read_stderr(self) -> bytes: ...

    def close(self) -> None: ...


Dial = Callable[[], Transport]
# Turns what the transport said before the shell first answered into the reason why there is no shell.
Explain = Callable[[str], Refusal]


class Session:
    """A Shell. It starts to connect at once, in the background."""

    def __init__(self, label: str, dial: Dial, explain: Explain, alarms: Sequence[str] = ()) -> None:
        """A login whose messages hold one of `alarms` is given up even though it succeeded."""
        self._label, self._dial, self._explain, self._alarms = label, dial, explain, alarms
        self._turn = threading.Lock()
        self._link: _Link | None = _Link(dial)

    def run(self, argv: Sequence[str], *, stdin: str = "", timeout: float = 60) -> Result:
        command = _command(argv, stdin, timeout)
        with self._turn:
            try:
                return self._exchange(command, timeout)
            except BaseException:
                # Also for Ctrl-C: the reply that is on its way must not answer the next request.
                self.close()
                raise

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def _exchange(self, command: bytes, timeout: float) -> Result:
        link = self._connected()
        started = time.monotonic()
        reply = link.receive(link.send(command), timeout + _GRACE_SECONDS)
        if reply is None and link.ended:
            said = link.last_words().strip().rpartition("\n")[2][-200:]
            raise Refusal(
                "host_unreachable",
                f"The connection to {self._label} was lost" + (f" ({said})." if said else "."),
                fix="Check the network and run the command again. Whatever had started on the host goes on.",
            )
        if reply is None:
            # Either the command or the line hangs. Only a host that can still be reached is blamed.
            self.close()
            self._connected()
            return Result(TIMED_OUT, "", "")
        if reply.code in _ENDED_BY_TIMEOUT and time.monotonic() - started >= timeout:
            return Result(TIMED_OUT, reply.stdout, reply.stderr)
        return reply

    def _connected(self) -> "_Link":
        link = self._link = self._link or _Link(self._dial)
        if not link.logged_in:
            greeting = link.receive(link.greeting, _LOGIN_SECONDS)
            if link.failure:
                raise link.failure
            if greeting is None:
                raise self._explain(link.last_words() + ("" if link.ended else "\nThe login timed out"))
            if any(alarm in greeting.stderr for alarm in self._alarms):
                raise self._explain(greeting.stderr)
            link.logged_in = True
        return link


def _command(argv: Sequence[str], stdin: str, timeout: float) -> bytes:
    """printf is built into the shell, so `stdin` shows in no process list. The pipe also shields our own stream."""
    line = f"printf %s {shlex.quote(stdin)} | limited {max(timeout, 0.01):.2f} {shlex.join(argv)}"
    if "\0" not in line:
        with contextlib.suppress(UnicodeEncodeError):
            return line.encode("utf-8", "surrogateescape")
    raise Refusal(
        "usage",
        "A value holds a NUL or a broken Unicode character, which no command can be given.",
        fix="Remove that character.",
    )


class _Stream:
    """What has arrived on one stream. Beyond the cap only the end is kept, to find the marker in."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.ended = False
        self._searched = 0

    def add(self, chunk: bytes) -> None:
        if len(self.data) > MAX_OUTPUT_BYTES + 2**20:
            del self.data[MAX_OUTPUT_BYTES + 1 : -(2**19)]
            self._searched = min(self._searched, MAX_OUTPUT_BYTES)
        self.data += chunk

    def has(self, marker: bytes) -> bool:
        """Whether the marker's whole line has arrived."""
        at = self.data.find(marker, self._searched)
        if at < 0:
            self._searched = max(0, len(self.data) - _MARKER_ROOM)
        return at >= 0 and self.data.find(b"\n", at) >= 0

    def take(self, marker: bytes) -> tuple[bytes, bytes]:
        """What came before the marker, and the rest of its line."""
        before, _, after = bytes(self.data).partition(marker)
        self.data.clear()
        self._searched = 0
        return before, after.partition(b"\n")[0]


class _Link:
    """One connection."""

    def __init__(self, dial: Dial) -> None:
        self.logged_in = False
        self.greeting = _new_marker()
        self._transport: Transport | None = None
        self.failure: Exception | None = None
        self._closed = False
        self._stdout, self._stderr = _Stream(), _Stream()
        self._arrival = threading.Condition()
        _in_background(self._open, dial)

    @property
    def ended(self) -> bool:
        return self._stdout.ended or self._closed

    def send(self, command: bytes) -> bytes:
        """Returns the marker that will end the reply. A write can block, so the caller does not wait for it."""
        marker = _new_marker()
        _in_background(self._write, _framed(command, marker))
        return marker

    def receive(self, marker: bytes, seconds: float) -> Result | None:
        def whole() -> bool:
            return all([self._stdout.has(marker), self._stderr.has(marker)])

        with self._arrival:
            self._arrival.wait_for(lambda: whole() or self.ended, seconds)
            if self._stdout.ended:
                # The end of stderr, which says why, may be a moment behind.
                self._arrival.wait_for(lambda: self._stderr.ended, 0.5)
            if not whole():
                return None
            (stdout, code), (stderr, _) = self._stdout.take(marker), self._stderr.take(marker)
        cut = max(len(stdout), len(stderr)) > MAX_OUTPUT_BYTES
        notice = f"\n[output cut at {MAX_OUTPUT_BYTES // 2**20} MiB]\n" if cut else ""
        return Result(int(code), _text(stdout), _text(stderr) + notice)

    def last_words(self) -> str:
        with self._arrival:
            return _text(bytes(self._stderr.data[-8192:]))

    def close(self) -> None:
        with self._arrival:
            transport, self._transport, self._closed = self._transport, None, True
            self._arrival.notify_all()
        if transport:
            transport.close()

    def _open(self, dial: Dial) -> None:
        try:
            transport = dial()
        except Exception as error:
            self.failure = error
            self.close()
            return
        with self._arrival:
            self._transport = transport
        if self._closed:
            self.close()
            return
        _in_background(self._pump, transport.read_stdout, self._stdout)
        _in_background(self._pump, transport.read_stderr, self._stderr)
        # Whatever the login prints comes before this marker, and is dropped with it.
        self._write(_framed(_PREAMBLE.strip().encode(), self.greeting))

    def _write(self, data: bytes) -> None:
        # The readers notice a broken connection, and hear why.
        with contextlib.suppress(OSError, EOFError, ValueError):
            if transport := self._transport:
                transport.write(data)

    def _pump(self, read: Callable[[], bytes], stream: _Stream) -> None:
        while not stream.ended:
            try:
                chunk = read()
            except (OSError, EOFError):
                chunk = b""
            with self._arrival:
                stream.add(chunk)
                stream.ended = not chunk
                self._arrival.notify_all()


def _framed(command: bytes, marker: bytes) -> bytes:
    """The braces make the shell read it all before it runs any, so half a request does nothing."""
    return b'{ %s\necho "%s$?"; echo %s >&2; }\n' % (command, marker, marker)


def _new_marker() -> bytes:
    return os.urandom(16).hex().encode()


def _text(data: bytes) -> str:
    return data[:MAX_OUTPUT_BYTES].decode("utf-8", "replace")


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
