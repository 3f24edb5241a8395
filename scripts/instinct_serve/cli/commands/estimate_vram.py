"""Predict a model's memory without downloading it."""

import argparse
from typing import Any

from instinct_serve import invocation
from instinct_serve.arguments import Argument, find, layer, parse_arguments, render, without
from instinct_serve.cli.options import (
    add_host_arguments,
    client_for,
)
from instinct_serve.cli.parser import positive_float, positive_int
from instinct_serve.cli.text import Page
from instinct_serve.cli.views.memory import draw_memory
from instinct_serve.errors import Refusal
from instinct_serve.estimate import Estimate
from instinct_serve.hardware import GIB
from instinct_serve.hosts.target import host_flags
from instinct_serve.models.names import DEFAULT_MODEL, normalize_model
from instinct_serve.planning.request import Request

EXAMPLES = (
    "estimate-vram --model-id Qwen/Qwen3-32B --gpu mi300x",
    "estimate-vram --model-id deepseek-ai/DeepSeek-R1 --vram-gb 192 --tp 8 --kv-cache-dtype fp8",
    "estimate-vram --model-id /data/my-model --host me@gpu-box -- --enforce-eager",
)
# Passed on to vLLM's own reading of them.
_ENGINE_FLAGS = {
    "--gpu-memory-utilization": ("SHARE", "of each GPU, up to 1 (default: that of the vLLM version)"),
    "--max-model-len": ("TOKENS", "such as 32768, 32K or auto (default: the model's own)"),
    "--kv-cache-dtype": ("DTYPE", "auto or fp8"),
    "--max-num-batched-tokens": ("TOKENS", "sliding windows hold these as well"),
    "--hf-overrides": ("JSON", "changes to the model's config"),
}
_GPUS_IN_A_NODE = 8
_SOURCES = {
    "hub": "the Hub",
    "folder": "the folder",
    "host_cache": "the host's cache",
    "remembered": "an earlier look at the Hub",
    "bundled": "this tool's own figures",
}
_VERDICTS = {"go": "fits", "tight": "tight: graph capture may run out of memory", "no": "do not launch"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="the same as --model-id")
    parser.add_argument(
        "--model-id", metavar="ID|DIR", help=f"a Hub id, its URL or a folder (default: {DEFAULT_MODEL})"
    )
    parser.add_argument("--revision", help="a branch, tag or commit")
    parser.add_argument("--hf-cache", metavar="DIR", help="the host's model cache, if it is not the usual one")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--vram-gb", type=positive_float, metavar="N", help="GiB of one GPU (default: ask the host)")
    size.add_argument("--gpu", metavar="NAME", help="such as mi300x")
    engine = parser.add_argument_group("vLLM", "Further vLLM arguments may follow `--`.")
    engine.add_argument("--tp", type=positive_int, metavar="N", help="tensor-parallel size (default: 1)")
    for flag, (metavar, text) in _ENGINE_FLAGS.items():
        engine.add_argument(flag, metavar=metavar, help=text)
    engine.add_argument("--no-enable-prefix-caching", action="store_true", help="hybrid models then hold less state")
    engine.add_argument("--vllm-version", metavar="X.Y.Z", help="or an image (default: the newest, on the safe side)")
    add_host_arguments(parser)
    parser.set_defaults(vllm_args=[])


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.model is not None and options.model_id is not None:
        raise Refusal("usage", "The model is named twice.", "Give either MODEL or --model-id.")
    named = options.model if options.model_id is None else options.model_id
    model, raw = normalize_model(DEFAULT_MODEL if named is None else named), render(_engine_arguments(options))
    request = Request(model, gpu=options.gpu, hf_cache=options.hf_cache, offline=options.offline, vllm_args=raw)
    with client_for(options) as client:
        found = client.estimate(request, options.vram_gb, options.vllm_version)
    # `plan` takes a GPU's name, not a bare size.
    has_next = found.check.fit and (options.host or not options.vram_gb)
    return found.to_dict() | ({"next": _plan_command(found, options, host_flags(client.targets))} if has_next else {})


def _engine_arguments(options: argparse.Namespace) -> tuple[Argument, ...]:
    values = {flag: getattr(options, flag[2:].replace("-", "_")) for flag in _ENGINE_FLAGS}
    values |= {"--tensor-parallel-size": options.tp, "--revision": options.revision or None}
    if dtype := values["--kv-cache-dtype"]:
        values["--kv-cache-dtype"] = {"bf16": "bfloat16", "fp16": "float16"}.get(dtype.lower(), dtype.lower())
    own = [Argument(flag, (str(value),)) for flag, value in values.items() if value is not None]
    own += [Argument("--no-enable-prefix-caching")] * options.no_enable_prefix_caching
    raw = parse_arguments(options.vllm_args, "user")
    if twice := next((argument.key for argument in own if find(raw, argument.key)), None):
        raise Refusal("usage", f"{twice} is given both before and after `--`.", "Give it once.")
    return layer(own, raw)


def _plan_command(found: Estimate, options: argparse.Namespace, hosts: list[str]) -> str:
    """Plan what was estimated. Where that cannot work, `plan` is left to choose the TP among more GPUs."""
    check, settings = found.check, found.settings
    assert check.fit
    works = not check.code or (check.too_long and check.code == "does_not_fit" and check.fit.verdict != "no")
    gpus = (settings.tp if works else max(check.fit.min_tp_required or 0, _GPUS_IN_A_NODE)) * settings.pp * settings.dp
    where = _gpu_words(options.gpu, gpus) if options.gpu and not options.host else hosts
    where += ["--hf-cache", options.hf_cache] if options.hf_cache else []
    where += ["--image", options.vllm_version.strip()] if "/" in (options.vllm_version or "") else []
    where += ["--offline"] * options.offline
    raw = render(
        without(found.arguments, *["--tensor-parallel-size"] * (not works), *["--max-model-len"] * check.too_long)
    )
    return invocation.command("plan", found.checkpoint.model_id, *where, *(["--", *raw] if raw else []))


def _gpu_words(name: str, gpus: int) -> list[str]:
    nodes = -(-gpus // _GPUS_IN_A_NODE)
    return ["--gpu", name, "--gpu-count", str(-(-gpus // nodes)), *(["--nodes", str(nodes)] if nodes > 1 else [])]


def show(page: Page, result: dict[str, Any]) -> None:
    if "weight_memory_gb" not in result:
        return
    request_gb = result["kv_cache_bytes_per_request_per_gpu"] / GIB
    version = result["vllm_version"] or "newest"
    page.pairs(
        result["model_id"],
        [
            ("Weights", f"{result['weight_memory_gb']:.1f} GiB, {result['precision']} ({_SOURCES[result['source']]})"),
            ("Layers", result["cache_layout"]),
            ("Cache per token", f"{result['kv_cache_bytes_per_token'] / 1024:,.1f} KiB in BF16, whole model"),
            ("Cache per request", f"{request_gb:.2f} GiB on each GPU at {result['max_model_len']:,} tokens"),
            (
                "vLLM",
                f"{version}, TP {result['tensor_parallel_size']}, {result['gpu_memory_utilization']:.0%} of memory",
            ),
        ],
    )
    if fit := result["fit"]:
        draw_memory(page, fit)
        page.line()
        page.pairs("Fit", _fit_rows(fit))
    page.bullets("Warnings", result["warnings"], "yellow")


def _fit_rows(fit: dict[str, Any]) -> list[tuple[str, object]]:
    length, with_fp8 = fit["recommended_max_model_len"], fit["max_seq_len_fp8_kv"]
    of_asked = f" of {fit['max_model_len']:,}" if fit["context_limited"] else ""
    return [
        ("Verdict", _VERDICTS[fit["verdict"]]),
        ("Context", f"{length:,}{of_asked} tokens" if length else None),
        ("With an FP8 cache", f"{with_fp8:,} tokens" if with_fp8 > length else None),
        ("Smallest TP", fit["min_tp_required"] or "none holds it; look for a quantized checkpoint"),
    ]
