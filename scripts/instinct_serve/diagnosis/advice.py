"""Word the cures for a person. They are the steps that a retry takes, so `fix` and the retries cannot disagree."""

import re
from collections.abc import Mapping

from instinct_serve.diagnosis.edits import Edit, worded
from instinct_serve.diagnosis.needs import exception_to, heavy_cost, kinds_of
from instinct_serve.diagnosis.remedies import cures
from instinct_serve.diagnosis.setup import Setup
from instinct_serve.files import bundled

_MOST_CURES = 5


def advice(template: str, cause: str, details: Mapping[str, str], setup: Setup) -> str:
    """Fill in a rule's <cures> and <images>."""
    if "<cures>" in template:
        template = template.replace("<cures>", _steps(cures(cause, details, setup), setup))
    return template.replace("<images>", _other_images(setup)).strip() or "No setting is known to avoid it."


def _steps(edits: tuple[Edit, ...], setup: Setup) -> str:
    # The last step is the surest, so it is never the one left out.
    chosen = edits if len(edits) <= _MOST_CURES else (*edits[: _MOST_CURES - 1], edits[-1])
    steps = []
    for edit in chosen:
        exception = exception_to(edit, setup)
        note = f"not for {exception}" if exception else "far slower" if heavy_cost(edit, kinds_of(setup)) else ""
        steps.append(f"{worded(edit)} ({note})" if note else worded(edit))
    return f"Try {'; then '.join(steps)}." if steps else ""


def _other_images(setup: Setup) -> str:
    data, version = bundled("remedies")["images"], setup.version
    if re.search(r"nightly|dev\d", f"{setup.image} {setup.software.get('vLLM', '')}"):
        return str(data["from_a_nightly"])
    if version is None or version[0] or version[1] <= data["first_minor"]:
        return str(data["from_any"])
    return str(data["from_a_release"]).format(before=f"0.{version[1] - 1}.0")
