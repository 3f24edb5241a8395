"""vLLM's official wheel, laid over the packages of the rig's CPU image so that torch is fetched only once."""

import shutil
import subprocess
import sys
from pathlib import Path

from rig import cpu_vllm
from rig.cache import REAL_ENVIRONMENT, cached

VERSION = "0.35.0"
# What this release needs for its GPU code, or needs newer than the CPU image has it.
_PACKAGES = (f"vllm=={VERSION}", "triton==3.9.0", "torchvision==0.28.0", "compressed-tensors==0.20.1", "orjson")


def search_path() -> list[Path]:
    """The wheel comes first. The CPU image's packages are a third party's choice: run them only without a network."""
    return [cached(f"vllm-oracle-{VERSION}", _install), next(cpu_vllm.tree().glob("opt/vllm/lib/*/site-packages"))]


def _install(folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    subprocess.run([*pip, "--target", folder, *_PACKAGES], env=REAL_ENVIRONMENT, check=True)
    for kernels in (folder / "vllm").rglob("*.so"):
        kernels.unlink()
    shutil.rmtree(folder / "triton/backends/nvidia/bin", ignore_errors=True)


if __name__ == "__main__":
    print(*search_path(), sep=":")
