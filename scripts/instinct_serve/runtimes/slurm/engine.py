"""Slurm behind the runtime seam. A try stands in for a container, and is known by its job's id."""

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from instinct_serve.diagnosis.logtext import clean_lines
from instinct_serve.errors import Refusal
from instinct_serve.planning.container import ContainerSpec
from instinct_serve.planning.plan import Node
from instinct_serve.runtimes.keeper import keeper_command
from instinct_serve.runtimes.seam import GLANCE, Claim, Described, Fetched, Job, Observation, Preparation
from instinct_serve.runtimes.slurm.commands import root_folder
from instinct_serve.runtimes.slurm.looks import masked_lines, observation_of, secrets_in
from instinct_serve.runtimes.slurm.scripts import shell_files, submit_script, try_folder
from instinct_serve.shell import TIMED_OUT, Result, Shell

# The command substitution returns when the script has given its verdict and let go of its output.
_DETACH = 'exec 3<&0; verdict=$(setsid bash -s "$1" "$2" <&3 3<&- 2>&1 &); printf "%s\\n" "$verdict"'
_ACCEPT = """try=$tries/$2
[[ -e $try/place && ! -e $try/exit ]] && echo "$3" >"$try/restart" || exit
if read -r old 2>/dev/null <"$try/fallback"; then rm "$try/fallback" && rm -rf "${tries:?}/$old"; fi
exit 0"""
_LEAST_SECONDS = 30
_DRAIN_SECONDS = 120


@dataclass(frozen=True)
class Slurm:
    node: Node
    shell: Shell
    deadline: float = math.inf

    def start(self, job: Job, spec: ContainerSpec, preparation: Preparation, secrets: Mapping[str, str]) -> Claim:
        script, root = submit_script(job, spec, self.node, preparation, secrets), root_folder(self.node)
        result = self.shell.run(["sh", "-c", _DETACH, "sh", root, job.id], stdin=script, timeout=self._within(120))
        for words in map(str.split, result.stdout.splitlines()):
            if words[:1] == ["instinct-job"]:
                return Claim(words[1] == "claimed", newcomers=tuple(words[2:]))
        if result.code == TIMED_OUT:
            return Claim(None)
        said = " ".join(clean_lines(result.stdout + result.stderr)[-2:])[:300] or "no reason given"
        message = f"The launch could not begin on {preparation.host.label}: {said}."
        raise Refusal("launch_failed", message, fix=f"It needs bash and setsid, and {root} must be writable.")

    def observe(
        self, job: Job, model: str, patience: float = 0, log: tuple[int, int] = GLANCE, lease: float = 0
    ) -> Observation:
        marker, model_cache = os.urandom(8).hex(), f"{self.node.hub_cache}/models--{model.replace('/', '--')}"
        result = self._script(shell_files("look"), job.id, marker, model_cache, round(patience * 10), *log, timeout=90)
        if not result.ok:
            return Observation(engine_down=result.stderr.strip()[-300:] or "The job's files cannot be read.")
        parts = (part.partition("\n") for part in result.stdout.split(f"\n{marker} ")[1:])
        return observation_of({name: text.strip("\n") for name, _, text in parts}, job.id)

    def open_barrier(self, job: Job) -> None:
        """srun starts the ranks together, so no try waits at one."""

    def accept(self, job: Job, restart: str) -> bool:
        return self._script(_ACCEPT, job.id, restart).ok

    def remove(self, job: Job, name: str, gently: bool = False, drain: str = "") -> None:
        if drain and self.observe(job, "", log=(1, 1)).running:
            self.exec(job.id, keeper_command("drain", drain), timeout=_DRAIN_SECONDS)
        result = self._script(shell_files("teardown"), job.id, name, "1" * job.hands_on, timeout=300)
        if not result.ok:
            why = result.stderr.strip()[-300:] or "Slurm does not answer"
            fix = f"Once Slurm answers, run `stop {name}`."
            raise Refusal("slurm_unavailable", f"The job of {name} was not cancelled: {why}.", fix)

    def exec(self, container: str, argv: Sequence[str], stdin: str = "", timeout: float = 60) -> Result:
        script = f"{try_folder(self.node, container)}/try.sh"
        return self.shell.run(["bash", script, "visit", *argv], stdin=stdin, timeout=timeout)

    def variables(self, container: str) -> dict[str, str]:
        return secrets_in(self._in_folder(container, "base64 secrets").stdout)

    def describe(self, container: str) -> Described:
        if not (result := self._in_folder(container, "cat spec.json && { cat restart || echo no; }")).ok:
            raise Refusal("not_found", "The launch's files are gone.", fix="Run the command again.")
        text, policy = result.stdout.splitlines()
        spec = json.loads(text)
        env = spec["env"] | self.variables(container)
        return Described(spec["image"], tuple(spec["command"]), env, spec["mounts"], spec["labels"], policy)

    def log_before(self, container: str, started_at: str) -> list[str]:
        return masked_lines(self._in_folder(container, "tail -c 1000000 log.before").stdout, self.variables(container))

    def log_since(self, container: str, cursor: str, tail: int) -> tuple[list[str], str] | None:
        """The cursor is the log's inode, which a restart changes, and the number of lines read."""
        script = """now=$(stat -c %i log.0) && count=$(wc -l <log.0) && echo "$now $count" || exit
            if [ -z "$2" ]; then from=$((count - $1)); elif [ "$2" = "$now" ]; then from=$3; else from=0; fi
            head -n "$count" log.0 | tail -n "+$((from > 0 ? from + 1 : 1))" """
        if not (result := self._in_folder(container, script, str(tail), *cursor.split())).ok:
            return None
        cursor, _, text = result.stdout.partition("\n")
        return masked_lines(text, self.variables(container)) if text else [], cursor

    def search_log(self, container: str, pattern: str) -> list[str]:
        return clean_lines(
            self._in_folder(container, 'head -n 100000 log.0 | grep -aE "$1" | head -c 200000', pattern).stdout
        )

    def fetched(self) -> list[Fetched]:
        message = "`prune` cannot tell what a cluster's other jobs use, so it removes nothing there."
        raise Refusal(
            "usage",
            message,
            fix=f"Delete what you no longer need under {root_folder(self.node)} and in the model cache.",
        )

    def discard(self, item: Fetched) -> str | None:
        return "other jobs may use it"

    def _in_folder(self, container: str, script: str, *words: str) -> Result:
        argv = ["sh", "-c", f'cd "$0" || exit; {script}', try_folder(self.node, container), *words]
        return self.shell.run(argv, timeout=self._within(60))

    def _script(self, script: str, *words: object, timeout: float = 60) -> Result:
        argv = ["bash", "-c", f"{shell_files('folders')}\n{script}", "bash", root_folder(self.node), *map(str, words)]
        return self.shell.run(argv, timeout=self._within(timeout))

    def _within(self, seconds: float) -> float:
        return min(seconds, max(self.deadline - time.monotonic(), _LEAST_SECONDS))
