"""Slurm's commands on a machine that belongs to no cluster."""

import os

from rig import cli
from rig.rootfs import write_program


def test_a_script_for_a_named_gpu_is_written_all_the_same(tmp_path):
    for name in ("sbatch", "sinfo", "squeue", "scontrol"):
        write_program(tmp_path / name, "#!/bin/sh\necho 'fatal: no configuration source' >&2\nexit 1\n")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = ["export", "slurm", "Qwen/Qwen3-32B", "--offline", "--time", "3h", "--out", "-"]
    written = cli.run_script("serve", *words, "--gpu", "mi300x", env=env).json
    assert (written["gpu_hours"], "#SBATCH" in written["content"]) == (3, True)
    assert any("no cluster has checked" in warning for warning in written["warnings"])
    assert cli.run_script("serve", *words, env=env).json["error"]["code"] == "slurm_unavailable"
