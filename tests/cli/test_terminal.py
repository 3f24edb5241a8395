"""Help, completion and folding, as someone with an 80-column terminal meets them."""

import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cli.in_process import HARDWARE, done, refused, serve
from instinct_serve import invocation
from instinct_serve.cli.parser import COMMANDS, JOBS
from instinct_serve.cli.text import Page
from instinct_serve.cli.wrapping import fold, fold_command
from instinct_serve.paths import state_home
from rig.cli import script_argv

TEXT = ("--format", "text")
# Stand-ins that show what a pasted command would run, and run nothing.
SHOW_WORDS = 'docker() { printf \'%s\\0\' "$@"; }; install() { cat >"$WRITTEN"; }; stat() { echo 44; }\n'


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def drawn(draw):
    stream = io.StringIO()
    draw(Page(stream))
    return stream.getvalue()


def words_of(command, shell="sh", **env):
    ran = subprocess.run([shell, "-c", SHOW_WORDS + command], env={"PATH": "/usr/bin:/bin", **env}, capture_output=True)
    return ran.stdout.split(b"\0")[:-1]


def test_the_overview_groups_every_command_once_and_fits():
    shown = serve("--help").stdout.partition("\nexamples:")[0]
    groups = re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", shown)
    assert {job: re.findall(r"(?m)^  (\S+)", rows) for job, rows in groups} == {job: [*JOBS[job]] for job in JOBS}
    assert max(map(len, shown.splitlines()[1:])) <= 80


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_usage_is_one_line(name):
    usage, _, rest = serve(name, "--help").stdout.partition("\n\n")
    assert "\n" not in usage and "[options]" in usage
    assert max(map(len, rest.partition("\nexamples:")[0].splitlines())) <= 80


def test_help_names_what_is_required_and_groups_the_rest():
    assert "[MODEL] [options] [-- VLLM_ARGS]" in serve("up", "--help").stdout
    assert re.search(r"\nwhich GPUs:\n  --gpus .*\n  --tp ", serve("plan", "--help").stdout)
    assert "--out FILE" in serve("export", "--help").stdout.splitlines()[0]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ro", ["rollback"]),
        ("up --max-m", ["--max-model-len"]),
        ("plan --gpu mi32", ["mi325x"]),
        ("export ku", ["kubernetes"]),
        ("stop vllm-q", ["vllm-qwen"]),
        ("apply st", ["stack.yaml"]),
    ],
)
def test_bash_completes(typed, offered, tmp_path):
    script = serve("completion", "bash", *TEXT).stdout
    (state_home() / "launches/vllm-qwen").mkdir(parents=True)
    (tmp_path / "stack.yaml").touch()
    tab = f"""{script}
        COMP_WORDS=(instinct-serve {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p instinct-serve | sed -E 's/.*-F (\\S+).*/\\1/'); echo "${{COMPREPLY[@]}}" """
    assert subprocess.run(["bash"], input=tab, cwd=tmp_path, capture_output=True, text=True).stdout.split() == offered


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_a_script(shell):
    assert "max-model-len" in done(serve("completion", shell))["content"]


def test_only_completion_needs_its_library(monkeypatch):
    python, *rest = script_argv("serve", "plan", *HARDWARE)
    imports = subprocess.run([python, "-X", "importtime", *rest], capture_output=True, text=True, check=True).stderr
    assert "instinct_serve.api" in imports and "shtab" not in imports
    monkeypatch.setitem(sys.modules, "shtab", None)
    assert "pip install" in refused(serve("completion", "bash"), "missing_package")


@given(st.lists(st.text("ab -=\\'\"$`(){}#|;\n", max_size=30), min_size=1, max_size=8), st.integers(8, 60))
def test_a_folded_command_runs_the_same_words(words, width):
    command = f'docker {shlex.join(words)} "$(echo "a  b" \')\' ${{UNSET:-c d}}) e" `echo f  g` h\\ i'
    assert words_of(fold_command(command, width)) == [*map(str.encode, words), b"a  b ) c d e", b"f", b"g", b"h i"]


@pytest.mark.parametrize("script", ["a b c # d e f", "a b <<EOF\nc d\nEOF", "a b c\nd e f"])
def test_a_script_is_left_as_it_is(script):
    assert fold_command(script, 8) == script


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("flags", [[], ["--expose"], ["--expose", "--memory", "60"]], ids=" ".join)
def test_the_folded_docker_line_does_what_the_json_one_does(flags, shell, tmp_path):
    one_line = done(serve("plan", *HARDWARE, *flags))["command"]
    pasted = re.search(r"(?s)\nCommand[^\n]*\n(.*)\nNext: ", serve("plan", *HARDWARE, *flags, *TEXT).stdout)[1]
    env = {"VLLM_API_KEY": "key", "HOME": "/home/me"}
    expected = words_of(one_line, shell, **env, WRITTEN=tmp_path / "expected")
    assert len(expected) > 40 and words_of(pasted, shell, **env, WRITTEN=tmp_path / "pasted") == expected
    command = pasted.rpartition("'\n\n")[2]
    assert all(len(line) <= 80 or len(line.split()) <= 3 for line in command.splitlines())  # a word is never cut
    assert "import" not in command
    if flags:
        assert (tmp_path / "pasted").read_text() == (tmp_path / "expected").read_text() != ""
        assert (
            words_of(command, shell, **env, WRITTEN=tmp_path / "alone") == [] and not Path(tmp_path, "alone").exists()
        )


@pytest.mark.parametrize(
    "command", [invocation.command("stop", "vllm-x", "--host", "box"), "sudo usermod -aG render,video someone"]
)
def test_a_command_in_a_sentence_is_not_broken(command):
    for sentence in (f"When all is done, end it with: {command}", f"When all is done, run `{command}`, and wait."):
        lines = fold(sentence, 20)
        assert len(lines) > 1 and any(command in line for line in lines) and " ".join(lines) == sentence


def test_a_table_folds_its_sentences_and_never_cuts_a_word():
    sentence, name = "word " * 30 + "end", "org/" + "n" * 40
    folded = drawn(lambda page: page.table(("Model", "Detail"), [(name, sentence)]))
    assert folded.startswith("Model  ") and folded.count("word") == 30
    listed = drawn(lambda page: page.table(("Name", "Model", "Port", "Host"), [(name, name, None, "box")]))
    assert listed == f"Name: {name}\n  Model: {name}   Host: box\n"
    assert max(map(len, folded.splitlines())) <= 80


def test_a_pipe_gets_whole_sentences(monkeypatch):
    def bullets(page):
        page.bullets("Warnings", ["word " * 30 + "end"])

    assert [line[:8] for line in drawn(bullets).splitlines()[2:]] == ["  - word", "    word", "    end"]
    monkeypatch.delenv("COLUMNS")
    assert len(drawn(bullets).splitlines()) == 3


@pytest.mark.parametrize(
    "line",
    [
        "plan --gpu mi300x --explain --goal latency",
        "plan Qwen/Qwen3-Embedding-8B --gpu mi300x",
        "plan acme/Unknown --gpu mi355x",
        "models --gpu mi300x --gpu-count 8",
        "size --gpu mi300x --concurrency 200 --max-tpot-ms 30",
        "estimate-vram --model-id Qwen/Qwen3.5-9B --gpu mi300x",
        "plna",
    ],
)
def test_output_fits(line):
    reply = serve(*line.split(), "--offline", *TEXT)
    lines = [one for one in (reply.stdout + reply.stderr).splitlines() if "serve.py" not in one]
    assert len(lines) > 1 and [one for one in lines if len(one) > 80 and len(one.split()) > 2] == []
