"""vLLM versions, as image tags and recipes write them."""

import re

Version = tuple[int, int, int]


def parse_version(text: str) -> Version | None:
    """Read "0.17", "v0.17.1" or "0.18.0rc1". Anything else gives None."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?!\d)", text.strip())
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


def image_version(image: str) -> Version | None:
    """The vLLM version that an image's tag states. `latest`, `nightly` and model tags state none."""
    if image.startswith(("/", "~/")):  # a file or folder: only its name can tell, and it may hold ROCm's version too
        named = re.search(r"(?:vllm[_-]?v?|[_:-]v)(0\.\d+\.\d+)", image.rpartition("/")[2])
        return parse_version(named[1]) if named else None
    tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    if named := re.search(r"vllm[_-]?(\d+\.\d+(?:\.\d+)?)", tag):
        return parse_version(named[1])
    # A bare "1.0" is some team's own numbering, not vLLM's.
    return parse_version(tag) if re.match(r"v?0\.\d+\.\d+", tag) else None


def format_version(version: Version) -> str:
    return ".".join(map(str, version))
