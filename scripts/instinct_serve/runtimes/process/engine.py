"""A plain process behind the runtime seam. inside/process_engine.py answers in Docker's place."""

from collections.abc import Mapping
from dataclasses import dataclass

from instinct_serve.files import source
from instinct_serve.planning.container import ContainerSpec
from instinct_serve.planning.reservations import JOB
from instinct_serve.runtimes.docker.engine import Docker
from instinct_serve.runtimes.process.job import engine_of, job_script
from instinct_serve.runtimes.seam import Job, Preparation

# The first job lays the engine. Until then there is nothing to list.
_PRELUDE = 'unlaid() { [ "$1" = ps ] || [ "$2" = ls ]; }; [ -x "$1" ] || { shift; set -- unlaid "$@"; }'
# If the cache folder was cleared while it ran, only its notice still names its supervisor.
_END_BY_NOTICE = """job=$2 tries=900
serves() { live_notices | grep -q "^$job server mine"; }
serves && read -r _ pid _ <"$NOTICES.$job.server" && kill "$pid" || exit 0
while [ $((tries -= 1)) -gt 0 ] && lives "$pid"; do sleep 0.1; done
"""


@dataclass(frozen=True)
class Process(Docker):
    def remove(self, job: Job, name: str, gently: bool = False, drain: str = "") -> None:
        if not self._shell('"$1" ps -aq --filter "label=$2"', f"{JOB}={job.id}").stdout.strip():
            self._shell(source("runtimes/notices.sh") + _END_BY_NOTICE, job.id, timeout=120)
        super().remove(job, name, gently, drain)

    def _job_script(self, job: Job, spec: ContainerSpec, before: Preparation, secrets: Mapping[str, str]) -> str:
        return job_script(job, spec, self.node, before, secrets)

    def _engine(self) -> tuple[str, str]:
        return engine_of(self.node), _PRELUDE
