"""Docker behind the runtime seam."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from instinct_serve.diagnosis.causes import Circumstances, diagnose
from instinct_serve.diagnosis.logtext import clean_lines
from instinct_serve.errors import Refusal
from instinct_serve.files import source
from instinct_serve.planning.container import ContainerSpec
from instinct_serve.planning.plan import Node
from instinct_serve.runtimes.docker.job import job_folder, job_script
from instinct_serve.runtimes.seam import GLANCE, Claim, Job, Observation, Preparation
from instinct_serve.shell import Result, Shell

# The command substitution returns when the job has given its verdict and let go of its output.
_DETACH = 'exec 3<&0; verdict=$(INSTINCT_JOB=$1 setsid sh -s "$1" <&3 3<&- 2>&1 &); printf "%s\\n" "$verdict"'
_LAYER = re.compile(r"([0-9a-f]{12}): ([A-Z][A-Za-z ]*[a-z])(?:[^\r\n]*?([\d.]+)([kMG]?)B/([\d.]+)([kMG]?)B)?")
_UNITS = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9}


@dataclass(frozen=True)
class Docker:
    node: Node
    shell: Shell

    def start(self, job: Job, spec: ContainerSpec, preparation: Preparation, secrets: Mapping[str, str]) -> Claim:
        script, host = job_script(job, spec, self.node, preparation, secrets), preparation.host
        result = self.shell.run(["sh", "-c", _DETACH, "sh", job.id], stdin=script, timeout=120)
        for words in map(str.split, result.stdout.splitlines()):
            if words[:2] == ["instinct-job", "claimed"]:
                return Claim(True, "".join(words[2:]))
            if words[:2] == ["instinct-job", "changed"]:
                return Claim(False, newcomers=tuple(words[2:]))
        said = clean_lines(result.stdout + result.stderr)
        found = diagnose(said, Circumstances(exit_code=1))
        if found.cause not in ("unknown", "none"):
            raise Refusal(found.cause, f"{host.label}: {found.message}", found.fix, evidence=list(found.evidence))
        raise Refusal(
            "launch_failed",
            f"The launch could not begin on {host.label}: {' '.join(said[-2:])[:300] or 'no answer in time'}.",
            fix=f"The host needs flock and setsid (util-linux), and {host.state_folder} must be writable.",
        )

    def observe(self, job: Job, model: str, patience: float = 0, log: tuple[int, int] = GLANCE) -> Observation:
        marker, model_cache = os.urandom(8).hex(), f"{self.node.hub_cache}/models--{model.replace('/', '--')}"
        result = self._script("look.sh", job, marker, model_cache, round(patience * 10), *log, timeout=90)
        if not result.ok:
            return Observation(engine_down=result.stderr.strip()[-300:] or "Docker does not answer.")
        parts = (part.partition("\n") for part in result.stdout.split(f"\n{marker} ")[1:])
        return _observation({name: text.strip("\n") for name, _, text in parts}, self.node)

    def open_barrier(self, job: Job) -> None:
        self.shell.run(["touch", f"{job_folder(self.node, job)}/go"])

    def remove(self, job: Job, name: str, grace: int = 0) -> None:
        result = self._script("teardown.sh", job, self.node.owner, grace, timeout=180)
        if not result.ok:
            where, why = self.node.target and self.node.target.label, result.stderr.strip()[-300:]
            message = f"{name} was not removed from {where}: {why or 'Docker does not answer'}."
            raise Refusal("docker_unavailable", message, fix=f"Once Docker answers there, run `stop {name}`.")

    def exec(self, container: str, argv: Sequence[str], stdin: str = "", timeout: float = 60) -> Result:
        return self.shell.run([self.node.engine.command, "exec", "-i", container, *argv], stdin=stdin, timeout=timeout)

    def variables(self, container: str) -> dict[str, str]:
        template = "{{range .Config.Env}}{{json .}}{{println}}{{end}}"
        listed = self.shell.run([self.node.engine.command, "inspect", "-f", template, container])
        pairs = (json.loads(line).partition("=") for line in listed.stdout.splitlines() if line.startswith('"'))
        return {name: value for name, _, value in pairs if value}

    def search_log(self, container: str, pattern: str) -> list[str]:
        script = '"$1" logs "$2" 2>&1 | head -n 100000 | grep -aE "$3" | head -c 200000'
        argv = ["sh", "-c", script, "sh", self.node.engine.command, container, pattern]
        return clean_lines(self.shell.run(argv).stdout)

    def _script(self, name: str, job: Job, *more: object, timeout: float) -> Result:
        words = [self.node.engine.command, job.id, job_folder(self.node, job), job.container, *map(str, more)]
        return self.shell.run(["sh", "-c", source(f"runtimes/docker/{name}"), "sh", *words], timeout=timeout)


def _observation(sections: Mapping[str, str], node: Node) -> Observation:
    def text(name: str) -> str:
        return sections.get(name, "").strip()

    state, _, started_at = (text("container") or "- - 0 - -").partition("\n")
    container, status, exit_code, oom_killed, finished_at = state.split(maxsplit=4)
    outputs = {name: clean_lines(text(name)) for name in ("pull", "download", "run")}
    outputs["pull"] = [line for line in outputs["pull"] if "B/" not in line][-40:]
    devices = set(text("devices").split())
    # A rootless container has its user's rights. Any other is root, or has the device's group.
    ways_in = {"open_to_user"} if node.engine.rootless else {"root_inside", "open_to_group"}
    return Observation(
        marks=frozenset(text("job").split()),
        failed_step={"gate": "barrier"}.get(text("failed"), text("failed")),  # the word of format 1's jobs
        job_output=tuple(outputs.get(text("failed")) or (line for lines in outputs.values() for line in lines)),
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
