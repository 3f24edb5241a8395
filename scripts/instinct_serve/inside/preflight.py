"""Ask an image's own vLLM whether it would start, with no weights: `python3 preflight.py STEPS REPOSITORY serve ...`.

REPOSITORY is the model's folder in a read-only cache, which a download may still be filling. Exit code 42 is a
rejection, and 3 means that the image could not be asked.
"""

import contextlib
import importlib
import os
import re
import sys
import time
import traceback
from typing import Any

REJECTED, UNASKED = 42, 3
_CONFIG_SECONDS = 20
# What is missing here may be there when the server starts.
_NOT_THE_PLANS_FAULT = re.compile(
    r"(?i)no such file|not found|does not (appear to )?(have|exist)|can.?t load|cannot (find|load)"
    r"|could not (find|locate)|invalid repository|read-only|connect|offline|timed out|gated"
    r"|unrecognized model in|requested files"
)


def member(name: str, *modules: str) -> Any:
    """vLLM has moved these between its releases."""
    for module in modules:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(f"vllm.{module}"), name)
    raise ImportError(f"this image's vLLM has no {name}")


def parsed(words: "list[str]") -> Any:
    parser = member("FlexibleArgumentParser", "utils.argparse_utils", "utils")(prog="vllm")
    command = member("cmd_init", "entrypoints.cli.serve")()[0]
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    sys.argv = ["vllm", *words]
    arguments = parser.parse_args(words)
    command.validate(arguments)
    if not (getattr(arguments, "tool_parser_plugin", "") or getattr(arguments, "reasoning_parser_plugin", "")):
        homes = ("entrypoints.common.cli_args", "entrypoints.launchers.launcher", "entrypoints.openai.api_server")
        with contextlib.suppress(ImportError):
            member("validate_api_server_args", *homes)(arguments)
    return arguments


def snapshot(repository: str, revision: str) -> "str | None":
    end = time.monotonic() + _CONFIG_SECONDS
    while repository and time.monotonic() < end:
        with contextlib.suppress(OSError), open(f"{repository}/refs/{revision}") as reference:
            revision = reference.read().strip()
        folder = f"{repository}/snapshots/{revision}"
        if os.path.exists(f"{folder}/config.json") or os.path.exists(f"{folder}/params.json"):
            return folder
        time.sleep(0.5)
    return None


def build_config(arguments: Any, repository: str) -> None:
    arguments.model = snapshot(repository, arguments.revision or "main") or arguments.model_tag
    engine = member("AsyncEngineArgs", "engine.arg_utils").from_cli_args(arguments)
    headless = {"headless": True} if getattr(arguments, "headless", False) else {}
    engine.create_engine_config(member("UsageContext", "usage.usage_lib").OPENAI_API_SERVER, **headless)


def run_kernel() -> None:
    torch = importlib.import_module("torch")
    if torch.version.hip:
        print("instinct-preflight kernel", flush=True)
        for index in range(max(torch.cuda.device_count(), 1)):
            ones = torch.ones(8, 8, device=f"cuda:{index}")
            if (ones + ones).sum().item() != 128:
                raise RuntimeError(f"GPU {index} gave a wrong sum in a test kernel")


def verdict(steps: str, repository: str, words: "list[str]") -> int:
    code = 0
    try:
        build_config(parsed(words), repository)
    except SystemExit as ended:
        return REJECTED if ended.code == 2 else UNASKED
    except Exception as error:
        traceback.print_exc()
        is_ours = isinstance(error, (OSError, ImportError, AttributeError, TypeError))
        if not (is_ours or _NOT_THE_PLANS_FAULT.search(str(error))):
            return REJECTED
        code = UNASKED
    try:
        if "kernel" in steps:
            run_kernel()
    except ImportError:
        return UNASKED
    except RuntimeError:
        traceback.print_exc()
        return REJECTED
    return code


if __name__ == "__main__":
    outcome = verdict(sys.argv[1], sys.argv[2], sys.argv[3:])
    sys.stdout.flush()
    os._exit(outcome)  # a library's threads may never end
