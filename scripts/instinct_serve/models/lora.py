"""What an adapter's config says of it. The facts: data/adapters.json."""

from collections.abc import Mapping
from typing import Any

from instinct_serve.files import bundled
from instinct_serve.models.config import Shape, section


def rank_of(config: Mapping[str, Any]) -> int:
    """The largest of any layer; 0 if it states none."""
    pattern = Shape(section(config, "rank_pattern"))
    return Shape(config).size("r") and max([Shape(config).size("r"), *map(pattern.size, pattern.values)])


def slot_rank(rank: int) -> int:
    """The least --max-lora-rank that holds it."""
    ranks: list[int] = bundled("adapters")["ranks"]
    return next((size for size in ranks if size >= rank), ranks[-1])


def unloadable(config: Mapping[str, Any]) -> str | None:
    """Why vLLM would not load it, in words that follow its name."""
    rules, rank, init = bundled("adapters"), rank_of(config), config.get("init_lora_weights")
    if str(kind := config.get("peft_type") or "LORA").upper() != "LORA":
        return f"is of the kind {str(kind)[:40]}, and vLLM loads only LoRA"
    if not 0 < rank <= rules["ranks"][-1]:
        return f"has rank {rank}, and vLLM takes at most {rules['ranks'][-1]}" if rank else "states no rank"
    uses = [words for key, words in rules["unsupported"].items() if config.get(key)]
    uses += ["biases"] * (config.get("bias") not in (None, "none"))
    uses += [
        f"a whole copy of {one}" for one in Shape(config).items("modules_to_save") if one not in rules["saved_modules"]
    ]
    uses += [f"the initialisation {init}"] * (isinstance(init, str) and init.lower() not in rules["plain_inits"])
    return f"uses {uses[0][:80]}, which vLLM does not load" if uses else None
