"""Print a result for people. Users' text is never read as markup, and never reaches the terminal as a control code."""

import importlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from instinct_serve import packages

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
Part = tuple[str, str | None]  # text, and its style in rich's words


class Page:
    """What a view draws on: plain text, for a pipe or where rich is not installed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.width = shutil.get_terminal_size().columns

    def parts(self, *parts: Part) -> None:
        """One line. Never wrapped, so that a command stays whole when it is copied."""
        print(*(_harmless(text) for text, _ in parts), sep="", file=self._stream, flush=True)

    def line(self, text: str = "", style: str | None = None) -> None:
        self.parts((text, style))

    def clear(self) -> None:
        """Before the next frame of a live view."""
        print("\x1b[H\x1b[J" if self._stream.isatty() else "\n", end="", file=self._stream)

    def pairs(self, title: str, rows: Iterable[tuple[str, object]]) -> None:
        """Names and values. A row whose value is None is left out."""
        shown = [(name, str(value)) for name, value in rows if value is not None]
        width = max((len(name) for name, _ in shown), default=0)
        self.line(title, "bold")
        for name, value in shown:
            self.parts((f"  {name:<{width}}  ", "dim"), (value.replace("\n", "\n" + " " * (width + 4)), None))

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [[_cell(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(headers, *cells, strict=True)]
        for row in (headers, ["-" * width for width in widths], *cells):
            self.line("  ".join(map(str.ljust, row, widths)).rstrip())

    def bullets(self, title: str, items: Sequence[str], style: str = "bold") -> None:
        if items:
            self.line(f"\n{title}", style)
            for item in items:
                self.line(f"  - {item}")


class TerminalPage(Page):
    """Adds colour, and folds a table's cells to the terminal's width."""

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

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        from rich import box
        from rich.table import Table

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for header in headers:
            table.add_column(header, overflow="fold")
        for row in rows:
            table.add_row(*map(_cell, row))
        self._console.print(table)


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
        errors, gap = page(stderr=True), "\n" if known else ""
        errors.parts((f"{gap}Error ({error['code']}): ", "bold red"), (error["message"], None))
        errors.parts(("Fix: ", "bold"), (error["fix"], None))
    if result.get("next"):
        paper.line(f"\nNext: {result['next']}")


def _cell(value: object) -> str:
    return "-" if value is None else _harmless(str(value))


def _harmless(text: str) -> str:
    return _CONTROL.sub("", text)
