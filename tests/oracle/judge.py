"""Put plans to vLLM's own ROCm code: its parser, its config, and a model built without weights.

Runs in the oracle's packages, not the tests'. Reads one job on stdin (see `ask`), and prints one line for each plan.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from oracle import card


def serve_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    top = FlexibleArgumentParser()
    return top, ServeSubcommand().subparser_init(top.add_subparsers(dest="subparser"))


def engine_config(parser, folder: str, arguments: list[str]):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.cli_args import validate_api_server_args
    from vllm.usage.usage_lib import UsageContext

    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            options = parser.parse_args(["serve", folder, "--skip-tokenizer-init", *arguments])
        except SystemExit:
            raise ValueError(complaint.getvalue().rpartition("error:")[2]) from None
    options.model = options.model_tag
    if str(options.chat_template).startswith("/app/"):
        options.chat_template = None  # it lies in the image
    ServeSubcommand().validate(options)
    validate_api_server_args(options)
    return AsyncEngineArgs.from_cli_args(options).create_engine_config(UsageContext.OPENAI_API_SERVER)


def join_alone(layout) -> None:
    """Be rank 0 of process groups whose other members do not exist."""
    import torch.distributed
    from torch.testing._internal.distributed import fake_pg
    from vllm.distributed import parallel_state

    class Group(parallel_state.GroupCoordinator):
        def __init__(self, group_ranks, local_rank, *_, group_name=None, **__):
            super().__init__(group_ranks, local_rank, "fake", use_device_communicator=False, group_name=group_name)

    size, make_group = layout.world_size_across_dp, torch.distributed.new_group
    torch.distributed.init_process_group("fake", rank=0, world_size=size, store=fake_pg.FakeStore())
    torch.distributed.new_group = lambda ranks, *_, **__: make_group(ranks, backend="fake")
    parallel_state.GroupCoordinator = Group
    parallel_state._WORLD, parallel_state._NODE_COUNT = Group([list(range(size))], 0, group_name="world"), layout.nnodes
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor_parallel_size,
        pipeline_model_parallel_size=layout.pipeline_parallel_size,
        decode_context_model_parallel_size=layout.decode_context_parallel_size,
    )


def build_layers(config) -> list:
    """Each layer chooses its backend and kernels as it is made. Tensors have shapes, and no storage."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.v1.worker.workspace import init_workspace_manager

    def is_gpu(value) -> bool:
        return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"

    class OnMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = dict(kwargs or {})
            if isinstance(kwargs.get("device"), int) or is_gpu(kwargs.get("device")):
                kwargs["device"] = "meta"
            if function is not torch.device:
                args = ["meta" if is_gpu(value) else value for value in args]
            return function(*args, **kwargs)

    card.provide_kernels()
    for name in ("cuda.Stream", "cuda.Event", "cuda.current_stream", "Event"):
        mock.patch(f"torch.{name}").start()
    torch.set_default_dtype(config.model_config.dtype)
    with set_current_vllm_config(config):
        join_alone(config.parallel_config)
        init_workspace_manager(torch.device("meta"))
        with torch.device("meta"), OnMeta():
            initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        config.validate_block_size()
    return list(config.compilation_config.static_forward_context.values())


def attention_of(layers: list, config) -> dict:
    """The backends, and whether a layer on ROCM_ATTN misses its compiled kernel, by vLLM's own test."""
    from vllm.platforms.rocm import use_rocm_custom_paged_attention as has_kernel

    attending = [layer for layer in layers if hasattr(layer, "impl") and hasattr(layer, "get_attn_backend")]
    misses = [
        not has_kernel(
            qtype=config.model_config.dtype,
            head_size=layer.head_size,
            block_size=config.cache_config.block_size,
            gqa_ratio=layer.num_heads // layer.num_kv_heads,
            max_seq_len=1,
            sliding_window=layer.sliding_window or 0,
            kv_cache_dtype=layer.kv_cache_dtype,
        )
        for layer in attending
        if layer.get_attn_backend().__name__ == "RocmAttentionBackend"
    ]
    return {"backends": sorted({layer.get_attn_backend().__name__ for layer in attending}), "lacks_kernel": any(misses)}


def verdict(parser, plan: dict, folder: str) -> dict:
    from vllm._aiter_ops import rocm_aiter_ops

    os.environ.update(plan["env"])
    rocm_aiter_ops.refresh_env_variables()
    config_file = {key: value for key, value in plan["config"].items() if key != "auto_map"}
    Path(folder, "config.json").write_text(json.dumps(config_file))
    try:
        config = engine_config(parser, folder, plan["args"])
        return {"error": None, **attention_of(build_layers(config), config)}
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return {"error": f"{type(error).__name__}: {str(error)[:500]} ({Path(place.filename).name}:{place.lineno})"}


def main() -> None:
    job, answers = json.load(sys.stdin), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to stdout
    card.install(job["product"], job["facts"])
    import vllm.model_executor.model_loader.utils  # noqa: F401 (loaded once, for all the children)
    from vllm.model_executor.models import registry

    mock.patch("vllm.config.reasoning.ReasoningConfig.initialize_token_ids").start()  # it needs the tokenizer
    mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()).start()  # that one would have no card
    parser, serve = serve_parser()
    flags, removed = list(serve._option_string_actions), registry._PREVIOUSLY_SUPPORTED_MODELS
    print(json.dumps({"flags": flags, "removed": removed}), file=answers)
    for name, plan in job["plans"].items():
        with tempfile.TemporaryDirectory() as folder:
            # A plan changes vLLM's global state, so each gets a copy of this process.
            if (child := os.fork()) == 0:
                try:
                    print(json.dumps({"name": name, **verdict(parser, plan, folder)}), file=answers)
                finally:
                    os._exit(0)
            os.waitpid(child, 0)


if __name__ == "__main__":
    main()
