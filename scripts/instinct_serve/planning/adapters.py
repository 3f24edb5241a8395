"""Check LoRA adapters against the model, and give vLLM the flags that they need."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from instinct_serve.arguments import Argument, Arguments, find, is_on
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.companions import ADAPTER
from instinct_serve.models.config import Shape
from instinct_serve.models.lora import rank_of, slot_rank, unloadable
from instinct_serve.models.names import is_folder, is_hub_id
from instinct_serve.models.settings import settings_from
from instinct_serve.planning.companions import companion
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.lora_modules import adapters_in
from instinct_serve.planning.request import Request
from instinct_serve.recipes.gates import overrule
from instinct_serve.recipes.selection import PRECISION_WORD

ORIGIN = "--lora"
_RANK, _SLOTS, _ENABLE = "--max-lora-rank", "--max-loras", "--enable-lora"
_PACKING_WORD = re.compile(r"meta|unsloth|bnb|\dbit|hf|kv")
_ANYWAY = "--force tries it anyway."


@dataclass(frozen=True)
class Adapters:
    arguments: Arguments = ()  # those that the user has not given
    warnings: tuple[str, ...] = ()


def adapters_for(model: str, checkpoint: Checkpoint | None, request: Request, facts: Facts) -> Adapters:
    wanted = {
        name: companion(ADAPTER, source, request.binds) for name, source in adapters_in(request.arguments).items()
    }
    if not wanted:
        return Adapters()
    served = find(request.arguments, "--served-model-name")
    usual = model.rstrip("/").rpartition("/")[2] if is_folder(model) else model
    if clash := next((name for name in wanted if name in (served.values if served else [usual])), None):
        raise Refusal("usage", f"{clash} is the name of both the model and an adapter.", fix="Rename the adapter.")
    facts.need_companions(*filter(None, wanted.values()))
    ranks, warnings = dict.fromkeys(wanted, 0), list[str]()
    for name, one in wanted.items():
        found = facts.companions[one] if one else None
        if isinstance(found, Checkpoint):
            ranks[name] = rank_of(found.config)
            warnings += _checked(name, found, model, checkpoint, facts, request.force)
            continue
        is_unseen = one and is_folder(one.model) and not facts.hosts and found and found.code == "model_not_found"
        if found and not (is_unseen or facts.may_yet_work(found) or request.force):
            raise Refusal(found.code, f"The adapter {name}: {found.message}", found.fix)
        warnings.append(f"The adapter {name} was not read, so its base and rank are unchecked. Above 16, give {_RANK}.")
    return Adapters(lora_arguments(ranks, request.arguments), tuple(warnings))


def lora_arguments(ranks: Mapping[str, int], given: Arguments) -> Arguments:
    """A rank of 0 is unknown."""
    engine, (name, rank) = settings_from(given, None), max(ranks.items(), key=lambda pair: pair[1])
    if find(given, _ENABLE) and not is_on(given, _ENABLE):
        raise Refusal("usage", "Adapters are named, and --no-enable-lora turns them off.", "Leave out one of the two.")
    if find(given, _RANK) and engine.lora_rank < rank:
        message = f"The adapter {name} has rank {rank}, and {_RANK} is {engine.lora_rank}."
        raise Refusal("usage", message, fix=f"Leave out {_RANK}, or give it {slot_rank(rank)}.")
    slots = min(len(ranks), bundled("adapters")["most_at_once"])
    values = {_ENABLE: (), _RANK: (str(slot_rank(rank if all(ranks.values()) else max(rank, engine.lora_rank))),)}
    # With one slot, requests for different adapters would wait for each other.
    if len(ranks) > 1 and not (find(given, _SLOTS) or find(given, "--max-cpu-loras")):
        values |= {_SLOTS: (str(slots),)} | ({"--max-cpu-loras": (str(len(ranks)),)} if len(ranks) > slots else {})
    return tuple(Argument(flag, value, ORIGIN) for flag, value in values.items() if not find(given, flag))


def _checked(
    name: str, adapter: Checkpoint, model: str, checkpoint: Checkpoint | None, facts: Facts, force: bool
) -> Iterator[str]:
    if why := unloadable(adapter.config):
        fix = f"Merge it into the model's weights, and serve those. {_ANYWAY}"
        yield from overrule(Refusal("bad_adapter", f"The adapter {name} {why}.", fix), force)
    base = str(adapter.config.get("base_model_name_or_path") or "")[:200]
    if not base:
        yield f"The adapter {name} does not say which model it was trained on."
    elif _words(base) != _words(model):
        yield from _with_other_name(f"The adapter {name} was trained on {base}", base, model, checkpoint, facts, force)


def _with_other_name(
    trained: str, base: str, model: str, checkpoint: Checkpoint | None, facts: Facts, force: bool
) -> Iterator[str]:
    """Sizes settle it. Without them two Hub ids that differ do, while a folder's name says little."""
    try:
        published = facts.checkpoint(base).shape if is_hub_id(base) and checkpoint else None
    except Refusal:
        published = None
    if published and checkpoint:
        is_other = _sizes(published) != _sizes(checkpoint.shape)
    else:
        is_other = is_hub_id(base) and is_hub_id(model)
    if is_other:
        yield from overrule(Refusal("bad_adapter", f"{trained}, not on {model}.", f"Serve {base}. {_ANYWAY}"), force)
    else:
        yield f"{trained}. Unless {model} holds the same weights, it loads and answers badly."


def _words(model: str) -> list[str]:
    """Of its name, less those for a quantized or repacked copy. A cache's snapshot is named by a folder above it."""
    name = cached[1] if (cached := re.search(r"models--.+?--([^/]+)", model)) else model.rstrip("/").rpartition("/")[2]
    words = re.findall(r"[a-z0-9.]+", name.lower())
    return [word for word in words if not (PRECISION_WORD.fullmatch(word) or _PACKING_WORD.fullmatch(word))]


def _sizes(shape: Shape) -> tuple[object, ...]:
    return shape.model_type, shape.layers, shape.hidden, shape.heads, shape.kv_heads, shape.width, shape.experts
