"""What must be known of Claude Code's settings files, although `connect` keeps it from reading the user's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instinct_serve.clients.catalog import Kind
from instinct_serve.clients.decide import matching
from instinct_serve.errors import Refusal

_MOST_BYTES = 2**20
_MODES = ("defaultMode", "disableAutoMode", "disableBypassPermissionsMode")


def limits(environ: Mapping[str, str], project: Path) -> dict[str, Any]:
    """The user's permission mode, and their and the project's `deny` and `ask` rules: these must still hold."""
    own = Path(environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude").absolute()
    roots = {project / ".claude" / name: project for name in ("settings.json", "settings.local.json")}
    found = {key: value for key, value in _section(own / "settings.json", "permissions").items() if key in _MODES}
    for file, root in {**roots, own / "settings.json": own}.items():
        permissions = _section(file, "permissions")
        for verdict in ("deny", "ask"):
            if isinstance(rules := permissions.get(verdict), list):
                found.setdefault(verdict, []).extend(_anchored(rule, root) for rule in rules if isinstance(rule, str))
    return found


def refuse_managed_route(kind: Kind) -> None:
    """An administrator's settings outrank all others, and are not ours to get around."""
    for folder in map(Path, kind.managed_settings):
        for file in (folder / "managed-settings.json", *folder.glob("managed-settings.d/*.json")):
            on = [name for name, value in _section(file, "env").items() if str(value).lower() not in ("", "0", "false")]
            if names := matching(on, kind.routing):
                message = f"{file} sets {names[0]}, so {kind.title} would send the prompts elsewhere."
                raise Refusal("managed_settings", message, "Ask whoever manages this machine, or use another client.")


def _anchored(rule: str, root: Path) -> str:
    """In a rule, /path starts at the place that its file belongs to, and //path at the file system's root."""
    return re.sub(r"^(Read|Edit|Write)\(/(?!/)", lambda match: f"{match[1]}(/{str(root).rstrip('/')}/", rule)


def _section(file: Path, key: str) -> dict[str, Any]:
    try:
        if not file.is_file():
            return {}
        with file.open("rb") as opened:
            section = json.loads(opened.read(_MOST_BYTES).strip() or "{}").get(key)
    except (OSError, ValueError, AttributeError, RecursionError):
        message = f"{file} is not a readable JSON object of at most 1 MiB, so its rules cannot be kept."
        raise Refusal("bad_settings", message, "Correct that file, or move it away.") from None
    return section if isinstance(section, dict) else {}
