"""vLLM's command line as values: parsed once, layered by name, rendered last."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from instinct_serve.errors import Refusal

_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-ac": "--attention-config",
    "-n": "--nnodes",
    "-r": "--node-rank",
}
# vLLM adds up every mention of these. Of any other flag it keeps the last.
ACCUMULATING = ("--middleware",)
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(?:[= ]|$)")


@dataclass(frozen=True)
class Argument:
    """One flag with its values, and the layer that it came from (`user` for the user's own)."""

    flag: str
    values: tuple[str, ...] = ()
    origin: str = ""

    @property
    def key(self) -> str:
        """Equal for flags that set the same thing: -tp and --tensor-parallel-size, --x and --no-x."""
        name, dot, field = self.flag.partition(".")
        return re.sub(r"^--no-", "--", _SHORT_FLAGS.get(name, name)) + dot + field

    @property
    def value(self) -> str | None:
        return self.values[0] if self.values else None

    def tokens(self) -> list[str]:
        if len(self.values) == 1 and _FLAG.match(self.values[0]):
            return [f"{self.flag}={self.values[0]}"]
        return [self.flag, *self.values]


Arguments = tuple[Argument, ...]


def parse_arguments(tokens: Iterable[str], origin: str) -> Arguments:
    """Read `--a b`, `--a=b`, `--a_b` and "--a b" in one token. Values stay exactly as given."""
    parsed: list[Argument] = []
    for token in tokens:
        if match := _FLAG.match(token):
            spelled = match[0].rstrip("= \n")
            name, dot, field = spelled.partition(".")
            rest = token[match.end() :]
            values = (rest,) if match[0].endswith("=") else (rest.strip(),) if rest.strip() else ()
            parsed.append(Argument(name.replace("_", "-") + dot + field, values, origin))
        elif parsed:
            parsed[-1] = Argument(parsed[-1].flag, (*parsed[-1].values, token), origin)
        else:
            raise Refusal(
                "usage",
                f"The vLLM argument {token!r} follows no flag.",
                fix="Name the model before `--`, and put only vLLM's flags and their values after it.",
            )
    return tuple(parsed)


def layer(*layers: Iterable[Argument]) -> Arguments:
    """Join layers so that each flag stands once, with the value and place of its last mention."""
    joined: dict[tuple[str, ...], Argument] = {}
    for arguments in layers:
        for argument in arguments:
            setting = (argument.key, *(argument.values if argument.key in ACCUMULATING else ()))
            joined.pop(setting, None)
            joined[setting] = argument
    return tuple(joined.values())


def find(arguments: Sequence[Argument], key: str) -> Argument | None:
    return next((argument for argument in reversed(arguments) if argument.key == key), None)


def value_of(arguments: Sequence[Argument], key: str) -> str | None:
    argument = find(arguments, key)
    return argument.value if argument else None


def is_on(arguments: Sequence[Argument], key: str) -> bool:
    argument = find(arguments, key)
    return argument is not None and not argument.flag.startswith("--no-")


def without(arguments: Sequence[Argument], *keys: str) -> Arguments:
    return tuple(argument for argument in arguments if argument.key not in keys)


def render(arguments: Iterable[Argument]) -> list[str]:
    return [token for argument in arguments for token in argument.tokens()]
