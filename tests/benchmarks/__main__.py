"""Run the benchmarks, print each figure beside its mark, and exit with 1 if one is missed."""

import argparse
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks import fleet, launching, planning, stacks
from benchmarks.measure import script
from rig import scripted
from rig.hub import Hub

BENCHMARKS = {
    "offline": planning.offline_plan,
    "remote": planning.remote_plan,
    "hosts": planning.many_hosts,
    "fleet": fleet.status_of_all,
    "apply": stacks.unchanged_apply,
    "gateway": stacks.gateway_cost,
    "cold": launching.cold_up,
    "logs": launching.large_log,
    "update": launching.update_downtime,
    "warm": launching.warm_up,
}

parser = argparse.ArgumentParser(prog="tests/benchmark", description=f"{__doc__} Needs what .ci/run installs.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(BENCHMARKS)} (default: all)")
parser.add_argument("--recipes", type=Path, metavar="DIR", help="a vllm-project/recipes checkout (default: made up)")
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {unknown.pop()}")

missed = False
with tempfile.TemporaryDirectory() as scratch, closing(Hub()) as hub:
    folder = Path(scratch)
    for name in [name for name in os.environ if name.startswith(("HF_", "ROCM_SSH_", "PYTHONDONTWRITE"))]:
        del os.environ[name]
    os.environ.update(INSTINCT_HOME=str(folder / "home"), HF_HOME=str(folder / "hf"), HF_ENDPOINT=hub.url)
    recipes = options.recipes.resolve() if options.recipes else planning.made_up_recipes(folder / "recipes")
    script("sync_recipes", "--source", recipes, "--image", scripted.IMAGE)
    for name in options.names or BENCHMARKS:
        (folder / name).mkdir(exist_ok=True)
        for figure in BENCHMARKS[name](folder / name, hub, recipes):
            met = figure.met
            missed |= not met
            figures = f"{figure.value:7.2f} {figure.unit:<2} mark {figure.mark:<5g}"
            print(f"{'met   ' if met else 'MISSED'} {figure.what:<50}{figures} {figure.detail}", flush=True)
sys.exit(missed)
