"""How long a plan takes: offline, over SSH, and for many hosts."""

import os
import shlex
import shutil
from contextlib import closing
from types import SimpleNamespace

from benchmarks.measure import Figure, in_turns, memory, ratio, script, timed
from instinct_serve.runtimes import inspect_host
from instinct_serve.shell import Result
from recipes.support import recipe, write_checkout
from rig import scripted
from rig.gpus import Gpus
from rig.host import GpuHost
from rig.rootfs import inside, write_program

MODEL = "acme/Tiny-Chat"
RECIPE_COUNT = 173
ROUNDS = 15


def made_up_recipes(folder):
    flags = [word for number in range(20) for word in (f"--flag-{number}", "value")]
    document = recipe(flags, guide="Prose that sync leaves out.\n" * 200)
    write_checkout(folder, {f"acme/Model-{number}": document for number in range(RECIPE_COUNT)})
    return folder


def offline_plan(folder, hub, recipes):
    tenfold = folder / "tenfold"
    shutil.copytree(recipes, tenfold, ignore=shutil.ignore_patterns(".git"))
    for copy in range(9):
        for publisher in (recipes / "models").iterdir():
            shutil.copytree(publisher, tenfold / "models" / f"{publisher.name}-{copy}")

    def command(source, name, *args):
        return lambda: script(name, *args, env={**os.environ, "INSTINCT_HOME": str(folder / f"home-{source.name}")})

    sources, image = (recipes, tenfold), "vllm/vllm-openai-rocm:v0.33.0"
    syncs = in_turns(3, *(command(s, "sync_recipes", "--source", s, "--image", image, "--force") for s in sources))
    plans = in_turns(ROUNDS, *(command(s, "serve", "plan", "--gpu", "mi300x", "--offline") for s in sources))
    few, many = (sync.json["model_count"] for sync in syncs)
    yield Figure(f"offline plan, {few} recipes", plans[0].seconds, 0.3, "s")
    yield memory(plans[0], mark=60)
    yield ratio(f"offline plan, {many} recipes", plans[1], plans[0], 10)
    yield ratio(f"sync, {many} recipes", syncs[1], syncs[0], 10)


def remote_plan(folder, hub, recipes):
    hub.add_model(MODEL, scripted.checkpoint_files(16 << 30))
    with closing(GpuHost()) as host:

        def bare():
            return timed("ssh", "-F", host.ssh_config, host.alias, "true")

        def plan():
            return script("serve", "plan", MODEL, "--image", scripted.IMAGE, *host.flags())

        for where in ("on the Hub", "in the host's cache"):
            if "cache" in where:
                scripted.cache_checkpoint(host.hub_cache(), MODEL)
            before = host.ssh.relay.connections
            baseline, ours = in_turns(ROUNDS, bare, plan)
            assert ours.json["fit"], "the plan must include the fit"
            yield ratio(f"remote plan, model {where}", ours, baseline, 1.7)
            yield Figure("  connections", (host.ssh.relay.connections - before) / (ROUNDS + 1) - 1, 1, "")
            yield memory(ours)


def many_hosts(folder, hub, recipes):
    """Sixteen engines on this machine's cores would measure the rig, so each host replays one real host's answer."""
    hub.add_model(MODEL, scripted.checkpoint_files(16 << 30, num_hidden_layers=64))
    with closing(GpuHost(gpus=Gpus())) as host:

        def run(argv, stdin, timeout):
            reply = host.run(argv, stdin=stdin)
            (folder / "answer").write_text(reply.stdout.replace(argv[4], "@MARK@"))
            return Result(reply.code, reply.stdout, reply.stderr)

        inspect_host(SimpleNamespace(run=run), host.alias)
    here = shlex.quote(str(folder))
    # The shell on a host starts every command through `timeout`.
    replay = f'cat >/dev/null; sed "s/@MARK@/$5/; s/{host.address}/10.77.0.$NUMBER/" {here}/answer'
    write_program(inside(folder, "host/timeout"), f'#!/bin/sh\nshift 3\n[ "$4" = probe ] || exec "$@"\n{replay}\n')
    write_program(
        inside(folder, "client/ssh"),
        f"#!/bin/sh\nshift $(($# - 2))\nsleep 0.5\nNUMBER=${{1#node}} HOME={here} PATH={here}/host:$PATH exec sh\n",
    )

    def plan(count):
        hosts = [word for number in range(count) for word in ("--host", f"node{number + 1}")]
        env = {**os.environ, "PATH": f"{folder}/client:{os.environ['PATH']}"}
        return lambda: script("serve", "plan", MODEL, "--image", scripted.IMAGE, *hosts, env=env)

    one, sixteen = in_turns(7, plan(1), plan(16))
    assert len(sixteen.json["nodes"]) == 16
    yield ratio("plan for 16 hosts that answer after 0.5 s", sixteen, one, 2)
