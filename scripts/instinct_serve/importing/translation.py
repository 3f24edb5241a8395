"""A server as a service of a stack file. Whatever has no place there becomes a finding."""

import ipaddress
import posixpath
import re
from dataclasses import replace
from typing import Any

from instinct_serve.arguments import Argument, Arguments, find, render, value_of, without
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.importing.batch import job_keys
from instinct_serve.importing.found import Bind, Finding, bind_of, is_variable, is_within, located, on_host
from instinct_serve.importing.review import is_cuda_image
from instinct_serve.importing.service import Service
from instinct_serve.importing.unknowns import cause_in, is_known, require_known, spelled
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.names import is_hub_id
from instinct_serve.planning.binds import read_bind
from instinct_serve.planning.container import GUARD, INNER_HUB_CACHE
from instinct_serve.planning.path_values import PathValue, with_paths
from instinct_serve.planning.plan import API_KEY
from instinct_serve.planning.request import RESTARTS, check_arguments, check_variable
from instinct_serve.recipes.blacklist import kind_by_architecture, kind_by_name
from instinct_serve.recipes.names import is_removed_flag
from instinct_serve.recipes.references import is_image_path, is_image_reference
from instinct_serve.versions import image_version

_OWN_KEYS = {"--pipeline-parallel-size": "pp", "--data-parallel-size": "dp", "--max-model-len": "max_model_len"}
_CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME")
_TASKS = {"embed": "embed", "embedding": "embed", "score": "rerank", "classify": "rerank"}
_ORDER = (
    "model task image tp pp dp gpus max_model_len port expose restart "
    "runtime sudo partition account time sbatch module hf_cache lora mount env args"
)


def translated(service: Service, checkpoint: Checkpoint | None, base: str) -> tuple[dict[str, Any], list[Finding]]:
    """`base` is the folder that the input's relative paths start from."""
    translation = _Translation(service, base)
    return translation.entry(checkpoint), translation.findings


class _Translation:
    def __init__(self, service: Service, base: str) -> None:
        self._service, self._container, self._base = service, service.container, base
        self._replaced: set[Bind] = set()  # the mounts that a host path or hf_cache now stands for
        self._needed: set[Bind] = set()
        self.findings: list[Finding] = []

    def entry(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        service = self._service
        arguments = self._arguments()
        keys: dict[str, Any] = {"model": self._model(), "image": self._image(), "tp": service.tp, "port": service.port}
        keys |= {
            "task": self._task(checkpoint),
            "expose": self._expose(),
            "restart": self._restart(),
            **self._runtime(),
        }
        for flag, key in _OWN_KEYS.items():
            if re.fullmatch("[1-9][0-9]{0,8}", value := value_of(arguments, flag) or ""):
                keys[key], arguments = int(value), without(arguments, flag)
        if keys["model"] != service.model and not find(arguments, "--served-model-name"):
            # Clients ask for the model by the path that vLLM was given.
            arguments = (*arguments, Argument("--served-model-name", (service.model,)))
        modules = find(arguments, "--lora-modules")
        if modules and modules.values and all(re.fullmatch(r"[\w.-]+=[^,]+", one) for one in modules.values):
            keys["lora"], arguments = dict(one.split("=", 1) for one in modules.values), without(arguments, modules.key)
        keys["gpus"] = self._gpus((service.tp or 0) * keys.get("pp", 1) * keys.get("dp", 1))
        keys |= {"hf_cache": self._cache(), "env": self._env(), "mount": self._mounts(), "args": render(arguments)}
        return {key: keys[key] for key in _ORDER.split() if keys.get(key)}

    def _note(self, what: str, why: str) -> None:
        self.findings.append(Finding(what, why))

    def _runtime(self) -> dict[str, Any]:
        service, container = self._service, self._container
        if service.job is None and container:
            return {"runtime": "podman" if container.engine == "podman" else None, "sudo": container.sudo}
        if service.job is None:
            return {}
        keys, left = job_keys(service.job)
        if left:
            self._note("#SBATCH", f"The plan sizes and names the job itself, so it leaves out {', '.join(left[:12])}.")
        if container is None:
            self._note("runtime", "In a job, the stack runs vLLM from an image under Apptainer, not from your install.")
        return {"runtime": "slurm", **keys, "module": [*dict.fromkeys(service.modules)] if container else None}

    def _model(self) -> str:
        model, container = self._service.model, self._container
        if is_hub_id(model) or "://" in model:
            return model
        if model.startswith(("/", "~")) or "/" in model or model == ".":
            return self._placed(PathValue("model", model))
        if container and bind_of(located(model, self._service.folder), container):
            return self._placed(PathValue("model", model))
        return model

    def _placed(self, value: PathValue) -> str:
        whole = located(value.path, self._service.folder)
        bind, path = bind_of(whole, self._container), on_host(whole, self._container)
        # Only what vLLM reads is mounted by itself, and an extra setting's folder may well be written to.
        if value.is_written or "extra" in value.setting:
            self._needed |= {bind} if bind else set()
            if not bind and value.is_written:
                self._note(value.setting, "vLLM writes there inside the container only. Add a `mount` with :rw.")
            return whole if is_known(whole) else value.path
        if path is None:
            if bind or value.setting == "model":
                where = "a named volume, which a stack cannot mount" if bind else "the image, not on the host"
                self._note(value.setting, f"{value.path} lies in {where}. Put its path on the host into the stack.")
            return value.path
        require_known([path], f"The host's path for {value.setting}")
        self._replaced |= {bind} if bind else set()
        return self._absolute(path)

    def _absolute(self, path: str) -> str:
        if not path.startswith("."):
            return path
        self._note("relative paths", f"They were taken to start at {self._base}. Correct them if the host differs.")
        return located(path, self._base)

    def _arguments(self) -> Arguments:
        image, kept = self._service.image, []
        version = image_version(image or "")
        for argument in self._service.arguments:
            advice = bundled("user_settings")["instead"].get(argument.flag, "Leave it out")
            can_go = advice.startswith("Leave it out") or (argument.flag == "--task" and argument.value in _TASKS)
            if can_go and (version or not image) and is_removed_flag(argument.flag, version):
                self._note(argument.flag, "The stack does without it.")
            elif argument.tokens() != GUARD.tokens():
                kept += self._passed_on(argument)
        return tuple(kept)

    def _passed_on(self, argument: Argument) -> list[Argument]:
        try:
            check_arguments((argument,))
            with_paths(argument, lambda value: value.path)
        except Refusal as refusal:
            self._note(argument.key, f"It is left out. {refusal.message} {refusal.fix}")
            return []
        return [with_paths(argument, self._placed)]

    def _image(self) -> str | None:
        image = self._service.image
        if self._container and not image:
            self._note("image", "It is built from a Dockerfile. Build it, and put its name into the stack.")
        elif image and self._service.job is not None and is_image_path(image) and not image.endswith(".sqsh"):
            return self._absolute(image)
        elif image and (not is_image_reference(image) or image.endswith((".sif", ".sqsh"))):
            self._note("image", "The stack's runtime cannot run it, so the plan chooses an image.")
            return None
        return None if image and is_cuda_image(image) else image

    def _task(self, checkpoint: Checkpoint | None) -> str | None:
        arguments = self._service.arguments
        stated = value_of(arguments, "--convert") or value_of(arguments, "--task") or ""
        if stated == "generate" or value_of(arguments, "--runner") == "generate":
            return None
        kind = kind_by_architecture(checkpoint.architectures if checkpoint else ())
        named = kind_by_name(self._service.model, {})
        task = _TASKS.get(stated) or (named or {}).get("task") or (kind or {}).get("task")
        if not task and value_of(arguments, "--runner") == "pooling":
            self._note("--runner", "Add `task: embed` or `task: rerank` to the stack: the input does not say which.")
        return task

    def _expose(self) -> str | bool | None:
        service = self._service
        if service.job is not None and not service.is_open:
            self._note("expose", "In a job, the stack opens the port to the cluster, with a key.")
        if service.job is not None or not service.is_open:
            return None
        if any(argument.key.startswith("--ssl-") for argument in service.arguments):
            self._note("expose", "The stack has no TLS, so it keeps the port on loopback.")
            return None
        host = service.address or ""
        try:
            address = str(ipaddress.ip_address(host))
        except ValueError:
            what = "not an IP address" if is_known(host) else f"not known without {cause_in(host)}"
            self._note("--host", f"It is {what}, so the stack keeps the port on loopback. See `expose`.")
            return None
        return address == "0.0.0.0" or address

    def _restart(self) -> str | None:
        policy = (self._container and self._container.option("--restart")) or ""
        if policy and policy not in RESTARTS:
            self._note("--restart", f"A stack takes only {', '.join(RESTARTS)}, with no limit on the tries.")
        return next((one for one in RESTARTS if policy.partition(":")[0] == one), None)

    def _gpus(self, needed: int) -> list[int] | None:
        given = {name: value for name, value in self._service.env.items() if name.endswith("_VISIBLE_DEVICES")}
        lists = {value or "" for value in given.values()}
        is_plain = len(lists) == 1 and re.fullmatch(r"[0-9]{1,3}(,[0-9]{1,3})*", next(iter(lists)))
        numbers = sorted({int(number) for number in next(iter(lists)).split(",")}) if is_plain else []
        # Among single device files, the numbers start again from 0.
        options = self._container.options if self._container else ()
        is_whole_host = not any(value.startswith("/dev/dri/") for _, value in options)
        is_usable = bool(numbers) and len(numbers) == needed and is_whole_host and self._service.job is None
        for name in given:
            if is_usable:
                self._note(name, "It became `gpus`, which counts in PCI order. HIP's order can differ: see `detect`.")
            elif numbers and len(numbers) < needed:
                self._note(name, f"It shows {len(numbers)} of the {needed} GPUs needed. The stack takes free ones.")
            else:
                self._note(name, "It is left out, so the stack takes free GPUs. `gpus` picks them by number.")
        return numbers if is_usable else None

    def _cache(self) -> str | None:
        env, container = self._service.env, self._container
        name = next((name for name in _CACHE_VARIABLES if name in env), None)
        if name and not env[name]:
            self._note(name, "If it names the model cache, put that folder into `hf_cache`.")
            return None
        if name is None and (container is None or container.shares_host):
            return None
        inner = posixpath.join(env[name] or "", "hub" * (name == "HF_HOME")) if name else INNER_HUB_CACHE
        inner = located(inner, self._service.folder)
        bind, path = bind_of(inner, container), on_host(inner, container)
        if path is None or not is_known(path):
            if bind:
                where = f"needs {cause_in(path)}" if path else "is a named volume"
                self._note("hf_cache", f"The model cache {where}. Name its folder, or the weights are fetched again.")
                self._replaced.add(bind)
            return None
        self._replaced |= {bind} if bind else set()
        return None if path == "~/.cache/huggingface/hub" else self._absolute(path)

    def _env(self) -> dict[str, str | None]:
        env: dict[str, str | None] = {}
        is_hosts = self._container is None or self._container.shares_host
        for name, value in self._service.env.items():
            if name in _CACHE_VARIABLES or name.endswith("_VISIBLE_DEVICES") or is_variable("hub_token", name):
                continue
            if is_hosts and is_variable("of_the_host", name):
                self._note(name, "It describes the host, and would mislead a container. It is left out.")
                continue
            if re.search("_SOCKET_IFNAME$|^VLLM_HOST_IP$", name) and value not in ("lo", "127.0.0.1"):
                self._note(
                    name, "It names the host's network, which the stack's container does not share. It is left out."
                )
                continue
            try:
                check_variable(name, value is not None)
            except Refusal as refusal:
                self._note(name, f"It is left out. {refusal.message}")
                continue
            env[name] = value
            paths = [path for path in (value or "").split(":") if re.match(r"/[^/]|~/|\./", path)]
            binds = [bind_of(located(path, self._service.folder), self._container) for path in paths]
            self._needed |= set(filter(None, binds))
            if is_hosts and None in binds and is_variable("for_the_server", name):
                self._note(name, "It names a path on the host. The container reaches that only with a `mount`.")
        return env | ({API_KEY: None} if self._service.has_key else {})

    def _mounts(self) -> list[str]:
        mounts = []
        for bind in self._container.binds if self._container else ():
            if bind in self._replaced and bind not in self._needed:
                continue
            what = spelled(bind.source or bind.target)
            text = ":".join([bind.source, *[bind.target] * (bind.target != bind.source), *["rw"] * bind.writable])
            if bind.is_volume:
                self._note(what, "A stack mounts paths on the host, not volumes, so it is left out.")
            elif not is_known(text):
                self._note(what, f"This mount needs {cause_in(text)}. It is left out.")
            elif bind.source.endswith((".sock", "/run/docker")):
                self._note(what, "A socket of the host gives the container power over it. It is left out.")
            elif re.search(bundled("importing")["own_folders"], bind.target) or is_within(INNER_HUB_CACHE, bind.target):
                self._note(what, f"The launch provides {bind.target} itself, so this mount is left out.")
            else:
                try:
                    mounts.append(str(replace(read_bind(text), source=self._absolute(bind.source))))
                except Refusal as refusal:
                    self._note(what, f"This mount is left out. {refusal.message}")
        return mounts
