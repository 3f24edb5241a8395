"""Run the judge in a network namespace that has only loopback."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from instinct_serve.files import bundled
from oracle.install import search_path

_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Answers:
    flags: list[str]  # all that `vllm serve` takes
    removed: dict[str, str]  # architectures, and the last release of each
    verdicts: dict[str, dict]  # `error`; where that is None, also `backends` and `lacks_kernel`


def ask(product: str, plans: dict[str, dict]) -> Answers:
    """Each plan has the model's `config`, and `env` and `args`."""
    job = {"product": product, "facts": bundled("gpus")["products"][product], "plans": plans}
    path = ":".join(map(str, [*search_path(), Path(__file__).parents[1]]))
    # -S keeps the tests' own packages out.
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$0" -S -m oracle.judge', sys.executable]
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, "PYTHONPATH": path, **_OFFLINE}
        done = subprocess.run(
            command, input=json.dumps(job), env=env, cwd=home, capture_output=True, text=True, timeout=3600
        )
    assert done.returncode == 0, done.stderr[-4000:]
    about, *lines = map(json.loads, done.stdout.splitlines())
    verdicts = {line.pop("name"): line for line in lines}
    assert verdicts.keys() == plans.keys(), f"the judge died on {plans.keys() - verdicts.keys()}: {done.stderr[-4000:]}"
    return Answers(about["flags"], about["removed"], verdicts)
