"""What `up`, `wait` and `status` say of a launch: its state, and how to call it."""

import json
import re
import shlex
import shutil
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from instinct_serve.diagnosis.load import advice
from instinct_serve.errors import Refusal
from instinct_serve.formats.plans import changes_to_json
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch, Step
from instinct_serve.planning.container import host_origin, url_host
from instinct_serve.planning.plan import LOOPBACK

_EVERY_ADDRESS = ("0.0.0.0", "::")
_LEAST_SHARE_OF_PREDICTED = 0.8


@dataclass(frozen=True)
class Status:
    """Where a launch stood when it was looked at."""

    launch: Launch = field(repr=False)
    api_key: str | None = field(default=None, repr=False)
    steps: tuple[Step, ...] = ()
    warnings: tuple[str, ...] = ()
    reused: bool = False
    health: str | None = None  # ok, hung, crash_looping or unreachable; None while it starts
    restarts: int = 0
    last_crash: Mapping[str, Any] | None = None
    metrics: Mapping[str, Any] | None = None
    time_left_s: int | None = None  # of a Slurm job
    needs_wait: bool = False  # it has failed, and `wait` has yet to clean up or try again

    @property
    def name(self) -> str:
        return self.launch.plan.name

    @property
    def state(self) -> str:
        """starting, ready or failed."""
        return self.launch.state

    @property
    def served_model_name(self) -> str:
        return self.launch.checks.get("served_model_name") or self.launch.plan.spec.served_name

    @property
    def base_url(self) -> str:
        plan = self.launch.plan
        if plan.nodes[0].batch:  # a compute node is within reach only from inside its cluster
            return (
                f"http://{LOOPBACK}:{plan.placement.port}/v1"
                if self.launch.targets[0].host
                else f"{host_origin(plan)}/v1"
            )
        return base_url_of(self.launch.targets[0], plan.spec.address, plan.placement.port)

    @property
    def error(self) -> Refusal | None:
        failure = self.launch.failure
        return Refusal(failure["code"], failure["message"], failure["fix"]) if self.state == "failed" else None

    @property
    def rolled_back(self) -> bool:
        """A change has failed, and the server from before it answers again."""
        return self.state == "failed" and self.launch.failure.get("rolled_back", False)

    @property
    def is_well(self) -> bool:
        return (self.state, self.health) == ("ready", "ok")

    def to_row(self) -> dict[str, Any]:
        """Its entry in a list of endpoints."""
        plan = self.launch.plan
        place = {
            "host": self.launch.targets[0].host,
            "gpus": [*plan.nodes[0].gpus],
            "port": plan.placement.port or None,
            **({"memory_gb": plan.spec.memory_gb} if plan.spec.memory_gb else {}),
            **({"task": plan.spec.task} if plan.spec.task != "chat" else {}),
        }
        if plan.nodes[0].batch:
            job = self.launch.jobs[0]
            place |= {"job_id": job.slurm_id or None, "node": job.node or None, "time_left_s": self.time_left_s}
        vitals: dict[str, Any] = {"health": self.health, "restarts": self.restarts, "metrics": self.metrics}
        vitals |= {"last_crash": self.last_crash} if self.last_crash else {}
        vitals |= {"advice": said} if self.metrics and (said := advice(self.metrics)) else {}
        vitals |= {"cause": self.launch.failure["cause"]} if self.error else {}
        return {"name": self.name, "state": self.state, "model_id": plan.spec.model, **place, **vitals}

    def to_dict(self) -> dict[str, Any]:
        """What `status NAME` prints, less `next`."""
        launch, plan = self.launch, self.launch.plan
        result = self.to_row() | {
            "served_model_name": self.served_model_name,
            "base_url": None if plan.nodes[0].batch and not plan.nodes[0].address else self.base_url,
            "api_key": None if self.error else self.api_key,
            "tensor_parallel_size": plan.spec.tp,
            "max_model_len": launch.checks.get("max_model_len") or plan.explanation.max_model_len,
            "product": plan.placement.hardware.product,
            "curl": self._curl() if self.state == "ready" else None,
            "changes": changes_to_json(plan.explanation.changes),
            "warnings": list(self.warnings),
        }
        if plan.spec.adapters:
            result["adapters"] = list(plan.spec.adapters)
        if plan.explanation.differences:
            result["differences"] = list(plan.explanation.differences)
        if plan.is_group:
            pairs = zip(launch.targets, plan.nodes, strict=True)
            result["nodes"] = [{"host": target.host, "gpus": list(node.gpus)} for target, node in pairs]
        if error := self.error:
            result |= _picked(launch.failure, "cause", "evidence", "failed_host", "log", "offer", "report")
            result |= _picked(launch.failure, "rolled_back") | error.to_json()
        else:
            result |= self._ready() if self.state == "ready" else self._starting()
        return result | ({"reused": True} if self.reused else {})

    def _starting(self) -> dict[str, Any]:
        steps = self.steps
        fraction = steps[0].fraction if steps else None
        return {
            "phase": steps[0].phase if steps else "starting",
            "progress": "; ".join(f"{step.phase}: {step.text}" if len(steps) > 1 else step.text for step in steps),
            "fraction": None if fraction is None else round(fraction, 3),
        }

    def _ready(self) -> dict[str, Any]:
        plan, checks = self.launch.plan, self.launch.checks
        fit, warnings = plan.explanation.fit or {}, [*self.warnings, *checks.get("warnings", ())]
        if 0 < (checks.get("logged_gb") or 0) < _LEAST_SHARE_OF_PREDICTED * fit.get("remaining_for_kv_gb", 0):
            warnings.append("vLLM has much less KV cache than predicted, so fewer requests fit at once than planned.")
        return {
            **self._tunnel(),
            **_picked(checks, "answer", "tool_call_parsed", "checks", "verified_tokens"),
            "kv_cache": {
                "predicted_gb": fit.get("remaining_for_kv_gb") if fit.get("kv_cache_tokens") != 0 else None,
                "logged_gb": checks.get("logged_gb"),
                "predicted_tokens": fit.get("kv_cache_tokens"),
                "logged_tokens": checks.get("logged_tokens"),
            },
            "warnings": warnings,
        }

    def _example(self) -> tuple[str, dict[str, Any]]:
        plan = self.launch.plan
        if plan.spec.task == "embed":
            return "/v1/embeddings", {"input": "Hello"}
        if plan.spec.task == "rerank":
            return "/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}
        chat, most = self.launch.checks.get("chat", True), min(512, (plan.explanation.max_model_len or 1024) // 2)
        prompt = {"messages": [{"role": "user", "content": "Hello"}]} if chat else {"prompt": "Hello"}
        return f"/v1/{'chat/' if chat else ''}completions", {**prompt, "max_tokens": most}

    def _tunnel(self) -> dict[str, str]:
        plan, head = self.launch.plan, self.launch.targets[0]
        node = plan.nodes[0]
        if node.batch:  # on a login node, too, the user's own machine is another
            login = head if head.host else Target(f"{node.owner}@{socket.gethostname()}")
            return {"tunnel": tunnel_to(login, node.address, plan.placement.port)}
        return {"tunnel": tunnel_to(head, plan.spec.address, plan.placement.port)} if head.host else {}

    def _curl(self) -> str:
        """Runs as printed on the user's machine. printf is built into the shell, so no process list shows the key."""
        plan, head, key = self.launch.plan, self.launch.targets[0], self.api_key
        path, fields = self._example()
        url, body = host_origin(plan) + path, json.dumps({"model": self.served_model_name, **fields})
        headers = ["-H", "Content-Type: application/json", *(["-H", "@-"] if key else [])]
        line = shlex.join(["curl", "-sS", "--noproxy", "*", url, *headers, "-d", body])
        if head.host:
            # Double quotes keep it readable; an interactive shell would expand `!` in them.
            quoted = shlex.quote(line) if "!" in line else '"' + re.sub(r'([\\"$`])', r"\\\1", line) + '"'
            line = f"{shlex.join(['ssh', *head.ssh_words()])} {quoted}"
        return f"printf '%s\\n' {shlex.quote(f'Authorization: Bearer {key}')} | {line}" if key else line


def _picked(source: Any, *keys: str) -> dict[str, Any]:
    return {key: source[key] for key in keys if key in source}


def base_url_of(head: Target, address: str, port: int) -> str:
    """A remote loopback port is reached through the tunnel, at the same number."""
    if head.host and address in _EVERY_ADDRESS:
        return f"http://{url_host(_real_name(head))}:{port}/v1"
    return f"http://{_on_its_host(address)}:{port}/v1"


def tunnel_to(head: Target, address: str, port: int) -> str:
    return shlex.join(["ssh", "-N", "-L", f"{port}:{_on_its_host(address)}:{port}", *head.ssh_words()])


def _on_its_host(address: str) -> str:
    return url_host({"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address))


def _real_name(head: Target) -> str:
    """An ssh_config alias means nothing to an HTTP client."""
    *flags, destination = head.ssh_words()
    argv = ["ssh", "-G", *flags, "--", destination]
    settings = ""
    if shutil.which("ssh"):
        settings = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False).stdout
    found = re.search(r"^hostname (\S+)$", settings, re.MULTILINE)
    return found[1] if found else destination.rpartition("@")[2]
