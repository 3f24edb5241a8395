"""The input as text, without what saving and pasting add, and the files that lie beside it."""

import json
import re
import textwrap
from pathlib import Path

from instinct_serve.importing.found import Finding, refusal
from instinct_serve.importing.unknowns import is_known

MAX_BYTES = 128 * 1024
_FENCE = re.compile(r"\s*(```|~~~)[\w -]*")
_PROMPT = re.compile(r"^(\([\w.-]+\) )?(\$|%|\[?[\w.-]+@[\w.-]+[: ][^\s$#]*\]? ?[$#]) +")
_LOOSE_BACKSLASH = re.compile(r"(?m)(?<=[ \t])\\[ \t]+(#.*)?$")


def text_of(content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise refusal(f"The input is larger than {MAX_BYTES // 1024} KiB.", "Import the part that starts vLLM.")
    text = content.decode(json.detect_encoding(content), errors="replace")
    if re.search(r"[\x00-\x08\ue000-\ue002]", text):
        raise refusal("The input is not text.", "Give a shell script, a command line or a Compose file.")
    text = re.sub(r"\r+\n?", "\n", text)
    return re.sub(r"[\u200b\ufeff\x1a]|\x1b\[[0-9;]*m", "", re.sub(r"[\u00a0\u202f]", " ", text))


def unwrapped(text: str) -> str:
    """Only the code of a page of Markdown, and no indentation that all lines share. Lines keep their numbers."""
    lines, inside = text.split("\n"), False
    if any(map(_FENCE.fullmatch, lines)) and not text.startswith("#!"):
        for at, line in enumerate(lines):
            is_fence = _FENCE.fullmatch(line) is not None
            inside ^= is_fence
            lines[at] = line if inside and not is_fence else ""
    return textwrap.dedent("\n".join(lines))


def as_typed(text: str) -> tuple[str, list[Finding]]:
    """A script, or the commands of a terminal without their prompts."""
    notes = []
    if loose := _LOOSE_BACKSLASH.search(text):
        line = text.count("\n", 0, loose.start()) + 1
        why = f"A space or comment follows it on line {line}, so a shell ends the command there. It was read as meant."
        notes.append(Finding("\\", why))
        text = _LOOSE_BACKSLASH.sub(r"\\", text)
    ends = set(re.findall(r"""<<-?[ \t]*["'\\]?(\w+)""", text))
    text = "\n".join(line.rstrip() if line.strip() in ends else line for line in text.split("\n"))
    if "\n" not in text.strip():
        text = re.sub(r" \\ +", " ", text)  # line breaks were lost on the way
    lines = text.split("\n")
    if _PROMPT.match(text.lstrip()):
        lines = [_PROMPT.sub("", line.removeprefix("> ")) for line in lines]
    return re.sub(r"\\\s*\Z", "", "\n".join(lines)) + "\n", notes


def beside(folder: Path | None, path: str) -> str | None:
    """A file in or below the input's folder. Any other path may be meant for another machine."""
    if folder is None or not is_known(path) or not path.startswith("./"):
        return None
    try:
        if not (folder / path).is_file():
            return None
        with (folder / path).open("rb") as file:
            return text_of(file.read(MAX_BYTES + 1))
    except (OSError, ValueError):
        return None
