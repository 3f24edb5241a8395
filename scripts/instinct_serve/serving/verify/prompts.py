"""Questions whose answer is in the prompt, so that they need no knowledge and little skill."""

import base64
import math
import struct
import zlib
from dataclasses import dataclass
from typing import Any

from instinct_serve.files import bundled

CHUNKS = 3
# Sparse attention reads every token of a shorter prompt, so it could not go wrong there.
_LEAST_LONG_TOKENS = 4096
# Where no prompt can take three chunks, the whole of a huge context would cost minutes and add little.
_MOST_UNCHUNKED_TOKENS = 65536
_SIZING_ERROR = 0.04
_IMAGE_PIXELS = 224


@dataclass(frozen=True)
class Recall:
    """A word is planted before `sentences` of filler, or with `near` after them, just before the question."""

    word: str
    sentences: int = 0
    near: bool = False

    def text(self, chat: bool) -> str:
        fact, filler = f"The secret word is {self.word}.", " ".join(map(_sentence, range(self.sentences)))
        question = (
            "What is the secret word?" if chat else "Question: What is the secret word?\nAnswer: The secret word is"
        )
        return "\n\n".join(filter(None, (filler, fact, question) if self.near else (fact, filler, question)))


def words() -> list[str]:
    return list(bundled("verify")["words"])


def long_tokens(chunk: int, context: int | None, room: int) -> int:
    """How long the long prompt should be: three full chunks, or what the context leaves beside `room` to answer."""
    wanted = max(math.ceil(CHUNKS * chunk * (1 + _SIZING_ERROR)), _LEAST_LONG_TOKENS)
    most = int((context - room) * (1 - _SIZING_ERROR)) if context else wanted
    return min(wanted, most) if most > (CHUNKS - 1) * chunk else min(most, _MOST_UNCHUNKED_TOKENS)


def word_format() -> dict[str, Any]:
    """With a choice of words and no free text, even a weak model comes to the closing brace."""
    schema = {
        "type": "object",
        "properties": {"word": {"type": "string", "enum": words()}},
        "required": ["word"],
        "additionalProperties": False,
    }
    return {"type": "json_schema", "json_schema": {"name": "secret", "schema": schema}}


def colour_question(colour: str) -> list[dict[str, Any]]:
    """The image is in the request, so the server fetches nothing."""
    url = "data:image/png;base64," + base64.b64encode(_png(bytes(bundled("verify")["colours"][colour]))).decode()
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What color is this image?"}]


def _sentence(number: int) -> str:
    # The lists' lengths share no factor, so a sentence comes again only after all the others.
    return " ".join(part[number % len(part)] for part in bundled("verify")["filler"].values()) + "."


def _png(pixel: bytes) -> bytes:
    header = struct.pack(">IIBBBBB", _IMAGE_PIXELS, _IMAGE_PIXELS, 8, 2, 0, 0, 0)
    rows = zlib.compress((b"\0" + pixel * _IMAGE_PIXELS) * _IMAGE_PIXELS)
    parts = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
