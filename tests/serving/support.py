"""One user of a rig host, and what is left on that host afterwards."""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from rig import cli, scripted
from rig.host import GpuHost, wait_until

MODEL = "acme/Tiny-Chat"
NAME = "vllm-tiny-chat"
GATE = "/tmp/go"


@dataclass
class User:
    host: GpuHost
    via: str = "local"
    login: str = "root"
    env: dict = field(default_factory=dict)

    def with_cached_model(self) -> "User":
        scripted.cache_checkpoint(self.host.hub_cache(self.login), MODEL)
        self.host.output("chown", "-R", f"{self.login}:", self.host.home(self.login))
        return self

    def start(self, *args):
        return self.host.start_script("serve", *args, via=self.via, user=self.login, env=self.env)

    def run(self, *args, code=0) -> dict:
        return ended(self.start(*args), code)

    def start_up(self, *args, rules=(), model=MODEL, image=scripted.IMAGE):
        return self.start(*up_words(*args, rules=rules, model=model, image=image))

    def up(self, *args, code=0, **options) -> dict:
        return ended(self.start_up(*args, **options), code)


def up_words(*args, rules=(), model=MODEL, image=scripted.IMAGE) -> list:
    return ["up", model, "--image", image, "--yes", *(scripted.scenario(*rules) if rules else ()), *args]


def ended(process, code=0) -> dict:
    reply = cli.finish(process, timeout=600)
    assert reply.code == code, reply.stdout + reply.stderr
    return reply.json


def held_at(stage: str, gate: str = GATE) -> dict:
    """A rule that holds the scripted server at this stage until `release`."""
    return {"at": stage, "print": f"held at {stage}", "wait_for": gate}


def await_hold(host: GpuHost, name: str = NAME, stage: str = "") -> None:
    wait_until(lambda: f"held at {stage}" in host.run([host.engine.command, "logs", name]).stdout, "the server's hold")


def release(host: GpuHost, name: str = NAME, gate: str = GATE) -> None:
    host.docker("exec", name, "touch", gate)


def steps_under_way(host: GpuHost) -> set[str]:
    return {path.name for path in host.home().glob(".cache/instinct-serve/jobs/*/*ing")}


def containers(host: GpuHost) -> list[str]:
    return sorted(host.docker("ps", "--all", "--format", "{{.Names}}").split())


def inspected(host: GpuHost, name: str = NAME) -> dict:
    return json.loads(host.docker("inspect", name))[0]


def variables(host: GpuHost, name: str = NAME) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in inspected(host, name)["Config"]["Env"] if "=" in pair)


def devices(host: GpuHost, name: str = NAME) -> list[str]:
    """What the container itself sees."""
    return sorted(f"/dev/dri/{node}" for node in host.docker("exec", name, "ls", "/dev/dri").split())


def job_processes(host: GpuHost) -> list[int]:
    found = host.run(["sh", "-c", 'grep -lsF "INSTINCT_""JOB=" /proc/[0-9]*/environ']).stdout
    return [int(path.split("/")[2]) for path in found.split()]


def leftovers(host: GpuHost) -> list:
    jobs = [str(path) for path in (host.folder / "home").glob("*/.cache/instinct-serve/jobs/*")]
    claims = host.docker("volume", "ls", "--quiet", "--filter=label=instinct-serve.claim").split()
    return [*containers(host), *claims, *job_processes(host), *jobs]


def record_files() -> list[Path]:
    return [path for path in Path(os.environ["INSTINCT_HOME"]).glob("launches/**/*") if path.is_file()]


def changed(result: dict) -> list[str]:
    return [change["what"] for change in result["changes"]]


def pasted(line: str, host: GpuHost | None = None) -> str:
    """The output of a printed command line, run on `host` or on this machine."""
    reply = host.run(["sh", "-c", line]) if host else cli.finish(subprocess.Popen(["sh", "-c", line], **cli.PIPES))
    assert reply.code == 0, reply.stdout + reply.stderr
    return reply.stdout


def answer_of(host: GpuHost, port: int = 8000, key: str | None = None) -> str | None:
    """The model that answers a request on this port, if any does."""
    body = json.dumps({"prompt": "Hi"})
    reply = host.run(
        ["curl", "-fsm", "20", f"127.0.0.1:{port}/v1/completions", "-H", f"Authorization: Bearer {key}", "-d", body]
    )
    return reply.json["model"] if reply.code == 0 and "Paris" in reply.stdout else None


def settle(host: GpuHost) -> None:
    wait_until(lambda: not job_processes(host), "the jobs to end", timeout=120)


def differences(result: dict) -> dict:
    return {one["what"]: (one["from"], one["to"]) for one in result["differences"]}
