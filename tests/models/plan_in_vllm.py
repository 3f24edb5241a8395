"""Runs inside vLLM's own Python: build each model without weights, and let vLLM plan its cache.

Reads a JSON list of {"config", "flags", "tp", "cache_bytes"} and prints one line of JSON results.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs

PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())


def plan(case, folder):
    Path(folder, "config.json").write_text(json.dumps(case["config"]))
    flags = ["--model", folder, "--skip-tokenizer-init", "--enforce-eager", "--dtype", "bfloat16", *case["flags"]]
    config = EngineArgs.from_cli_args(PARSER.parse_args(flags)).create_engine_config()
    with set_current_vllm_config(config):
        # Building a layer asks only how many ranks there are, so one process can play the first of several.
        config.parallel_config.tensor_parallel_size = get_tp_group().world_size = case["tp"]
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("meta"):
            initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        register_all_kvcache_specs(config)
        layers = config.compilation_config.static_forward_context
        specs = {
            name: layer.get_kv_cache_spec(config)
            for name, layer in layers.items()
            if hasattr(layer, "get_kv_cache_spec") and not getattr(layer, "kv_sharing_target_layer_name", None)
        }
        config.cache_config.kv_cache_layout = "LBHNC"
        (cache,) = kv_cache_utils.get_kv_cache_configs(config, [specs], [case["cache_bytes"]])
        return {
            "length": config.model_config.max_model_len,
            "request_bytes": kv_cache_utils._max_memory_usage_bytes_from_groups(config, cache.kv_cache_groups),
            "tokens": kv_cache_utils.get_kv_cache_capacity(config, cache)[0],
        }


def answer(case):
    try:
        return plan(case, tempfile.mkdtemp())
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


# vLLM would start a new Python, which takes seconds, to look at each model class.
registry._run_in_subprocess = lambda inspect: inspect()
# The class that ROCm uses; the default one needs NVIDIA's libraries.
registry.ModelRegistry.register_model("KimiLinearForCausalLM", "vllm.models.kimi_k3.amd.linear:KimiLinearForCausalLM")
# The CPU platform rewrites cache settings to suit the processor: float32 states with AVX-512 BF16, and for MLA without
# AMX, 16-token blocks and no prefix caching. ROCm's version of this hook leaves the cache alone.
type(current_platform).check_and_update_config = lambda *_: None
# No kernel runs here, so it does not matter that the CPU's MLA kernel takes only one block size.
type(current_platform)._check_aligned_block_size = lambda *_: None
with set_current_vllm_config(VllmConfig()):
    init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/meeting", 0, "gloo")
    initialize_model_parallel()
print(json.dumps([answer(case) for case in json.load(sys.stdin)]))
