"""A stack as one file for Compose or Kubernetes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instinct_serve.planning.container import container_of, host_origin
from instinct_serve.planning.plan import API_KEY, LOOPBACK, Plan
from instinct_serve.planning.stack.declared import GATEWAY, Gateway, Stack
from instinct_serve.planning.stack.routes import Route, names_of
from instinct_serve.runtimes import compose, kubernetes
from instinct_serve.runtimes.exports import Export
from instinct_serve.runtimes.gateway import START, USER, Table, environment
from instinct_serve.runtimes.yaml_text import yaml_text


@dataclass(frozen=True)
class StackExport:
    services: Mapping[str, Export]
    text: str
    has_gateway: bool
    warnings: tuple[str, ...]

    @property
    def secrets(self) -> list[str]:
        own = (name for one in self.services.values() for name in container_of(one.plan, 0).secret_names)
        return list(dict.fromkeys([*own, *[API_KEY] * self.has_gateway]))

    def command(self, path: str) -> str | None:
        return next(iter(self.services.values())).command(path)


def stack_export(stack: Stack, exports: Mapping[str, Export], tool: str) -> StackExport:
    plans, gateway = {name: one.plan for name, one in exports.items()}, stack.gateway
    if tool == "compose":
        documents, note = [_compose_file(stack, plans)], f"The gateway's key is {API_KEY}, from Compose's environment."
    else:
        documents = [one for plan in plans.values() for one in kubernetes.kubernetes_objects(plan)]
        name = kubernetes.valid_name(stack.gateway_name)
        documents += _gateway_objects(name, gateway, plans) if gateway else []
        note = f"The gateway starts once a Secret named {name} holds {API_KEY}. A service's own key must be the same."
    return StackExport(exports, yaml_text(documents), bool(gateway), (note,) * bool(gateway))


def _compose_file(stack: Stack, plans: Mapping[str, Plan]) -> dict[str, Any]:
    whole: dict[str, Any] = {"name": compose.project_name(stack.name, next(iter(plans.values()))), "services": {}}
    for name, plan in plans.items():
        own = compose.compose_file(plan)
        whole["services"][name] = own["services"]["vllm"]
        whole |= {part: whole.get(part, {}) | own[part] for part in ("volumes", "configs") if part in own}
    if gateway := stack.gateway:
        addresses = {name: host_origin(plan).removeprefix("http://") for name, plan in plans.items()}
        service = {
            "image": gateway.image,
            "container_name": stack.gateway_name,
            "entrypoint": ["sh", "-c", START],
            "environment": environment(gateway.expose or LOOPBACK, gateway.port, _table(gateway, plans, addresses)),
            "network_mode": "host",
            "user": f"{USER}:{USER}",
            "cap_drop": ["ALL"],
            "restart": "unless-stopped",
        }
        written = whole["services"][stack.gateway_name] = compose.literal(service)
        written["environment"][API_KEY] = f"${{{API_KEY}:?Set {API_KEY} in your shell}}"
    return whole


def _gateway_objects(name: str, gateway: Gateway, plans: Mapping[str, Plan]) -> list[dict[str, Any]]:
    behind = {service: kubernetes.service_name(plan) for service, plan in plans.items()}
    ports = [(behind[service], plan.placement.port) for service, plan in plans.items()]
    env = environment("0.0.0.0", gateway.port, _table(gateway, plans, behind), ports)
    key = {"name": API_KEY, "valueFrom": {"secretKeyRef": {"name": name, "key": API_KEY}}}
    container = {
        "name": GATEWAY,
        "image": gateway.image,
        "command": ["sh", "-c", kubernetes.literal(START)],
        "env": [*({"name": variable, "value": kubernetes.literal(text)} for variable, text in env.items()), key],
        "ports": [{"name": "http", "containerPort": gateway.port}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": "http"}},
        "securityContext": {"runAsUser": USER, "runAsGroup": USER, "capabilities": {"drop": ["ALL"]}},
    }
    labels, port = {"app.kubernetes.io/name": name}, {"name": "http", "port": gateway.port, "targetPort": "http"}
    pod = {"metadata": {"labels": labels}, "spec": {"enableServiceLinks": False, "containers": [container]}}
    specs = {
        ("apps/v1", "Deployment"): {"replicas": 1, "selector": {"matchLabels": labels}, "template": pod},
        ("v1", "Service"): {"selector": labels, "ports": [port]},
    }
    return [
        {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec}
        for (version, kind), spec in specs.items()
    ]


def _table(gateway: Gateway, plans: Mapping[str, Plan], addresses: Mapping[str, str]) -> Table:
    routes = {
        name: Route(addresses[name], names_of(plan, name), plan.explanation.max_model_len)
        for name, plan in plans.items()
    }
    return Table(routes, gateway.origins)
