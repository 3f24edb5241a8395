"""A stack file reads the same however it is saved, and a wrong one gets its line."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.formats.stack import GATEWAY_KEYS, SERVICE_KEYS, parse_stack

USUAL = """\
format: 1
name: support
host: me@gpu-box
env: {VLLM_ROCM_USE_AITER: 1}
gateway: {port: 8080}
services:
  chat:
    model: Qwen/Qwen3-32B
    max_model_len: 32K
    gpus: [0, 1]
    env: {WANDB_API_KEY: null, MODE: "off"}
    lora: {tickets: /data/adapters/tickets}
    args: [--kv-cache-dtype, fp8, --hf-overrides, '{"a": 1}', --enforce-eager]
  embed: {model: Qwen/Qwen3-Embedding-8B, task: embed}
"""
ARGS = """[--kv-cache-dtype, fp8, --hf-overrides, '{"a": 1}', --enforce-eager]"""
ONE_LINE = """--kv-cache-dtype fp8 --hf-overrides '{"a": 1}' --enforce-eager"""
SAME = {
    "bom": "\ufeff" + USUAL,
    "crlf": USUAL.replace("\n", "\r\n"),
    "utf-16": USUAL.replace("\n", "\r\n").encode("utf-16"),
    "json": json.dumps(yaml.safe_load(USUAL)),
    "dashes": USUAL.replace("max_model_len", "max-model-len"),
    "as a flag": USUAL.replace("max_model_len", "--max-model-len"),
    "capitals": USUAL.replace("task: embed", "Task: Embed"),
    "no format": "---\n" + USUAL.replace("format: 1\n", ""),
    "one string": USUAL.replace(ARGS, f">\n      {ONE_LINE}"),
    "pasted lines": USUAL.replace(
        ARGS, """|\n      --kv-cache-dtype=fp8 \\\n      --hf-overrides '{"a": 1}' \\\n      --enforce-eager"""
    ),
    "flag and value": USUAL.replace(ARGS, """[--kv-cache-dtype fp8, --hf-overrides, {a: 1}, --enforce-eager]"""),
    "mapping": USUAL.replace(ARGS, "{kv_cache_dtype: fp8, hf-overrides: {a: 1}, enforce-eager: yes}"),
    "gpus": USUAL.replace("[0, 1]", "0-1"),
    "compose's env": USUAL.replace(
        '{WANDB_API_KEY: null, MODE: "off"}', '["WANDB_API_KEY=${WANDB_API_KEY}", MODE=off]'
    ),
    "bare off": USUAL.replace('"off"', "off"),
    "lora list": USUAL.replace("{tickets: /data/adapters/tickets}", "[tickets=/data/adapters/tickets]"),
    "anchor": USUAL.replace("services:", "x-small: &small {task: embed}\nservices:").replace(
        "8B, task: embed", "8B, <<: *small"
    ),
    "bare gateway": USUAL.replace("{port: 8080}", "\n  # port: 9000"),
    "comments": USUAL.replace(ARGS, f"|\n      {ONE_LINE}  # it's faster\n      # --tp 2"),
    "gateway port": USUAL.replace("{port: 8080}", "8080"),
}


def read(text):
    return parse_stack(text if isinstance(text, bytes) else text.encode(), Path("/team/stack.yaml"))


def refused(text):
    with pytest.raises(Refusal) as caught:
        read(text)
    assert caught.value.code == "usage"
    return f"{caught.value.message} {caught.value.fix}"


def test_the_top_holds_for_every_service():
    chat, embed = read(USUAL).services
    assert [one.targets[0].host for one in (chat, embed)] == ["me@gpu-box"] * 2
    assert chat.request.env == {"VLLM_ROCM_USE_AITER": "1", "WANDB_API_KEY": None, "MODE": "off"}
    assert (chat.container, embed.request.env) == ("support-chat", {"VLLM_ROCM_USE_AITER": "1"})


@pytest.mark.parametrize("way", SAME)
def test_it_reads_the_same(way):
    assert read(SAME[way]) == read(USUAL)


def test_a_services_digest_follows_its_settings_and_not_their_order():
    def digest(old, new):
        return read(USUAL.replace(old, new)).services[0].digest

    same = [("", ""), (ARGS, """[--enforce-eager, --hf-overrides, '{"a": 1}', --kv-cache-dtype, fp8]"""), ("8B", "4B")]
    other = [
        ("32K", "16K"),
        ("[0, 1]", "[2, 3]"),
        ("fp8", "auto"),
        ("/tickets", "/t2"),
        ("gpus:", "port: 9\n    gpus:"),
    ]
    assert len({digest(*pair) for pair in same}) == 1
    assert len({digest(*pair) for pair in same + other}) == 1 + len(other)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            "max_model_len",
            "max_modle_len",
            "line 9: max_modle_len is not a key of a service. Did you mean max_model_len?",
        ),
        ("gateway:", "gatway:", "line 5: gatway is not a key of a stack file. Did you mean gateway?"),
        ("gpus:", "enforce_eager:", "vLLM's own flags go under args"),
        ("gpus: [0, 1]", "max-model-len: 1", "line 10: max_model_len is also on line 9"),
        ("  embed:", "  chat:", "line 14: chat is also on line 7"),
        ("32K", "lots", "line 9: in max_model_len"),
        ("task: embed", "task: embedding", "line 14: in embed: 'embedding' is not a task"),
        ("    model: Qwen/Qwen3-32B\n", "", "line 7: chat has no model"),
        ("    gpus", "\tgpus", "line 10"),
        ("format: 1", "format: 2", "only format 1"),
        ("tickets:", "embed:", "both have the model name embed"),
        ("gpus: [0, 1]", "port: 8080", "both have the port 8080"),
        ("{port: 8080}", "{port: 80}", "1024"),
        ("{port: 8080}", "{origins: chat.example}", "a scheme and a host"),
        ("{port: 8080}", "{image: --privileged}", "not an image"),
        ('"off"', '"${MODE:-on}"', "not expanded"),
        (ARGS, '--hf-overrides {"a":1}', "single quotes"),
        (ARGS, ">\n      # --a\n      --b", "where the comment"),
        ("task: embed", "task: embed, args: --served-model-name chat", "both answer to chat"),
        (USUAL, "", "not a stack file"),
        (USUAL, "a: " + "[" * 99 + "]" * 99, "deeper than 32"),
        (USUAL, "#" * 600_000, "larger than 512 KiB"),
    ],
    ids=range(22),
)
def test_a_mistake_is_named(old, new, said):
    assert said in refused(USUAL.replace(old, new))


@pytest.mark.parametrize(
    "line",
    [
        "api_key: {}",
        "env: {{HF_TOKEN: {}}}",
        "args: [--api-key, {}]",
        "args: --api-key {}",
        "hf_token={}: x",
        "env: [MY_SECRET={}]",
    ],
)
def test_a_secret_is_refused_and_not_repeated(line):
    text = f"name: a\nservices:\n  chat:\n    model: a/b\n    {line.format('s3cr3t-v4lue')}\n"
    assert "line 5" in refused(text) and "s3cr3t" not in refused(text)


def test_the_schema_has_the_readers_keys():
    schema = bundled("stack.schema")
    assert set(schema["$defs"]["settings"]["properties"]) == set(SERVICE_KEYS)
    assert set(schema["$defs"]["gateway"]["properties"]) == set(GATEWAY_KEYS)
    jsonschema.validate(yaml.safe_load(USUAL), schema)
    for wrong in ("max_model_len", "gateway", "port"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(USUAL.replace(wrong, "other")), schema)


SCRAPS = st.sampled_from(
    [*"{}[]:,-&*!|>'\"#\n\t \\?\0é", "<<: ", "!!binary ", "!!set ", "&a ", "*a", "null", "1e999", "\n  ", "--"]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["a/b", "/x", "--tp"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=5,
)


def is_read_or_refused(text):
    try:
        return bool(read(text).services)
    except Refusal as refusal:
        return bool(refusal.message and refusal.fix)


@settings(max_examples=300)
@given(edits=st.lists(st.tuples(st.integers(0, len(USUAL)), st.integers(0, 6), SCRAPS), min_size=1, max_size=3))
def test_no_damage_gives_a_traceback(edits):
    text = USUAL
    for at, length, scrap in edits:
        text = text[:at] + scrap + text[at + length :]
    assert is_read_or_refused(text)


@settings(max_examples=300)
@given(key=st.sampled_from([*SERVICE_KEYS, "gateway", "services"]), value=VALUES, at_top=st.booleans())
def test_no_value_gives_a_traceback(key, value, at_top):
    stack = {"name": "a", "services": {"chat": {"model": "a/b"}}}
    (stack if at_top else stack["services"]["chat"])[key] = value
    assert is_read_or_refused(yaml.safe_dump(stack))
