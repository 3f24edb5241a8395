"""What a stack costs: its gateway beside the direct port, and an `apply` that has nothing to do."""

import statistics
import sys
from contextlib import closing
from functools import partial

from benchmarks import streams
from benchmarks.measure import Figure, Run, in_turns, memory, ratio, script
from rig import cpu_vllm, gateway, scripted
from rig.host import GpuHost, wait_until
from serving.support import MODEL, User
from stacks.support import CHAT, GATEWAY, Team, cache_models

DIRECT, THROUGH = 8000, GATEWAY["port"]
SERVICES = 20


def gateway_cost(folder, hub, recipes):
    """Real vLLM on a CPU is too slow to strain a proxy, so a stand-in also streams at a GPU's rate."""
    with closing(GpuHost(vllm=True)) as host:
        gateway.add_image(host)
        chat = {"model": cpu_vllm.MODEL, "image": cpu_vllm.IMAGE, "args": "--enforce-eager"}
        key = Team(User(host)).apply({"chat": chat}, gateway=GATEWAY)["gateway"]["api_key"]
        yield from compared(host, key, "real vLLM", [100], (8, 32))
        host.docker("rm", "--force", "team-chat")
        host.popen([sys.executable, streams.__file__, "serve", DIRECT])
        wait_until(lambda: f":{DIRECT}" in host.output("ss", "-ltn"), "the stand-in")
        yield from compared(host, key, "stand-in", [4000, 1_000_000], (streams.STREAMS, streams.TOKENS))


def compared(host, key, server, prompt_sizes, load):
    def measured(what, sizes, port):
        reply = host.run([sys.executable, streams.__file__, what, port, *sizes], env={"KEY": key})
        assert reply.code == 0, reply.stderr
        return Run(float(reply.stdout))

    def pair(what, *sizes):
        return in_turns(7, *(partial(measured, what, sizes, port) for port in (DIRECT, THROUGH)))

    for size in prompt_sizes:
        direct, through = pair("first", size)
        added = statistics.median(ours - bare for ours, bare in zip(through.each, direct.each, strict=True))
        what, detail = f"gateway adds, {server}, {size:,} B prompt", f"to {direct.seconds * 1000:.1f} ms"
        yield Figure(what, added * 1000, 10, "ms", detail)
    direct, through = pair("rate", *load)
    share = ratio("", direct, through, 0).value
    yield Figure(f"gateway throughput, {server}", share, 0.95, "x", f"of {1 / direct.seconds:.0f} tokens/s", True)


def unchanged_apply(folder, hub, recipes):
    with closing(GpuHost()) as host:
        cache_models(host)
        gateway.add_image(host)
        services = {f"chat-{number}": {**CHAT, "memory": 24} for number in range(SERVICES)}
        words = ["apply", Team(User(host)).write(services, gateway=GATEWAY), "--yes", *host.flags()]
        script("serve", *words)
        healthy = partial(host.docker, "ps", "--quiet", "--filter=health=healthy")
        wait_until(lambda: len(healthy().split()) == SERVICES, "the health checks", timeout=300)
        plan = ["plan", MODEL, "--image", scripted.IMAGE, *host.flags()]
        one, stack = in_turns(9, partial(script, "serve", *plan), partial(script, "serve", *words))
        assert {service["action"] for service in stack.json["services"]} == {"keep"}
    yield ratio(f"apply of {SERVICES} unchanged services", stack, one, 2)
    yield memory(stack)
