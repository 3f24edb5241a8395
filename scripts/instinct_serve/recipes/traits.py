"""What a checkpoint's own files say about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol


class Sizes(Protocol):
    """The language model's part of a config, as `models` reads it. A size that is not stated is 0."""

    @property
    def values(self) -> Mapping[str, Any]: ...
    @property
    def model_type(self) -> str: ...
    @property
    def layers(self) -> int: ...
    @property
    def hidden(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def experts(self) -> int: ...
    def size(self, *names: str) -> int: ...
    def items(self, *names: str) -> list[Any]: ...


@dataclass(frozen=True)
class ModelTraits:
    config: Mapping[str, Any]
    architectures: tuple[str, ...] = ()
    precision: str | None = None
    is_moe: bool = False
    is_dense: bool = False  # both are false where the config leaves it open
    needs_remote_code: bool = False
    special_tokens: frozenset[str] | None = None  # every added token; None where the tokenizer was not read
    chat_template: str | None = None
    shape: Sizes | None = None
    has_pooling_module: bool = False

    @property
    def model_types(self) -> tuple[str, ...]:
        return tuple(part["model_type"] for part in self.parts() if isinstance(part.get("model_type"), str))

    @property
    def has_latent_attention(self) -> bool:
        return any(part.get("kv_lora_rank") for part in self.parts())

    def parts(self) -> list[Mapping[str, Any]]:
        """A multimodal config holds its language model's inside."""
        return [part for part in (self.config, self.config.get("text_config")) if isinstance(part, Mapping)]
