"""Runs on a rig host. `serve PORT` streams tokens as a fast GPU would; `first|rate PORT` measures, with KEY set."""

import asyncio
import json
import os
import statistics
import sys
import time

STREAMS, TOKENS, TOKENS_A_SECOND = 32, 200, 100
CHUNK = b'data: {"choices": [{"delta": {"content": "word "}, "index": 0}], "model": "chat"}\n\n'


async def answer(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.lower().partition(b"content-length: ")[2].split()[0])
    tokens, began = json.loads(await reader.readexactly(length))["max_tokens"], time.monotonic()
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
    for token in range(tokens):
        await asyncio.sleep(max(0, began + token / TOKENS_A_SECOND - time.monotonic()))
        writer.write(CHUNK)
        await writer.drain()
    writer.close()


async def ask(port, tokens, prompt="Count from 1 to 500."):
    """The seconds to the first token, and how many came."""
    fields = {"model": "chat", "prompt": prompt, "max_tokens": tokens, "stream": True, "ignore_eos": True}
    body, began = json.dumps(fields).encode(), time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.0\r\nAuthorization: Bearer {os.environ['KEY']}\r\nHost: here\r\n"
    writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    await reader.readuntil(b"data: {")
    first = time.perf_counter() - began
    return first, 1 + (await reader.read()).count(b"data: {")


async def main(what, port, *sizes):
    if what == "serve":
        await (await asyncio.start_server(answer, "127.0.0.1", port, backlog=1024)).serve_forever()
    elif what == "first":
        print(statistics.median([(await ask(port, 2, "word " * (sizes[0] // 5)))[0] for _ in range(15)]))
    else:
        streams, tokens = sizes
        began = time.perf_counter()
        counts = [count for _, count in await asyncio.gather(*(ask(port, tokens) for _ in range(streams)))]
        assert min(counts) > tokens / 2, counts
        print((time.perf_counter() - began) / (streams * tokens))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
