"""How long `status --all` takes over many hosts."""

import os
import shlex
from contextlib import closing

from benchmarks.measure import in_turns, memory, ratio, script
from rig import scripted
from rig.host import GpuHost
from rig.rootfs import inside, write_program
from serving.support import MODEL

HOSTS, ENDPOINTS_ON_EACH = 16, 4
# The shell on a host starts every command through `timeout`. A reply is filed under its command, less the marker.
KEY = """#!/bin/bash
shift 3
for word; do if [[ $word =~ ^[0-9a-f]{16,32}$ ]]; then mark=$word; else rest+=$word; fi; done
file=$REPLIES/$(cksum <<<"$rest")
"""
RECORD = """began=$(date +%s%N)
"$@" | tee >(sed "s/${mark:-@MARK@}/@MARK@/" >"$file")
echo "$((($(date +%s%N) - began) / 1000000))e-3" >"$file.seconds"
"""
REPLAY = """read -r seconds <"$file.seconds" && sleep "$seconds" && cat >/dev/null &&
exec sed "s/@MARK@/$mark/; s/10.77.0.1/10.77.0.$NUMBER/" "$file"
"""


def status_of_all(folder, hub, recipes):
    """Sixteen engines on one machine would measure the rig, so each host replays one real host, at its pace."""
    here = shlex.quote(str(folder))
    shell = f"REPLIES={here}/replies PATH={here}/host:$PATH exec sh"

    def status(count):
        hosts = [word for number in range(count) for word in ("--host", f"node{number + 1}")]
        env = {**os.environ, "PATH": f"{folder}/client:{os.environ['PATH']}", "INSTINCT_HOME": str(folder / "reader")}
        return lambda: script("serve", "status", "--all", *hosts, env=env)

    def connect_by(line):
        write_program(inside(folder, "client/ssh"), f"#!/bin/sh\nshift $(($# - 2))\n{line}\n")

    (folder / "replies").mkdir()
    with closing(GpuHost()) as host:
        scripted.cache_checkpoint(host.hub_cache(), MODEL)
        for number in range(ENDPOINTS_ON_EACH):
            script("serve", "up", MODEL, "--yes", "--image", scripted.IMAGE, "--name", f"chat-{number}", *host.flags())
        write_program(inside(folder, "host/timeout"), KEY + RECORD)
        connect_by(f"exec /usr/bin/ssh -F {host.ssh_config} {host.alias} {shlex.quote(shell)}")
        status(1)()
    write_program(inside(folder, "host/timeout"), KEY + REPLAY)
    connect_by(f"sleep 0.5\nNUMBER=${{1#node}} {shell}")
    one, all_hosts = in_turns(7, status(1), status(HOSTS))
    healths = [row["health"] for row in all_hosts.json["endpoints"]]
    assert healths == ["ok"] * HOSTS * ENDPOINTS_ON_EACH, healths
    yield ratio(f"status --all, {len(healths)} endpoints on {HOSTS} hosts", all_hosts, one, 2)
    yield memory(all_hosts)
