"""Run a client in the foreground, as a shell would."""

import contextlib
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

# The terminal sends these to the client too, which may only want to stop an answer.
_THE_CLIENTS_OWN = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP)


def run_child(argv: Sequence[str], env: Mapping[str, str], stdout: IO[Any] | None = None) -> int:
    """Its exit code, or 128 plus the signal that ended it. Raises OSError if it cannot start."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def on_signal(number: int, _: object) -> None:
        if child is None:
            early.append(number)
        elif number in _PASSED_ON:
            child.send_signal(number)

    with _handling(on_signal):
        child = subprocess.Popen(argv, env=env, stdout=stdout)
        for number in early:
            child.send_signal(number)
        code = child.wait()
    return 128 - code if code < 0 else code


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """A child inherits an ignored signal, as under nohup, but not a handler."""
    numbers = (*_THE_CLIENTS_OWN, *_PASSED_ON) if threading.current_thread() is threading.main_thread() else ()
    before = {one: signal.signal(one, handler) for one in numbers if signal.getsignal(one) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
