"""Numbers as people type them, in a flag or in a stack file. Each raises ValueError with words for the user."""

import re


def gpu_numbers(text: str) -> tuple[int, ...]:
    numbers: list[int] = []
    for part in re.split(r"[,\s]+", text.strip(", ")):
        span = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", part)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise ValueError(f"{text!r} is not a list of GPU numbers, such as 0,1 or 4-7")
        numbers += range(int(span[1]), int(span[2] or span[1]) + 1)
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"{text!r} names a GPU twice")
    return tuple(sorted(numbers))


def context_length(text: str) -> str:
    """As vLLM reads it, 32k is 32,000 and 32K is 32,768."""
    plain = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", text.strip())
    if not re.fullmatch(r"[1-9][0-9]{0,8}[kKmM]?|auto", plain):
        raise ValueError(f"{text!r} is not a number of tokens, such as 32768, 32K or auto")
    return plain


def gibibytes(text: str) -> float:
    """A GPU's "GB" is GiB too."""
    found = re.fullmatch(r"([0-9]{1,5}(?:\.[0-9]{1,6})?) ?(?:Gi?B?)?", text.strip(), re.IGNORECASE)
    if not found or float(found[1]) <= 1:
        raise ValueError(f"{text!r} is not a number of GiB above 1, such as 24")
    return float(found[1])
