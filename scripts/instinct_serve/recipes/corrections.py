"""Mend what a recipe gets wrong on AMD, and take out what no recipe may set. The rules are in recipe_rules.json."""

import re

from instinct_serve.arguments import Argument
from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.recipes.draft import Draft
from instinct_serve.recipes.gpus import gpu_config
from instinct_serve.recipes.images import ImageChoice
from instinct_serve.recipes.json_flags import json_object, with_object
from instinct_serve.recipes.names import is_removed_flag
from instinct_serve.recipes.references import split_reference
from instinct_serve.recipes.tokens import unquote
from instinct_serve.recipes.workarounds import asks_for_block_size
from instinct_serve.versions import Version, parse_version

MENDED = "recipe, mended"
_NVIDIA_ONLY = "Dropped: it is for NVIDIA GPUs."
_NO_AITER = "Dropped: this GPU has no AITER kernels."
_REMOVED = "Dropped: this vLLM no longer has it."
_RESERVED = "Dropped: a recipe may not set it."
_EXAMPLE = re.compile(r"(?:.*/)?examples/((?:[\w-]+/)*[\w.-]+\.jinja)")
# A path, a URL or anything that a shell would expand is no tuning value.
_PLAIN_VALUE = re.compile(r"[\w.,:=+-]{0,200}", re.ASCII)


def correct(draft: Draft, hardware: Hardware, image: ImageChoice) -> None:
    """Call while the draft holds only the recipe's settings."""
    has_aiter = "VLLM_ROCM_USE_AITER" in gpu_config(hardware)["env_defaults"]
    version = image.version
    # A tag that is named after a model may hold any release.
    is_dated = version is not None or split_reference(image.image)[1] in ("latest", "nightly")
    _drop_one_request_limit(draft)
    for argument in draft.arguments:
        if why := _why_drop(argument, hardware, version, has_aiter):
            draft.drop(argument.key, why)
        elif is_dated and is_removed_flag(argument.key.partition(".")[0], version):
            draft.drop(argument.key, _REMOVED)
        elif argument.key == "--chat-template":
            _mend_template(draft, argument)
        elif fields := json_object(argument):
            _mend_fields(draft, argument, fields, version, has_aiter)
    for name, written in list(draft.env.items()):
        value = unquote(written)
        if why := _why_drop_variable(name, value, has_aiter):
            draft.drop_env(name, why)
        elif value != written:
            draft.put_env(name, value, MENDED, "The recipe's shell quotes are no part of the value.")


def _drop_one_request_limit(draft: Draft) -> None:
    """In a section for every GPU, such a limit is that of an example which barely fits the smallest."""
    sequences, tokens = draft.get("--max-num-seqs"), draft.get("--max-num-batched-tokens")
    if sequences and sequences.value == "1" and not re.search(r" on |AMD|feature", sequences.origin):
        why = "Dropped: the recipe's example for smaller GPUs serves one request at a time."
        draft.drop(sequences.key, why)
        if tokens and tokens.origin == sequences.origin:
            draft.drop(tokens.key, why)


def _why_drop(argument: Argument, hardware: Hardware, version: Version | None, has_aiter: bool) -> str | None:
    flag = argument.key.partition(".")[0]
    if _abbreviates(flag, "--allowed-local-media-path"):
        return "Dropped: it would let any client read the container's files."
    if any(_abbreviates(flag, reserved) for reserved in bundled("recipe_rules")["reserved_flags"]):
        return _RESERVED
    if flag in bundled("recipe_rules")["docker_only_flags"]:
        return "Dropped: it is Docker's flag, not vLLM's."
    if not flag.startswith(("--", "-O")):
        return "Dropped: this short form may stand for a flag that a recipe may not set."
    if flag.endswith("-plugin") and not flag.endswith("-parser-plugin") and (argument.value or "").endswith(".py"):
        return "Dropped: the image lacks this file."
    if any(re.match(r"-(?![\d.])|\$", value) for value in argument.values):
        return "Dropped: its value is a placeholder or would be read as a flag."
    if flag == "--cpu-offload-gb":
        return "Dropped: offloading is sized for smaller GPUs and slows every token."
    if flag == "--block-size" and argument.value == "1" and has_aiter and not asks_for_block_size(hardware, version):
        return "Dropped: this vLLM no longer needs 1, and its Triton MLA backend rejects it."
    return _why_unusable(argument.key, argument.value, version, has_aiter)


def _why_unusable(name: str, value: object, version: Version | None, has_aiter: bool) -> str | None:
    """For a flag, a JSON field or a variable. A value counts only where it names a backend."""
    rules = bundled("recipe_rules")
    words = [name, str(value)] if name.lower().endswith("backend") else [name]
    if any(re.search(rules["nvidia_only"], word, re.IGNORECASE) for word in words):
        return _NVIDIA_ONLY
    if not has_aiter and any("aiter" in word.lower() for word in words):
        return _NO_AITER
    if f"{name} {value}" in rules["not_in_the_image"]:
        return "Dropped: the ROCm image lacks the package that it needs."
    gone_by = parse_version(rules["gone_by"].get(name, ""))
    if gone_by and (version is None or version >= gone_by):
        return _REMOVED
    return None


def _why_drop_variable(name: str, value: str, has_aiter: bool) -> str | None:
    reserved = re.search(bundled("recipe_rules")["reserved_variables"], name, re.IGNORECASE)
    if reserved or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or not _PLAIN_VALUE.fullmatch(value):
        return _RESERVED
    return _why_unusable(name, value, None, has_aiter)


def _abbreviates(flag: str, reserved: str) -> bool:
    return reserved.startswith(flag) or (reserved.endswith("*") and flag.startswith(reserved[:-1]))


def _mend_template(draft: Draft, argument: Argument) -> None:
    value = argument.value or ""
    if "{" in value:
        return
    if example := _EXAMPLE.fullmatch(value):
        path = f"{bundled('recipe_rules')['examples_folder']}/{example[1]}"
        if path != value:
            draft.put(Argument(argument.flag, (path,), MENDED), "The ROCm image keeps vLLM's templates there.")
    else:
        draft.drop(argument.key, "Dropped: the image lacks this file, so the model's own template applies.")


def _mend_fields(
    draft: Draft, argument: Argument, fields: dict[str, object], version: Version | None, has_aiter: bool
) -> None:
    unusable = [name for name in fields if _why_unusable(f"{argument.key}.{name}", fields[name], version, has_aiter)]
    if unusable:
        why = f"Dropped {', '.join(unusable)[:120]}: not in this vLLM on this GPU."
        if kept := {name: value for name, value in fields.items() if name not in unusable}:
            draft.put(with_object(argument, kept, MENDED), why)
        else:
            draft.drop(argument.key, why)
