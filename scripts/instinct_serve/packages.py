"""Make third-party packages importable in a copied folder, without touching the system's Python."""

import functools
import importlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from instinct_serve.errors import Refusal
from instinct_serve.paths import user_cache
from instinct_serve.progress import report

_FOR_SERVING = ("huggingface_hub>=1.0", "packaging>=23", "paramiko>=3.4", "PyYAML>=6", "requests>=2.31", "rich>=13")
# Installed apart, so that neither `up` nor `import` waits for what only the other needs.
_FOR_IMPORT = ("python_dotenv>=1", "shfmt_py>=4")
REQUIREMENTS = tuple(sorted((*_FOR_SERVING, *_FOR_IMPORT), key=str.lower))
_DISTRIBUTIONS = {"yaml": "PyYAML", "dotenv": "python_dotenv"}
OPT_OUT = "INSTINCT_NO_INSTALL"
_INSTALL_SECONDS = 900
_one_at_a_time = threading.Lock()


def available(module: str) -> bool:
    """Whether `module` can be imported now, from Python's own path or from the private environment."""
    if not _usable(module) and (folder := _private_folder(_group_of(module))).is_dir():
        _use(folder)
    return _usable(module)


def require(module: str) -> None:
    """Call before importing a third-party package. Raises the Refusal `missing_package`."""
    _provide(module, lambda: available(module))


def program(name: str, package: str) -> Path:
    """The executable that a package brings, whether or not it is on the PATH. Raises the Refusal `missing_package`."""
    _provide(package, lambda: bool(_copies(name, package)))
    return _copies(name, package)[0]


def _provide(package: str, is_there: Callable[[], bool]) -> None:
    with _one_at_a_time:
        if is_there():
            return
        problem = f"{OPT_OUT} is set" if os.environ.get(OPT_OUT) else _install(_group_of(package))
        if not is_there():
            raise Refusal(
                "missing_package",
                f"The Python package {package} is missing or too old, and was not installed: {problem}.",
                fix=shlex.join([sys.executable, "-m", "pip", "install", *REQUIREMENTS]),
            )


def _copies(name: str, package: str) -> list[Path]:
    from importlib import metadata

    recent = (one for one in metadata.distributions(name=package) if _numbers(one.version) >= _oldest(package))
    installed = [Path(str(file.locate())) for one in recent for file in one.files or () if file.stem == name]
    # After `pip install --target`, the package's own record names the wrong folder.
    return [path for path in (*installed, *_private_folder(_group_of(package)).glob(f"bin/{name}*")) if path.is_file()]


def _oldest(package: str) -> list[int]:
    return _numbers(dict(wanted.split(">=") for wanted in REQUIREMENTS)[package])


def _usable(module: str) -> bool:
    """A machine that trains models often has an old huggingface_hub, which fails in ways that look like the Hub's."""
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        return False
    name = _DISTRIBUTIONS.get(module, module)
    # importlib.metadata reads the same folder names, and takes longer to import than a plan takes to make.
    records = Path(spec.origin).parent.parent.glob("*-info")
    found = [
        _numbers(record.stem.split("-")[1]) for record in records if record.name.lower().startswith(f"{name.lower()}-")
    ]
    return not found or max(found) >= _oldest(name)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)]


def _group_of(module: str) -> tuple[str, ...]:
    name = _DISTRIBUTIONS.get(module, module)
    return _FOR_IMPORT if any(wanted.startswith(f"{name}>=") for wanted in _FOR_IMPORT) else _FOR_SERVING


def _private_folder(group: tuple[str, ...]) -> Path:
    """Other requirements, as after an upgrade of this tool, get another folder."""
    wanted = zlib.crc32(" ".join(group).encode())
    return user_cache() / f"packages-{sys.implementation.cache_tag}-{wanted:08x}"


def _use(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


@functools.cache
def _install(group: tuple[str, ...]) -> str:
    """Install a group of requirements beside the final folder, then move it there. Returns what went wrong."""
    import tempfile

    folder = _private_folder(group)
    report(f"Installing this tool's Python packages into {folder}, once. {OPT_OUT}=1 turns this off.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # A command that ends early, as when it finds no GPU, leaves its draft behind.
        for old in folder.parent.glob(".install-*"):
            if time.time() - old.stat().st_mtime > _INSTALL_SECONDS:
                shutil.rmtree(old, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".install-") as scratch:
            draft = Path(scratch, "packages")
            _run([*_installer(Path(scratch)), "--quiet", "--target", str(draft), *group])
            if not folder.is_dir():
                draft.rename(folder)
    except subprocess.CalledProcessError as error:
        if "Retrying (" in error.stderr:
            return "the package index cannot be reached"  # pip's last line would blame the package
        lines = (error.stderr.strip() or error.stdout.strip() or "the installer failed").splitlines()
        return str(next((line for line in reversed(lines) if line.lower().startswith("error")), lines[-1])).rstrip(".")
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return f"{folder} is incomplete; delete it"


def _installer(scratch: Path) -> list[str]:
    pip = ["-m", "pip", "install", "--retries=1", "--no-input", "--no-user", "--disable-pip-version-check"]
    if importlib.util.find_spec("pip"):
        return [sys.executable, *pip]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    if not importlib.util.find_spec("ensurepip"):
        raise OSError("there is neither pip nor uv; on Debian and Ubuntu, install python3-pip")
    _run([sys.executable, "-m", "venv", str(scratch / "pip")])
    return [str(scratch / "pip/bin/python"), *pip]


def _run(argv: list[str]) -> None:
    subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True, timeout=_INSTALL_SECONDS)
