"""Recognise the secrets in a set-up, so that none is repeated."""

import re
from collections.abc import Iterable

from instinct_serve.files import bundled
from instinct_serve.importing.found import is_variable
from instinct_serve.importing.unknowns import is_known
from instinct_serve.user_text import SECRET_NAME, without_values

_FIELD = re.compile(r"""["']([\w.-]{1,80})["']\s*:\s*["']([^"']+)["']""")


def is_secret_name(name: str) -> bool:
    """For a variable, a flag or a field."""
    plain = re.sub(r"[-.]", "_", name).upper()
    return SECRET_NAME.search(plain) is not None or is_variable("secret", plain)


def _is_telling(value: str) -> bool:
    """A key such as `vllm` or `1` also occurs by chance, in names and numbers."""
    return len(value) >= 6 and not re.fullmatch(r"[a-z]{1,11}|[0-9]{1,7}", value)


class Secrets:
    def __init__(self) -> None:
        self._values: set[str] = set()

    def add(self, values: Iterable[str]) -> None:
        self._values.update(line.strip() for value in values if is_known(value) for line in value.splitlines())

    def see(self, name: str, value: str) -> None:
        """Learn from a variable or a flag."""
        self.add([value] * is_secret_name(name))
        self.add(_evident(value))

    def are_in(self, text: str) -> bool:
        return bool(_evident(text)) or any(value in text for value in self._values if _is_telling(value))

    def hidden(self, text: str) -> str:
        values = filter(_is_telling, {*self._values, *_evident(text)})
        return without_values(text, sorted(values, key=len, reverse=True))


def _evident(text: str) -> list[str]:
    """Those that their shape gives away, or the name of their field."""
    # Chat templates and tokenizer settings have fields such as eos_token.
    fields = [value for name, value in _FIELD.findall(text) if is_secret_name(name) and not _is_special_token(name)]
    return [*re.findall(bundled("importing")["secret_values"], text), *fields]


def _is_special_token(name: str) -> bool:
    return re.search(r"(bos|eos|pad|unk|sep|cls|mask|start|end|image|video|from)_token$", name) is not None
