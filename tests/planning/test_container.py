"""What the container gets beyond the plan's own settings."""

from dataclasses import replace

from instinct_serve.arguments import parse_arguments
from instinct_serve.hardware import named_hardware
from instinct_serve.hosts.facts import Engine
from instinct_serve.hosts.target import Target
from instinct_serve.planning.container import INNER_COMPILE_CACHE, container_of, startup_seconds
from instinct_serve.planning.plan import Node, Placement, Plan, ServerSpec
from instinct_serve.runtimes.compose import compose_file
from instinct_serve.runtimes.docker.command import docker_run
from recipes.support import ROCM, STABLE

NODE = Node((5,), Target("box"), "me", render_nodes=("/dev/dri/renderD133",), hip_indices=(2,))
TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"


def plan_on(node=NODE, image=STABLE, **spec):
    return Plan(ServerSpec("acme/m", image, **spec), Placement("vllm-m", named_hardware("mi300x"), (node,)))


def env_of(**spec):
    return container_of(plan_on(**spec), 0).env


def test_a_rootless_engine_gets_every_render_node_and_hips_numbers():
    rootless = container_of(plan_on(replace(NODE, engine=Engine(rootless=True))), 0)
    assert (rootless.devices, rootless.env["HIP_VISIBLE_DEVICES"]) == (("/dev/kfd", "/dev/dri"), "2")
    assert container_of(plan_on(), 0).devices == ("/dev/kfd", "/dev/dri/renderD133")
    assert "HIP_VISIBLE_DEVICES" not in env_of()


def test_only_podman_has_its_pids_limit_lifted():
    podman = replace(NODE, engine=Engine("podman", "podman"))
    assert "--pids-limit=-1" in docker_run(container_of(plan_on(podman), 0), podman)
    assert "--pids-limit=-1" not in docker_run(container_of(plan_on(), 0), NODE)
    assert compose_file(plan_on(podman))["services"]["vllm"]["pids_limit"] == -1


def test_tritons_kernels_are_kept_with_the_compile_cache():
    assert env_of()["TRITON_CACHE_DIR"].startswith(f"{INNER_COMPILE_CACHE}/")
    assert "TRITON_CACHE_DIR" not in env_of(compile_cache=False)
    assert env_of(env={"TRITON_CACHE_DIR": "/mine"})["TRITON_CACHE_DIR"] == "/mine"


def test_replicas_are_waited_for_as_long_as_a_first_start_takes():
    replicas = parse_arguments(["--data-parallel-size", "4"], "layout")
    assert env_of(arguments=replicas)[TIMEOUT] == str(startup_seconds(plan_on(arguments=replicas)))
    assert env_of(arguments=replicas, env={TIMEOUT: "5"})[TIMEOUT] == "5"
    assert TIMEOUT not in env_of()


def test_the_guard_keeps_the_images_own_python_path():
    assert env_of(expose="0.0.0.0")["PYTHONPATH"].endswith("/amd_smi")
    assert env_of(expose="0.0.0.0", image=f"{ROCM}:v0.35.0")["PYTHONPATH"] == "/opt/instinct-serve"
