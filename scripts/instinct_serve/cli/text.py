"""Print a result for people. Users' text is never read as markup, and never reaches the terminal as a control code."""

import importlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, TextIO

from instinct_serve import packages
from instinct_serve.cli.wrapping import filled, fold, fold_command, without_programs

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NARROWEST = 20  # of a column of sentences
Part = tuple[str, str | None]  # text, and its style in rich's words


class Page:
    """What a view draws on: plain text, for a pipe or where rich is not installed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.width = shutil.get_terminal_size().columns
        # What reads a pipe wants each sentence and row on one line.
        self.room = self.width if stream.isatty() or "COLUMNS" in os.environ else sys.maxsize

    def parts(self, *parts: Part) -> None:
        """One line. Never wrapped, so that a command stays whole when it is copied."""
        print(*(_harmless(text) for text, _ in parts), sep="", file=self._stream, flush=True)

    def line(self, text: str = "", style: str | None = None) -> None:
        self.parts((text, style))

    def text(self, text: str, style: str | None = None) -> None:
        """Sentences, folded between words."""
        self.line("\n".join(fold(text, self.room)), style)

    def labelled(self, label: str, style: str | None, text: str) -> None:
        """Sentences in a column to the right of their label."""
        lines = fold(text, max(_NARROWEST, self.room - len(label)))
        self.parts((label, style), (f"\n{' ' * len(label)}".join(lines), None))

    def command(self, title: str, command: str) -> None:
        """The programs that it carries come first, as variables, so that the command itself can be read."""
        programs, command = without_programs(command)
        self.line(f"\n{title}{', after the code that it carries (paste it all)' if programs else ''}", "bold")
        for name, quoted in programs.items():
            self.line(f"{name}={quoted}\n")
        self.line(fold_command(command, self.width))

    def clear(self) -> None:
        """Before the next frame of a live view."""
        print("\x1b[H\x1b[J" if self._stream.isatty() else "\n", end="", file=self._stream)

    def pairs(self, title: str, rows: Iterable[tuple[str, object]]) -> None:
        """Names and values. A row whose value is None is left out."""
        shown = [(name, str(value)) for name, value in rows if value is not None]
        width = max((len(name) for name, _ in shown), default=0)
        self.line(title, "bold")
        for name, value in shown:
            self.labelled(f"  {name:<{width}}  ", "dim", value)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Cells fold between words. If a word would have to be cut, each row becomes a paragraph."""
        cells = [[_cell(cell) for cell in row] for row in rows]
        widths = _column_widths(list(zip(headers, *cells, strict=True)), self.room)
        if widths is None:
            for first, *rest in cells:
                self.line(f"{headers[0]}: {first}", "bold")
                known = [f"{name}: {cell}" for name, cell in zip(headers[1:], rest, strict=True) if cell != "-"]
                for line in filled(known, self.room - 2, gap="   "):
                    self.labelled("  ", None, line)
            return
        for row, style in (
            (headers, "bold"),
            (["-" * width for width in widths], "dim"),
            *((one, None) for one in cells),
        ):
            for across in zip_longest(*map(fold, row, widths), fillvalue=""):
                self.line("  ".join(map(str.ljust, across, widths)).rstrip(), style)

    def bullets(self, title: str, items: Sequence[str], style: str = "bold") -> None:
        if items:
            self.line(f"\n{title}", style)
            for item in items:
                self.labelled("  - ", None, item.replace("\n    ", "\n"))


class TerminalPage(Page):
    """Adds colour."""

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console

        super().__init__(stream)
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False)

    def parts(self, *parts: Part) -> None:
        from rich.text import Text

        if any(style for _, style in parts):
            styled = ((_harmless(text), style or "") for text, style in parts)
            self._console.print(Text.assemble(*styled), soft_wrap=True)
        else:
            super().parts(*parts)  # rich would turn a command's tabs into spaces


def page(stderr: bool = False) -> Page:
    stream = sys.stderr if stderr else sys.stdout
    return TerminalPage(stream) if stream.isatty() and packages.available("rich") else Page(stream)


def print_result(result: dict[str, Any], view: str | None) -> None:
    """Draw what is known with the command's `show`, then the error and the next command.

    A file that was asked for on stdout (`content`) has stdout to itself.
    """
    sys.stdout.write(result.get("content", ""))
    paper = page(stderr="content" in result)
    known = {key: value for key, value in result.items() if key not in ("error", "next", "content")}
    if known and view:
        try:
            importlib.import_module(f"instinct_serve.cli.commands.{view}").show(paper, result)
        except Exception:
            # The command has had its effect, so its result must not be lost to a fault in drawing it.
            if os.environ.get("INSTINCT_DEBUG"):
                raise
            paper.line(json.dumps(known, indent=2))
    if error := result.get("error"):
        errors = page(stderr=True)
        if known:
            errors.line()
        first, *rest = fold(f"Error ({error['code']}): {error['message']}", errors.room)
        label, _, message = first.partition(":")
        errors.parts((f"{label}:", "bold red"), ("\n".join([message, *rest]), None))
        errors.labelled("Fix: ", "bold", error["fix"])
    if result.get("next"):
        paper.line(f"\nNext: {result['next']}")


def _column_widths(columns: Sequence[Sequence[str]], room: int) -> list[int] | None:
    """The widest column that can fold gives way first."""
    widths = [max(len(line) for cell in column for line in cell.split("\n")) for column in columns]
    room -= 2 * (len(columns) - 1)
    if sum(widths) <= room:
        return widths
    least = [
        max(len(line) for at, cell in enumerate(column) for line in fold(cell, _NARROWEST if at else 1))
        for column in columns
    ]
    if sum(least) > room:
        return None
    while sum(widths) > room:
        at = max((at for at in range(len(widths)) if widths[at] > least[at]), key=widths.__getitem__)
        widths[at] -= 1
    return widths


def _cell(value: object) -> str:
    return "-" if value is None else _harmless(str(value))


def _harmless(text: str) -> str:
    return _CONTROL.sub("", text)
