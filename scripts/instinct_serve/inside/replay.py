"""vLLM's own command line, with the benchmark's requests taken from stdin.

Its `custom` dataset needs pandas and a file, and takes no conversation. `sharegpt` drops long prompts unannounced.
"""

import importlib
import json
import sys
from typing import Any


def samples(options: Any, tokenizer: Any) -> "list[Any]":
    request, found = importlib.import_module("vllm.benchmarks.datasets").SampleRequest, []
    for prompt in PROMPTS:
        messages = prompt["messages"]
        if prompt["chat"]:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        else:
            text = "\n".join(message["content"] for message in messages)
        length = len(tokenizer(text).input_ids)
        found.append(request(prompt=text, prompt_len=length, expected_output_len=prompt["max_tokens"]))
    return found


if __name__ == "__main__":
    PROMPTS = json.load(sys.stdin)
    vars(importlib.import_module("vllm.benchmarks.serve"))["get_samples"] = samples
    importlib.import_module("vllm.entrypoints.cli.main").main()
