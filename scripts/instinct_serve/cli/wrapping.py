"""Fit sentences and shell commands to a terminal's width. Whatever can be pasted stays so."""

import re
import shlex
from collections.abc import Iterable, Iterator

from instinct_serve import invocation
from instinct_serve.paths import PACKAGE

_PROGRAMS = "sudo|docker|podman|ssh(?:-[a-z-]+)?|export|hf|zcat|npm|pip|chmod|sbatch|scancel|/\\S*python[\\d.]*"
_CLOSERS = {"$(": ")", "(": ")", "${": "}", '"': '"', "`": "`"}
_SHELL_PIECE = re.compile(r"\\.|\$[({]|.", re.DOTALL)
_OPERATORS = ("|", "&&", "||")
_INDENT, _GOES_ON = "  ", " \\"


def fold(text: str, width: int) -> list[str]:
    """Sentences as lines. A command in them is never broken, since half of one could do something else."""
    command = rf"(?:(?<=: )|(?<=[Rr]un )|^)(?:{re.escape(invocation.command())}|{_PROGRAMS}) .*"
    lines = []
    for line in text.split("\n"):
        indent = line[: len(line) - len(line.lstrip(" "))]
        words = re.findall(rf"{command}|(?:`[^`]*`|\S)+", line.strip())
        lines += [line] if len(line) <= width else [indent + one for one in filled(words, width - len(indent))]
    return lines


def fold_command(command: str, width: int) -> str:
    """The same command, on lines that end with a backslash. A flag stays beside its value."""
    words = list(_shell_words(command))
    if len(command) <= width or "\n" in words or any(word.startswith(("#", "<<")) for word in words):
        return command
    room = width - len(_INDENT + _GOES_ON)
    return f"{_GOES_ON}\n{_INDENT}".join(filled(_paired(words, room), room))


def without_programs(command: str) -> tuple[dict[str, str], str]:
    """The programs of ours that a command carries, by variable, and the command that reads those variables."""
    programs = {}
    for path in sorted(PACKAGE.glob("inside/*.py")) if "\n" in command else ():
        name, quoted = f"instinct_{path.stem.removeprefix('instinct_')}", shlex.quote(path.read_text(encoding="utf-8"))
        if f" {quoted} " in command:
            programs[name], command = quoted, command.replace(f" {quoted} ", f' "${name}" ')
    # Pasted alone, it would write an empty program over the one that running servers use.
    needed = "".join(f"${{{name}:?paste it first}}" for name in programs)
    return programs, f'test "{needed}" && {command}' if programs else command


def filled(words: Iterable[str], width: int, gap: str = " ") -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and len(lines[-1] + gap + word) <= width:
            lines[-1] += gap + word
        else:
            lines.append(word)
    return lines


def _paired(words: Iterable[str], width: int) -> list[str]:
    units: list[str] = []
    for word in words:
        is_value = units and re.fullmatch(r"-[\w.-]+", units[-1]) and not word.startswith("-")
        fits = bool(units) and len(f"{units[-1]} {word}") <= width
        if (is_value and (fits or len(word) > width)) or (fits and word in _OPERATORS):
            units[-1] += f" {word}"
        else:
            units.append(word)
    return units


def _shell_words(command: str) -> Iterator[str]:
    """Split where the shell reads a space as a separator, which is also inside `$(...)`. Quotes are kept."""
    word, closers = "", list[str]()
    at = 0
    while found := _SHELL_PIECE.match(command, at):
        piece, is_bare = found[0], closers[-1:] in ([], [")"])
        if is_bare and piece == "'":
            piece = command[at : command.find("'", at + 1) + 1 or None]
        at += len(piece)
        if is_bare and piece in (" ", "\n"):
            yield from filter(None, (word, piece.strip(" ")))
            word = ""
            continue
        if closers[-1:] == [piece]:
            closers.pop()
        elif piece in _CLOSERS and (is_bare or piece != "("):
            closers.append(_CLOSERS[piece])
        word += piece
    yield from filter(None, [word])
