"""The values that a launch needs and no plan holds: the Hub token, the API key and `--env NAME`."""

import os
import secrets
from collections.abc import Mapping

from instinct_serve.diagnosis.logtext import redact
from instinct_serve.errors import Refusal
from instinct_serve.models.token import hub_token
from instinct_serve.planning.plan import API_KEY, Plan
from instinct_serve.user_text import secret_values, without_values

Secrets = Mapping[str, str]


def secrets_for(plan: Plan, kept: Secrets) -> Secrets:
    """`kept` are an earlier try's: the shell that retries may not be the one that launched."""
    known = {**os.environ, "HF_TOKEN": hub_token() or "", **kept}
    passed = [name for name in plan.spec.passed_env if name not in ("HF_TOKEN", API_KEY)]
    if unset := [name for name in passed if name not in known]:
        message = f"The plan passes on {unset[0]}, which is not set in this shell."
        raise Refusal("usage", message, fix=f"Run `export {unset[0]}=...` first.")
    found = {name: known[name] for name in (*passed, *(["HF_TOKEN"] if known["HF_TOKEN"] else []))}
    return found | ({API_KEY: new_key(known.get(API_KEY, ""))} if plan.spec.has_key else {})


def inherited(plan: Plan, old: Secrets) -> dict[str, str]:
    """What a change takes over from the launch that it replaces: what the plan keeps, and what this shell lacks."""
    place, shell = plan.placement, {**os.environ, "HF_TOKEN": hub_token() or ""}
    names = ["HF_TOKEN", *plan.spec.passed_env, API_KEY]
    kept = {name: old[name] for name in names if name in old and (name in place.kept_secrets or not shell.get(name))}
    if place.rotates_key and shell.get(API_KEY, "").strip() in ("", old.get(API_KEY)):
        kept[API_KEY] = new_key("")
    return kept


def masked(text: str, plan: Plan, key: str | None) -> str:
    """By the values that are known here, and then by the look of a secret."""
    known = {**os.environ, "HF_TOKEN": hub_token() or "", "KEPT_API_KEY": key or ""}
    return redact(without_values(text, secret_values(known, plan.spec.passed_env)))


def new_key(chosen: str) -> str:
    key = chosen.strip() or secrets.token_urlsafe(32)
    if not (key.isascii() and key.isprintable()):
        raise Refusal("usage", f"{API_KEY} holds characters that HTTP cannot carry.", fix="Use printable ASCII.")
    return key
