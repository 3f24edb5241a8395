"""Real coding clients, at pinned versions. `python -m rig.clients` installs them ahead of the tests.

They run only on rig hosts, which have no route out, with a home folder of their own.
"""

import platform
import shlex
import sys
from pathlib import Path

from rig import cli, rootfs
from rig.cache import REAL_ENVIRONMENT, cached

VERSIONS = {"claude": "2.1.358", "codex": "0.177.3", "opencode": "1.19.5", "aider": "0.86.2"}
# The makers' own builds for one platform, which need no Node to run.
_NPM = {
    "claude": "@anthropic-ai/claude-code-linux-{cpu}@{version}",
    "codex": "@openai/codex@{version}-linux-{cpu}",
    "opencode": "opencode-linux-{cpu}@{version}",
}

_BRIEF = "Answer in one short sentence."
_CODEX_EXTRAS = (
    "include_permissions_instructions", "include_environment_context", "skills.include_instructions",
    "features.multi_agent", "features.goals",
)  # fmt: skip
_SDK_CALLS = {
    "openai": "openai.OpenAI().chat.completions.create(**request).choices[0].message.content",
    "anthropic": "anthropic.Anthropic().messages.create(**request).content[-1].text",
}


def ask(host, name: str, client: str, question: str, *flags: object, env: cli.Changes = None) -> cli.Reply:
    """Put one question to the endpoint `name` through `connect`, run on `host`. The answer is in `stdout`.

    `client` is a coding client or an SDK. `flags` are those of `connect`.
    """
    if client in _SDK_CALLS:
        return _ask_sdk(host, name, client, question, flags, env)
    install(host, client)
    # --bare shortens the prompt further, and leaves out CLAUDE.md.
    args = ["--bare"] * (client == "claude") + one_question(host, client, question)
    return host.run_script("serve", "connect", name, client, "--format", "text", *flags, "--", *args, env=env)


def install(host, client: str) -> None:
    """Put the client on the host's PATH, until the host is reset."""
    host.add_program(client, f'#!/bin/sh\nexec {shlex.quote(str(program(client)))} "$@"\n')


def one_question(host, client: str, question: str) -> list[str]:
    """The client's arguments for one answer, with as short a prompt as it allows: a CPU reads slowly."""
    brief = host.folder / "brief.md"
    brief.write_text(_BRIEF)
    agent = rootfs.inside(host.home(), ".config/opencode/agents/brief.md")
    agent.write_text(f'---\nmode: primary\npermission: {{"*": deny}}\n---\n{_BRIEF}\n')
    codex = [f"--config=model_instructions_file={brief}", *(f"--config={key}=false" for key in _CODEX_EXTRAS)]
    return {
        "claude": ["--system-prompt", _BRIEF, "--tools", "", "--no-session-persistence", "-p", question],
        "codex": ["exec", "--ephemeral", "--skip-git-repo-check", *codex, question],
        "opencode": ["run", "--title", "test", "--agent", "brief", question],
        "aider": ["--no-git", "--no-pretty", "--chat-mode", "ask", "--message", question],
    }[client]


def _ask_sdk(host, name: str, sdk: str, question: str, flags, env: cli.Changes) -> cli.Reply:
    printed = host.run_script("serve", "connect", name, sdk, "--print", *flags, env=env)
    assert printed.code == 0, printed.stdout + printed.stderr
    messages = [{"role": "user", "content": question}]
    request = {"model": printed.json["served_model_name"], "messages": messages, "max_tokens": 16}
    code = f"import {sdk}; request = {request!r}; print({_SDK_CALLS[sdk]})"
    return host.run([sys.executable, "-c", code], env={**(env or {}), **printed.json["env"]})


def program(client: str) -> Path:
    """The client's executable, which is installed at the first call."""
    fetch = _from_npm if client in _NPM else _from_pypi
    folder = cached(f"{client}-{VERSIONS[client]}", lambda folder: fetch(client, folder))
    return next(path for path in folder.glob(f"**/{client}" if client in _NPM else f"bin/{client}") if path.is_file())


def _from_npm(client: str, folder: Path) -> None:
    cpu = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
    package = _NPM[client].format(cpu=cpu, version=VERSIONS[client])
    rootfs.output("npm", "pack", "--silent", package, cwd=folder, env=REAL_ENVIRONMENT)
    (archive,) = folder.glob("*.tgz")
    rootfs.output("tar", "--extract", "--no-same-owner", "--file", archive, cwd=folder)
    archive.unlink()


def _from_pypi(client: str, folder: Path) -> None:
    rootfs.output(sys.executable, "-m", "venv", folder)
    rootfs.output(folder / "bin/pip", "install", f"aider-chat=={VERSIONS[client]}", env=REAL_ENVIRONMENT)


if __name__ == "__main__":
    print(*map(program, VERSIONS), sep="\n")
