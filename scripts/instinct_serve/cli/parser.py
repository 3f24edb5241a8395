"""The list of commands, and an argument parser that refuses instead of exiting."""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from instinct_serve import __version__, invocation
from instinct_serve.errors import Refusal
from instinct_serve.user_text import fault_in


class Command(NamedTuple):
    """`module` lies in cli/commands and has EXAMPLES, add_arguments, run, and show for its tables."""

    module: str
    summary: str


JOBS = {
    "Choose a model and hardware": {
        "models": Command("models", "list what can be served on this hardware"),
        "size": Command("size", "rank layouts and precisions for a workload, by predicted speed"),
        "estimate-vram": Command("estimate_vram", "predict a model's memory without downloading it"),
    },
    "Serve a model": {
        "plan": Command("plan", "show what `up` would do, and change nothing"),
        "up": Command("up", "plan, launch, wait and prove that the model answers"),
        "wait": Command("wait", "carry on waiting for a launch"),
        "pull": Command("pull", "fetch a model's image and weights ahead, holding no GPU"),
        "connect": Command("connect", "run a coding agent on an endpoint, or print its settings"),
        "stop": Command("stop", "stop one of your endpoints and free its GPUs"),
    },
    "Watch an endpoint": {
        "status": Command("status", "show your endpoints, or one of them"),
        "logs": Command("logs", "show the end of an endpoint's log"),
        "verify": Command("verify", "prove a running endpoint's answers in depth"),
        "diagnose": Command("diagnose", "name the cause of a failed launch, or of a saved log"),
    },
    "Change it, or make it faster": {
        "update": Command("update", "change only what you name; rolls back if it fails"),
        "rollback": Command("rollback", "go back to the settings before the last change"),
        "restart": Command("restart", "start an endpoint again with the same settings"),
        "bench": Command("bench", "measure a running endpoint"),
        "tune": Command("tune", "search for faster settings by measured trials"),
    },
    "Several models, and other tools": {
        "apply": Command("apply", "make the hosts match a stack file"),
        "down": Command("down", "stop a stack's services and its gateway"),
        "import": Command("import_setup", "turn a docker line, Compose file or script into a stack file"),
        "export": Command("export", "write the plan as a file for another tool"),
    },
    "Look after the host": {
        "detect": Command("detect", "list the host's Instinct GPUs"),
        "validate": Command("validate", "check that the host can serve"),
        "prune": Command("prune", "remove what this tool fetched for you and nothing uses"),
    },
    "Set up this tool": {
        "install-skill": Command("install_skill", "copy the skill to where an agent finds it"),
        "completion": Command("completion", "print the script by which a shell completes commands"),
        "sync-recipes": Command("sync_recipes", "refresh vLLM's recipes and the newest image tag"),
    },
}
COMMANDS = {name: command for commands in JOBS.values() for name, command in commands.items()}
_OVERVIEW_EXAMPLES = ("plan --gpu mi300x", "up", "up Qwen/Qwen3-32B --host me@gpu-box", "stop vllm-qwen3-32b")
# In the help of a command that plans, its many flags stand under these headings.
_SECTIONS = {
    "what to serve": "--variant --task --max-model-len --lora --enable --disable --goal --image --allow-nightly --env",
    "which GPUs": "--gpus --tp --pp --memory --interface --gpu --gpu-count --nodes",
    "how it runs": "--name --port --expose --restart --hf-cache --mount --no-compile-cache --vllm",
}
_FORMATS = ("json", "text")
_FLAG = re.compile(r"--[A-Za-z][\w.-]{0,60}|-[A-Za-z]{1,3}")
_LONGEST_MESSAGE = 300


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, examples: Sequence[str]) -> None:
        super().__init__(
            prog=invocation.command(command),
            description=COMMANDS[command].summary,
            epilog=_examples(examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("--format", choices=_FORMATS, help="one JSON object, or tables for people")
        self.add_argument("--version", action="version", version=f"instinct-serve {__version__}")
        self.add_argument("--offline", action="store_true", help="ask nothing of the Hub, GitHub or Docker Hub")

    def _short_usage(self) -> str:
        """argparse's own would list every flag a second time."""
        words = [self.prog]
        for action in (one for one in self._actions if one.required or not one.option_strings):
            value = str(action.metavar or "|".join(action.choices or [action.dest.upper()]))
            word = " ".join([*action.option_strings[:1], value])
            words.append({"?": f"[{word}]", "*": f"[{word} ...]"}.get(str(action.nargs), word))
        return " ".join([*words, "[options]", *["[-- VLLM_ARGS]"] * self._takes_vllm_args()]).replace("%", "%%")

    def format_help(self) -> str:
        loose = self._optionals._group_actions
        for title, flags in _SECTIONS.items() if self._takes_vllm_args() else ():
            known = map(self._option_string_actions.get, flags.split())
            moved = [action for action in known if action and action in loose]
            self.add_argument_group(title)._group_actions.extend(moved)
            loose[:] = [action for action in loose if action not in moved]
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        raise Refusal("usage", f"{message[:1].upper()}{message[1:]}.", fix=f"See: {self.prog} --help")

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parse `argv`. A command that sets a default for `vllm_args` gets what follows `--` there."""
        self.usage = self._short_usage()
        own, raw = _split_at_dashes(argv)
        while "--unset" in own[:-1]:  # its value is a flag
            at = own.index("--unset")
            own[at : at + 2] = [f"--unset={own[at + 1]}"]
        self._refuse_unknown_flags(own)
        own, raw = (own, raw) if self._takes_vllm_args() else (own + raw, [])
        options, extra = self.parse_known_intermixed_args(own)
        if extra:
            self.error(f"{extra[-1]!r} is one argument too many")
        options.vllm_args = raw[1:]
        options.argv = list(argv)
        return options

    def _takes_vllm_args(self) -> bool:
        return self.get_default("vllm_args") is not None

    def _refuse_unknown_flags(self, own: Sequence[str]) -> None:
        """Before argparse, which would repeat the flag's value or take it for the model. It may be a secret."""
        known = self._option_string_actions
        flags = [flag for flag in map(_flag_of, own) if flag]
        unknown = next((flag for flag in flags if flag not in known), None)
        if unknown is None or {"-h", "--help"} & set(flags):
            return
        if re.search(r"(?i)(token|key|password|secret)$", unknown):
            advice = "A command line shows a secret to every user: set HF_TOKEN or VLLM_API_KEY in your shell. "
        else:
            advice = _did_you_mean(unknown, list(known))
            advice += "vLLM's own flags go last, after `--`. " if self._takes_vllm_args() else ""
        raise Refusal("usage", f"{unknown} is not a flag of this command.", fix=f"{advice}See: {self.prog} --help")


def check_words(argv: Sequence[str]) -> None:
    for at, word in enumerate(argv):
        if fault := fault_in(word):
            flag = _flag_of(word) or (_flag_of(argv[at - 1]) if at else None)
            raise Refusal("usage", f"An argument{f' at {flag}' if flag else ''} {fault[0]}.", fix=fault[1])


def _flag_of(word: str) -> str | None:
    name = re.split(r"[= ]", word)[0]
    return name if _FLAG.fullmatch(name) else None


def _did_you_mean(word: str, choices: Sequence[str]) -> str:
    import difflib

    close = [choice for choice in choices if choice.startswith(word)] or difflib.get_close_matches(
        word, choices, 1, 0.75
    )
    return f"Did you mean {' or '.join(close[:3])}? " if close and word else ""


def overview(argv: Sequence[str]) -> NoReturn:
    """Answer a command line that names no command."""
    if argv and argv[0] == "--version":
        print(f"instinct-serve {__version__}")
        sys.exit(0)
    if argv and argv[0] in ("-h", "--help"):
        print(f"usage: {invocation.command()} COMMAND [options]\n\nServe a model with vLLM on AMD Instinct GPUs.\n")
        for job, commands in JOBS.items():
            print(f"{job}:", *(f"  {name:<15}{one.summary}" for name, one in commands.items()), "", sep="\n")
        print(f"{_examples(_OVERVIEW_EXAMPLES)}\n\nEach command has its own --help.")
        sys.exit(0)
    word = (_flag_of(argv[0]) or argv[0][:60]) if argv else ""
    guess = _did_you_mean(word.lower(), list(COMMANDS))
    raise Refusal(
        "usage",
        f"{word!r} is not a command; the command comes first." if argv else "No command was given.",
        fix=f"{guess}Use one of: {', '.join(COMMANDS)}. See: {invocation.command('--help')}",
    )


def split_off_format(argv: Sequence[str]) -> tuple[str | None, list[str]]:
    """Take --format out first, wherever it stands, so that a usage error obeys it too."""
    own, raw = _split_at_dashes(argv)
    chosen, kept = None, list[str]()
    for token in own:
        if token.lower() in _FORMATS and kept[-1:] == ["--format"]:
            chosen = token.lower()
            kept.pop()
        elif token.startswith("--format=") and token.lower().partition("=")[2] in _FORMATS:
            chosen = token.lower().partition("=")[2]
        else:
            kept.append(token)
    return chosen, kept + raw


def _split_at_dashes(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    at = argv.index("--") if "--" in argv else len(argv)
    return list(argv[:at]), list(argv[at:])


def _examples(examples: Sequence[str]) -> str:
    return "\n".join(["examples:", *(f"  {invocation.command()} {example}" for example in examples)])


def one_line(text: str) -> str:
    if not text.strip() or not text.strip().isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} is empty or holds an invisible character")
    return text.strip()


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or len(text.strip()) > 10 or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def seconds(text: str) -> float:
    return 0.0 if text.strip() == "0" else positive_float(text.strip().removesuffix("s"))


def positive_float(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return number
