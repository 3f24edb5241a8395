#!/usr/bin/python3
"""The scripted `vllm`, with a `bench serve` whose result depends on the server's settings.

A rule of SCENARIO that applies to the server may hold "speeds", the tokens a second of its runs in turn;
"bench_waits_for", a file; and "strangers", requests that someone else sends during a run. The last such rule counts.
"""

import json
import os
import runpy
import sys
import time
import urllib.request
from pathlib import Path

SERVER, WORDS, RUNS = "/usr/local/bin/vllm", Path("/tmp/words.json"), Path("/tmp/runs")


def bench(words):
    scripted = runpy.run_path(SERVER)
    server, flags = scripted["Server"](json.loads(WORDS.read_text())), scripted["read_flags"](words)
    server.load.engine.kill()
    manner = {key: value for rule in server.rules for key, value in rule.items()}
    with RUNS.open("a") as runs:
        earlier = runs.tell()
        runs.write("x")
    while not os.path.exists(manner.get("bench_waits_for", "/")):
        time.sleep(0.05)
    count, key = int(flags["--num-prompts"][0]), {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    for _ in range(count + int(flags["--num-warmups"][0]) + manner.get("strangers", 0)):
        urllib.request.urlopen(urllib.request.Request(flags["--base-url"][0] + "/v1/completions", b"{}", key)).close()
    speed = manner["speeds"][earlier % len(manner["speeds"])]
    figures = {"completed": count, "output_throughput": speed, "median_ttft_ms": 20, "p99_ttft_ms": 30}
    figures["median_tpot_ms"] = 1000 * int(flags["--max-concurrency"][0]) / speed
    Path(flags["--result-filename"][0]).write_text(json.dumps(figures))


if sys.argv[1:3] == ["bench", "serve"]:
    bench(sys.argv[3:])
else:
    WORDS.write_text(json.dumps(sys.argv[2:]))
    os.execv(SERVER, [SERVER, *sys.argv[1:]])
