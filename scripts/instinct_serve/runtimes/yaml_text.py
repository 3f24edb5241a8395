"""Write YAML that Go's parsers, which Compose and Kubernetes use, read as it is meant."""

import re
from collections.abc import Iterable
from typing import Any

from instinct_serve import packages


def yaml_text(documents: Iterable[Any]) -> str:
    """Quotes every text that is not plainly a word: Go reads 1e3, 0o7 and y otherwise than PyYAML does."""
    packages.require("yaml")
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    def text(dumper: Dumper, value: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"(--)?[A-Za-z/][\w./-]+", value, re.ASCII)
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, None if plain else "|" if "\n" in value else '"')

    Dumper.add_representer(str, text)
    return yaml.dump_all(documents, Dumper=Dumper, sort_keys=False, width=1000)
