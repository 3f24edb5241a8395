"""Split a program's options from the words after them."""

import re
from collections.abc import Callable, Sequence

from instinct_serve.files import bundled
from instinct_serve.importing.found import Words, refusal

Options = list[tuple[str, str]]


def split_options(words: Sequence[str], takes_value: Callable[[str], bool], program: str) -> tuple[Options, Words]:
    options: Options = []
    rest = list(reversed(words))
    while rest and rest[-1].startswith("-") and rest[-1] != "-":
        word = rest.pop()
        if word == "--":
            break
        if word.startswith("--"):
            name, has_value, value = word.partition("=")
        else:
            while len(word) > 2 and word[2] != "=" and not takes_value(word[:2]):
                options.append((word[:2], ""))
                word = "-" + word[2:]
            name, has_value, value = word[:2], word[2:], word[2:].removeprefix("=")
        if not has_value and takes_value(name):
            if not rest or re.match(r"--?[A-Za-z]", rest[-1]):
                message = f"The option {option_name(name)} of {program} has no value, or is not one that is known here."
                raise refusal(message, "Correct it, or leave it out.")
            value = rest.pop()
        options.append((name, value))
    return options, tuple(reversed(rest))


def options_of(program: str, words: Sequence[str]) -> tuple[Options, Words]:
    switches = bundled("importing")["switches"][program].split()
    return split_options(words, lambda name: name not in switches, program)


def option_name(word: str) -> str:
    """Without any value that clings to it."""
    found = re.match(r"--[A-Za-z][\w.-]{0,60}|-[A-Za-z]{1,3}(?![\w-])|-[A-Za-z]", word)
    return found[0] if found else "-"
