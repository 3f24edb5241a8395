"""A LoRA adapter as PEFT saves it, and a chat template, both for cpu_vllm.MODEL."""

import json
import random
import struct
from pathlib import Path

from rig import cpu_vllm, scripted

_LAYERS, _HIDDEN = 30, 576
# It adds a system turn, so a prompt's tokens show whether it is in use.
TEMPLATE = (
    "<|im_start|>system\nYou answer from the host's own template.<|im_end|>\n"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def adapter_files(base: str = cpu_vllm.MODEL, rank: int = 4, **config: object) -> dict[str, bytes | int]:
    """Its weights are large enough to move the log-probabilities, and too small to change an easy answer."""
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "bias": "none"}
    settings |= {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj"], **config}
    return {"adapter_config.json": json.dumps(settings).encode(), "adapter_model.safetensors": _weights(rank)}


def write_adapter(folder: Path, base: str = cpu_vllm.MODEL, rank: int = 4, **config: object) -> Path:
    return scripted.write_checkpoint(folder, adapter_files(base, rank, **config))


def _weights(rank: int) -> bytes:
    numbers, header, count = random.Random(0), {}, rank * _HIDDEN
    matrix = struct.pack(f"<{count}f", *(numbers.gauss(0, 0.03) for _ in range(count)))
    for layer in range(_LAYERS):
        for name, shape in (("lora_A", [rank, _HIDDEN]), ("lora_B", [_HIDDEN, rank])):
            span = [len(header) * len(matrix), (len(header) + 1) * len(matrix)]
            key = f"base_model.model.model.layers.{layer}.self_attn.q_proj.{name}.weight"
            header[key] = {"dtype": "F32", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + matrix * len(header)
