"""Write data/vllm_names.json from vLLM's source, which is read and never run.

    python tests/oracle/list_names.py FOLDER > data/vllm_names.json

FOLDER holds one unpacked source release for each version, named like 0.35.0.
"""

import ast
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ABOUT = (
    "The names that `vllm serve` knows, written by tests/oracle/list_names.py from the source of `releases`. "
    "A key is the first and the last of those releases that have its names; an empty end is open."
)
PARSER_FILES = ("engine/arg_utils.py", "entrypoints/cli/serve.py", "entrypoints/*/cli_args.py")


def nodes(package: Path, *patterns: str) -> Iterator[ast.AST]:
    for pattern in patterns:
        for path in package.glob(pattern):
            yield from ast.walk(ast.parse(path.read_text()))


def texts(candidates: list) -> list[str]:
    return [one.value for one in candidates if isinstance(one, ast.Constant) and isinstance(one.value, str)]


def flags(package: Path) -> Iterator[str]:
    for node in nodes(package, *PARSER_FILES):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
            yield from (name for name in texts(node.args) if name.startswith("-"))
        elif isinstance(node, ast.ClassDef) and node.name.endswith("FrontendArgs"):
            fields = (one.target.id for one in node.body if isinstance(one, ast.AnnAssign))
            yield from ("--" + name.replace("_", "-") for name in fields)


def variables(package: Path) -> Iterator[str]:
    """Those of envs.py, and those that a module reads for itself."""
    yield from re.findall(r'"(VLLM_[A-Z0-9_]+)":', (package / "envs.py").read_text())
    for path in package.rglob("*.py"):
        yield from re.findall(r'(?:getenv\(|environ\.get\(|environ\[)\s*"(VLLM_[A-Z0-9_]+)"', path.read_text())


def registered(package: Path, pattern: str) -> Iterator[str]:
    """The keys of a table that maps a name to a module and a class."""
    for node in nodes(package, pattern):
        if isinstance(node, ast.Dict) and all(isinstance(value, ast.Tuple) for value in node.values):
            yield from texts(node.keys)


def backends(package: Path) -> Iterator[str]:
    for node in nodes(package, "**/attention/backends/registry.py"):
        if isinstance(node, ast.ClassDef) and node.name == "AttentionBackendEnum":
            yield from (one.targets[0].id for one in node.body if isinstance(one, ast.Assign))


def names_in(package: Path) -> dict[str, set[str]]:
    return {
        "flags": set(flags(package)),
        "variables": set(variables(package)),
        "--attention-backend": set(backends(package)),
        "--tool-call-parser": set(registered(package, "tool_parsers/__init__.py")),
        "--reasoning-parser": set(registered(package, "reasoning/__init__.py")),
    }


def table(folder: Path) -> dict:
    found = [path.name for path in folder.iterdir() if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
    releases = sorted(found, key=lambda name: [int(part) for part in name.split(".")])
    held = {release: names_in(folder / release / "vllm") for release in releases}
    kinds: dict[str, dict[str, str]] = {}
    for kind in held[releases[0]]:
        spans: dict[str, list[str]] = {}
        for name in sorted(set().union(*(names[kind] for names in held.values()))):
            having = [release for release in releases if name in held[release][kind]]
            first, last = having[0] * (having[0] != releases[0]), having[-1] * (having[-1] != releases[-1])
            spans.setdefault(f"{first}-{last}", []).append(name)
        kinds[kind] = {span: " ".join(names) for span, names in sorted(spans.items())}
    return {"format": 1, "about": ABOUT, "releases": " ".join(releases), "names": kinds}


if __name__ == "__main__":
    print(json.dumps(table(Path(sys.argv[1])), indent=2))
