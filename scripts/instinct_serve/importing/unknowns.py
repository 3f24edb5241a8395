"""Text that only running the script would give. A marker stands in for it, and matters only if it reaches vLLM."""

import re
from collections.abc import Iterable

from instinct_serve.importing.found import refusal

# Characters for private use, which the shell parser takes for part of a word.
MARKS = "\ue000\ue001"
_MARKER = re.compile(r"\ue000(\w+):(\w*)\ue001")
_CAUSES = {
    "unset": "${}, which is not set here",
    "argument": "the script's argument ${}",
    "output": "the output of {}, which is not run",
    "varies": "${}, which depends on something that only running the script would tell",
    "session": "${}, which the shell or the scheduler sets",
    "pattern": "a pattern of {} that the shell expands",
    "placeholder": "a value for its <placeholder>",
    "syntax": "an expansion of {} that is not supported",
}


def unknown(cause: str, name: str) -> str:
    return f"\ue000{cause}:{re.sub(r'[^A-Za-z0-9_]', '_', name[:60])}\ue001"


def is_known(text: str) -> bool:
    return not any(mark in text for mark in MARKS)


def cause_in(text: str) -> str:
    found = _MARKER.search(text)
    return _CAUSES.get(found[1], "{}").format(found[2]) if found else "something that cannot be read"


def spelled(text: str) -> str:
    """With each marker as $NAME."""
    forms = {"output": "$({})", "placeholder": "<placeholder>"}
    return _MARKER.sub(lambda found: forms.get(found[1], "${}").format(found[2]), text)


def without_unset(text: str) -> tuple[str, list[str]]:
    """The text as a shell with none of the user's variables has it, and the variables that were left out."""
    names = [name for cause, name in _MARKER.findall(text) if cause == "unset"]
    return _MARKER.sub(lambda found: "" if found[1] == "unset" else found[0], text), names


def masked(text: str) -> str:
    """With no colon in its markers, so that it can be split at colons. `unmasked` undoes it."""
    return _MARKER.sub(lambda found: found[0].replace(":", "\ue002"), text)


def unmasked(text: str) -> str:
    return text.replace("\ue002", ":")


def require_known(words: Iterable[str], what: str) -> None:
    markers = dict.fromkeys(found[0] for word in words if not is_known(word) for found in _all(word))
    if markers:
        causes = "; ".join(map(cause_in, list(markers)[:6]))
        fix = "Write the value in its place. A variable that the input does not set can be given with --set NAME=VALUE."
        raise refusal(f"{what} cannot be read without {causes}.", fix)


def _all(word: str) -> list[re.Match[str]]:
    return list(_MARKER.finditer(word)) or list(re.finditer(f"[{MARKS}]", word))
