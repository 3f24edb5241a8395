"""What no argument and no saved plan may hold, since it would be repeated in commands, files and logs."""

import re
from collections.abc import Collection, Mapping

SECRET_NAME = re.compile(r"(?<!PER_)(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET)_KEY)$", re.IGNORECASE)
# A shorter one would blank out ordinary words and numbers.
_SHORTEST_MASKED = 4
_FAULTS = (
    (r"[\ud800-\udfff]", "is not valid UTF-8", "Type it again, or rename the file."),
    # Tabs and line breaks occur in chat templates and in JSON.
    (r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", "holds a control character", "Type it again, without that character."),
    (r"\bhf_[A-Za-z0-9]{30,}", "holds a Hub token", "Leave it out, and set HF_TOKEN in your shell."),
    (
        r"://[^\s/@:]*:[^\s/@]+@",
        "holds a URL with a password",
        "Leave the password out. For a variable, set it in your shell and give `--env NAME` with no value.",
    ),
)


def fault_in(text: str) -> tuple[str, str] | None:
    """The fault and its fix, in words that do not repeat `text`."""
    return next(((fault, fix) for pattern, fault, fix in _FAULTS if re.search(pattern, text)), None)


def fault_among(value: object, name: str = "") -> tuple[str, str] | None:
    """The same for every text in lists and objects. The fault starts with the key that holds it."""
    if isinstance(value, str):
        fault = fault_in(value)
        return fault and (f"{name} {fault[0]}", fault[1])
    items = [(name, item) for item in value] if isinstance(value, list | tuple) else []
    items += value.items() if isinstance(value, dict) else []
    return next(filter(None, (fault_among(item, key) for key, item in items)), None)


def secret_values(variables: Mapping[str, str], names: Collection[str] = ()) -> list[str]:
    """Of the variables that are named or look like secrets, each line. The longest comes first."""
    values = (value for name, value in variables.items() if name in names or SECRET_NAME.search(name))
    lines = {line.strip() for value in values for line in value.splitlines()}
    return sorted((line for line in lines if len(line) >= _SHORTEST_MASKED), key=len, reverse=True)


def without_values(text: str, secrets: Collection[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text
