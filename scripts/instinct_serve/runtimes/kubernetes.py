"""A Plan as Kubernetes objects for AMD's device plugin."""

import hashlib
import math
import re
from typing import Any

from instinct_serve.arguments import parse_arguments, without
from instinct_serve.errors import Refusal
from instinct_serve.models.names import is_folder
from instinct_serve.planning.container import (
    GUARD_FILE,
    INNER_PORT,
    ContainerSpec,
    container_of,
    guard_source,
    startup_seconds,
    weight_gb_or_guess,
)
from instinct_serve.planning.plan import Node, Plan
from instinct_serve.planning.slices import SHARE

Object = dict[str, Any]
_APP = "app.kubernetes.io/name"
_PROBE_SECONDS = 10
_LEADER, _INDEX = "$(LWS_LEADER_ADDRESS)", "$(LWS_WORKER_INDEX)"
_PULL_SECONDS = 1800
_SHARED_MEMORY_GB_PER_GPU = 8
# A LeaderWorkerSet adds a revision hash and indices to its name, within a label's 63 characters.
_LONGEST_NAME = 45


def object_name(plan: Plan) -> str:
    return valid_name(plan.name)


def service_name(plan: Plan) -> str:
    """A LeaderWorkerSet makes a headless Service under its own name."""
    return object_name(plan) + "-api" * plan.is_group


def valid_name(wanted: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", wanted.lower())
    name = (name if name[0].isalpha() else f"vllm-{name}").strip("-")
    if len(name) <= _LONGEST_NAME:
        return name
    # Long names often differ only at the end, and `kubectl apply` would replace one model with the other.
    return f"{name[: _LONGEST_NAME - 7].strip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def kubernetes_objects(plan: Plan) -> list[Object]:
    name = object_name(plan)
    plan = _for_any_node(plan)
    objects = [_group(plan, name)] if plan.is_group else [_claim(plan, name), _deployment(plan, name)]
    if plan.spec.has_key:
        objects.insert(0, _object("v1", "ConfigMap", f"{name}-guard", name, data={GUARD_FILE: guard_source()}))
    ports = [{"name": "http", "port": plan.placement.port, "targetPort": "http"}]
    service = service_name(plan)
    return [*objects, _object("v1", "Service", service, name, spec={"selector": _labels(name, 0), "ports": ports})]


def kubernetes_notes(plan: Plan) -> list[str]:
    name, required = object_name(plan), [key for key in container_of(plan, 0).secret_names if key != "HF_TOKEN"]
    needs = f"The pod starts only once a Secret holds {', '.join(required)}" if required else ""
    notes = [
        f"{needs or 'A gated model needs a Secret that holds HF_TOKEN'}: "
        f"kubectl create secret generic {name} --from-env-file=FILE",
        f"The settings are for the {plan.placement.hardware.product}. Among other AMD GPUs, add a nodeSelector.",
        "The Service is reachable inside the cluster, "
        + ("with the key." if plan.spec.has_key else "by any pod; --expose adds a key."),
    ]
    if "gpus" in plan.placement.pinned:
        notes.append("--gpus gives only their number: the device plugin chooses which.")
    if plan.spec.memory_gb:
        notes.append("The device plugin gives out whole GPUs, so the pod takes one in place of a slice.")
    if plan.spec.hf_cache or is_folder(plan.spec.model) or plan.spec.mounts:
        notes.append("The folders that you named are mounted from the node, so each node needs them.")
    if plan.is_group:
        notes.append("The cluster needs the LeaderWorkerSet controller. No RDMA resource is requested.")
        notes.append("The ranks' own ports have no authentication: limit them with a NetworkPolicy.")
    return notes


def _for_any_node(plan: Plan) -> Plan:
    """The scheduler places the pods and the device plugin picks their GPUs, so only the user's folders are kept."""
    head = plan.nodes[0]
    cache = (head.hub_cache or plan.spec.hf_cache) if plan.spec.hf_cache else None
    if cache and not cache.startswith("/"):
        raise Refusal("usage", f"Kubernetes cannot mount {cache}.", fix="Give --hf-cache as a full path.")
    nodes = tuple(Node(node.gpus, model_mount=head.model_mount) for node in plan.nodes)
    if plan.spec.memory_gb:
        plan = plan.with_spec(memory_gb=None, arguments=without(plan.spec.arguments, SHARE))
    return plan.with_placement(nodes=nodes).with_spec(hf_cache=cache)


def _object(version: str, kind: str, name: str, app: str, **body: Any) -> Object:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": {_APP: app}}, **body}


def _labels(name: str, rank: int) -> dict[str, str]:
    return {_APP: name, "app.kubernetes.io/component": "worker" if rank else "api"}


def _claim(plan: Plan, name: str) -> Object:
    return _object("v1", "PersistentVolumeClaim", f"{name}-cache", name, spec=_storage(plan))


def _storage(plan: Plan) -> Object:
    weights = 0 if is_folder(plan.spec.model) or plan.spec.hf_cache else weight_gb_or_guess(plan)
    return {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{math.ceil(weights * 1.1) + 20}Gi"}},
    }


def _deployment(plan: Plan, name: str) -> Object:
    spec = {
        "replicas": 1,
        # A rolling update would wait for ever for a second set of GPUs.
        "strategy": {"type": "Recreate"},
        "progressDeadlineSeconds": _PULL_SECONDS + startup_seconds(plan),
        "selector": {"matchLabels": _labels(name, 0)},
        "template": _pod(plan, name, 0),
    }
    return _object("apps/v1", "Deployment", name, name, spec=spec)


def _group(plan: Plan, name: str) -> Object:
    template = {
        "size": len(plan.nodes),
        "restartPolicy": "RecreateGroupOnPodRestart",
        "leaderTemplate": _pod(plan, name, 0),
        "workerTemplate": _pod(plan, name, 1),
    }
    spec = {"replicas": 1, "leaderWorkerTemplate": template}
    return _object("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name, name, spec=spec)


def _pod(plan: Plan, name: str, rank: int) -> Object:
    gpus = len(plan.nodes[rank].gpus)
    meet = ["--nnodes", str(len(plan.nodes)), "--master-addr", _LEADER, "--node-rank"]
    spec = container_of(plan, rank, parse_arguments(meet + ([_INDEX, "--headless"] if rank else ["0"]), "nodes"))
    volumes, mounts = _volumes(plan, spec, name, gpus)
    container: Object = {
        "name": "vllm",
        "image": spec.image,
        "command": ["vllm"],
        "args": [word if plan.is_group and word in (_LEADER, _INDEX) else literal(word) for word in spec.command],
        "env": _env(plan, spec, name),
        "resources": {"limits": {"amd.com/gpu": gpus}, "requests": {"amd.com/gpu": gpus}},
        "securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}, "seccompProfile": {"type": "Unconfined"}},
        "volumeMounts": mounts,
    }
    if rank == 0:
        container |= {
            "ports": [{"name": "http", "containerPort": INNER_PORT}],
            "startupProbe": _probe(math.ceil(startup_seconds(plan) / _PROBE_SECONDS)),
            "readinessProbe": _probe(3),
            "livenessProbe": _probe(12),
        }
    # A Service named vllm would otherwise set VLLM_PORT to a URL, which vLLM reads as its own setting.
    pod = {"enableServiceLinks": False, "containers": [container], "volumes": volumes}
    return {"metadata": {"labels": _labels(name, rank)}, "spec": pod}


def _probe(failures: int) -> Object:
    timing = {"periodSeconds": _PROBE_SECONDS, "timeoutSeconds": 5, "failureThreshold": failures}
    return {"httpGet": {"path": "/health", "port": "http"}, **timing}


def _env(plan: Plan, spec: ContainerSpec, name: str) -> list[Object]:
    plain = {key: value for key, value in spec.env.items() if key != "HIP_VISIBLE_DEVICES"}
    env: list[Object] = [{"name": key, "value": literal(value)} for key, value in plain.items()]
    if plan.is_group and "VLLM_HOST_IP" not in plain:
        env.append({"name": "VLLM_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
    for key in spec.secret_names:
        env.append(
            {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": key == "HF_TOKEN"}}}
        )
    return env


def _volumes(plan: Plan, spec: ContainerSpec, name: str, gpus: int) -> tuple[list[Object], list[Object]]:
    shared_memory = f"{_SHARED_MEMORY_GB_PER_GPU * gpus}Gi"
    if plan.is_group:
        # One claim cannot follow pods onto several nodes, and a restart of the group must not download again.
        cache: Object = {"hostPath": {"path": "/var/cache/instinct-serve", "type": "DirectoryOrCreate"}}
    else:
        cache = {"persistentVolumeClaim": {"claimName": f"{name}-cache"}}
    volumes = [
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}},
        {"name": "cache", **cache},
    ]
    mounts: list[Object] = [{"name": "shm", "mountPath": "/dev/shm"}]
    for number, mount in enumerate(spec.mounts):
        kind = {"file": {"type": "File"}, "folder": {"type": "Directory"}}.get(mount.kind, {})
        own: dict[str, Object] = {
            "guard": {"configMap": {"name": f"{name}-guard"}},
            "model": {"hostPath": {"path": mount.source, "type": "Directory"}},
            "file": {"hostPath": {"path": mount.source, **kind}},
            "hub": {"hostPath": {"path": mount.source, "type": "DirectoryOrCreate"}} if plan.spec.hf_cache else {},
        }
        if own.get(mount.role):
            volume = f"file-{number}" if mount.role == "file" else mount.role
            volumes.append({"name": volume, **own[mount.role]})
            mounts.append({"name": volume, "mountPath": mount.target} | ({"readOnly": True} if mount.read_only else {}))
        else:
            mounts.append({"name": "cache", "mountPath": mount.target, "subPath": mount.role})
    return volumes, mounts


def literal(text: str) -> str:
    """Kubernetes expands $(NAME) in arguments and variables, and reads $$ as $."""
    return text.replace("$", "$$")
