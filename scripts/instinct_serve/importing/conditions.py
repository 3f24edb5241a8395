"""Decide a script's tests. None means that only running it would tell."""

import fnmatch
import operator
from collections.abc import Sequence

from instinct_serve.importing.syntax import Node
from instinct_serve.importing.unknowns import is_known, without_unset
from instinct_serve.importing.words import Expander, whole

Status = bool | None
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def negated(status: Status) -> Status:
    return None if status is None else not status


def combined(sign: str, left: Status, right: Status) -> Status:
    settles = sign in ("||", "-o")
    return settles if settles in (left, right) else None if None in (left, right) else not settles


def of_words(words: Sequence[str], expander: Expander) -> Status:
    """The arguments of `test`, or of `[` without the closing bracket."""
    for sign in ("-o", "-a"):
        if len(words) > 3 and sign in words:
            at = words.index(sign)
            return combined(sign, of_words(words[:at], expander), of_words(words[at + 1 :], expander))
    if len(words) in (2, 3, 4) and words[0] == "!":
        return negated(of_words(words[1:], expander))
    if len(words) == 3:
        return _compared(words[0], words[1], words[2], expander, is_pattern=False)
    if len(words) in (1, 2):
        return _unary(words[0] if len(words) == 2 else "-n", words[-1], expander)
    return None if words else False


def of_clause(node: Node, expander: Expander) -> Status:
    """What stands between [[ and ]]."""
    kind, sign = node["Type"], node.get("Op", "")
    if kind == "Word":
        return _unary("-n", expander.text(node), expander)
    if kind == "ParenTest" or sign == "!":
        status = of_clause(node["X"], expander)
        return negated(status) if sign else status
    if sign in ("&&", "||"):
        return combined(sign, of_clause(node["X"], expander), of_clause(node["Y"], expander))
    if kind == "UnaryTest":
        return _unary(sign, expander.text(node["X"]), expander)
    return _compared(expander.text(node["X"]), sign, expander.pattern(node["Y"]), expander, is_pattern=True)


def matches(text: str, pattern: str) -> Status:
    if pattern == "*":
        return True
    return fnmatch.fnmatchcase(text, pattern) if is_known(text + pattern) and len(pattern) < 1024 else None


def _unary(sign: str, text: str, expander: Expander) -> Status:
    if sign not in ("-n", "-z") or not is_known(text := _as_run(text, expander)):
        return None
    return bool(text) == (sign == "-n")


def _compared(left: str, sign: str, right: str, expander: Expander, is_pattern: bool) -> Status:
    if sign in _COMPARISONS:
        numbers = whole(left), whole(right)
        return None if None in numbers else bool(_COMPARISONS[sign](*numbers))
    if sign not in ("=", "==", "!="):
        return None
    left, right = _as_run(left, expander), _as_run(right, expander)
    status = matches(left, right) if is_pattern else left == right if is_known(left + right) else None
    return negated(status) if sign == "!=" else status


def _as_run(text: str, expander: Expander) -> str:
    text, names = without_unset(text)
    expander.assumed.update(dict.fromkeys(names))
    return text
