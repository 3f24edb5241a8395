"""Make vLLM believe that it runs on an Instinct GPU. Only what needs the hardware is replaced."""

import linecache
import sys
import types
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

# The packages of the ROCm image that hold or build GPU code.
_COMPILED = ("aiter", "amdsmi", "flash_attn", "quark", "vllm._C", "vllm._rocm_C", "vllm._moe_C")
_OP_LIBRARIES = ("_C", "_rocm_C", "_moe_C")


class _Anything(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__dict__.setdefault(name, MagicMock(name=name))


class _CompiledPackages:
    """An importer by which each of them exists, with any submodule and any attribute."""

    @classmethod
    def find_spec(cls, name, *_):
        is_compiled = any(f"{name}.".startswith((f"{root}.", f"{root}_stable")) for root in _COMPILED)
        return ModuleSpec(name, cls, is_package=True) if is_compiled else None

    @staticmethod
    def create_module(spec):
        return _Anything(spec.name)

    @staticmethod
    def exec_module(module):
        pass


def install(product: str, facts: dict) -> None:
    """`facts` is the product's entry in data/gpus.json. Call before vLLM is imported: it asks only once."""
    gfx, memory = facts["gfx"], int(facts["vram_gb"] * 2**30)
    _load_torch()
    sys.meta_path.insert(0, _CompiledPackages)
    _answer_for_amdsmi(product, gfx, facts["device_ids"][0], memory)
    _answer_for_torch(product, gfx, memory)
    _answer_for_triton(gfx)

    from vllm.platforms import current_platform

    if not current_platform.is_rocm():
        raise RuntimeError(f"vLLM chose {current_platform}, not ROCm")
    type(current_platform).device_count = staticmethod(lambda: 8)


def provide_kernels() -> None:
    """From now on every compiled operator exists. Modules that test for one as they load still find none."""
    import torch

    namespace = type(torch.ops._C)
    look_up = namespace.__getattr__

    def operator(self, name):
        asker = sys._getframe(1)
        line = linecache.getline(asker.f_code.co_filename, asker.f_lineno)
        is_probe = asker.f_code.co_name == "<module>" and ("hasattr" in line or "getattr" in line)
        if self.name in _OP_LIBRARIES and not name.startswith("_") and not is_probe:
            return MagicMock(name=name)
        return look_up(self, name)

    namespace.__getattr__ = operator


def _load_torch() -> None:
    import torch

    # torchvision registers shapes for these, though its own library does not load with a CPU build of torch.
    torch.library.define("torchvision::nms", "(Tensor boxes, Tensor scores, float overlap) -> Tensor")
    torch.library.define("torchvision::qnms", "(Tensor boxes, Tensor scores, float overlap) -> Tensor")
    # These look for a GPU as they load, so they load while torch still says that it has none.
    import torch._inductor.compile_fx
    import torchvision  # noqa: F401


def _answer_for_amdsmi(product: str, gfx: str, device_id: str, memory: int) -> None:
    import amdsmi

    amdsmi.amdsmi_get_processor_handles.return_value = list(range(8))
    amdsmi.amdsmi_get_gpu_memory_total.return_value = memory
    amdsmi.amdsmi_topo_get_link_type.return_value = {"type": 2, "hops": 1}
    amdsmi.amdsmi_get_gpu_asic_info.return_value = {
        "market_name": f"AMD Instinct {product}",
        "device_id": f"0x{device_id}",
        "target_graphics_version": gfx,
    }


def _answer_for_torch(product: str, gfx: str, memory: int) -> None:
    import torch

    major, minor = int(gfx[3]), int(gfx[4])
    device = types.SimpleNamespace(
        name=product, gcnArchName=gfx, major=major, minor=minor, total_memory=memory, warp_size=64
    )
    device.multi_processor_count = 304 if gfx == "gfx942" else 256
    torch.version.hip = "7.2.0"
    for module, name, answer in (
        (torch.cuda, "get_device_properties", device),
        (torch.cuda, "get_device_capability", (major, minor)),
        (torch.cuda, "current_device", 0),
        (torch.accelerator, "current_device_index", 0),
        (torch.accelerator, "empty_cache", None),
    ):
        setattr(module, name, lambda *_, answer=answer, **__: answer)


def _answer_for_triton(gfx: str) -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    driver = MagicMock()
    driver.get_current_target.return_value = GPUTarget("hip", gfx, 64)
    triton.backends.backends["amd"].driver.is_active = lambda *_: True
    triton.runtime.driver.set_active(driver)
