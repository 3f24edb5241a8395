"""Every example in the manual is parsed by the product's own readers, and run if it needs no GPU host."""

import importlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from cli.in_process import serve
from instinct_serve import Client, Endpoint, Refusal
from instinct_serve.cli.options import request_of
from instinct_serve.cli.parser import COMMANDS, Parser, split_off_format
from instinct_serve.formats.stack import parse_stack
from instinct_serve.hosts import connect
from manual.pages import BLOCKS, EXAMPLES, PAGES, Page, command_in, shows

_ONLY_READ = ("plan", "size", "models", "estimate-vram", "export")
_A_SCRIPT = "vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2\n"


def parser_of(command):
    module = importlib.import_module(f"instinct_serve.cli.commands.{COMMANDS[command].module}")
    parser = Parser(command, module.EXAMPLES)
    module.add_arguments(parser)
    return parser


def parse(words):
    command, *rest = split_off_format(words)[1]
    options = parser_of(command).read(rest)
    if hasattr(options, "max_model_len") and hasattr(options, "lora"):
        request_of(options)


def needs_no_host(example):
    command = example.words[0]
    return command in ("import", "completion") or (
        command in _ONLY_READ and example.has("--gpu") and not example.has("--host")
    )


def is_stack(block):
    return block.language == "yaml" and "services:" in block.text and "format:" in block.text


def blocks_in(language):
    return [block for block in BLOCKS if block.language == language]


@pytest.fixture
def no_other_host(monkeypatch, tmp_path):
    """The manual's hosts are made up, this machine is no login node, and files land in a folder of their own."""
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **more: None if name == "sbatch" else which(name, **more))
    monkeypatch.setattr(connect, "dial", lambda target, *_: pytest.fail(f"It would connect to {target.label}."))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_a_command_parses(example):
    parse(example.words)


@pytest.mark.parametrize("example", [*filter(needs_no_host, EXAMPLES)], ids=str)
def test_a_command_that_needs_no_host_runs(example, no_other_host):
    for word in example.words[1:]:
        if word.endswith(".sh"):
            Path(word).write_text(_A_SCRIPT)
        elif word.endswith(".yaml") and example.words[example.words.index(word) - 1] != "--out":
            Path(word).write_text(next(filter(is_stack, example.page.blocks)).text)
    # The Hub is out of reach, so only an example that is itself offline must print what its page shows.
    is_offline = example.has("--offline")
    reply = serve(example.words[0], *["--offline"] * (not is_offline), *example.words[1:])
    assert reply.code == 0, reply.stdout + reply.stderr
    if is_offline and example.output:
        assert shows(example.output, reply.stdout), reply.stdout


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_a_command_within_a_sentence_has_such_flags(page):
    """Its values are placeholders, so it cannot be parsed whole."""
    unknown = []
    for span in page.spans:
        command, *words = span.removeprefix("instinct-serve ").partition(" -- ")[0].split() or [""]
        if command in COMMANDS:
            known = parser_of(command)._option_string_actions
            flags = re.findall(r"(?<!--unset )(?<!\S)--[\w-]+", " ".join(words))
            unknown += [f"{flag} in `{span}`" for flag in flags if flag not in known and flag != "--help"]
    assert unknown == []


@pytest.mark.parametrize("block", blocks_in("yaml"), ids=str)
def test_a_stack_file_is_read(block):
    if is_stack(block):
        stack = parse_stack(block.text.encode(), Path("stack.yaml"))
        assert [service.name for service in stack.services] == list(yaml.safe_load(block.text)["services"])
    else:
        assert yaml.safe_load(block.text)


@pytest.mark.parametrize("block", blocks_in("json"), ids=str)
def test_json_is_one_value_or_one_a_line(block):
    values = block.text.splitlines() if block.text.splitlines()[0].endswith("}") else [block.text]
    assert all(map(json.loads, values))


@pytest.mark.parametrize("block", blocks_in("bash"), ids=str)
def test_shell_is_well_formed(block):
    checked = subprocess.run(["bash", "-n"], input=block.text, text=True, capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, "")


@pytest.mark.parametrize("block", blocks_in("python"), ids=str)
def test_python_compiles_and_runs_if_it_names_its_gpu(block, no_other_host, capsys):
    code = compile(block.text, str(block), "exec")
    if 'gpu="' in block.text:
        exec(code, {})
        assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", block.text)


def test_the_calls_that_pages_name_exist():
    classes = {"client": Client, "endpoint": Endpoint}
    named = {call for page in PAGES for call in re.findall(r"\b(client|endpoint)\.(\w+)\(", page.text)}
    assert len(named) > 15 and [call for call in named if not hasattr(classes[call[0]], call[1])] == []


def test_the_examples_are_found_and_a_wrong_one_would_be_caught(tmp_path):
    assert len(EXAMPLES) > 50 and sum(map(needs_no_host, EXAMPLES)) > 10
    (path := tmp_path / "page.md").write_text(
        "    $ cat log | instinct-serve plan a/b \\\n      --tpp 2 | less  # why\n    Plan\n    ...\n    $ ls\n"
    )
    (example,) = Page(path).examples
    assert (example.line, example.output) == (1, "Plan\n...")
    assert example.words == ("plan", "--format", "text", "a/b", "--tpp", "2")
    for words in (example.words, command_in("python3 scripts/detect.py extra"), ("up", "--lora", "no-name")):
        with pytest.raises(Refusal):
            parse(words)
    assert shows("a b ... d", "a\n  b c d") and not shows("a b ... d", "a c d") and not shows("a", "a b")
