"""What is at a path on a host."""

from dataclasses import dataclass

MOST_LINKS = 200
FILE, FOLDER, SPECIAL, CLOSED, MISSING = "file", "folder", "special", "closed", "missing"


@dataclass(frozen=True)
class HostPath:
    kind: str  # `closed` is one that this user may not read
    path: str  # absolute
    real: str = ""  # with its links resolved
    links: tuple[tuple[str, str], ...] = ()  # of a folder: where each link that leaves it points, and where it ends
