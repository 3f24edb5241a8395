"""Ties the ranks of a group to one verdict on a change: `python3 link.py HOST PORT TOKEN WORKERS`.

The first rank listens for its WORKERS; a worker gives 0. Each prints `linked` once all are there. SIGUSR1 to the first
rank ends all with code 0, and the loss of any ends the rest with code 1.
"""

import contextlib
import select
import signal
import socket
import sys
import time
from typing import NoReturn

_MEETING_SECONDS = 120


def lead(address: "tuple[str, int]", token: bytes, count: int) -> NoReturn:
    workers: list[socket.socket] = []
    with socket.create_server(address) as listener:
        while len(workers) < count:
            worker = listener.accept()[0]
            worker.settimeout(5)
            with contextlib.suppress(OSError):
                workers += [worker] * (worker.recv(len(token), socket.MSG_WAITALL) == token)

    def accept(*_: object) -> NoReturn:
        for worker in workers:
            worker.sendall(b"A")
        sys.exit(0)

    signal.signal(signal.SIGUSR1, accept)
    for worker in workers:
        worker.sendall(b"L")
    await_word(workers)
    sys.exit(1)


def follow(address: "tuple[str, int]", token: bytes) -> NoReturn:
    while True:
        with contextlib.suppress(OSError):
            head = socket.create_connection(address)
            break
        time.sleep(0.2)
    head.sendall(token)
    if head.recv(1) != b"L":
        sys.exit(1)
    await_word([head])
    sys.exit(head.recv(1) != b"A")


def await_word(peers: "list[socket.socket]") -> None:
    signal.alarm(0)
    for peer in peers:
        # A host that loses its power closes nothing.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    print("linked", flush=True)
    select.select(peers, [], [])


if __name__ == "__main__":
    host, port, word, expected = sys.argv[1:]
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("Not every rank came."))
    signal.alarm(_MEETING_SECONDS)
    if int(expected):
        lead((host, int(port)), word.encode(), int(expected))
    follow((host, int(port)), word.encode())
