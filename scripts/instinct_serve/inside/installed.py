"""Say which vLLM this Python has. Importing it would take many seconds, and would open the GPUs."""

import glob
import importlib.metadata
import importlib.util
import re


def files_of(package: str, pattern: str) -> "list[str]":
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    return [path for folder in folders for path in glob.glob(f"{glob.escape(folder)}/{pattern}")]


def torch_is_for(platform: str) -> bool:
    for path in files_of("torch", "version.py"):
        with open(path) as file:
            return bool(re.search(rf"^{platform}\b[^=\n]*= *['\"]", file.read(), re.MULTILINE))
    return False


def build_of(version: str) -> str:
    local = version.partition("+")[2]
    if "cpu" in local:
        return "cpu"
    # pip can put the CUDA wheel of vLLM on top of a ROCm torch.
    has_cuda_kernels = files_of("vllm", "vllm_flash_attn/_vllm_fa*.so") and not files_of("vllm", "_rocm_C*.so")
    if re.search(r"(^|\.)cu\d", local) or has_cuda_kernels or torch_is_for("cuda"):
        return "cuda"
    return "rocm" if "rocm" in local or torch_is_for("hip") else ""


if __name__ == "__main__":
    release = importlib.metadata.version("vllm")
    print(f"version {release}\nbuild {build_of(release)}")
