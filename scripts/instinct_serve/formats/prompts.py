"""The user's own prompts, from a JSONL file. No message quotes them."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from typing import Any

from instinct_serve.errors import Refusal

MOST_BYTES = 64 * 2**20
_SHAPE = 'Write one JSON value a line: {"prompt": "..."}, or {"messages": [{"role": "user", "content": "..."}]}.'


@dataclass(frozen=True)
class Prompt:
    messages: tuple[dict[str, str], ...] = field(repr=False)
    max_tokens: int | None = None


@dataclass(frozen=True)
class Prompts:
    path: str
    digest: str
    items: tuple[Prompt, ...] = field(repr=False)


def read_prompts(file: str | os.PathLike[str]) -> Prompts:
    path = os.path.abspath(os.path.expanduser(file))
    try:
        with open(path, "rb") as stream:
            content = stream.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise Refusal("usage", f"{path} is larger than 64 MiB.", "Give a sample of it: a run sends only some.")
        lines = content.decode(json.detect_encoding(content)).split("\n")
    except OSError as error:
        raise Refusal("usage", f"{path} cannot be read: {error.strerror}.", "Give a file on this machine.") from None
    except UnicodeDecodeError:
        raise Refusal("usage", f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    items = []
    for number, line in enumerate(lines, 1):
        try:
            items += [_prompt(json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            why = error if type(error) is ValueError else "it is not JSON"
            raise Refusal("usage", f"Line {number} of {path} cannot be used: {why}.", _SHAPE) from None
    if not items:
        raise Refusal("usage", f"{path} holds no prompt.", _SHAPE)
    return Prompts(path, hashlib.sha256(content).hexdigest()[:16], tuple(items))


def _prompt(row: Any) -> Prompt:
    row = {"prompt": row} if isinstance(row, str) else row
    row = row.get("body", row) if isinstance(row, dict) else row  # a line of an OpenAI batch file
    if not isinstance(row, dict) or not (row.get("prompt") or row.get("messages")):
        raise ValueError("it has no prompt and no messages")
    messages = row.get("messages") or [{"role": "user", "content": row["prompt"]}]
    if not isinstance(messages, list):
        raise ValueError("its messages are not a list")
    read = [*map(_message, messages)]
    # A logged conversation ends with the answer, which is what the server is to make.
    while read and read[-1]["role"] == "assistant":
        read.pop()
    if not read:
        raise ValueError("it holds only answers")
    stated = (row.get(key) for key in ("max_tokens", "max_completion_tokens", "output_tokens"))
    most = next((value for value in stated if value is not None), None)
    if most is not None and not (type(most) is int and most > 0):
        raise ValueError("its max_tokens is not a whole number of 1 or more")
    return Prompt(tuple(read), most)


def _message(message: Any) -> dict[str, str]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError("a message has no role")
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError("only text can be replayed")
    return {"role": message["role"], "content": "\n".join(part["text"] for part in parts)}
