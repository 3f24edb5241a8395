"""Gather the facts: the hosts, the recipes and the checkpoints, all at the same time. Nothing is changed."""

import os
import posixpath
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import TypeVar

from instinct_serve import background
from instinct_serve.arguments import render
from instinct_serve.errors import Refusal
from instinct_serve.formats.fixes import remembered_fixes
from instinct_serve.hardware import GIB
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.facts import Access
from instinct_serve.hosts.paths import look_at, read_file
from instinct_serve.hosts.target import Target
from instinct_serve.models.checkpoint import Checkpoint, Unreadable
from instinct_serve.models.companions import Companion, companion_on_host, companion_on_hub
from instinct_serve.models.hub import load_client
from instinct_serve.models.names import DEFAULT_MODEL, is_folder
from instinct_serve.models.sources import from_host, from_hub, load_checkpoint
from instinct_serve.models.token import hub_token
from instinct_serve.planning.batch import SLURM
from instinct_serve.planning.companions import companions_of
from instinct_serve.planning.config_file import with_config
from instinct_serve.planning.explain import with_suggestions
from instinct_serve.planning.facts import Facts, HostFacts, Missing
from instinct_serve.planning.host_files import paths_to_check
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.request import Request, checked, typed
from instinct_serve.planning.reservations import own_reservations
from instinct_serve.recipes.catalog import load_catalog
from instinct_serve.recipes.references import is_image_path
from instinct_serve.runtimes import inspect_host
from instinct_serve.working_folder import from_working_folder

Decision = TypeVar("Decision")


def configured(request: Request, targets: Sequence[Target], connections: Connections | None = None) -> Request:
    """With the settings of vLLM's --config file, which lies on the first host."""

    def read(path: str, most_bytes: int) -> bytes | None:
        with nullcontext(connections) if connections else closing(Connections()) as opened:
            return read_file(opened.to(targets[0] if targets else None), path, most_bytes)

    return with_config(typed(request), read)


def completed(request: Request, targets: Sequence[Target], connections: Connections | None = None) -> Request:
    """The request, checked, with what this machine adds: the default model, a Hub mirror and the working folder."""
    request = configured(request, targets, connections)
    if endpoint := os.environ.get("HF_ENDPOINT", "").strip():
        # A mirror's address may hold a password.
        request = replace(request, env={"HF_ENDPOINT": None if "@" in endpoint else endpoint, **request.env})
    try:
        request = checked(replace(request, model=request.model or DEFAULT_MODEL))
    except Refusal as refusal:
        if refusal.code != "model_not_found":
            raise
        raise with_suggestions(refusal, load_catalog(offline=True), request.model) from None
    if request.runtime == SLURM:
        request = _with_whole_paths(request, targets)
    if any(target.host for target in targets):
        return request
    request = from_working_folder(request)
    if request.hf_cache and not request.hf_cache.startswith("~"):
        # An engine reads a relative path as a volume's name, and a saved plan may be launched from another folder.
        return replace(request, hf_cache=os.path.abspath(request.hf_cache))
    return request


def _with_whole_paths(request: Request, targets: Sequence[Target]) -> Request:
    """A job runs in another folder, and a saved plan may be launched from one."""
    image = request.image if request.image and is_image_path(request.image) else None
    folder = os.getcwd() if not any(target.host for target in targets) else "~"

    def whole(path: str) -> str:
        return posixpath.normpath(path if path.startswith("~/") else posixpath.join(folder, path))

    return replace(
        request,
        image=whole(image) if image else request.image,
        image_dir=request.image_dir and whole(request.image_dir),
    )


def inspect_hosts(
    targets: Sequence[Target],
    connections: Connections,
    hf_cache: str | None = None,
    model: str = "",
    access: Access | None = None,
) -> tuple[HostFacts, ...]:
    wanted = (access or Access()).over(connections.access)

    def inspect(target: Target) -> HostFacts:
        return HostFacts(target, inspect_host(connections.to(target), target.label, hf_cache, model, wanted))

    return tuple(background.each(inspect, targets))


def gather_for(plan: Plan, targets: Sequence[Target], connections: Connections) -> Facts:
    """For a plan that is made already, and so needs no recipe."""
    spec, offline = plan.spec, plan.placement.offline
    request = Request(spec.model, hf_cache=spec.hf_cache, vllm_args=render(spec.arguments), offline=offline)
    gatherer = Gatherer(request.reached_by(plan.access), targets, connections, with_recipes=False)

    def need_all(facts: Facts) -> None:
        facts.need(spec.model)
        facts.need_companions(*companions_of(spec))
        facts.need_paths(*paths_to_check(spec))

    gatherer.answer(need_all)
    return gatherer.facts


class Gatherer:
    """Probes `targets` once, and reads each checkpoint once. With no target, the hardware is not at hand."""

    def __init__(
        self, request: Request, targets: Sequence[Target], connections: Connections, with_recipes: bool = True
    ) -> None:
        self._request, self._targets, self._connections = request, targets, connections
        self._reads: dict[str, Future[Checkpoint]] = {}
        self._on_hosts: dict[tuple[str, Target], Checkpoint | None] = {}
        catalog = background.start(lambda: load_catalog(request.offline) if with_recipes else Facts().catalog)
        if targets and not is_folder(request.model):
            if not request.offline and any(target.host for target in targets):
                background.start(load_client)
            # The look in the host's cache is quick and spares the Hub; the Hub then answers during the probe.
            self._on_host(request.model, targets[0])
        self._start_reading(request.model)
        hosts = inspect_hosts(targets, connections, request.hf_cache, request.model, request.access)
        has_gpus = all(
            one.host.gpus or one.host.node_kinds for one in hosts
        )  # otherwise the refusal need not wait for a sync
        known = catalog.result() if has_gpus else Facts().catalog
        self.facts = Facts(hosts, known, remembered_fixes(), has_token=hub_token() is not None)
        if with_recipes and any(own_reservations(one.host) for one in hosts):
            from instinct_serve.formats import records

            self.facts = replace(self.facts, launched={one.jobs[0].id: one.plan for one in records.named()})

    def answer(self, decide: Callable[[Facts], Decision]) -> Decision:
        """Decide, gathering each checkpoint and path that the decision turns out to need."""
        while True:
            try:
                return decide(self.facts)
            except Missing as missing:
                for model, reading in [(model, self._start_reading(model)) for model in missing.models]:
                    self._add(model, reading)
                for wanted in missing.companions:
                    self._add_companion(wanted)
                if missing.paths:
                    self._add_paths(missing.paths)

    def _add_paths(self, paths: Sequence[str]) -> None:
        targets = self._targets or [Target()]
        seen = background.each(lambda target: look_at(self._connections.to(target), target.label, paths), targets)
        found = {path: tuple(on_host[path] for on_host in seen) for path in paths}
        self.facts = replace(self.facts, paths={**self.facts.paths, **found})

    def _add_companion(self, wanted: Companion) -> None:
        asked, hosts = self._request, self.facts.hosts
        found: Checkpoint | Refusal
        try:
            shells = [self._connections.to(target) for target in self._targets or [Target()]]
            held = [companion_on_host(wanted, shell, asked.hf_cache, asked.model) for shell in shells]
            hosts = tuple(
                replace(one, companions=one.companions | {wanted}) if copy else one
                for one, copy in zip(hosts, held, strict=False)
            )
            # Only the Hub lists the files for a host that lacks them.
            found = (all(held) and held[0]) or companion_on_hub(wanted, asked.offline)
        except Refusal as refusal:
            if refusal.code == "host_unreachable":
                raise
            found = refusal
        self.facts = replace(self.facts, hosts=hosts, companions={**self.facts.companions, wanted: found})

    def _add(self, model: str, reading: Future[Checkpoint]) -> None:
        found: Checkpoint | Refusal
        hosts = self.facts.hosts
        try:
            found = checkpoint = reading.result()
            hosts = tuple(background.each(lambda one: self._with_copy(one, checkpoint), hosts))
        except Refusal as refusal:
            if refusal.code == "host_unreachable":
                raise
            found = refusal
        names = (model, found.model_id) if isinstance(found, Checkpoint) else (model,)
        self.facts = replace(
            self.facts, hosts=hosts, checkpoints={**self.facts.checkpoints, **dict.fromkeys(names, found)}
        )

    def _with_copy(self, one: HostFacts, wanted: Checkpoint) -> HostFacts:
        model, free_gb = wanted.model_id, one.host.hub_cache_free_gb
        if held := self._on_host(model, one.target):
            return replace(one, checkpoints={**one.checkpoints, model: held})
        if not wanted.revision or free_gb is None or free_gb * GIB > 2 * wanted.weight_bytes:
            return one
        snapshot = f"{one.host.hub_cache}/models--{model.replace('/', '--')}/snapshots/{wanted.revision}/"
        listed = self._connections.to(one.target).run(["find", "-L", snapshot, "-type", "f"]).stdout
        files = frozenset(line.removeprefix(snapshot) for line in listed.splitlines())
        return replace(one, files_held={**one.files_held, model: files})

    def _start_reading(self, model: str) -> Future[Checkpoint]:
        if model not in self._reads:
            self._reads[model] = background.start(lambda: self._read(model))
        return self._reads[model]

    def _read(self, model: str) -> Checkpoint:
        revision, offline = self._request.revision, self._request.offline
        if not self._targets:
            return load_checkpoint(model, revision=revision, offline=offline)
        if is_folder(model):
            return load_checkpoint(model, shell=self._connections.to(self._targets[0]))
        return self._on_host(model, self._targets[0]) or from_hub(model, revision, offline)

    def _on_host(self, model: str, target: Target) -> Checkpoint | None:
        key, asked = (model if is_folder(model) else model.lower(), target), self._request
        if key not in self._on_hosts:
            try:
                shell = self._connections.to(target)
                self._on_hosts[key] = from_host(model, shell, asked.hf_cache, asked.revision, asked.model)
            except Unreadable:
                self._on_hosts[key] = None
        return self._on_hosts[key]
