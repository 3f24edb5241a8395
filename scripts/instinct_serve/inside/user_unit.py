"""The systemd user unit of a plain process, which carries it through a logout and starts it after a reboot."""

import contextlib
import os
import re
import socket
import subprocess

from instinct_serve.inside.process_records import ENGINE, Record, write

# The supervisor restarts the server, and so must survive a worker that is killed for memory.
_UNIT = """[Unit]
Description=vLLM endpoint {name}
ConditionHost={host}

[Service]
ExecStart=/bin/sh "{engine}" supervise {id}
KillMode=mixed
TimeoutStopSec=60
OOMPolicy=continue
TasksMax=infinity

[Install]
WantedBy=default.target
"""


def unit_file(record: Record) -> str:
    configs = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return f"{configs}/systemd/user/instinct-serve-{record.id[:12]}.service"


def systemctl(record: Record, *words: str) -> bool:
    """False for a process that has no unit."""
    if not os.path.exists(unit_file(record)):
        return False
    env = {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}", **os.environ}
    argv = ["systemctl", "--user", "--quiet", *words, os.path.basename(unit_file(record))]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return not subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, timeout=90, check=False).returncode
    return False


def add_unit(record: Record) -> None:
    engine = re.sub(r"[%$]", r"\g<0>\g<0>", re.sub(r'["\\]', r"\\\g<0>", ENGINE))
    text = _UNIT.format(name=record.settings()["Name"], host=socket.gethostname(), engine=engine, id=record.id)
    os.makedirs(os.path.dirname(unit_file(record)), exist_ok=True)
    write(unit_file(record), text, 0o644)


def remove_unit(record: Record) -> None:
    systemctl(record, "disable", "--now")
    with contextlib.suppress(OSError):
        os.remove(unit_file(record))
