"""A stack's gateway as a container on the host's own network, where it reaches the services' loopback ports."""

import hashlib
import json
import re
from dataclasses import dataclass

from instinct_serve.errors import Refusal
from instinct_serve.files import source
from instinct_serve.hosts.facts import ENGINES, Container, Host
from instinct_serve.hosts.images import has_image, names_registry
from instinct_serve.planning.plan import LOOPBACK
from instinct_serve.planning.reservations import LABEL_FORMAT, OWNER, PREFIX, occupancy
from instinct_serve.planning.stack.declared import Gateway
from instinct_serve.runtimes.docker.services import engine_script
from instinct_serve.runtimes.gateway import ROUTES_FILE, START, USER, Table, environment, table_from
from instinct_serve.shell import Result, Shell

STACK, CONFIG, PORT = (f"{PREFIX}gateway{end}" for end in ("", "-config", "-port"))
_WRITE = 'umask 077; cat >"$1.$$" && mv "$1.$$" "$1"'
_PULL_SECONDS = 900


def gateways_on(host: Host, stack: str) -> list[Container]:
    """The user's own, a running one first."""
    own = (one for one in host.containers if (one.labels.get(STACK), one.labels.get(OWNER)) == (stack, host.user))
    return sorted(own, key=lambda one: one.status != "running")


def port_of(container: Container) -> int:
    return int(container.labels.get(PORT, 0))


def config_digest(gateway: Gateway) -> str:
    """Of what takes a new container. A newer release's own config is no reason to interrupt one that works."""
    return hashlib.sha256(json.dumps([gateway.image, gateway.expose, gateway.port]).encode()).hexdigest()[:16]


def refuse_if_unfit(gateway: Gateway, name: str, host: Host, current: Container | None, offline: bool) -> None:
    taken = occupancy(host)
    if host.engine.kind not in ENGINES or (host.engine.rootless and host.engine.kind == "docker"):
        message = f"The gateway needs Podman, or a Docker engine that runs as root, and {host.label} has neither."
        raise Refusal("docker_unavailable", message, fix="Give the gateway another `host`, or leave it out.")
    if gateway.port in taken.ports and not (current and current.running and port_of(current) == gateway.port):
        message = f"The gateway's port {gateway.port} is held by {taken.ports[gateway.port]} on {host.label}."
        raise Refusal("port_in_use", message, fix="Give the gateway another `port`.")
    if name in taken.names and not (current and current.name == name):
        message = f"The name {name} belongs to a container on {host.label} that is not this stack's gateway."
        raise Refusal("name_in_use", message, fix="Give the stack another `name`.")
    if offline and not has_image(host, gateway.image) and not names_registry(gateway.image):
        message = f"{host.label} lacks the image {gateway.image}, and --offline forbids the download."
        raise Refusal("download_failed", message, fix="Leave out --offline, or copy it to the host first.")


@dataclass(frozen=True)
class DockerGateway:
    host: Host
    shell: Shell

    def start(self, stack: str, name: str, gateway: Gateway, table: Table, old: Container | None) -> None:
        image, engine = gateway.image, self.host.engine
        if not has_image(self.host, image):
            image = f"docker.io/{image}" if engine.kind == "podman" and not names_registry(image) else image
            pulled = self._engine("pull", image, timeout=_PULL_SECONDS)
            self._check(pulled, f"The gateway's image {image} was not fetched", "download_failed")
        labels = {f"{PREFIX}format": LABEL_FORMAT, OWNER: self.host.user, STACK: stack, PORT: gateway.port}
        env = environment(gateway.expose or LOOPBACK, gateway.port, Table())
        words = ["--network=host", f"--user={USER}:{USER}", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
        words += ["--restart=unless-stopped", "--log-opt=max-size=10m", "--entrypoint=sh"]
        words += [f"--label={key}={value}" for key, value in {**labels, CONFIG: config_digest(gateway)}.items()]
        words += [*(f"--env={key}={value}" for key, value in env.items()), image, "-c", START]
        script = [*engine_script(engine, source("runtimes/docker/gateway.sh")), name]
        result = self.shell.run(
            [*script, old.id[:12] if old else "", ROUTES_FILE, *words], stdin=table.to_text(), timeout=300
        )
        self._check(result, "The gateway did not start" + ", and the old one stays" * bool(old), "launch_failed")

    def read(self, container: Container) -> Table | None:
        """Also of a container that is stopped."""
        if container.status == "running":
            return self.table_of(container.id)
        script, file = '"$1" cp "$2" - | tar -xOf -', f"{container.id}:{ROUTES_FILE}"
        result = self.shell.run([*engine_script(self.host.engine, script), file])
        return table_from(result.stdout) if result.ok and result.stdout else None

    def table_of(self, name: str) -> Table:
        result = self._engine("exec", name, "cat", ROUTES_FILE)
        self._check(result, "The gateway's table cannot be read", "docker_unavailable")
        return table_from(result.stdout)

    def write(self, name: str, table: Table) -> None:
        result = self._engine("exec", "-i", name, "sh", "-c", _WRITE, "sh", ROUTES_FILE, stdin=table.to_text())
        self._check(result, "The gateway did not take its routes", "docker_unavailable")

    def requests_to(self, name: str, port: int) -> int:
        """How many it has open to a service's port."""
        result = self._engine("exec", name, "sh", "-c", "cat /proc/net/tcp*")
        self._check(result, "The gateway's connections cannot be counted", "docker_unavailable")
        return len(re.findall(rf"(?m)^ *\d+: \S+ \w+:{port:04X} 0[128] \S+ \S+ \S+ +{USER} ", result.stdout))

    def remove(self, container: Container) -> None:
        self._engine("stop", "-t", "60", container.id, timeout=120)
        self._check(self._engine("rm", "-f", container.id), "The gateway was not removed", "docker_unavailable")

    def _engine(self, *words: str, stdin: str = "", timeout: float = 60) -> Result:
        return self.shell.run([*engine_script(self.host.engine), *words], stdin=stdin, timeout=timeout)

    def _check(self, result: Result, what: str, code: str) -> None:
        if not result.ok:
            why = " ".join(result.stderr.strip().splitlines()[-2:])[-300:] or "the engine does not answer"
            raise Refusal(code, f"{what} on {self.host.label}: {why}.", fix="Mend that, and run the command again.")
