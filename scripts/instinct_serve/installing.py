"""Copy the skill to where an agent finds it."""

import shutil
import tempfile
from pathlib import Path

from instinct_serve.errors import Refusal
from instinct_serve.paths import DATA, PACKAGE, SKILL, SKILL_NAME

_OURS = ("SKILL.md", "reference.md", "data", "scripts")
_NOT_COPIED = ("__pycache__", "skill", PACKAGE.name)


def install_skill(folder: Path) -> Path:
    target = folder / SKILL_NAME
    try:
        if target.resolve() != SKILL.resolve():
            _refuse_to_overwrite(target)
            _install(target)
    except OSError as error:
        message = f"The skill cannot be copied to {target}: {error.strerror or error}."
        raise Refusal("install_failed", message, fix="Give a folder that you can write to.") from None
    return target


def _refuse_to_overwrite(target: Path) -> None:
    """An earlier copy is updated. A checkout, or some other skill of this name, is somebody's work."""
    is_earlier_copy = (target / "scripts" / PACKAGE.name).is_dir() and not (target / ".git").exists()
    if target.is_symlink() or (target.exists() and any(target.iterdir()) and not is_earlier_copy):
        message = f"{target} exists and is not a copy that install-skill made."
        raise Refusal("install_failed", message, fix="Move it away, or give another folder.")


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
