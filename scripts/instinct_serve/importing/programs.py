"""Look through the programs that a command line stacks up, such as sudo, srun, docker and bash -c, to vLLM."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from instinct_serve.files import bundled
from instinct_serve.importing import batch, containers
from instinct_serve.importing.conditions import Status
from instinct_serve.importing.found import Container, Finding, Invocation, Words, is_variable, listed, located
from instinct_serve.importing.options import option_name, options_of, split_options
from instinct_serve.importing.reading import Reading, key_of
from instinct_serve.importing.scope import Scope
from instinct_serve.importing.unknowns import cause_in, is_known, require_known, unknown
from instinct_serve.recipes.names import spans
from instinct_serve.recipes.references import split_reference

_SHELLS = ("bash", "sh", "zsh", "dash", "ash")
_PYTHON = re.compile(r"python[0-9.]*")
_SERVER_MODULE = re.compile(r"vllm[./]entrypoints[./](openai|launchers)[./]api_server(\.py)?$")
_MENTION = re.compile(r"\bvllm serve\b|vllm\.entrypoints\.")


class Programs:
    def __init__(
        self, reading: Reading, run_text: Callable[[str, Scope, str], Status], is_pasted: bool, place: str
    ) -> None:
        self._reading, self._run_text, self._is_pasted = reading, run_text, is_pasted
        self.place, self.is_placed = place, bool(place)
        self._others: dict[str, None] = {}  # the commands so far that may have changed what is served

    def run(self, argv: Sequence[str], scope: Scope, stdin: str | None = None) -> Status:
        self._reading.step()
        if not argv:
            return True
        name, words = posixpath.basename(argv[0]), tuple(argv[1:])
        wrappers = bundled("importing")["wrappers"]
        if (served := _served(name, words)) is not None:
            self._serve(served, scope)
        elif argv[0].startswith("-"):
            self._stray(argv)
        elif words and (name in wrappers or f"{name} {words[0]}" in wrappers) and (name, words[0]) != ("command", "-v"):
            return self._wrapped(name if name in wrappers else f"{name} {words[0]}", words, scope, stdin)
        elif name in _SHELLS:
            return self._shell(words, scope, stdin)
        elif name in ("docker", "podman", "nerdctl") and {"run", "create", "exec"} & set(words):
            self._docker(name, words, scope, stdin)
        elif name in ("apptainer", "singularity") and {"run", "exec"} & set(words):
            self._apptainer(words, scope, stdin)
        elif name in ("srun", "sbatch"):
            self._slurm(name, words, scope, stdin)
        elif (text := self._printed(name, words, scope, stdin)) is not None:
            self._reading.step(len(text) // 1000)
            scope.output.append(text)
            return True
        elif name in listed("succeed"):
            if name == "module" and words[:1] in (("load",), ("add",)):
                self._reading.modules += words[1:]
            return True
        else:
            return self._other(argv, scope)
        scope.output.append(unknown("output", name))
        return None

    def enter(self, container: Container, scope: Scope, stdin: str | None = None) -> None:
        """Read what a container runs."""
        for name, value in container.env.items():
            self._reading.secrets.see(name, value)
        inner, others = _inside(container, scope), dict(self._others)
        command = (*(container.entrypoint or ()), *container.command)
        if container.entrypoint is None and _takes_arguments(container):
            self._serve(command[1:] if command[:1] == ("serve",) else command, inner)
        elif command:
            if container.entrypoint is None and _serves_by_itself(container):
                why = "This image's entrypoint is vLLM's server, which would take the command for its arguments."
                inner.notes += (Finding("--entrypoint", f"{why} The command was read as it was meant."),)
            if not is_known(command[0]) or (not is_known(container.image) and command[0].startswith("-")):
                require_known([container.image, command[0]], f"The container at {self.place}")
            self.run(command, inner, stdin)
        self._others = others

    def _serve(self, words: Words, scope: Scope) -> None:
        if {"--help", "-h"} & {word.partition("=")[0] for word in words}:
            return
        notes, env = [*scope.notes, *_unexported(scope, scope.env, "is set but not exported", words)], scope.env
        if self._others:
            why = "These run before vLLM. The stack runs vLLM alone, so put what they change into an image or a mount."
            notes.append(Finding(", ".join(list(self._others)[:6]), why))
        files = dict(self._reading.written)
        where = scope.folder, scope.container, scope.job
        self._reading.add(Invocation(words, env, *where, self.place, files, tuple(notes)))

    def _stray(self, argv: Sequence[str]) -> None:
        why = f"It starts a command of its own at {self.place}: a backslash is missing, or a comment or blank line"
        for at, word in enumerate(argv):
            self._reading.secrets.see(argv[at - 1] if at else "", word)
        for word in [word for word in argv if word.startswith("--")][:8] or argv[:1]:
            self._reading.unread.append(Finding(option_name(word), f"{why} comes before it. It is left out."))

    def _wrapped(self, name: str, words: Words, scope: Scope, stdin: str | None) -> Status:
        rule = bundled("importing")["wrappers"][name]
        options, rest = split_options(words[" " in name :], rule.get("valued", "").split().__contains__, name)
        given, rest, inner = dict(options), rest[rule.get("operands", 0) :], scope.copy()
        inner.sudo |= name == "sudo"
        if name == "sudo" and not given.keys() & {"-E", "--preserve-env"}:
            inner.exported = set()
        if name == "env":
            inner.exported -= {value for option, value in options if option in ("-u", "--unset")}
            inner.exported = set() if given.keys() & {"-i", "--ignore-environment"} else inner.exported
            inner.folder = located(given.get("-C") or given.get("--chdir", "."), inner.folder)
        while name in ("env", "sudo") and rest and re.match(r"[A-Za-z_]\w*=", rest[0]):
            variable, _, value = rest[0].partition("=")
            self._reading.secrets.see(variable, value)
            inner, rest = inner.with_env({variable: value}), rest[1:]
        if "lost" in rule:
            inner.notes += (Finding(name, f"The stack runs vLLM without {rule['lost']}."),)
        status = self.run(rest, inner, stdin)
        if inner.container != scope.container:
            scope.become([inner])
        return status

    def _shell(self, words: Words, scope: Scope, stdin: str | None) -> Status:
        options, rest = split_options(words, ("-o", "-O", "--rcfile").__contains__, "the shell")
        given, inner = dict(options), scope.child(scope.env)
        if "-c" in given and rest:
            inner.arguments = rest[2:]
            return self._run_text(rest[0], inner, f"the `bash -c` at {self.place}")
        if rest and "-s" not in given:
            return self._other(rest, scope, is_script=True)
        inner.arguments = rest
        return self._run_text(stdin, inner, f"the script given to the shell at {self.place}") if stdin else None

    def _docker(self, engine: str, words: Words, scope: Scope, stdin: str | None) -> None:
        _, words = options_of("docker", words)
        verb, *rest = (words[1:] if words[:1] == ("container",) else words) or ("",)

        def env_file(path: str) -> Mapping[str, str]:
            return self._reading.env_file(path, scope.folder, "--env-file")

        if verb in ("run", "create"):
            container = containers.of_docker(rest, scope.env, scope.folder, env_file)
            container = replace(container, engine=engine, sudo=scope.sudo)
            self._reading.containers[container.name] = container
            count = len(self._reading.servers)
            self.enter(container, scope, stdin)
            if self._is_pasted and stdin is None and count == len(self._reading.servers) and _is_session(container):
                why = f"The one at {self.place} opens a shell, so the lines after it were read as typed into that."
                inner = _inside(container, scope)
                scope.become([replace(inner, notes=(*inner.notes, Finding("docker run", why)))])
        elif verb == "exec":
            options, command = options_of("docker", rest)
            target = self._reading.containers.get(command[0]) if command else None
            if target is None:
                if _MENTION.search(" ".join(command)):
                    why = f"The input does not show how its container, at {self.place}, was started."
                    self._reading.unread.append(Finding("docker exec", why))
                return
            env = {**target.env, **containers.variables(options, scope.env, env_file)}
            more = tuple(option for option in options if option[0] in ("-w", "--workdir", "-u", "--user"))
            changed = replace(target, entrypoint=(), command=command[1:], env=env, options=target.options + more)
            if self._is_pasted and stdin is None and _is_session(replace(changed, options=tuple(options))):
                scope.become([_inside(changed, scope)])
            else:
                self.run(changed.command, _inside(changed, scope), stdin)

    def _apptainer(self, words: Words, scope: Scope, stdin: str | None) -> None:
        def env_file(path: str) -> Mapping[str, str]:
            return self._reading.env_file(path, scope.folder, "env_file")

        _, words = options_of("apptainer", words)
        if words[:1] in (("exec",), ("run",)):
            container = containers.of_apptainer(words[1:], scope.env, scope.folder, env_file)
            self.enter(replace(container, entrypoint=()) if words[0] == "exec" else container, scope, stdin)

    def _slurm(self, name: str, words: Words, scope: Scope, stdin: str | None) -> None:
        options, rest = options_of("srun", words)
        given = dict(options)
        exports = re.split(r",(?=[A-Za-z_]\w*(?:=|,[A-Za-z_]|$))", given.get("--export", "ALL"))
        env = containers.assignments((word for word in exports if word not in ("ALL", "NONE")), scope.env)
        inner = scope.with_env(env) if "ALL" in exports else scope.child(env)
        # Inside a job, srun only starts a step of it.
        inner.job = batch.spelled_out(options) if scope.job is None else scope.job
        if container := containers.of_srun(options, rest, inner.env, scope.folder):
            self.enter(container, inner, stdin)
        elif name == "sbatch":
            self._shell(("-c", given["--wrap"]) if "--wrap" in given else rest, inner, stdin)
        else:
            self.run(rest, inner, stdin)

    def _printed(self, name: str, words: Words, scope: Scope, stdin: str | None) -> str | None:
        """The output of the few commands that scripts build their values and files with."""
        operands = [word for word in words if not word.startswith("-")]
        if name == "echo":
            is_escaped = words[:1] == ("-e",) and "\\" in "".join(words)
            text = " ".join(words[words[:1] in (("-n",), ("-e",)) :]) + "\n" * (words[:1] != ("-n",))
            return unknown("output", name) if is_escaped else text
        if name == "pwd":
            return scope.folder + "\n"
        if name in ("cat", "tee") and stdin is not None and (name == "tee" or not words):
            for key in (key_of(path, scope.folder, scope.container) for path in operands):
                self._reading.written[key] = self._reading.written.get(key, "") * ("-a" in words) + stdin
            return stdin
        if name in ("cat", "tee", "printf"):
            return unknown("output", name)
        if name in ("dirname", "basename", "realpath", "readlink") and len(operands) == 1:
            path = operands[0].rstrip("/")
            known = {"dirname": posixpath.dirname(path) or ".", "basename": posixpath.basename(path)}
            return (known.get(name, located(path, scope.folder)) if is_known(path) else path) + "\n"
        if name == "seq" and len(words) == 2 and all(re.fullmatch("[0-9]{1,2}", word) for word in words):
            return "".join(f"{number}\n" for number in range(int(words[0]), int(words[1]) + 1))
        return None

    def _other(self, argv: Sequence[str], scope: Scope, is_script: bool = False) -> Status:
        name = posixpath.basename(argv[0])
        if is_script or name.endswith(".sh"):
            if (text := self._reading.file(argv[0], scope.folder, scope.container)) is not None:
                return self._run_text(text, replace(scope.child(scope.env), arguments=tuple(argv[1:])), name[:80])
            self._reading.unread.append(Finding(name[:80], f"This script, at {self.place}, is not beside the input."))
        elif not is_known(argv[0]):
            if (rest := _served("python", tuple(argv[1:]))) is not None and "-m" in argv[1:3]:
                self._serve(rest, scope)
            else:
                why = f"The command at {self.place} is {cause_in(argv[0])}."
                self._reading.unread.append(Finding("command", why))
        elif name not in listed("bystanders"):
            # Any other word in a command's place may be a pasted secret.
            name = name if re.fullmatch(r"[a-z][a-z_.-]{0,30}[0-9.]{0,4}", name) else "a command"
            if _MENTION.search(" ".join(argv)):
                self._reading.unread.append(
                    Finding(name, f"It is given a vLLM command at {self.place}, and is not read.")
                )
            self._others[name] = None
        scope.output.append(unknown("output", name))
        return None


def _served(name: str, words: Words) -> Words | None:
    """The server's arguments, if this command is vLLM's server."""
    if _PYTHON.fullmatch(name):
        at = next((at for at, word in enumerate(words) if not word.startswith("-")), len(words))
        module, words = "".join(words[at : at + 1]), words[at + 1 :]
        if _SERVER_MODULE.search(module):
            return words
        name = "vllm" if module in ("vllm.entrypoints.cli.main", "vllm.scripts") else posixpath.basename(module)
    return words[1:] if name == "vllm" and words[:1] == ("serve",) else None


def _inside(container: Container, scope: Scope) -> Scope:
    folder = container.option("-w", "--workdir") or (
        scope.folder if container.shares_host else unknown("varies", "PWD")
    )
    lost = _unexported(scope, container.env, "is set, but not passed into the container", container.command)
    return replace(scope.child(container.env), container=container, folder=folder, notes=(*scope.notes, *lost))


def _unexported(scope: Scope, env: Mapping[str, str], how: str, words: Words) -> list[Finding]:
    """A script may also keep values of its own under such names, as in VLLM_IMAGE; those end up in the command."""
    used = " ".join([*words, *env.values()])
    return [
        Finding(name, f"It {how}, so vLLM does not see it. It is left out.")
        for name, value in scope.values.items()
        if name not in env and isinstance(value, str) and is_variable("for_the_server", name)
        if name != "VLLM_PORT" and (name in spans("variables") or not name.startswith(("VLLM_", "HF_", "GPU_")))
        if len(value) < 3 or value not in used
    ]


def _serves_by_itself(container: Container) -> bool:
    return re.search(bundled("importing")["serving_images"], split_reference(container.image)[0]) is not None


def _takes_arguments(container: Container) -> bool:
    """Whether the command is only arguments, for an entrypoint that is vLLM's server."""
    first = "".join(container.command[:1])
    name = posixpath.basename(first)
    programs = (*_SHELLS, "vllm", "sleep", "tail", *bundled("importing")["wrappers"], *listed("bystanders"))
    if not first or name in programs or _PYTHON.fullmatch(name) or name.endswith((".sh", ".py")):
        return False
    if _serves_by_itself(container):
        return True
    flags = [option_name(word).replace("_", "-") for word in container.command if word.startswith("--")]
    own = [flag for flag in flags if flag in spans("flags") and flag not in ("--host", "--port", "--model", "--config")]
    is_vllms = ("vllm" in container.image.lower() and bool(flags)) or len(own) * 2 > len(flags)
    return is_vllms and (first.startswith("-") or first == "serve" or "/" in first or not is_known(first))


def _is_session(container: Container) -> bool:
    given, command = dict(container.options), (*(container.entrypoint or ()), *container.command)
    is_shell = len(command) < 2 and posixpath.basename("".join(command) or "sh") in _SHELLS
    return is_shell and bool(given.keys() & {"-i", "--interactive"}) and not given.keys() & {"-d", "--detach"}
