"""Call `connect` in a process of its own, for a server that no launch stands behind."""

import json
import sys

from rig import cli

MODEL = "acme/Tiny-Chat"
KEY = "the-endpoints-key"
_PROGRAM = """
import json, sys
sys.path.insert(0, sys.argv[1])
from instinct_serve.clients.access import Access
from instinct_serve.clients.connect import connect
sys.exit(connect(Access(**json.load(sys.stdin)), sys.argv[2], sys.argv[3:])["client_exit_code"])
"""


def connect_on(host, server, client, args, env=None, cwd=None, context=65536) -> cli.Reply:
    access = {"name": "tiny", "base_url": f"{server.url}/v1", "model": MODEL, "api_key": KEY, "context": context}
    argv = [sys.executable, "-c", _PROGRAM, cli.CHECKOUT / "scripts", client, *args]
    return cli.finish(host.popen(argv, env=env, cwd=cwd or host.home()), json.dumps(access))
