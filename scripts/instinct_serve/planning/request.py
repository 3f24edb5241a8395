"""What the user asked for, with vLLM's own spellings of our flags folded in."""

import dataclasses
import hashlib
import ipaddress
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from instinct_serve import shapes
from instinct_serve.arguments import Argument, Arguments, find, layer, parse_arguments, render, value_of, without
from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import ENGINES, RUNTIMES, Access
from instinct_serve.models.names import normalize_model
from instinct_serve.planning.batch import SLURM, check_words, sbatch_options, time_limit
from instinct_serve.planning.binds import Bind, read_bind
from instinct_serve.planning.lora_modules import MODULES, adapters_in, entries
from instinct_serve.recipes.references import is_image_path
from instinct_serve.user_text import SECRET_NAME, fault_among

USER = "user"
UNKNOWN = "running"  # the origin of a setting that was read from a container
TASKS = ("chat", "embed", "rerank")
RESTARTS = ("no", "unless-stopped", "always", "on-failure")
GOALS = ("latency", "throughput")
SLURM_FIELDS = ("partition", "account", "time", "sbatch", "module", "image_dir")
_MOST_GPUS = 1024
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{1,99}")
_ADAPTER = re.compile(r"\w[\w.:/@+-]{0,99}", re.ASCII)
_MOST_ADAPTERS = 256
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SAME_AS_OURS = {
    "--tensor-parallel-size": "tp",
    "--pipeline-parallel-size": "pp",
    "--data-parallel-size": "dp",
    "--port": "port",
}
_READ_FOR_THE_PLAN = (
    *("--max-model-len", "--max-num-batched-tokens", "--gpu-memory-utilization", "--kv-cache-dtype", "--hf-overrides"),
    *("--served-model-name", "--revision", "--quantization", "--speculative-config", "--enable-expert-parallel"),
    *("--runner", "--lora-modules", "--max-lora-rank", "--max-loras", "--config"),
)
_NEED_A_VALUE = set(_READ_FOR_THE_PLAN) - {"--enable-expert-parallel"}
_GROUP_FIX = "Give --host once for each node; the ranks and addresses follow from that."
_TLS_FIX = "Put a TLS proxy in front of the loopback port, or use the SSH tunnel."
_NOT_PASSED_ON = {
    "--model": "Name the model as the first argument.",
    "--host": "Use --expose [ADDRESS] to publish the port.",
    **dict.fromkeys(("--help", "-h"), "vLLM would print its help and exit. Put --help before `--` for this tool's."),
    "--uds": "Use --port.",
    "--api-key": "A command line shows it to every user. Set VLLM_API_KEY in your shell and use --expose.",
    "--hf-token": "A command line shows it to every user. Set HF_TOKEN in your shell.",
    "--grpc": "Only vLLM's HTTP server can be checked and guarded; leave it out.",
    "--ssl-keyfile": _TLS_FIX,
    "--ssl-certfile": _TLS_FIX,
    **dict.fromkeys(("--nnodes", "--node-rank", "--master-addr", "--master-port", "--headless"), _GROUP_FIX),
}


@dataclass(frozen=True)
class Request:
    """The planning flags as keywords. With no model, the default one is served."""

    model: str = ""
    variant: str | None = None
    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    gpus: Sequence[int] | None = None
    max_model_len: int | str | None = None
    port: int | None = None
    name: str | None = None
    image: str | None = None
    hf_cache: str | None = None
    interface: str | None = None
    env: Mapping[str, str | None] = field(default_factory=dict)  # None passes on a secret from this environment
    enable: Sequence[str] = ()
    disable: Sequence[str] = ()
    goal: str | None = None
    expose: str | bool | None = None  # an address, or True for all of them
    vllm_args: Sequence[str] = ()
    restart: str | None = None  # "no", or an engine's policy
    no_compile_cache: bool = False
    allow_nightly: bool = False
    offline: bool = False
    replace: bool = False
    force: bool = False
    gpu: str | None = None  # with the next two, hardware that is not at hand
    gpu_count: int | None = None
    nodes: int | None = None
    memory: float | None = None  # GiB of each GPU, which the user's other slices may then share
    task: str | None = None  # chat unless it is embed or rerank
    lora: Mapping[str, str] = field(default_factory=dict)  # each adapter's Hub id or folder, by its name
    mount: Sequence[str] = ()  # HOST[:CONTAINER][:rw]
    runtime: str | None = None  # Docker, or else Podman, unless one is named
    sudo: bool = False
    vllm: str | None = None  # the program, for the runtime `process`
    partition: str | None = None  # with the rest, for the runtime `slurm`
    account: str | None = None
    time: str | int | None = None  # as Slurm writes it, so a number is minutes
    sbatch: Sequence[str] = ()
    module: Sequence[str] = ()
    image_dir: str | None = None

    @property
    def describes_hardware(self) -> bool:
        """Under Slurm, `gpu` only says what the login node cannot."""
        return self.gpu is not None and self.runtime != SLURM

    @property
    def access(self) -> Access:
        return Access(self.runtime, self.sudo, self.vllm)

    def reached_by(self, access: Access) -> "Request":
        """Where it does not say so itself."""
        is_same = self.runtime in (None, access.runtime) or (self.runtime in ENGINES and access.runtime is None)
        return dataclasses.replace(self, **vars(self.access.over(access))) if is_same else self

    @cached_property
    def arguments(self) -> Arguments:
        length = [Argument("--max-model-len", (str(self.max_model_len),), USER)] if self.max_model_len else []
        raw = parse_arguments(self.vllm_args, USER)
        return layer(raw, length, [Argument(MODULES, entries(raw, self.lora), USER)] if self.lora else [])

    @property
    def binds(self) -> tuple[Bind, ...]:
        return tuple(map(read_bind, self.mount))

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, value in self.env.items() if value is not None}

    @property
    def passed_env(self) -> tuple[str, ...]:
        return tuple(name for name, value in self.env.items() if value is None)

    @property
    def address(self) -> str | None:
        return "0.0.0.0" if self.expose is True else None if self.expose in (None, False) else str(self.expose)

    @property
    def digest(self) -> str:
        """Equal for requests of the same server, whatever the recipes, the Hub and the free GPUs are today."""
        layout = [self.variant, self.tp, self.pp, self.dp, self.goal, sorted(self.enable), sorted(self.disable)]
        settings = [sorted(one.tokens() for one in self.arguments), sorted(self.env.items()), self.address]
        what = [self.model.lower(), self.image, self.allow_nightly, self.interface, layout, settings]
        what += [f"memory {self.memory:g}"] if self.memory else []
        what += [f"task {self.task}"] if self.task not in (None, "chat") else []
        what += sorted(f"mount {bind}" for bind in self.binds)
        what += [f"runtime {self.runtime} {self.vllm}"] if self.runtime not in (None, *ENGINES) else []
        if self.runtime == SLURM:
            what += [[self.gpu, self.gpu_count, self.nodes, *(getattr(self, name) for name in SLURM_FIELDS)]]
        return hashlib.sha256(json.dumps(what).encode()).hexdigest()[:16]

    @property
    def revision(self) -> str | None:
        return value_of(self.arguments, "--revision")


def typed(request: Request) -> Request:
    """With each field of its own type, and no text that must not be repeated."""
    given = {name: getattr(request, name) for name in Request.__dataclass_fields__}
    try:
        request = shapes.read(Request, given)
    except ValueError as error:
        raise Refusal("usage", f"In the request, {error}.", fix="Correct it.") from None
    if fault := fault_among(vars(request)):
        raise Refusal("usage", f"The request's {fault[0]}.", fix=fault[1])
    return request


def checked(request: Request) -> Request:
    """The request in its one spelling: vLLM's flags for the layout and the port become our own fields."""
    request = typed(request)
    raw = parse_arguments(request.vllm_args, USER)
    check_arguments(raw)
    folded: dict[str, Any] = {"vllm_args": tuple(render(without(raw, *_SAME_AS_OURS)))}
    for flag, name in _SAME_AS_OURS.items():
        if argument := find(raw, flag):
            folded[name] = whole_number(argument)
            _refuse_conflict(f"--{name}", getattr(request, name), flag, folded[name])
    if (raw_length := value_of(raw, "--max-model-len")) and request.max_model_len:
        _refuse_conflict("--max-model-len", str(request.max_model_len), "--max-model-len", raw_length)
    for variable, value in request.env.items():
        check_variable(variable, value is not None)
    request = replace(
        request,
        model=request.model and normalize_model(request.model),
        name=None if request.name is None else check_name(request.name.strip()),
        expose=None if request.address is None else check_address(request.address),
        gpus=None if request.gpus is None else tuple(sorted(request.gpus)),
        lora=_checked_adapters(request.lora, raw),
        mount=tuple(dict.fromkeys(map(str, request.binds))),
        **folded,
    )
    check_port(request.port or 1)
    _check_numbers(request)
    check_access(request.access, request.image)
    return _checked_for_slurm(request)


def _checked_for_slurm(request: Request) -> Request:
    image = request.image and request.image.strip()
    if request.runtime != SLURM:
        given = [f"--{name.replace('_', '-')}" for name in SLURM_FIELDS if getattr(request, name)]
        given += [f"{image[:120]!r} is not an image reference. An image file"] if image and is_image_path(image) else []
        if given:
            raise Refusal("usage", f"{given[0]} goes with --runtime slurm.", fix="Add that, or leave it out.")
        return request
    modules = tuple(name for words in request.module for name in words.replace(",", " ").split())
    partition, account = (word and word.strip() for word in (request.partition, request.account))
    for flag, words in {"--partition": [partition], "--account": [account], "--module": modules}.items():
        check_words(flag, words)
    return replace(
        request,
        image=image and image.removeprefix("docker://"),
        partition=partition,
        account=account,
        time=None if request.time is None else time_limit(request.time),
        sbatch=sbatch_options(request.sbatch),
        module=modules,
    )


def _checked_adapters(lora: Mapping[str, str], raw: Arguments) -> dict[str, str]:
    if len({*lora, *adapters_in(raw)}) > _MOST_ADAPTERS:
        raise Refusal("usage", f"At most {_MOST_ADAPTERS} adapters can be named.", fix="Serve them from two endpoints.")
    adapters = {}
    for name, source in lora.items():
        if not (isinstance(name, str) and _ADAPTER.fullmatch(name.strip())):
            fix = "Use up to 100 letters, digits and any of . _ - : / @ +, as in --lora tickets=/data/tickets."
            raise Refusal("usage", f"{str(name)[:120]!r} is no name for an adapter.", fix)
        try:
            adapters[name.strip()] = normalize_model(source)
        except Refusal as refusal:
            raise Refusal("usage", f"The adapter {name}: {refusal.message}", refusal.fix) from None
    return adapters


def _check_numbers(request: Request) -> None:
    def refuse_if(is_wrong: object, message: str, fix: str) -> None:
        if is_wrong:
            raise Refusal("usage", message, fix)

    for name in ("tp", "pp", "dp", "port", "gpu_count", "nodes", "max_model_len"):
        number = getattr(request, name)
        refuse_if(isinstance(number, int) and number < 1, f"{name} is {number}.", "Give a whole number of 1 or more.")
    refuse_if(request.task not in (None, *TASKS), f"{request.task!r} is not a task.", f"Use {', '.join(TASKS)}.")
    refuse_if(request.goal not in (None, *GOALS), f"{request.goal!r} is not a goal.", f"Use {' or '.join(GOALS)}.")
    refuse_if(
        request.restart not in (None, *RESTARTS), "That is no restart policy.", f"Use one of: {', '.join(RESTARTS)}."
    )
    if (memory := request.memory) is not None:
        refuse_if(not 1 < memory < 2**20, f"--memory is {memory:g}.", "Give a number of GiB above 1.")
        for flag in ("--gpu-memory-utilization", "--kv-cache-memory-bytes"):
            refuse_if(find(request.arguments, flag), f"--memory and {flag} both set vLLM's memory.", "Give only one.")
    gpus, count = request.gpus, request.gpu_count
    if gpus is not None:
        is_list = gpus and gpus[0] >= 0 and len(set(gpus)) == len(gpus)
        refuse_if(not is_list, "gpus is not a list of different numbers from 0.", "Use those that `detect` shows.")
        message = f"--gpu-count {count} has no GPU {gpus[-1]}: they are numbered from 0."
        refuse_if(request.gpu and count and gpus[-1] >= count, message, "Correct --gpus, or leave one of the two out.")
    message, fix = (
        "--gpu-count and --nodes go with --gpu, or with --runtime slurm.",
        "Add --gpu NAME; on a host, use --gpus 0,1.",
    )
    refuse_if(request.gpu is None and request.runtime != SLURM and (count or request.nodes), message, fix)
    too_many = (len(gpus or ()) or count or 1) * (request.nodes or 1) > _MOST_GPUS
    refuse_if(too_many, f"At most {_MOST_GPUS} GPUs can be planned for.", "Lower --gpu-count or --nodes.")


def check_access(access: Access, image: str | None = None) -> None:
    runtime = access.runtime
    if runtime not in (None, *RUNTIMES):
        raise Refusal("usage", f"{runtime!r:.60} is not a runtime.", fix=f"Use one of: {', '.join(RUNTIMES)}.")
    if access.sudo and runtime not in (None, *ENGINES):
        raise Refusal("usage", f"--sudo is for Docker and Podman; with {runtime}, vLLM runs as you.", "Leave it out.")
    if access.vllm is not None and not (runtime == "process" and re.fullmatch(r"[^\t\r\n]{1,1024}", access.vllm)):
        fix = "For example: --runtime process --vllm /opt/venv/bin/vllm"
        raise Refusal("usage", "--vllm takes a program's path, and goes with --runtime process.", fix)
    if image and runtime == "process":
        raise Refusal("usage", "A plain process has no image.", "Leave out --image. --vllm PATH names another vLLM.")


def check_arguments(arguments: Arguments) -> None:
    for argument in arguments:
        if argument.key in _NOT_PASSED_ON:
            raise Refusal("usage", f"vLLM's {argument.key} cannot be passed on.", fix=_NOT_PASSED_ON[argument.key])
        if argument.key in _NEED_A_VALUE and not argument.value:
            raise Refusal("usage", f"vLLM's {argument.key} has no value.", fix="Give it one, or leave it out.")
        watched = (*_NOT_PASSED_ON, *_SAME_AS_OURS, *_READ_FOR_THE_PLAN)
        if argument.key not in watched and (meant := [flag for flag in watched if flag.startswith(argument.key)]):
            message = f"vLLM would take {argument.flag} for an abbreviation, and the plan would miss it."
            raise Refusal("usage", message, fix=f"Write it in full: {' or '.join(meant)}.")


def whole_number(argument: Argument) -> int:
    if len(argument.values) != 1 or not re.fullmatch(r"[1-9][0-9]{0,8}", argument.values[0]):
        raise Refusal("usage", f"{argument.flag} needs one whole number of 1 or more.", fix="Correct its value.")
    return int(argument.values[0])


def _refuse_conflict(ours: str, our_value: object, theirs: str, their_value: object) -> None:
    if our_value is not None and our_value != their_value:
        message = f"{ours} {our_value} contradicts {theirs} {their_value} after `--`."
        raise Refusal("usage", message, fix="Give only one of them.")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise Refusal(
            "usage",
            f"{name[:120]!r} is not a container name.",
            fix="Use 2 to 100 letters, digits, dots, dashes or underscores, starting with a letter or digit.",
        )
    return name


def check_port(port: int) -> int:
    if not 0 < port < 2**16:
        raise Refusal("usage", f"{port} is not a port.", fix="Give --port a number from 1 to 65535.")
    return port


def check_address(address: str) -> str:
    try:
        return str(ipaddress.ip_address(address.strip().strip("[]")))
    except ValueError:
        raise Refusal(
            "usage",
            f"--expose takes an IP address of the host, not {address!r}.",
            fix="Name the model before --expose; with no address it publishes on all of them.",
        ) from None


def check_variable(name: str, has_value: bool) -> None:
    if not _VARIABLE.fullmatch(name):
        raise Refusal("usage", "--env needs NAME=VALUE, or NAME alone.", fix="For example: --env VLLM_ROCM_USE_AITER=0")
    if name.endswith("_VISIBLE_DEVICES"):
        message = f"{name} would hide the container's GPUs, which it numbers from 0."
        raise Refusal("usage", message, fix="Choose GPUs with --gpus 0,1.")
    if has_value and SECRET_NAME.search(name):
        raise Refusal(
            "usage",
            f"{name} looks like a secret, and its value would show in the plan and in process lists.",
            fix=f"Set {name} in your shell and give `--env {name}` with no value.",
        )


def default_name(model: str) -> str:
    slug = re.sub(r"[^a-z0-9.]+", "-", model.rstrip("/").rpartition("/")[2].lower()).strip("-.")
    return f"vllm-{slug[:80] or 'model'}"
