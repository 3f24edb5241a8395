"""python3 turn.py vllm serve ...: start only while no neighbour does, since vLLM measures the whole GPU."""

import contextlib
import fcntl
import os
import signal
import socket
import sys
import time

signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
waited = 0
host, _, port = os.environ.get("INSTINCT_ADDRESS", "127.0.0.1:8000").rpartition(":")
for path in os.environ["INSTINCT_TURNS"].split():
    while True:
        turn = os.open(path, os.O_CREAT)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if waited % 60 == 0:
            print(f"Waiting for its turn on the GPU: {waited // 60} min", flush=True)
        if waited > 2 and time.time() - os.fstat(turn).st_mtime > 3600:  # its holder is stuck
            with contextlib.suppress(OSError):
                os.unlink(path)
        os.close(turn)
        time.sleep(1)
        waited += 1
    os.utime(turn)
if waited:
    print("The GPU is ready for it", flush=True)
if os.fork():
    os.execvp(sys.argv[1], sys.argv[1:])
while True:  # the child keeps the turn until the server answers
    with contextlib.suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), 5) as server:
        server.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        if b" 200" in server.recv(64):
            break
    time.sleep(0.5)
