"""The `skills` installer from npm, with a Node that is new enough. It runs only on rig hosts, like rig.clients."""

from pathlib import Path

from rig import rootfs
from rig.cache import REAL_ENVIRONMENT, cached

VERSION, NODE = "1.7.4", "22"


def command() -> list[Path]:
    """What `npx skills` would run."""
    folder = cached(f"skills-{VERSION}-node-{NODE}", _fetch)
    return [folder / "node/bin/node", folder / "node_modules/skills/bin/cli.mjs"]


def _fetch(folder: Path) -> None:
    install = ["npm", "install", "--silent", "--ignore-scripts", "--no-audit", "--prefix", folder, f"skills@{VERSION}"]
    rootfs.output(*install, env=REAL_ENVIRONMENT)
    node = ["--override-channels", "--channel", "conda-forge", f"nodejs={NODE}"]
    rootfs.output("micromamba", "create", "--quiet", "--yes", "--prefix", folder / "node", *node, env=REAL_ENVIRONMENT)
