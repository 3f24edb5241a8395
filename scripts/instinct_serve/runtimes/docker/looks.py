"""Read what look.sh prints."""

import json
import math
import re
from collections.abc import Mapping

from instinct_serve.diagnosis.logtext import clean_lines
from instinct_serve.planning.plan import Node
from instinct_serve.planning.reservations import FAILED, REPLACED
from instinct_serve.runtimes.docker.inventory import seconds_of
from instinct_serve.runtimes.seam import Observation
from instinct_serve.user_text import secret_values, without_values

_LAYER = re.compile(r"([0-9a-f]{12}): ([A-Z][A-Za-z ]*[a-z])(?:[^\r\n]*?([\d.]+)([kMG]?)B/([\d.]+)([kMG]?)B)?")
_UNITS = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9}


def observation_of(sections: Mapping[str, str], node: Node) -> Observation:
    def text(name: str) -> str:
        return sections.get(name, "").strip()

    lines = sections["container"].split("\n", 5) if "container" in sections else ["- - 0 - 0 -", "", "", "", '""', "[]"]
    state, finished_at, started_at, policy, secret_names, variables = lines
    container, status, exit_code, oom_killed, restarts, name = state.split()
    env = dict(pair.partition("=")[::2] for pair in json.loads(variables) or ())
    secrets = secret_values(env, (json.loads(secret_names) or "").split())
    sections = {
        key: without_values(body, secrets * (key in ("log", "download", "run"))) for key, body in sections.items()
    }
    marks = frozenset(text("job").split()) | ({"restored"} if FAILED.search(name) else set())
    marks |= {"parked"} if REPLACED.search(name) and status not in ("dead", "removing") else set()
    # A job of format 1 writes its step into a file.
    steps = [mark.removeprefix("failed.") for mark in sorted(marks) if mark.startswith("failed.")] or [text("failed")]
    outputs = {name: clean_lines(text(name)) for name in ("pull", "download", "preflight", "run")}
    outputs["pull"] = [line for line in outputs["pull"] if "B/" not in line][-40:]
    devices = set(text("devices").split())
    # A rootless container has its user's rights. Any other is root, or has the device's group.
    ways_in = {"open_to_user"} if node.engine.rootless else {"root_inside", "open_to_group"}
    return Observation(
        marks=marks,
        failed_step=steps[0].replace("gate", "barrier"),
        job_output=tuple(outputs.get(steps[0]) or (line for lines in outputs.values() for line in lines)),
        layers=_layers(text("pull")),
        downloaded_bytes=int(text("downloaded_kib")) * 1024 if text("downloaded_kib").isdecimal() else 0,
        engine_down=text("engine_down"),
        engine_start=text("engine_start"),
        container=container.strip("-"),
        running=status in ("running", "paused", "restarting"),
        exit_code=int(exit_code),
        oom_killed=oom_killed == "true",
        started_at=started_at,
        finished_at=finished_at,
        uptime=int(text("now")) - seconds_of(started_at) if text("now").isdecimal() else 0,
        restarts=int(restarts),
        restarting=status == "restarting",
        restart_policy=policy or "no",
        compilers=text("compilers"),
        gpus_present="present" in devices,
        devices_permitted=bool(ways_in & devices),
        log=tuple(clean_lines(sections.get("log", ""))),
    )


def _layers(pull_output: str) -> dict[str, tuple[float, float]]:
    """Docker states a layer's size only while it works on it."""
    layers: dict[str, tuple[float, float]] = {}
    for layer, doing, done, done_unit, size, size_unit in _LAYER.findall(pull_output):
        total = float(size) * _UNITS[size_unit] if size else layers.get(layer, (0, 0))[1]
        if size or "complete" in doing:
            layers[layer] = float(done) * _UNITS[done_unit] if doing == "Downloading" else math.inf, total
    return layers
