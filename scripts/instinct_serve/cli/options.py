"""The flags that several commands share, and the client and request that they stand for."""

import argparse
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from instinct_serve.api import Client
from instinct_serve.cli.parser import one_line, positive_int
from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import RUNTIMES
from instinct_serve.hosts.target import BACKENDS
from instinct_serve.models.names import DEFAULT_MODEL
from instinct_serve.progress import report
from instinct_serve.quantities import context_length, gibibytes, gpu_numbers

if TYPE_CHECKING:
    from instinct_serve import Request


def add_host_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    more = "; repeat it for several nodes" if several else ""
    group = parser.add_argument_group("host")
    group.add_argument(
        "--host",
        action="append",
        metavar="[USER@]HOST[:PORT]",
        help=f"the GPU host or its ssh_config alias{more} (default: ROCM_SSH_HOST, else this machine)",
    )
    group.add_argument("--ssh-config", metavar="FILE", help="read this file in place of ~/.ssh/config")
    group.add_argument(
        "--ssh-backend",
        type=str.lower,
        choices=BACKENDS,
        help="default: openssh, or paramiko where there is no ssh command",
    )
    group.add_argument(
        "--runtime", type=str.lower, choices=RUNTIMES, help="what runs vLLM (default: docker, or podman)"
    )
    group.add_argument("--sudo", action="store_true", help="run Docker or Podman with `sudo -n`")
    parser.set_defaults(several_hosts=several)


def add_name_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?" if optional else None, help="the name that `up` printed")
    add_host_arguments(parser, several=True)


def add_plan_arguments(parser: argparse.ArgumentParser, hardware: bool, default_model: str = DEFAULT_MODEL) -> None:
    """With `hardware`, the command can also plan for GPUs that are not at hand."""
    add = parser.add_argument
    features: dict[str, Any] = {"action": "append", "type": one_line, "default": [], "metavar": "FEATURE"}
    add("model", nargs="?", metavar="MODEL", help=f"a Hub id or URL, or a host's folder (default: {default_model})")
    add("--variant", type=one_line, help="one of the recipe's precision variants, such as fp8")
    add("--tp", type=positive_int, metavar="N", help="tensor-parallel size, across all nodes")
    add("--pp", type=positive_int, metavar="N", help="pipeline stages (default: one for each node)")
    add(
        "--gpus",
        type=_typed(gpu_numbers),
        metavar="0,1",
        help="as `detect` numbers them (default: free ones)",
    )
    add(
        "--memory",
        type=_typed(gibibytes),
        metavar="GIB",
        help="take only this slice of the GPU",
    )
    add(
        "--max-model-len",
        type=_typed(context_length),
        metavar="N",
        help="tokens of context, such as 32768 or 32K",
    )
    add("--port", type=positive_int, metavar="N", help="port on the host (default: the first free one from 8000)")
    add("--name", help="container name (default: vllm-<model>)")
    add("--image", metavar="REF", help="the vLLM image (default: the recipe's, or the newest stable one)")
    add("--vllm", type=one_line, metavar="PATH", help="with --runtime process: the program (default: the PATH's)")
    add("--hf-cache", type=one_line, metavar="DIR", help="the model cache on the host")
    add("--task", type=str.lower, choices=("chat", "embed", "rerank"), help="what it serves (default: chat)")
    add("--lora", action="append", default=[], metavar="NAME=ID_OR_FOLDER", help="also serve this LoRA adapter")
    add("--mount", action="append", default=[], metavar="HOST[:CONTAINER][:rw]", help="a path of the host for vLLM")
    add("--env", action="append", default=[], metavar="K=V", help="a variable for vLLM; K alone passes on a secret")
    add("--enable", **features, help="turn on a feature of the recipe")
    add("--disable", **features, help="turn one off, such as tool_calling")
    add("--allow-nightly", action="store_true", help="use a nightly image where the model needs one")
    add("--goal", type=str.lower, choices=("latency", "throughput"), help="choose the layout and settings for this")
    add("--expose", nargs="?", const="0.0.0.0", metavar="ADDRESS", help="publish the port beyond loopback, with a key")
    add("--interface", type=one_line, metavar="NAME", help="the network interface by which hosts reach each other")
    add("--restart", type=str.lower, metavar="POLICY", help="`no` turns off the restart after a crash or a reboot")
    add("--no-compile-cache", action="store_true", help="do not keep vLLM's compile cache on the host")
    add("--replace", action="store_true", help="replace your own launch that has this name, --port or --gpus")
    add("--force", action="store_true", help="try what is expected to fail")
    add = parser.add_argument_group("Slurm (--runtime slurm; --host is the login node)").add_argument
    add("--partition", type=one_line, metavar="NAME", help="default: the default one, or the only one with such GPUs")
    add("--account", type=one_line, metavar="NAME", help="the account to charge")
    add("--time", type=one_line, metavar="LIMIT", help="such as 6h or 1-12:00:00 (default: 4h)")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="another option, as in --sbatch=--qos=high")
    add("--module", action="append", default=[], metavar="NAME", help="load this before Apptainer runs")
    add("--image-dir", type=one_line, metavar="DIR", help="where images are converted and kept")
    add = parser.add_argument if hardware else add
    which = "that is not at hand, or " * hardware
    add("--gpu", metavar="NAME", help=f"a GPU {which}that Slurm does not name, such as mi300x")
    add("--gpu-count", type=positive_int, metavar="N", help="GPUs in each node, with --gpu or Slurm")
    add("--nodes", type=positive_int, metavar="N", help="number of nodes, with --gpu or Slurm")
    add_host_arguments(parser, several=True)
    parser.set_defaults(vllm_args=[], may_describe_hardware=hardware)


def client_for(options: argparse.Namespace, hosts_elsewhere: bool = False) -> Client:
    hosts = options.host or []
    hosts = hosts if options.several_hosts else list(dict.fromkeys(hosts))
    client = Client(hosts, options.ssh_config, options.ssh_backend, options.runtime, options.sudo)
    if (options.ssh_config or options.ssh_backend) and not (client.targets[0].host or hosts_elsewhere):
        report("No --host is given, so this machine is used and the --ssh-* flags have no effect.")
    return client


def request_of(options: argparse.Namespace) -> "Request":
    from instinct_serve.planning.request import Request

    if options.gpu is not None and not (options.may_describe_hardware or options.runtime == "slurm"):
        message = "This command works on the host's own GPUs; it takes --gpu only with --runtime slurm."
        raise Refusal("usage", message, fix="Choose GPUs with --gpus 0,1, or use `plan` with --gpu.")
    given = {field.name: getattr(options, field.name) for field in fields(Request) if hasattr(options, field.name)}
    pairs = [pair.lstrip().partition("=") for pair in options.env]
    env = {name: None for name, _, _ in pairs} | {name: value for name, equals, value in pairs if equals}
    # An empty MODEL, as from an unset variable, must not pass for none.
    model = "" if options.model is None else options.model or " "
    return replace(Request(**given), env=env, model=model, lora=_adapters(options.lora))


def _adapters(pairs: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, equals, source in (pair.partition("=") for pair in pairs):
        if not equals or adapters.setdefault(name.strip(), source) != source:
            message = "--lora takes NAME=ID_OR_FOLDER, and each name once."
            raise Refusal("usage", message, fix="For example: --lora tickets=/data/adapters/tickets")
    return adapters


def without(argv: Sequence[str], switches: Collection[str], valued: Collection[str]) -> list[str]:
    """`argv` less these flags. What follows `--` is vLLM's and stays."""
    kept: list[str] = []
    words = iter(argv)
    for word in words:
        if word == "--":
            return [*kept, word, *words]
        if word in valued:
            next(words, None)
        elif word not in switches and word.partition("=")[0] not in valued:
            kept.append(word)
    return kept


def with_flags(argv: Sequence[str], flags: Sequence[str]) -> list[str]:
    """For another runtime: without the flags that only the first one takes."""
    only = {"process": ["--image"], "--sudo": []}.get(flags[-1], ["--vllm"])
    is_runtime = flags[0] == "--runtime"
    words = without(argv, ["--sudo"] * is_runtime, ["--runtime"] * is_runtime + only)
    at = words.index("--") if "--" in words else len(words)
    return [*words[:at], *flags, *words[at:]]


def agreed(argv: Sequence[str], as_text: bool, yes: bool = False) -> list[str]:
    """The words for `up` after a plan was shown. A program also gets a timeout that an agent's shell call outlasts."""
    at = argv.index("--") if "--" in argv else len(argv)
    has_timeout = any(word.partition("=")[0] == "--timeout" for word in argv[:at])
    more = [*(["--yes"] if yes or not as_text else []), *([] if as_text or has_timeout else ["--timeout", "90"])]
    return [*argv[:at], *more, *argv[at:]]


def _typed(read: Callable[[str], Any]) -> Callable[[str], Any]:
    def typed(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return typed
