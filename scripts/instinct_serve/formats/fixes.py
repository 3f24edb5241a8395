"""Fixes that worked, kept for each model, image and GPU."""

import contextlib
import hashlib
import json
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from instinct_serve import shapes
from instinct_serve.arguments import parse_arguments, render
from instinct_serve.changes import Remedy
from instinct_serve.errors import Refusal
from instinct_serve.files import write_whole
from instinct_serve.paths import state_home
from instinct_serve.planning.fixes import ORIGIN, Fix, Subject

FIXES_FORMAT = 1
# A tag such as `nightly` moves on, and a slow workaround must not outlive the fault.
_MOVING_TAG_SECONDS = 7 * 24 * 3600
_SUBJECT = ("model_id", "image", "gpu")


@dataclass(frozen=True)
class _Stored:
    what: str
    why: str
    set: list[str]
    drop: tuple[str, ...]
    env: dict[str, str]
    tp: int
    memory_flags: tuple[str, ...] = ()
    drop_env: tuple[str, ...] = ()


def remembered_fixes() -> dict[Subject, tuple[Fix, ...]]:
    """A file that cannot be read costs one more retry, so it counts as empty."""
    found = {}
    for path in (state_home() / "fixes").glob("*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError, Refusal):
            stored = json.loads(path.read_bytes())
            model, image, gpu = (stored[key] for key in _SUBJECT)
            is_fixed_build = "@" in image or re.search(r":v?\d+\.\d+[^/]*$", image)
            is_current = is_fixed_build or time.time() - path.stat().st_mtime < _MOVING_TAG_SECONDS
            if stored["format"] == FIXES_FORMAT and is_current:
                found[model, image, gpu] = tuple(map(fix_from_json, stored["fixes"]))
    return found


def remember_fixes(subject: Subject, fixes: Sequence[Fix]) -> None:
    newest = {(f.remedy.what, f.tp, f.memory_flags): f for f in (*remembered_fixes().get(subject, ()), *fixes)}
    named = dict(zip(_SUBJECT, subject, strict=True))
    path = state_home() / "fixes" / f"{hashlib.sha256(json.dumps(named).encode()).hexdigest()[:16]}.json"
    stored = {"format": FIXES_FORMAT, **named, "fixes": list(map(fix_to_json, newest.values()))}
    with contextlib.suppress(OSError):
        write_whole(path, json.dumps(stored, indent=1))


def fix_to_json(fix: Fix) -> dict[str, object]:
    remedy = fix.remedy
    sets = render(remedy.set_arguments), remedy.drop_keys, dict(remedy.set_env)
    return asdict(_Stored(remedy.what, remedy.why, *sets, fix.tp, fix.memory_flags, remedy.drop_env))


def fix_from_json(data: object) -> Fix:
    fix = shapes.read(_Stored, data)
    remedy = Remedy(fix.what, fix.why, parse_arguments(fix.set, ORIGIN), fix.drop, fix.env, drop_env=fix.drop_env)
    return Fix(remedy, fix.tp, fix.memory_flags)
