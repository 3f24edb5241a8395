"""Which images a host has."""

import re
from collections.abc import Sequence

from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.findings import Finding


def has_image(host: Host, image: str) -> bool:
    return _listed_as(image) in host.images


def other_build(hosts: Sequence[Host], image: str) -> Finding | None:
    """Where a tag means different images on hosts that must run the same one."""
    held = [(host, build) for host in hosts if (build := host.image_builds.get(_listed_as(image)))]
    for host, build in held[1:]:
        if not build & held[0][1]:
            message = f"{image} is one build on {held[0][0].label} and another on {host.label}."
            fix = f"Run `{host.engine.command} pull {image}` on each, or give --image a digest."
            return Finding("same_image", message, fix, "wrong_image", blocks=True)
    return None


def short_name(image: str) -> str:
    """Without the parts that the default registry's images may leave out."""
    return re.sub(r"^((index\.|registry-1\.)?docker\.io/)?(library/(?=[^/]+$))?", "", image)


def names_registry(image: str) -> bool:
    first, slash, _ = image.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")


def _listed_as(image: str) -> str:
    name, _, digest = short_name(image).partition("@")
    tagged = re.fullmatch(r"(.+):([^:/]+)", name)
    repository, tag = (tagged[1], tagged[2]) if tagged else (name, "latest")
    return f"{repository}@{digest}" if digest else f"{repository}:{tag}"
