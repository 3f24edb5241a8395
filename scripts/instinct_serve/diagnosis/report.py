"""A short account of a failure that no rule explains, safe to paste into a public issue."""

import re
import shlex
from collections.abc import Mapping, Sequence

from instinct_serve.arguments import render
from instinct_serve.diagnosis.logtext import redact, shown
from instinct_serve.diagnosis.setup import Setup

_LONGEST_COMMAND = 700
_HEADINGS = {"software": "Versions", "gpu": "GPU", "command": "Command"}
# Any other variable may be the user's own business.
_OF_THE_STACK = re.compile(r"(?:VLLM|AITER|HSA|HIP|ROCM|ROCR|AMD|GPU|NCCL|RCCL|TORCH|PYTORCH|TRITON|MIOPEN)_")
_PRIVATE_NAME = re.compile(r"(?i)(?:key|token|secret|password|credentials?|host|host.ip|addr|address|url|endpoint)$")
_PRIVATE_TEXT = (
    r"(/(?:home|Users|users)/)[^/\s'\"]+",
    r"(\w://)(?!(?:[\w-]+\.)*(?:huggingface\.co|github\.com|pytorch\.org|vllm\.ai|pydantic\.dev)/)[^/\s'\"]+",
    r"()(?<![\w.+-])(?!127\.|0\.0\.0\.0)\d{1,3}(?:\.\d{1,3}){3}(?![\w+-]|\.\d)",
    r"(?i)()(?<![\w:])(?:(?:[0-9a-f]{1,4}:){7}|(?:[0-9a-f]{1,4}:){1,6}:(?:[0-9a-f]{1,4}:){0,5})[0-9a-f]{1,4}(?![\w:])",
    r"(?i)(\bhost(?:name)?(?:: |=)'?)[\w.-]+",
    r"()(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+",
    r"(^)[\w.-]+(?=:\d+:\d+ \[\d+\] NCCL)",
)


def report_facts(setup: Setup) -> dict[str, str]:
    """What the report says beside the evidence, already masked."""
    software = [f"{name} {version}" for name, version in setup.software.items()]
    # A registry's address tells where the user works.
    image = re.sub(r"^(?!docker\.io/)[^/]*[.:][^/]*/", "***/", setup.image)
    facts = {
        "software": ", ".join([*software, *([f"image {image}"] if image else [])]),
        "gpu": " ".join(filter(None, [setup.gpu, setup.gfx])),
        "command": _command(setup),
    }
    return {name: shown(text, _LONGEST_COMMAND) for name, text in facts.items() if text}


def report_text(details: Mapping[str, str], evidence: Sequence[str]) -> str:
    """Markdown. What is not known is left for the user to fill in."""
    facts = [f"- {heading}: {_code(details.get(name))}" for name, heading in _HEADINGS.items()]
    lines = [*details.get("frames", "").splitlines(), *evidence]
    return "\n".join([*facts, "", "```text", *(_masked(line).replace("```", "'''") for line in lines), "```"])


def _code(text: str | None) -> str:
    return f"`{text.replace('`', '')}`" if text else "not in the log; please add"


def _command(setup: Setup) -> str:
    if not setup.model and setup.arguments is None:
        return ""
    env = {name: value for name, value in (setup.env or {}).items() if _OF_THE_STACK.match(name)}
    words = [f"{name}={'***' if _PRIVATE_NAME.search(name) else value}" for name, value in env.items()]
    is_folder = setup.model.startswith(("/", "~", "."))
    words += [
        "vllm",
        "serve",
        f".../{setup.model.rstrip('/').rpartition('/')[2]}" if is_folder else setup.model or "MODEL",
    ]
    for argument in setup.arguments or ():
        words += (
            [argument.flag, "***"] if argument.values and _PRIVATE_NAME.search(argument.flag) else render([argument])
        )
    command = " ".join(word if word.endswith("***") else shlex.quote(_masked(word)) for word in words)
    return f"{command} # {setup.architecture}" if setup.architecture else command


def _masked(text: str) -> str:
    text = redact(text)
    for private in _PRIVATE_TEXT:
        text = re.sub(private, r"\1***", text)
    return text
