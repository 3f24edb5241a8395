"""A script's syntax tree, from shfmt, which only parses. The nodes are those of mvdan.cc/sh/v3/syntax."""

import contextlib
import functools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from instinct_serve import packages
from instinct_serve.errors import Refusal
from instinct_serve.importing.found import refusal
from instinct_serve.importing.unknowns import unknown

Node = dict[str, Any]
_PLACEHOLDER = re.compile(rb"(?<![<\\])<[A-Za-z](?:[\w ./:,-]{0,80}\w)?(?<! [12])>")
_HINTS = {b"closing quote": ": a quote is not closed", b"here-document": ": a here-document is not closed"}
_SECONDS = 20
_MEMORY = 512 * 2**20
_LARGEST_TREE = 64 * 2**20


def statements(text: str, place: str = "") -> list[Node]:
    """`place` names a script that is not the input itself."""
    script = text.encode(errors="replace")
    try:
        script = _without_placeholders(script)
        tree = _parse(script)
        # shfmt carries a command on after a comment that ends with a backslash. Bash ends it there.
        if re.search(rb"#.*\\\n", script) and (starts := list(_continued_comments(tree))):
            edited = bytearray(script)
            for start in starts:
                end = script.index(b"\n", start)
                edited[start:end] = b" " * (end - start)
            tree = _parse(bytes(edited))
    except SyntaxError as error:
        where = f"Line {error.lineno}{f' of {place}' if place else ''}"
        fix = "Correct it. Give a Bash script, a command line or a Compose file."
        raise refusal(f"{where} is not shell syntax{error.msg}.", fix) from None
    return list(tree.get("Stmts", ()))


def line_of(node: Node) -> int:
    return int(node.get("Pos", {}).get("Line", 0))


def too_complex() -> Refusal:
    return refusal("The script nests too deeply, or takes too many steps to read.", "Import the part that starts vLLM.")


@functools.cache
def _parser() -> str:
    return str(packages.program("shfmt", "shfmt_py"))


def _parse(script: bytes) -> Node:
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen([_parser(), "--to-json", "-ln", "bash"], stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        message = f"The shell parser {_parser()} cannot be started: {error.strerror}."
        raise Refusal("missing_package", message, "Install shfmt-py where programs may run.") from None
    with process:
        if sys.platform == "linux":
            import resource

            # The printed tree grows with the square of the nesting.
            with contextlib.suppress(OSError):
                resource.prlimit(process.pid, resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
        try:
            tree, complaint = process.communicate(script, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            raise too_complex() from None
    # The parser's own words are not passed on, since they can quote the script.
    if process.returncode and (at := re.match(rb"(?:<standard input>:)?(\d+):\d+: (.*)", complaint)):
        hint = next((hint for words, hint in _HINTS.items() if words in at[2]), "")
        raise SyntaxError(hint, ("", int(at[1]), 0, ""))
    if process.returncode or len(tree) > _LARGEST_TREE:
        raise too_complex()
    return dict(json.loads(tree))


def _without_placeholders(script: bytes) -> bytes:
    """Outside quotes, a shell takes <model> for two redirections, and the second swallows the next word."""
    if not _PLACEHOLDER.search(script):
        return script
    bare = set(_bare_offsets(_parse(_PLACEHOLDER.sub(lambda found: b"x" * len(found[0]), script))))
    marker = unknown("placeholder", "").encode()
    return _PLACEHOLDER.sub(lambda found: marker if found.start() in bare else found[0], script)


def _bare_offsets(node: object) -> Iterator[int]:
    if isinstance(node, list):
        yield from (offset for child in node for offset in _bare_offsets(child))
    elif isinstance(node, dict) and node.get("Type") == "Lit":
        yield from range(node["Pos"]["Offset"], node["End"]["Offset"])
    elif isinstance(node, dict) and node.get("Type") != "DblQuoted":
        yield from _bare_offsets([child for key, child in node.items() if key != "Hdoc"])


def _continued_comments(node: object) -> Iterator[int]:
    if isinstance(node, dict) and "Hash" in node and node.get("Text", "").endswith("\\\n"):
        yield node["Hash"]["Offset"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        if isinstance(child, dict | list):
            yield from _continued_comments(child)
