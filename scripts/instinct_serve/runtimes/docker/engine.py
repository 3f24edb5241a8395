"""Docker behind the runtime seam."""

import json
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instinct_serve.diagnosis.causes import Circumstances, diagnose
from instinct_serve.diagnosis.logtext import clean_lines
from instinct_serve.errors import Refusal
from instinct_serve.files import source
from instinct_serve.planning.container import ContainerSpec
from instinct_serve.planning.plan import Node
from instinct_serve.planning.reservations import PREFIX
from instinct_serve.runtimes.docker.job import job_folder, job_script, through_sudo
from instinct_serve.runtimes.docker.looks import observation_of
from instinct_serve.runtimes.seam import GLANCE, Claim, Described, Fetched, Job, Observation, Preparation
from instinct_serve.shell import TIMED_OUT, Result, Shell
from instinct_serve.user_text import secret_values, without_values

# The command substitution returns when the job has given its verdict and let go of its output.
_DETACH = 'exec 3<&0; verdict=$(INSTINCT_JOB=$1 setsid sh -s "$1" <&3 3<&- 2>&1 &); printf "%s\\n" "$verdict"'
_LEAST_SECONDS = 2
_TURN_SECONDS = 1800  # a stop waits for a neighbour on its GPU that is starting


@dataclass(frozen=True)
class Docker:
    node: Node
    shell: Shell
    deadline: float = math.inf

    def start(self, job: Job, spec: ContainerSpec, preparation: Preparation, secrets: Mapping[str, str]) -> Claim:
        script, host = self._job_script(job, spec, preparation, secrets), preparation.host
        result = self.shell.run(["sh", "-c", _DETACH, "sh", job.id], stdin=script, timeout=self._within(120))
        for words in map(str.split, result.stdout.splitlines()):
            if words[:2] == ["instinct-job", "claimed"]:
                return Claim(True, "".join(words[2:]))
            if words[:2] == ["instinct-job", "changed"]:
                return Claim(False, newcomers=tuple(words[2:]))
        if result.code == TIMED_OUT:
            return Claim(None)
        said = clean_lines(result.stdout + result.stderr)
        found = diagnose(said, Circumstances(exit_code=1))
        if found.cause not in ("unknown", "none"):
            raise Refusal(found.cause, f"{host.label}: {found.message}", found.fix, evidence=list(found.evidence))
        raise Refusal(
            "launch_failed",
            f"The launch could not begin on {host.label}: {' '.join(said[-2:])[:300] or 'no reason given'}.",
            fix=f"The host needs flock and setsid (util-linux), and {host.state_folder} must be writable.",
        )

    def observe(
        self, job: Job, model: str, patience: float = 0, log: tuple[int, int] = GLANCE, lease: float = 0
    ) -> Observation:
        marker, model_cache = os.urandom(8).hex(), f"{self.node.hub_cache}/models--{model.replace('/', '--')}"
        result = self._script("look.sh", job, marker, model_cache, round(patience * 10), *log, round(lease), timeout=90)
        if not result.ok:
            return Observation(engine_down=result.stderr.strip()[-300:] or "Docker does not answer.")
        parts = (part.partition("\n") for part in result.stdout.split(f"\n{marker} ")[1:])
        return observation_of({name: text.strip("\n") for name, _, text in parts}, self.node)

    def open_barrier(self, job: Job) -> None:
        self.shell.run(["touch", f"{job_folder(self.node, job)}/go"])

    def accept(self, job: Job, restart: str) -> bool:
        return self._script("accept.sh", job, restart, timeout=120).ok

    def remove(self, job: Job, name: str, gently: bool = False, drain: str = "") -> None:
        words = self.node.owner, drain, source("inside/keeper.py"), "1" * gently
        slices = '"$1" ps -q --filter "label=$2" --filter "label=$3"'
        may_wait = gently or self._shell(slices, f"{PREFIX}job={job.id}", f"{PREFIX}memory-mib").stdout.strip() != ""
        result = self._script("teardown.sh", job, *words, timeout=300 + _TURN_SECONDS * may_wait)
        if not result.ok:
            where, why = self.node.target and self.node.target.label, result.stderr.strip()[-300:]
            message = f"{name} was not removed from {where}: {why or 'the engine does not answer'}."
            raise Refusal("docker_unavailable", message, fix=f"Once that is mended there, run `stop {name}`.")

    def exec(self, container: str, argv: Sequence[str], stdin: str = "", timeout: float = 60) -> Result:
        engine, prelude = self._engine()
        script = f'{prelude}\nengine=$1; shift; "$engine" exec -i "$@"'
        return self.shell.run(["sh", "-c", script, "sh", engine, container, *argv], stdin=stdin, timeout=timeout)

    def variables(self, container: str) -> dict[str, str]:
        return {name: value for name, value in _pairs(self._inspect(container, ".Config.Env")).items() if value}

    def describe(self, container: str) -> Described:
        if not (found := self._inspect(container, ".")):
            raise Refusal("docker_unavailable", "The container cannot be inspected.", fix="Run the command again.")
        found = found[0] if isinstance(found, list) else found  # as Podman gives it
        config, built_in = found["Config"], _pairs(self._inspect(found["Image"], ".Config.Env"))
        return Described(
            image=found.get("ImageName") or config["Image"],
            command=tuple(config["Cmd"] or ()),
            env={name: value for name, value in _pairs(config["Env"]).items() if built_in.get(name) != value},
            mounts={mount["Destination"]: mount["Source"] for mount in found["Mounts"] or ()},
            labels=config["Labels"] or {},
            restart_policy=found["HostConfig"]["RestartPolicy"]["Name"] or "no",
            manager="Compose" if "com.docker.compose.project" in (config["Labels"] or {}) else "",
        )

    def log_before(self, container: str, started_at: str) -> list[str]:
        until = re.sub(r" ([+-]\d\d)(\d\d) .*", r"\1:\2", started_at).replace(" ", "T")  # Podman's is not RFC 3339
        script = '"$1" logs ${3:+--until "$3"} "$2" 2>&1 | tail -c 1000000'
        return self._masked(container, self._shell(script, container, until).stdout)

    def log_since(self, container: str, cursor: str, tail: int) -> tuple[list[str], str] | None:
        which = ["--since", cursor] if cursor else ["--tail", str(tail)]
        result = self._shell('engine=$1; shift; "$engine" logs --timestamps "$@" 2>&1', *which, container)
        stamped = sorted((line.partition(" ") for line in result.stdout.split("\n")), key=lambda parts: parts[0])
        new = [(stamp, text) for stamp, _, text in stamped if stamp > cursor and stamp[:4].isdecimal()]
        lines = self._masked(container, "\n".join(text for _, text in new)) if new else []
        return (lines, new[-1][0] if new else cursor) if result.ok else None

    def fetched(self) -> list[Fetched]:
        result = self._shell(source("runtimes/docker/fetched.sh"), self.node.state_folder, timeout=600)
        if not result.ok:
            raise Refusal("docker_unavailable", "The engine did not say what is in use.", fix="Run `validate`.")
        rows = (line.split("\t") for line in result.stdout.splitlines())
        return [Fetched(kind, name, int(size) if size else None, int(at), user) for kind, at, size, user, name in rows]

    def discard(self, item: Fetched) -> str | None:
        result = self._shell(
            source("runtimes/docker/fetched.sh"), self.node.state_folder, stdin=item.name, timeout=3600
        )
        return None if result.ok else result.stderr.strip().rpartition("\n")[2][:200] or "it did not finish"

    def search_log(self, container: str, pattern: str) -> list[str]:
        script = '"$1" logs "$2" 2>&1 | head -n 100000 | grep -aE "$3" | head -c 200000'
        return clean_lines(self._shell(script, container, pattern).stdout)

    def _masked(self, container: str, text: str) -> list[str]:
        config = self._inspect(container, ".Config") or {}
        names = (config.get("Labels") or {}).get(f"{PREFIX}secrets", "").split()
        return clean_lines(without_values(text, secret_values(_pairs(config.get("Env")), names)))

    def _inspect(self, subject: str, field: str) -> Any:
        result = self._shell('"$1" inspect -f "$2" "$3"', f"{{{{json {field}}}}}", subject)
        return json.loads(result.stdout) if result.ok else None

    def _script(self, name: str, job: Job, *more: object, timeout: float) -> Result:
        script = source("runtimes/notices.sh", "runtimes/docker/swap.sh", f"runtimes/docker/{name}")
        return self._shell(script, job.id, job_folder(self.node, job), job.container, *map(str, more), timeout=timeout)

    def _shell(self, script: str, *words: str, stdin: str = "", timeout: float = 60) -> Result:
        engine, prelude = self._engine()
        argv = ["sh", "-c", f"{prelude}\n{script}", "sh", engine, *words]
        return self.shell.run(argv, stdin=stdin, timeout=self._within(timeout))

    def _engine(self) -> tuple[str, str]:
        """The word that the scripts get as $1, and what must come before them for it to work."""
        return self.node.engine.command, through_sudo(self.node)

    def _job_script(self, job: Job, spec: ContainerSpec, before: Preparation, secrets: Mapping[str, str]) -> str:
        return job_script(job, spec, self.node, before, secrets)

    def _within(self, seconds: float) -> float:
        return min(seconds, max(self.deadline - time.monotonic(), _LEAST_SECONDS))


def _pairs(variables: Sequence[str] | None) -> dict[str, str]:
    return {name: value for name, _, value in (pair.partition("=") for pair in variables or ())}
