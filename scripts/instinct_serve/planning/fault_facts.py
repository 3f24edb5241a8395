"""What the rules of known faults may ask about a launch. None means unknown, and meets no condition."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from instinct_serve.arguments import Arguments, find, is_on
from instinct_serve.errors import Refusal
from instinct_serve.hardware import Hardware
from instinct_serve.models.checkpoint import Checkpoint, Unreadable
from instinct_serve.models.config import shape_of
from instinct_serve.models.fit import Capacity, capacity_of
from instinct_serve.models.mechanisms import Mechanisms, mechanisms_of
from instinct_serve.models.settings import EngineSettings, json_flag, settings_from
from instinct_serve.planning.plan import ServerSpec
from instinct_serve.versions import Version, image_version

# An image that states no version counts as the newest.
UNSTATED: Version = (9999, 0, 0)


@dataclass(frozen=True)
class LaunchFacts:
    spec: ServerSpec
    values: Mapping[str, Any]

    def __call__(self, name: str) -> Any:
        """Flags, their fields and variables read as text: "" if absent, and "1" or "0" for a switch."""
        if name.startswith("--"):
            return _flag(self.spec.arguments, name)
        if name.isupper():
            return None if name in self.spec.passed_env else _as_text(self.spec.env.get(name))
        return self.values[name]

    @property
    def version(self) -> Version:
        version: Version = self.values["vllm"]
        return version

    def on(self, version: Version) -> "LaunchFacts":
        return LaunchFacts(self.spec, {**self.values, "vllm": version})


def facts_of(spec: ServerSpec, checkpoint: Checkpoint | None, hardware: Hardware) -> LaunchFacts:
    arguments = spec.arguments
    engine = settings_from(arguments, image_version(spec.image), spec.env)
    backend = _flag(arguments, "--attention-backend") or _flag(arguments, "--attention-config.backend")
    mode = "NONE" if engine.enforce_eager else _flag(arguments, "--compilation-config.cudagraph_mode")
    values: dict[str, Any] = {
        "vllm": engine.vllm_version or UNSTATED,
        "gfx": hardware.gfx,
        "product": hardware.product,
        "tp": engine.tp,
        "pp": engine.pp,
        "dp": engine.dp,
        "dcp": engine.dcp,
        "expert_parallel": engine.expert_parallel and engine.tp * engine.dp > 1,
        "backend": backend and backend.upper().replace("AUTO", ""),
        "graph_mode": mode and mode.upper(),
        "block_size": engine.block_size or 0,
        "draft_tokens": engine.speculative_tokens,
        "sequences": _sequences(arguments, engine, hardware),
    }
    return LaunchFacts(spec, values | _of_model(checkpoint, engine, hardware, values["sequences"]))


def _of_model(
    checkpoint: Checkpoint | None, engine: EngineSettings, hardware: Hardware, sequences: int | None
) -> dict[str, Any]:
    names = [one.name for shape in (Mechanisms, Capacity) for one in fields(shape)]
    values = dict.fromkeys([*names, "context", "batch_tokens", "prefill_chunks", "spare_blocks"])
    if checkpoint is None:
        return values
    try:
        capacity = capacity_of(checkpoint, hardware.vram_gb, engine, hardware.gfx)
    except Unreadable:
        return values
    native = shape_of(checkpoint.config, engine.hf_overrides).native_length(engine.has("yarn_is_scaled_already"))
    context = engine.max_model_len or native
    batch = engine.batch_tokens(hardware.vram_gb, context)
    values |= vars(mechanisms_of(checkpoint, engine))
    values |= {"context": context, "batch_tokens": batch, "prefill_chunks": -(-context // batch)}
    if capacity:
        values |= vars(capacity) | {"spare_blocks": capacity.cache_blocks - sequences if sequences else None}
    return values


def _sequences(arguments: Arguments, engine: EngineSettings, hardware: Hardware) -> int | None:
    if text := _flag(arguments, "--max-num-seqs"):
        return int(text) if text.isdecimal() and len(text) < 10 else None
    return engine.default_sequences(hardware.vram_gb)


def _flag(arguments: Arguments, name: str) -> str | None:
    flag, *path = name.split(".")
    if not path:
        argument = find(arguments, flag)
        return _as_text(argument and (argument.value or is_on(arguments, flag)))
    try:
        value: Any = json_flag(arguments, flag)
    except Refusal:
        return None
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return _as_text(value)


def _as_text(value: object) -> str:
    text = "" if value is None else str(value)
    return {"true": "1", "false": "0"}.get(text.lower(), text)
