"""Which flags, variables and choices a vLLM release has, by data/vllm_names.json."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from instinct_serve.files import bundled
from instinct_serve.versions import Version, parse_version


@dataclass(frozen=True)
class Span:
    """The first and last release that was seen to have a name. None: it reaches beyond those that were read."""

    first: Version | None
    last: Version | None

    def is_gone(self, version: Version | None) -> bool:
        """An image that states no version counts as the newest. Of a release that was not read, nothing is sure."""
        if self.last is None or version is None:
            return self.last is not None
        return any(self.last < release <= version for release in releases())

    def is_yet_to_come(self, version: Version | None) -> bool:
        if self.first is None or version is None:
            return False
        return any(version <= release < self.first for release in releases())


@functools.cache
def releases() -> tuple[Version, ...]:
    return tuple(filter(None, map(parse_version, bundled("vllm_names")["releases"].split())))


@functools.cache
def spans(kind: str) -> Mapping[str, Span]:
    """`kind` is flags, variables, or a flag whose choices are listed."""
    listed = bundled("vllm_names")["names"].get(kind, {})
    ranges = {Span(*map(parse_version, ends.split("-"))): names for ends, names in listed.items()}
    return {name: span for span, names in ranges.items() for name in names.split()}


def names_in(kind: str, version: Version | None) -> set[str]:
    return {name for name, span in spans(kind).items() if not (span.is_gone(version) or span.is_yet_to_come(version))}


@functools.cache
def flags_in(version: Version | None) -> frozenset[str]:
    """Every spelling. Which flags are switches is not listed, so each is taken to have their opposites."""
    flags = names_in("flags", version)
    opposites = {"--no-" + flag[2:] for flag in flags}
    paired_since = parse_version(bundled("recipe_rules")["enable_and_disable_pair_since"])
    if version is None or version >= (paired_since or version):
        for one, other in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
            opposites |= {other + flag.removeprefix(one) for flag in flags if flag.startswith(one)}
    return frozenset(flags | opposites)


def is_removed_flag(flag: str, version: Version | None) -> bool:
    """`flag` has no --no- and no field."""
    if span := spans("flags").get(flag):
        return span.is_gone(version) and flag not in flags_in(version)
    gone_by = parse_version(bundled("recipe_rules")["gone_by"].get(flag, ""))
    return gone_by is not None and (version is None or version >= gone_by)


def nearest(name: str, known: Iterable[str], likeness: float = 0.8) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(name[:200], sorted(known), 1, likeness)), None)
