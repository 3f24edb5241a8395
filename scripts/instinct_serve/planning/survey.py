"""Gather the facts: the hosts, the recipes and the checkpoint, all at the same time."""

from collections.abc import Sequence
from concurrent.futures import Future

from instinct_serve import background
from instinct_serve.errors import Refusal
from instinct_serve.hardware import GIB
from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.probe import probe
from instinct_serve.hosts.target import Target
from instinct_serve.models.checkpoint import Checkpoint, Unreadable
from instinct_serve.models.hub import load_client
from instinct_serve.models.names import is_folder
from instinct_serve.models.sources import from_host, from_hub, load_checkpoint
from instinct_serve.models.token import hub_token
from instinct_serve.planning.connections import Connections
from instinct_serve.planning.placement import Site
from instinct_serve.planning.request import Request


class Survey:
    """Probes `targets` once, and reads each checkpoint once. With no target, the hardware is not at hand."""

    def __init__(self, request: Request, targets: Sequence[Target], connections: Connections) -> None:
        self._request = request
        self._targets = targets
        self._connections = connections
        self._on_hosts: dict[tuple[str, Target], Checkpoint | None] = {}
        self._reads: dict[str, Future[Checkpoint]] = {}
        if targets and not is_folder(request.model):
            if not request.offline and any(target.host for target in targets):
                background.start(load_client)
            # The look in the host's cache is quick and spares the Hub; the Hub then answers during the probe.
            self._on_host_if_readable(request.model, targets[0])
        self._start_reading(request.model)
        self.hosts = background.each(
            lambda t: probe(connections.to(t), t.label, request.hf_cache, request.model), targets
        )

    def checkpoint(self, model: str) -> Checkpoint:
        """Raises Unreadable where a launch may still work, and another Refusal where it cannot."""
        try:
            return self._start_reading(model).result()
        except Refusal as refusal:
            only_host_has_token = not hub_token() and self.hosts and all(host.has_token for host in self.hosts)
            if refusal.code == "gated_model" and only_host_has_token:
                message = f"{model} is gated, and only the GPU host has a token."
                raise Unreadable(message, "Set HF_TOKEN here too, so that access and fit are checked first.") from None
            raise

    def checkpoint_if_readable(self, model: str) -> Checkpoint | None:
        try:
            return self.checkpoint(model)
        except Unreadable:
            return None

    def sites(self, model: str) -> list[Site]:
        return background.each(lambda pair: self._site(model, *pair), zip(self._targets, self.hosts, strict=True))

    def _site(self, model: str, target: Target, host: Host) -> Site:
        if held := self._on_host_if_readable(model, target):
            return Site(target, host, held)
        wanted, free_gb = self.checkpoint_if_readable(model), host.hub_cache_free_gb
        if not (wanted and wanted.revision) or free_gb is None or free_gb * GIB > 2 * wanted.weight_bytes:
            return Site(target, host)
        snapshot = f"{host.hub_cache}/models--{wanted.model_id.replace('/', '--')}/snapshots/{wanted.revision}/"
        listed = self._connections.to(target).run(["find", "-L", snapshot, "-type", "f"]).stdout
        return Site(target, host, files_held=frozenset(line.removeprefix(snapshot) for line in listed.splitlines()))

    def _start_reading(self, model: str) -> Future[Checkpoint]:
        if model not in self._reads:
            self._reads[model] = background.start(lambda: self._read(model))
        return self._reads[model]

    def _read(self, model: str) -> Checkpoint:
        revision, offline = self._request.revision, self._request.offline
        if not self._targets:
            return load_checkpoint(model, revision=revision, offline=offline)
        return self._on_host(model, self._targets[0]) or from_hub(model, revision, offline)

    def _on_host(self, model: str, target: Target) -> Checkpoint | None:
        key = model if is_folder(model) else model.lower(), target
        if key not in self._on_hosts:
            shell = self._connections.to(target)
            self._on_hosts[key] = from_host(
                model, shell, self._request.hf_cache, self._request.revision, self._request.model
            )
        return self._on_hosts[key]

    def _on_host_if_readable(self, model: str, target: Target) -> Checkpoint | None:
        try:
            return self._on_host(model, target)
        except Unreadable:
            return None
