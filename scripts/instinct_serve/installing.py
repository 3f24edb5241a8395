"""Copy the skill to where an agent finds it."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.paths import DATA, PACKAGE, SKILL, SKILL_NAME, state_home

Confirm = Callable[[dict[str, str]], object]
_OURS = ("SKILL.md", "reference.md", "docs", "data", "scripts")
_NOT_COPIED = ("__pycache__", "skill", PACKAGE.name)


def skills_folder(agent: str, project: bool = False) -> str:
    places = bundled("agents")["agents"][agent]
    moved = os.environ.get(places.get("variable", ""), "").strip()
    if project or not moved:
        return str(places["project" if project else "user"])
    return str(moved + places["user"].removeprefix(places["instead_of"]))


def install_skill(folder: Path, confirm: Confirm | None = None) -> Path:
    """Another skill of this name is moved away only if `confirm`, which is told from where to where, agrees."""
    target = folder / SKILL_NAME
    try:
        if target.resolve() == SKILL.resolve():
            return target
        if _is_taken(target):
            _replace(target, confirm)
        else:
            _install(target)
    except OSError as error:
        message = f"The skill cannot be copied to {target}: {error.strerror or error}."
        raise Refusal("install_failed", message, fix="Give a folder that you can write to.") from None
    return target


def _is_taken(target: Path) -> bool:
    """An earlier copy is updated. A link or another skill needs a yes. Anything else is somebody's work."""
    if target.is_symlink():
        return True
    if not (target.exists() and any(target.iterdir())):
        return False
    is_earlier_copy = (target / "scripts" / PACKAGE.name).is_dir()
    if (target / ".git").exists() or not (is_earlier_copy or (target / "SKILL.md").is_file()):
        message = f"{target} exists and is not a copy that install-skill made."
        raise Refusal("install_failed", message, fix="Move it away, or give another folder.")
    return not is_earlier_copy


def _replace(target: Path, confirm: Confirm | None) -> None:
    """The other one leaves the skills folder, or an agent would load both."""
    kept = state_home() / "replaced-skills" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    is_link = target.is_symlink()
    shown = {"replaces": str(target), "kept_in": str(target.resolve() if is_link else kept)}
    if not (confirm and confirm(shown)):
        message = f"{target} is another skill of the same name."
        raise Refusal("confirmation_required", message, "Agree to replace it, or give another folder.", **shown)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".install-") as scratch:
        _install(Path(scratch, "new"))
        if not is_link:
            shutil.copytree(target, kept, symlinks=True)
        target.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(target)


def _install(target: Path) -> None:
    """The whole copy is made first, so that a full disk leaves the old one. Other files beside SKILL.md stay."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".install-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        old.mkdir()
        for name in _OURS:
            _copy(SKILL / name, new / name)
        _copy(PACKAGE, new / "scripts" / PACKAGE.name)
        for script in new.glob("scripts/*.py"):
            script.chmod(new.stat().st_mode & 0o777)
        for cached in target.glob("data/recipes_*"):
            shutil.copy2(cached, new / "data")
        for name in _OURS:
            if (target / name).exists():
                (target / name).rename(old / name)
            (new / name).rename(target / name)


def _copy(source: Path, copy: Path) -> None:
    """Not shutil.copytree: the copy of a read-only installation would be read-only too."""
    if source.is_dir():
        for child in source.iterdir():
            is_recipe_cache = source == DATA and child.name.startswith("recipes_")
            if not (child.name in _NOT_COPIED or child.name.startswith(".") or is_recipe_cache):
                _copy(child, copy / child.name)
    else:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
