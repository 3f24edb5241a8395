"""What we know of one checkpoint without downloading it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instinct_serve.files import bundled
from instinct_serve.models.config import Shape, Unreadable, section, shape_of
from instinct_serve.models.quantization import Quantization, quantization_of

__all__ = ["Checkpoint", "Unreadable"]


@dataclass(frozen=True)
class Checkpoint:
    model_id: str  # the Hub's own spelling, or the absolute folder on the host
    revision: str | None  # the commit
    source: str  # hub, folder, host_cache, remembered or bundled
    config: Mapping[str, Any]
    weight_bytes: int
    files: tuple[tuple[str, int], ...] = ()  # name and size of all that vLLM needs; empty if unknown
    on_host: bool = False  # complete there
    gated: bool = False
    special_tokens: frozenset[str] | None = None  # None if unknown
    chat_template: str | None = None  # "" if it has none, None if unknown
    mount_root: str | None = None  # for a folder of links that lead out of it: the folder that holds their targets too
    draft: "Checkpoint | None" = None  # the second checkpoint that a plan speculates with

    @property
    def shape(self) -> Shape:
        return shape_of(self.config)

    @property
    def quantization(self) -> Quantization:
        return quantization_of(self.config)

    @property
    def precision(self) -> str:
        return self.quantization.precision

    @property
    def architectures(self) -> tuple[str, ...]:
        return tuple(map(str, Shape(self.config).items("architectures")))

    @property
    def needs_remote_code(self) -> bool:
        """The config names code of its own, and its type is not one that loads without it."""
        is_built_in = self.config.get("model_type") in bundled("memory")["loads_without_remote_code"]
        return bool(section(self.config, "auto_map")) and not is_built_in

    @property
    def has_pooling_module(self) -> bool:
        """Sentence Transformers saved it as an embedder, whatever its architecture."""
        return any(name.endswith("_Pooling/config.json") for name, _ in self.files)

    @property
    def is_moe(self) -> bool:
        return self.shape.experts > 1

    @property
    def is_dense(self) -> bool:
        """Surely so: a new architecture may count its experts under a name that `is_moe` does not know."""
        hints = (value for key, value in self.shape.values.items() if "expert" in key or "moe" in key)
        return not self.is_moe and all(value in (None, 0, 1) for value in hints)
