"""Size a folder or a cached model on the GPU host, in one round trip and with no network."""

import contextlib
import json
import os
import posixpath
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace

from instinct_serve.errors import Refusal
from instinct_serve.files import source
from instinct_serve.models import documents, file_sets
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import Unreadable, section
from instinct_serve.models.names import is_folder
from instinct_serve.shell import TIMED_OUT, Result, Shell

_SECONDS = 60
_DOCUMENTS = (
    *("config.json", "params.json", "hf_quant_config.json", "tokenizer_config.json", "modules.json"),
    *(file_sets.ADAPTER_CONFIG, documents.SENTENCE_CONFIG),
)
# `mark` is a word that no file holds, and `asked` the model that settles which folder is the cache. Sizes come from
# `ls`, because some `wc` read the whole file. Indexes and tokenizer.json run to megabytes, so they are cut down there.
_SCRIPT = rf"""
mark=$1 model=$2 cache=$3 revision=$4 asked=$5
export LC_ALL=C
unset CDPATH QUOTING_STYLE TIME_STYLE BLOCK_SIZE LS_BLOCK_SIZE
part() {{ printf '\n%s %s\n' "$mark" "$1"; }}
describe() (
    cd -P -- "$1" 2>/dev/null && [ -r . ] || {{ [ ! -e "$1" ] || part closed; exit; }}
    part folder; pwd -P
    part name; echo "$2"
    part files; ls -Llnd -- * additional_chat_templates/* [0-9]_*/* 2>/dev/null
    part pointers
    find -L . -maxdepth 1 -type f -size -3 -exec grep -l '^version https://git-lfs' {{}} + 2>/dev/null
    part links
    for file in *; do [ ! -L "$file" ] || printf '%s\t%s\n' "$file" "$(readlink -f -- "$file")"; done
    for file in {" ".join((*_DOCUMENTS, *documents.TEMPLATE_FILES))}; do
        [ ! -f "$file" ] || {{ part "$file"; head -c {documents.MAX_BYTES + 1} "$file"; }}
    done
    for file in {" ".join(file_sets.INDEXES)}; do
        [ -f "$file" ] || continue
        part "$file"
        tr ',' '\n' <"$file" | sed -n -e 's/.*: *"\([^"]*\.safetensors\)".*/\1/p' -e 's/.*: *"\([^"]*\.bin\)".*/\1/p' |
            sort -u | while IFS= read -r shard; do ls -Llnd -- "$shard" 2>/dev/null || echo missing; done
    done
    part tokens
    [ ! -f tokenizer.json ] || head -c 2000000 tokenizer.json | tr ',' '\n' | grep '^ *"content": *".*" *$'
)
case $model in
    /* | . | .. | ./* | ../* | '~'*) absolute "$model" && describe "$path" ;;
    *)
        hub_cache "$cache" "$asked"
        for name in $(folders_of "$model" "$path"); do
            if commit=$(cat -- "$path/$name/refs/${{revision:-main}}" 2>/dev/null); then
                describe "$path/$name/snapshots/$commit" "$name"
            elif [ -n "$revision" ]; then
                describe "$path/$name/snapshots/$revision" "$name"
            else
                describe "$path/$name/snapshots/$(ls -t -- "$path/$name/snapshots" | head -n 1)" "$name unnamed"
            fi
        done ;;
esac
part end
"""
_LISTED_FILE = re.compile(r"^-\S+ +\d+ +\d+ +\d+ +(\d+) +\S+ +\S+ +\S+ (.+)$", re.MULTILINE)


@dataclass(frozen=True)
class Snapshot:
    """A model in the host's cache."""

    checkpoint: Checkpoint
    is_named: bool  # a branch or the user's revision leads to it, not a guess


def read_folder(folder: str, shell: Shell | None) -> Checkpoint:
    parts = _folder(folder, shell, "config.json")
    checkpoint = _checkpoint(parts["folder"].rstrip("\n"), "folder", parts)
    return replace(checkpoint, mount_root=_mount_root(checkpoint, parts["links"]))


def read_adapter(source: str, shell: Shell | None, hub_cache: str | None = None, asked: str = "") -> Checkpoint | None:
    """A folder, or a whole copy in the host's cache; None if there is no such copy."""
    if is_folder(source):
        return _adapter(source, "folder", _folder(source, shell, file_sets.ADAPTER_CONFIG))
    with contextlib.suppress(Refusal):
        for parts in _look(shell, source, hub_cache or "", "", asked or source):
            # vLLM looks for it under this very spelling, and by its branch.
            if parts.get("name", "").split() == [f"models--{source.replace('/', '--')}"]:
                return _adapter(source, "host_cache", parts)
    return None


def _adapter(model_id: str, source: str, parts: dict[str, str]) -> Checkpoint:
    sizes = _sizes(parts["files"])
    weights = file_sets.adapter_weights(model_id, sizes)
    if f"./{weights}" in parts["pointers"].splitlines():
        message = f"{model_id} is incomplete: its {weights} is a Git LFS pointer."
        raise Refusal("bad_adapter", message, "Run `git lfs pull` in that folder, or fetch it with `hf download`.")
    config = documents.parse_adapter_config(model_id, parts.get(file_sets.ADAPTER_CONFIG, ""))
    return Checkpoint(model_id, None, source, config, sizes[weights], on_host=True)


def _folder(folder: str, shell: Shell | None, config: str) -> dict[str, str]:
    found = _look(shell, folder)
    if not found or "closed" in found[0]:
        problem = "is not a folder that this user can read" if found else "does not exist"
        fix = f"Give the folder that holds {config} and the weights, as the GPU host sees it."
        raise Refusal("model_not_found", f"{folder} {problem} on the GPU host.", fix)
    return found[0]


def read_cache(
    model_id: str, shell: Shell | None, hub_cache: str | None, revision: str | None, asked: str = ""
) -> Snapshot | None:
    """None unless all the weights are there. Whatever is wrong with a cached copy, the Hub can still be asked."""
    try:
        found = _look(shell, model_id, hub_cache or "", revision or "", asked or model_id)
    except Unreadable:
        return None
    snapshots = []
    for parts in (parts for parts in found if "closed" not in parts):
        name, *unnamed = parts["name"].split()
        try:
            checkpoint = _checkpoint(name.removeprefix("models--").replace("--", "/"), "host_cache", parts)
        except Refusal:
            continue
        lacks_pooling = "_Pooling" in parts.get("modules.json", "") and not checkpoint.has_pooling_module
        is_whole = _has_companions(checkpoint) and not lacks_pooling
        commit = posixpath.basename(parts["folder"].rstrip("\n"))
        checkpoint = replace(checkpoint, revision=commit, on_host=is_whole, files=checkpoint.files if is_whole else ())
        if not checkpoint.chat_template and "README.md" not in _sizes(parts["files"]):
            # Only some files were downloaded, so the template may be among the rest.
            checkpoint = replace(checkpoint, chat_template=None)
        snapshots.append(Snapshot(checkpoint, not unnamed))
    # The cache keeps one folder for each spelling that was ever used.
    return max(snapshots, key=lambda s: (s.checkpoint.on_host, s.checkpoint.model_id == model_id), default=None)


def _look(shell: Shell | None, model: str, *more: str) -> list[dict[str, str]]:
    mark = os.urandom(8).hex()
    argv = ["sh", "-c", source("paths.sh") + _SCRIPT, "sh", mark, model, *more]
    result = shell.run(argv, timeout=_SECONDS) if shell else _run_here(argv)
    parts = [part.partition("\n") for part in result.stdout.split(f"\n{mark} ")[1:]]
    if not parts or parts[-1][0] != "end":
        problem = f"took over {_SECONDS} s" if result.code == TIMED_OUT else f"failed: {result.stderr.strip()[-200:]}"
        where = model if is_folder(model) else "the model cache"
        raise Unreadable(f"Listing {where} on the GPU host {problem}.", "Check that its file system answers.")
    folders: list[dict[str, str]] = []
    for name, _, text in parts[:-1]:
        if name in ("folder", "closed"):
            folders.append({})
        folders[-1][name] = text
    return folders


def _run_here(argv: Sequence[str]) -> Result:
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Result(TIMED_OUT, "", "")
    except OSError as error:
        return Result(127, "", str(error))
    return Result(done.returncode, done.stdout, done.stderr)


def _sizes(listing: str) -> dict[str, int]:
    return {name: int(size) for size, name in _LISTED_FILE.findall(listing)}


def _checkpoint(model_id: str, source: str, parts: dict[str, str]) -> Checkpoint:
    sizes = _sizes(parts["files"])
    if file_sets.is_adapter(sizes):
        adapter = documents.optional_json(parts.get("adapter_config.json")) or {}
        raise file_sets.adapter_refusal(model_id, adapter.get("base_model_name_or_path"))
    name = file_sets.require_model(model_id, sizes)
    pointers = [line.removeprefix("./") for line in parts["pointers"].splitlines()]
    if pointers := [
        file for file, _ in file_sets.needed_files(sizes, file_sets.weight_candidates(sizes)[0]) if file in pointers
    ]:
        message = (
            f"{model_id} is incomplete: {len(pointers)} of its files, such as {pointers[0]}, are Git LFS pointers."
        )
        raise Refusal("model_not_found", message, "Run `git lfs pull` in that folder, or fetch it with `hf download`.")
    config = documents.parse_config(model_id, name, parts.get(name, ""))
    config = documents.with_quantizer(config, parts.get("hf_quant_config.json"))
    weights, index = file_sets.weight_candidates(sizes)
    missing = file_sets.missing_shards(weights) if weights else 1
    if index and (indexed := parts.get(index, "")).strip():
        sizes |= _sizes(indexed)
        weights, missing = list(_sizes(indexed)), indexed.splitlines().count("missing")
    if missing := missing + sum(not sizes[name] for name in weights):
        message = f"{model_id} is incomplete: {missing} of its weight files are missing or empty."
        raise Refusal("model_not_found", message, "Finish the download or the copy, then try again.")
    tokenizer = documents.optional_json(parts.get("tokenizer_config.json"))
    return Checkpoint(
        model_id=model_id,
        revision=None,
        source=source,
        config=documents.with_input_limit(config, parts.get(documents.SENTENCE_CONFIG), tokenizer),
        weight_bytes=sum(sizes[name] for name in weights),
        files=file_sets.needed_files(sizes, weights),
        on_host=True,
        special_tokens=documents.special_tokens(tokenizer) or _added_tokens(parts["tokens"]),
        chat_template=documents.chat_template(sizes, parts, tokenizer),
    )


def _added_tokens(lines: str) -> frozenset[str] | None:
    entries = (documents.optional_json(f"{{{line}}}") for line in lines.splitlines())
    return frozenset(str(entry["content"]) for entry in entries if entry) or None


def _has_companions(checkpoint: Checkpoint) -> bool:
    """A cache does not record what a repository holds, so look for what no model starts without."""
    names = {name for name, _ in checkpoint.files}
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(section(checkpoint.config, "auto_map").get("AutoConfig")))
    has_code = not checkpoint.needs_remote_code or all(f"{module}.py" in names for module in modules)
    has_settings = "tokenizer_config.json" in names or "params.json" in names
    return has_code and has_settings and file_sets.has_vocabulary(names)


def _mount_root(checkpoint: Checkpoint, links: str) -> str | None:
    needed = dict(checkpoint.files)
    pairs = (line.partition("\t") for line in links.splitlines())
    targets = [posixpath.dirname(target) for name, _, target in pairs if name in needed and target.startswith("/")]
    root = posixpath.commonpath([checkpoint.model_id, *targets])
    if root == "/":
        raise Refusal(
            "usage",
            f"The files in {checkpoint.model_id} are links that a container could follow only with all of / mounted.",
            "Name the folder that the links lead to, or make a real copy with `cp -rL`.",
        )
    return None if root == checkpoint.model_id else root
