"""What a stack asks of the engine about its services' containers."""

from instinct_serve.errors import Refusal
from instinct_serve.hosts.facts import ENGINES, Engine, Host
from instinct_serve.planning.plan import Node
from instinct_serve.planning.reservations import JOB
from instinct_serve.runtimes.docker.job import through_sudo
from instinct_serve.shell import Shell


def rename(node: Node, shell: Shell, container: str, name: str) -> None:
    """Give a service that was proved beside the old one the name that is free now."""
    if not (result := shell.run([*engine_script(node.engine), "rename", container, name])).ok:
        message = f"It serves, but did not get the name {name}: {result.stderr.strip()[-200:]}."
        raise Refusal("name_in_use", message, fix="Apply the file again.")


def healthy_jobs(host: Host, shell: Shell) -> set[str]:
    """Those whose container passes its own health check, in one call however many there are."""
    if host.engine.kind not in ENGINES:
        return set()
    listed = shell.run(
        [*engine_script(host.engine), "ps", "--quiet", "--no-trunc", "--filter=health=healthy"]
    ).stdout.split()
    return {one.labels.get(JOB, "") for one in host.containers if one.id in listed and one.status == "running"}


def engine_script(engine: Engine, text: str = '"$@"') -> list[str]:
    """Its $1 is the engine."""
    return ["sh", "-c", f"{through_sudo(Node((), engine=engine))}\n{text}", "sh", engine.command]
