"""Fixtures for every test. What they stand in for lives in rig/."""

import os
import socket
import sys
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

from rig import cpu_vllm
from rig.cluster import Cluster
from rig.docker_hub import DockerHub
from rig.gpus import Gpus
from rig.host import GpuHost
from rig.hub import Hub
from rig.needs import need_program, need_rig
from rig.registry import Registry
from rig.slurm import Slurm, need_slurm

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

_USERS_OWN = (
    "ROCM_SSH_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE",
    "COLUMNS", "SSH_AUTH_SOCK", "DOCKER_", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES",
)  # fmt: skip
_MARKED_BY_FIXTURE = {
    "rig": {"slurm", "gpu_host", "make_host", "make_cluster", "vllm_host", "vllm_python"},
    "vllm": {"vllm_host", "vllm_cluster", "vllm_python"},
}


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips, unless it needs ../shared")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, fixtures in _MARKED_BY_FIXTURE.items():
            if fixtures.intersection(item.fixturenames):
                item.add_marker(marker)
    # Real vLLM goes last: quick failures show first, and its image has time to build.
    items.sort(key=lambda item: item.get_closest_marker("vllm") is not None)


def _fail_if_skipped(report, config):
    if config.getoption("--no-skips") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1]
        if "../shared" not in reason:
            report.outcome, report.longrepr = "failed", f"{reason} (with --no-skips, a skip is a failure)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.fixture(scope="session")
def closed_port():
    """A loopback port that refuses connections. It stays bound, so nobody else can come to listen on it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _follow_environment(monkeypatch):
    """huggingface_hub reads its variables once, on import, and that may have been in an earlier test."""
    if constants := sys.modules.get("huggingface_hub.constants"):
        endpoint, home = os.environ.get("HF_ENDPOINT", "https://huggingface.co"), os.environ["HF_HOME"]
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HOME", home)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", f"{home}/hub")
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", f"{home}/token")


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path_factory, closed_port):
    """Keep a test from the user's state and credentials and, unless it is marked `network`, from the internet."""
    folder = tmp_path_factory.mktemp("user")
    for name in [name for name in os.environ if name.startswith(_USERS_OWN)]:
        monkeypatch.delenv(name)
    for name, place in {"INSTINCT_HOME": "instinct", "HF_HOME": "huggingface", "XDG_CACHE_HOME": "cache"}.items():
        monkeypatch.setenv(name, str(folder / place))
    if not request.node.get_closest_marker("network"):
        nowhere = f"http://127.0.0.1:{closed_port}"
        monkeypatch.setenv("HF_ENDPOINT", nowhere)
        monkeypatch.setenv("INSTINCT_DOCKER_HUB_URL", nowhere)
        monkeypatch.setenv("INSTINCT_RECIPES_SOURCE", f"{nowhere}/recipes.git")
    _follow_environment(monkeypatch)


@pytest.fixture
def hub(isolated, monkeypatch):
    """A loopback Hub, which HF_ENDPOINT names."""
    with closing(Hub()) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        _follow_environment(monkeypatch)
        yield server


@pytest.fixture
def docker_hub(isolated, monkeypatch):
    """A loopback Docker Hub, which INSTINCT_DOCKER_HUB_URL names."""
    with closing(DockerHub()) as server:
        monkeypatch.setenv("INSTINCT_DOCKER_HUB_URL", server.url)
        yield server


@pytest.fixture
def registry(tmp_path_factory):
    need_program("docker-registry", "docker-registry")
    with closing(Registry(tmp_path_factory.mktemp("registry"))) as server:
        yield server


@pytest.fixture(scope="session")
def compose_binary():
    """Real Compose. Run it on a rig host: host.run([compose_binary, "-f", FILE, "up", "-d"])."""
    return need_program("docker-compose", "docker-compose from conda-forge")


@pytest.fixture(scope="session")
def _lasting_host():
    need_rig()
    with closing(GpuHost()) as host:
        yield host


@pytest.fixture(scope="session")
def _lasting_vllm_host():
    need_rig(vllm=True)
    with closing(GpuHost(vllm=True)) as host:
        yield host


@pytest.fixture
def gpu_host(_lasting_host):
    """Eight idle MI300X, Docker and the scripted image. Tests share it, and it is reset after each."""
    yield _lasting_host
    _lasting_host.reset()


@pytest.fixture
def vllm_host(_lasting_vllm_host):
    """Like gpu_host, with cpu_vllm.IMAGE, and cpu_vllm.MODEL in root's cache."""
    yield _lasting_vllm_host
    _lasting_vllm_host.reset()


@pytest.fixture(scope="session")
def vllm_python(_lasting_vllm_host):
    """vllm_python(code, stdin="") gives the output of Python in the CPU image. vLLM's own log goes to stderr."""

    def run(code: str, stdin: str = "") -> str:
        options = ["--rm", "--interactive", "--network=none", "--env=VLLM_LOGGING_STREAM=ext://sys.stderr"]
        cache = f"--volume={cpu_vllm.model_cache()}:/root/.cache/huggingface/hub:ro"
        command = ["docker", "run", *options, cache, "--entrypoint=python3", cpu_vllm.IMAGE, "-c", code]
        reply = _lasting_vllm_host.run(command, stdin=stdin, timeout=900)
        assert reply.code == 0, reply.stderr
        return reply.stdout

    return run


@pytest.fixture
def make_host():
    """make_host(alias, **options) gives a fresh GpuHost."""
    with ExitStack() as cleanup:

        def make(alias: str = "fresh", **options) -> GpuHost:
            need_rig(options.get("engine"), options.get("vllm", False))
            return cleanup.enter_context(closing(GpuHost(alias, **options)))

        yield make


@pytest.fixture
def make_cluster():
    """make_cluster(size, **options) gives fresh hosts that reach each other."""
    with ExitStack() as cleanup:

        def make(size: int, **options) -> Cluster:
            need_rig(options.get("engine"), options.get("vllm", False))
            return cleanup.enter_context(closing(Cluster(size, **options)))

        yield make


@pytest.fixture
def vllm_cluster(make_cluster):
    """Three hosts of one GPU each, with the CPU image and its model."""
    return make_cluster(3, vllm=True, gpus=Gpus(count=1))


@pytest.fixture(scope="session")
def _lasting_slurm():
    need_slurm()
    with closing(Slurm()) as cluster:
        yield cluster


@pytest.fixture
def slurm(_lasting_slurm):
    """A login node and two compute nodes. Tests share them, and they are reset after each."""
    yield _lasting_slurm
    _lasting_slurm.reset()
