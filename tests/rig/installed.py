"""A vLLM that is installed on a rig host, for plain processes; and sudo."""

import subprocess
from pathlib import Path

from rig import cpu_vllm, rootfs, scripted

ROCM_TORCH = "cuda: Optional[str] = None\nhip: Optional[str] = '7.2.26015'\n"
CUDA_TORCH = "cuda: Optional[str] = '12.9'\nhip: Optional[str] = None\n"


def environment(host, version: str = "0.33.0+rocm721", torch: str = ROCM_TORCH, name: str = "venv") -> Path:
    """A virtual environment with the scripted server as its `vllm`. Returns that program."""
    folder = host.home().parent / name
    subprocess.run([scripted.PYTHON, "-m", "venv", "--without-pip", "--clear", folder], check=True)
    packages = next(folder.glob("lib/python3*/site-packages"))
    rootfs.inside(packages, "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    rootfs.inside(packages, "torch/version.py").write_text(torch)
    code = Path(scripted.__file__).with_name("scripted_vllm.py").read_text().partition("\n")[2]
    rootfs.write_program(folder / "bin/vllm", f"#!{folder}/bin/python3\n{code}")
    return folder / "bin/vllm"


def put_on_path(host, **options) -> None:
    host.add_program("vllm", environment(host, **options).read_text())


def real_vllm(host) -> str:
    """The CPU image's environment, at the path that it was built for."""
    host.output("ln", "-sfn", cpu_vllm.tree() / "opt/vllm", "/opt/vllm")
    return "/opt/vllm/bin/vllm"


def allow_sudo(host, rule: str) -> None:
    """Real sudo, with this as its only rule."""
    host.add_program("sudo", '#!/bin/sh\nexec /run/original/usr/bin/sudo "$@"\n')
    host.path("/etc/sudoers").write_text(f"Defaults env_reset\n{rule}\n")
