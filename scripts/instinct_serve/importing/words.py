"""Expand a shell's words: quotes, variables, arrays and splitting."""

import fnmatch
import glob
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from instinct_serve.importing.found import is_variable
from instinct_serve.importing.scope import Scope, Value
from instinct_serve.importing.source import MAX_BYTES
from instinct_serve.importing.syntax import Node, too_complex
from instinct_serve.importing.unknowns import is_known, unknown

_LONGEST_MATCHED = 1024
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    "%": lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
}


class _Piece(NamedTuple):
    text: str
    kind: str  # quoted, bare, split (an expansion outside quotes), or break (between an array's items)


class Expander:
    def __init__(self, scope: Scope, output_of: Callable[[list[Node], Scope], str], assumed: dict[str, None]) -> None:
        """`assumed` gathers the variables that are taken not to be set."""
        self.scope, self._output_of, self.assumed = scope, output_of, assumed

    def fields(self, words: Iterable[Node]) -> list[str]:
        fields = [field for word in words for field in self._fields(word)]
        if sum(map(len, fields)) + len(fields) > MAX_BYTES:
            raise too_complex()
        return fields

    def text(self, word: Node | None) -> str:
        """As in an assignment: nothing is split."""
        return _joined(self._pieces(word, "bare"))

    def document(self, word: Node | None) -> str:
        return _joined(self._pieces(word, "document"))

    def pattern(self, word: Node | None) -> str:
        return "".join(glob.escape(text) if kind == "quoted" else text for text, kind in self._pieces(word, "bare"))

    def number(self, node: Node | None) -> int | None:
        """An arithmetic expression. What it assigns to becomes unknown."""
        node = node or {}
        kind, sign = node.get("Type"), node.get("Op", "")
        if kind == "Word":
            text = self.text(node)
            return whole(str(self.scope.values.get(text, text)))
        if sign in ("++", "--") or (sign.endswith("=") and sign not in _ARITHMETIC):
            name = self.text(node["X"])
            self.scope.values[name] = unknown("varies", name)
            return None
        left = self.number(node["X"]) if "X" in node else None
        if kind != "BinaryArithm":
            return None if left is None else {"": left, "+": left, "-": -left, "!": int(not left)}.get(sign)
        right = self.number(node["Y"])
        if left is None or right is None or sign not in _ARITHMETIC or (sign in "/%" and right == 0):
            return None
        return whole(str(int(_ARITHMETIC[sign](left, right))))

    def _fields(self, word: Node) -> list[str]:
        pieces = list(self._pieces(word, "bare"))
        bare = "".join(text if kind == "bare" else "x" for text, kind in pieces)
        if span := re.fullmatch(r"\{(0|[1-9]\d?)\.\.([1-9]\d?)\}", bare):
            return [str(number) for number in range(int(span[1]), int(span[2]) + 1)]
        if re.search(r"\{[^{}]*(,|\.\.)[^{}]*\}", bare[:_LONGEST_MATCHED]):
            return [unknown("pattern", "braces")]
        if "/" in _joined(pieces) and any("*" in text for text, kind in pieces if kind != "quoted"):
            return [unknown("pattern", "files")]
        fields: list[str | None] = [None]
        for text, kind in pieces:
            for at, part in enumerate(re.split(r"[ \t\n]+", text) if kind in ("split", "break") else [text]):
                fields += [None] * bool(at)
                if part or kind == "quoted":
                    fields[-1] = (fields[-1] or "") + part
        return [field for field in fields if field is not None]

    def _pieces(self, word: Node | None, within: str) -> Iterator[_Piece]:
        expanded = "split" if within == "bare" else "quoted"
        for at, part in enumerate((word or {}).get("Parts", ())):
            kind, value = part["Type"], part.get("Value", "")
            if kind == "Lit" and within == "bare":
                value = re.sub(r"^~(?=/|$)", self.scope.home, value) if at == 0 else value
                for index, text in enumerate(re.split(r"(?s)\\(.)", value)):
                    yield _Piece(text, "quoted" if index % 2 else "bare")
            elif kind == "Lit":
                yield _Piece(re.sub(r'\\([$`\\"])' if within == "quoted" else r"\\([$`\\])", r"\1", value), "quoted")
            elif kind == "SglQuoted":
                yield _Piece(_unescaped(value) if part.get("Dollar") else value, "quoted")
            elif kind == "DblQuoted":
                yield from self._pieces(part, "quoted") if part.get("Parts") else [_Piece("", "quoted")]
            elif kind == "ParamExp":
                yield from self._parameter(part, within)
            elif kind == "CmdSubst":
                yield _Piece(self._output_of(part.get("Stmts", []), self.scope).rstrip("\n"), expanded)
            elif kind == "ArithmExp":
                number = self.number(part.get("X"))
                yield _Piece(unknown("syntax", "arithmetic") if number is None else str(number), expanded)
            else:
                yield _Piece(unknown("syntax", kind), expanded)

    def _parameter(self, node: Node, within: str) -> Iterator[_Piece]:
        name, kind = node.get("Param", {}).get("Value", ""), "split" if within == "bare" else "quoted"
        index = self.text(node["Index"]) if node.get("Index", {}).get("Type") == "Word" else None
        index = name if name in ("@", "*") else index
        value = self._lookup(name, node.get("Index"), index in ("@", "*"))
        sign, operand = node.get("Exp", {}).get("Op", ""), node.get("Exp", {}).get("Word")
        if node.get("Excl") or node.get("Names"):
            value = unknown("syntax", name)
        elif sign.lstrip(":") in ("-", "=", "+"):
            is_set = value not in (None, ()) and (value != "" or not sign.startswith(":"))
            if value is None:
                self.assumed[name] = None
            if isinstance(value, str) and not is_known(value) and sign.endswith("+"):
                yield _Piece(value, kind)
                return
            if is_set == sign.endswith("+"):
                if sign.endswith("="):
                    self.scope.values[name] = self.text(operand)
                yield _Piece("", kind)
                yield from (_Piece(t, "split" if k == "bare" else k) for t, k in self._pieces(operand, within))
                return
            value = "" if sign.endswith("+") else value
        elif value is not None:
            value = self._edited(value, node, name)
        if value is None:
            value = unknown("argument" if name.isdecimal() else "unset", name)
        if isinstance(value, str) or index == "*":
            yield _Piece(value if isinstance(value, str) else " ".join(value), kind)
            return
        for at, item in enumerate(value):
            yield from [_Piece(" ", "break")] * bool(at)
            yield _Piece(item, kind)

    def _lookup(self, name: str, index: Node | None, is_all: bool) -> Value | None:
        scope, arguments = self.scope, self.scope.arguments or ()
        if name in ("@", "*", "#"):
            if scope.arguments is None and name != "#":
                self.assumed["@"] = None
            return str(len(arguments)) if name == "#" else arguments
        if name in ("0", "BASH_SOURCE"):
            return "./script"
        if name.isdecimal():
            at = whole(name) or 0
            return arguments[at - 1] if 0 < at <= len(arguments) else None
        own = {"HOME": scope.home, "PWD": scope.folder, "SLURM_SUBMIT_DIR": "."}
        value = scope.values.get(name, own.get(name))
        if value is None and (not name.isidentifier() or is_variable("of_the_session", name)):
            return unknown("session", name)
        if value is None or is_all or (isinstance(value, str) and not (index and is_known(value))):
            return value
        items, place = (value,) if isinstance(value, str) else value, self.number(index) if index else 0
        if place is None:
            return unknown("syntax", name)
        return items[place] if -len(items) <= place < len(items) else ""

    def _edited(self, value: Value, node: Node, name: str) -> Value:
        sign = node.get("Exp", {}).get("Op", "")
        if not (node.keys() & {"Length", "Slice", "Repl"} or sign.strip(":?")):
            return value
        if not is_known(text := "".join(value)):
            return text
        if node.get("Length"):
            return str(len(value))
        if "Slice" in node:
            start, count = self.number(node["Slice"].get("Offset")), self.number(node["Slice"].get("Length"))
            if start is not None and (count is not None or "Length" not in node["Slice"]):
                return value[max(start - 1, 0) if name in ("@", "*") else start :][:count]
        elif isinstance(value, str) and "Repl" in node:
            old, new = self.pattern(node["Repl"].get("Orig")), self.text(node["Repl"].get("With"))
            if old and is_known(old) and not re.search(r"[*?\[]|^[#%]", old) and len(value) * len(new) < MAX_BYTES:
                return value.replace(old, new, -1 if node["Repl"].get("All") else 1)
        elif isinstance(value, str) and sign in (",,", "^^"):
            return value.lower() if sign == ",," else value.upper()
        elif isinstance(value, str) and sign in ("#", "##", "%", "%%"):
            pattern = self.pattern(node["Exp"].get("Word"))
            if is_known(pattern) and len(value + pattern) < _LONGEST_MATCHED:
                return _trimmed(value, sign, pattern)
        return unknown("syntax", name)


def whole(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*-?(0|[1-9][0-9]{0,17})\s*", text) else None


def _joined(pieces: Iterable[_Piece]) -> str:
    text = "".join(piece.text for piece in pieces)
    if len(text) > MAX_BYTES:
        raise too_complex()
    return text


def _trimmed(value: str, sign: str, pattern: str) -> str:
    cuts = range(len(value) + 1)
    for cut in cuts if sign in ("#", "%%") else reversed(cuts):
        head, tail = value[:cut], value[cut:]
        if fnmatch.fnmatchcase(head if sign[0] == "#" else tail, pattern):
            return tail if sign[0] == "#" else head
    return value


def _unescaped(text: str) -> str:
    escapes = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
    return re.sub(r"\\(.)", lambda found: escapes.get(found[1], unknown("syntax", "an_escape")), text)
