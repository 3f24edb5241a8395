"""The values that a launch needs and no plan holds: the Hub token, the API key and `--env NAME`."""

import os
import secrets
from collections.abc import Mapping

from instinct_serve.diagnosis.logtext import redact
from instinct_serve.errors import Refusal
from instinct_serve.models.token import hub_token
from instinct_serve.planning.plan import API_KEY, Plan

Secrets = Mapping[str, str]


def secrets_for(plan: Plan, kept: Secrets) -> Secrets:
    """`kept` are an earlier try's: the shell that retries may not be the one that launched."""
    known = {**os.environ, "HF_TOKEN": hub_token() or "", **kept}
    passed = [name for name in plan.spec.passed_env if name not in ("HF_TOKEN", API_KEY)]
    if unset := [name for name in passed if name not in known]:
        message = f"The plan passes on {unset[0]}, which is not set in this shell."
        raise Refusal("usage", message, fix=f"Run `export {unset[0]}=...` first.")
    found = {name: known[name] for name in (*passed, *(["HF_TOKEN"] if known["HF_TOKEN"] else []))}
    return found | ({API_KEY: _key(known.get(API_KEY, ""))} if plan.spec.has_key else {})


def masked(text: str, key: str | None) -> str:
    return redact(text.replace(key, "[redacted]") if key else text)


def _key(chosen: str) -> str:
    key = chosen.strip() or secrets.token_urlsafe(32)
    if not (key.isascii() and key.isprintable()):
        raise Refusal("usage", f"{API_KEY} holds characters that HTTP cannot carry.", fix="Use printable ASCII.")
    return key
