"""How long a launch takes beside the same steps by hand, and what it costs in memory."""

import itertools
import shlex
import shutil
from contextlib import closing

from benchmarks.measure import Figure, Run, in_turns, memory, ratio, script, timed
from benchmarks.planning import MODEL
from rig import cli, cpu_vllm, scripted
from rig.host import GpuHost
from rig.registry import Registry

NAME = "benchmark"
RATE = 10e6  # bytes a second, for the registry and for the Hub
IMAGE_BYTES, WEIGHT_BYTES = 240_000_000, 300_000_000
LOG_LINE = "(EngineCore pid=7) INFO 01-01 00:00:00 [loggers.py:1] Engine 000: Running: 12 reqs, Waiting: 0 reqs\n"
LOG_BYTES = 200_000_000


def over_ssh(host, line):
    return timed("ssh", "-F", host.ssh_config, host.alias, line)


def by_hand(host, command, model):
    """The plan's own `docker run`, a poll every 0.1 s and one chat request, over one connection."""
    url = "http://127.0.0.1:8000"
    body = f'{{"model": "{model}", "messages": [{{"role": "user", "content": "Hello"}}], "max_tokens": 16}}'
    chat = shlex.join(
        ["curl", "-fsS", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", body]
    )
    run = over_ssh(host, f"{command} && until curl -fs {url}/health; do sleep 0.1; done && {chat}")
    host.docker("rm", "--force", NAME)
    return run


def up(host, *flags):
    before = host.ssh.relay.connections
    run = script("serve", "up", "--yes", *flags)
    connections = host.ssh.relay.connections - before
    script("serve", "stop", NAME)
    return run, connections


def warm_up(folder, hub, recipes):
    with closing(GpuHost(vllm=True)) as host:
        flags = [cpu_vllm.MODEL, "--image", cpu_vllm.IMAGE, "--name", NAME, *host.flags(), "--", "--enforce-eager"]
        command, connections = script("serve", "plan", *flags).json["command"], []

        def ours():
            run, made = up(host, *flags)
            connections.append(made)
            return run

        baseline, whole = in_turns(5, lambda: by_hand(host, command, cpu_vllm.MODEL), ours)
    yield ratio("whole up of real vLLM", whole, baseline, 1.05)
    yield Figure("  connections", max(connections), 1, "")
    yield memory(whole)


def update_downtime(folder, hub, recipes):
    """From the last answer of /health before the change to the first after it, as a client on the host sees it."""
    watch = (
        "up() { curl -fsm 1 127.0.0.1:8000/health; }; echo watching;"
        " while up; do last=$(date +%s.%N); sleep 0.05; done;"
        " until up; do sleep 0.1; done; echo $last $(date +%s.%N)"
    )
    with closing(GpuHost(vllm=True)) as host:
        flags = [cpu_vllm.MODEL, "--image", cpu_vllm.IMAGE, "--name", NAME, *host.flags(), "--", "--enforce-eager"]
        command, lengths = script("serve", "plan", *flags).json["command"], itertools.cycle([4096, 2048])
        script("serve", "up", "--yes", *flags)

        def downtime(change):
            watcher = host.popen(["sh", "-c", watch])
            watcher.stdout.readline()
            change()
            last, first = map(float, cli.finish(watcher).stdout.split())
            return Run(first - last)

        def bare():
            return downtime(lambda: over_ssh(host, f"docker stop -t 30 {NAME} && docker rm {NAME} && {command}"))

        def ours():
            return downtime(lambda: script("serve", "update", NAME, "--yes", "--max-model-len", next(lengths)))

        baseline, update = in_turns(3, bare, ours)
    yield ratio("downtime of an update of real vLLM", update, baseline, 1.1)


def cold_up(folder, hub, recipes):
    hub.add_model(MODEL, scripted.checkpoint_files(WEIGHT_BYTES))
    with closing(Registry(folder)) as registry, closing(GpuHost(hf=True)) as host:
        image = registry.add_image(size=IMAGE_BYTES)
        host.reach(registry.url)
        host.reach(hub.url)
        # The first pull of all also fetches the scripted server's own layer.
        host.docker("pull", registry.add_image("rig/base:v1", size=1))
        flags = [MODEL, "--image", image, "--name", NAME, *host.flags()]
        registry.relay.throttle.rate = hub.rate = RATE
        pull = over_ssh(host, f"docker pull {image}").seconds
        download = over_ssh(host, f"HF_ENDPOINT={hub.url} hf download {MODEL}").seconds
        start = by_hand(host, script("serve", "plan", *flags).json["command"], MODEL).seconds
        host.docker("rmi", image)
        shutil.rmtree(host.hub_cache())
        cold, _ = up(host, *flags)
        hub.rate = None
    steps = f"by hand {pull + download + start:.1f} s: pull {pull:.1f}, download {download:.1f}, start {start:.1f}"
    yield Figure(
        "cold up of the scripted server", cold.seconds, round(1.1 * max(pull, download) + start, 1), "s", steps
    )
    yield memory(cold)


def large_log(folder, hub, recipes):
    log = folder / "vllm.log"
    with log.open("w") as file:
        file.writelines(LOG_LINE for _ in range(LOG_BYTES // len(LOG_LINE)))
        file.write("OSError: [Errno 28] No space left on device\n")
    saved = script("serve", "diagnose", "--log", log)
    assert saved.json["cause"] == "disk_full"
    yield Figure("diagnose a 200 MB log", saved.seconds, 10, "s")
    yield memory(saved)
    with closing(GpuHost()) as host:
        scripted.cache_checkpoint(host.hub_cache(), MODEL, scripted.checkpoint_files(100 << 30))
        script("serve", "up", MODEL, "--yes", "--image", scripted.IMAGE, "--name", NAME, *host.flags())
        over_ssh(host, f"docker exec -i {NAME} sh -c 'cat >/proc/1/fd/1' <{log}")
        for words in (["status"], ["diagnose"], ["logs", "--tail", "50000"]):
            yield memory(script("serve", *words, NAME), f"{words[0]} of a container with that log")
        script("serve", "stop", NAME)
