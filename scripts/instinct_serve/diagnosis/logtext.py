"""Turn a log, as it was saved or pasted, into plain lines that are safe to show."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO

LONGEST_LINE = 8000
LONGEST_SHOWN = 320
_BLOCK_BYTES = 1 << 20
# Colour codes, also as pagers, journald and web pages spell them.
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\n]{0,200}\x07")
_SPELLED_COLOUR = re.compile(r"(?:\^\[|#033|\\x1b|\\033|\\u001b|[\u241b\ufffd])?\[\d{1,2}(?:;\d{1,3}){0,4}m")
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\u200b-\u200f\u202a-\u202e\u2060\ufeff]")
_TYPESET = str.maketrans("\u00a0\u202f\u2009\u3000\u2018\u2019\u201c\u201d", "    ''\"\"")
_SECRETS = (
    r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|dckr_pat_[\w-]+)",
    r"(?i)(\b(?:bearer|authorization: basic) +)[\w.~+/=-]{8,}",
    r"(://)[^\s/@:]*:[^\s/@]+(?=@)",
    r"(?i)([?&][\w-]{0,30}(?:signature|credential|token|policy)=)[^\s&'\"]+",
    r"(?i)(--(?:api[-_]key|hf[-_]token|token|password)[= ]+)(?!-)\S+",
    r"(?i)((?:api[-_]?key|(?:hf|hub|access|auth)[-_]token|secret|secret_access_key|password)['\"]?\s{0,3}[:=]\s{0,3})"
    r"(?!None\b|True\b|False\b)(?:\[[^\]]{0,500}\]|'[^']*'|\"[^\"]*\"|[^\s,]+)",
)


def read_lines(stream: IO[bytes]) -> Iterator[str]:
    """The lines of a log of any size. Each state of a progress bar is a line; a huge line loses its middle."""
    return itertools.chain.from_iterable(_blocks_of_lines(stream))


def clean_lines(text: str) -> list[str]:
    """The same for a text that is already in memory."""
    return list(read_lines(io.BytesIO(text.encode("utf-8-sig", "replace"))))


def plain(line: str) -> str:
    """Without colours, control characters and a word processor's quotes and spaces."""
    line = _INVISIBLE.sub("", _SPELLED_COLOUR.sub("", _ESCAPE.sub("", shorten(line))))
    return line if line.isascii() else line.translate(_TYPESET)


def shorten(line: str) -> str:
    half = LONGEST_LINE // 2
    return line if len(line) <= LONGEST_LINE else f"{line[: half - 5]} ... {line[-half:]}"


def redact(text: str) -> str:
    """Hide tokens, keys and passwords."""
    for secret in _SECRETS:
        text = re.sub(secret, r"\1***", text)
    return text


def shown(text: str, longest: int = LONGEST_SHOWN) -> str:
    """One short line for a result. Redacted before it is cut, so that no half of a secret stays."""
    text = redact(" ".join(text.split()))
    return text if len(text) <= longest else text[: longest - 3] + "..."


def _blocks_of_lines(stream: IO[bytes]) -> Iterator[list[str]]:
    block = stream.read(_BLOCK_BYTES)
    characters = codecs.getincrementaldecoder(json.detect_encoding(block))("replace")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    unfinished = ""
    while block:
        *lines, unfinished = _split(unfinished + decoder.decode(block))
        yield lines
        block = stream.read(_BLOCK_BYTES)
    yield [line for line in _split(unfinished + decoder.decode(b"", final=True)) if line]


def _split(text: str) -> list[str]:
    lines = (_ESCAPE.sub("", text) if "\x1b" in text else text).split("\n")
    return lines if max(map(len, lines)) <= LONGEST_LINE else [shorten(line) for line in lines]
