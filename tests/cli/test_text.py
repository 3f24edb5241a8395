"""What people read."""

import io
import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

from cli.in_process import HARDWARE, done, serve
from instinct_serve.cli.commands import plan as plan_command
from instinct_serve.cli.text import Page, TerminalPage
from rig.cli import CHECKOUT, run_script

TEXT = ("--format", "text")


def test_a_plan_shows_what_a_yes_agrees_to():
    plan, shown = done(serve("plan", *HARDWARE)), serve("plan", *HARDWARE, *TEXT).stdout
    rows = dict(re.findall(r"(?m)^  (\w+)  +(.+)$", shown))
    assert rows["Model"] == "Qwen/Qwen3.5-9B" and rows["Precision"].startswith("bf16 (")
    assert (rows["GPUs"], rows["Layout"], rows["Context"]) == ("1 x MI300X (GPU 0)", "TP 1", "262,144 tokens")
    assert (rows["Weights"], rows["Port"]) == (f"{plan['weight_memory_gb']} GiB", "8000 on loopback")
    assert plan["command"] in shown.replace(" \\\n  ", " ").splitlines()


def test_the_memory_bar_is_to_scale(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    fit, shown = done(serve("plan", *HARDWARE))["fit"], serve("plan", *HARDWARE, *TEXT).stdout
    bar = re.search(r"\[(#+\++=+\.+)\]", shown)[1]
    assert len(bar) == 60
    for mark, key in {"#": "weights_per_gpu_gb", "+": "overhead_gb", "=": "remaining_for_kv_gb"}.items():
        assert bar.count(mark) == pytest.approx(60 * fit[key] / fit["vram_gb"], abs=1.5)


def test_a_refusal_goes_to_stderr_with_its_fix():
    reply = serve("plan", "Qwen/Qwen3-Embedding-8B", *HARDWARE, "--format=TEXT")
    assert (reply.code, reply.stdout) == (1, "")
    assert re.fullmatch(r"Error \(not_a_chat_model\): .+\nFix: .+\n", reply.stderr)


@pytest.mark.parametrize("kind", [Page, TerminalPage])
def test_text_is_neither_markup_nor_a_control_code(kind):
    stream = io.StringIO()
    page, text = kind(stream), "[red]a[/b] :smile: \x1b[2J\x1b]0;x\x07z"
    page.line(text, "bold")
    page.pairs("Title", [("Name", text), ("Absent", None)])
    page.table(("One", "Two"), [(text, None)])
    page.bullets("Title", [text])
    assert stream.getvalue().count("[red]a[/b] :smile: ]0;xz") == 4
    assert "\x1b" not in stream.getvalue() and "Absent" not in stream.getvalue()


@pytest.mark.parametrize("kind", [Page, TerminalPage])
def test_a_long_command_stays_as_it_is(kind):
    stream, command = io.StringIO(), "docker run '\t' " + "word " * 100 + "end"
    kind(stream).line(command)
    assert stream.getvalue() == command + "\n"


def test_a_fault_in_a_view_does_not_lose_the_result(monkeypatch):
    monkeypatch.delenv("INSTINCT_DEBUG", raising=False)
    monkeypatch.setattr(plan_command, "show", lambda page, result: result["no such key"])
    reply = serve("plan", *HARDWARE, *TEXT)
    assert reply.code == 0 and '"model_id": "Qwen/Qwen3.5-9B"' in reply.stdout


@pytest.mark.parametrize(("python_flags", "coloured"), [([], True), (["-S"], False)], ids=["rich", "no rich"])
def test_a_terminal_gets_the_plan_with_or_without_rich(python_flags, coloured):
    ours, theirs = pty.openpty()
    argv = [sys.executable, *python_flags, CHECKOUT / "scripts/serve.py", "plan", *HARDWARE, "--explain", *TEXT]
    with subprocess.Popen(argv, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        shown = b""
        while b"Next: " not in shown and b"Error" not in shown:
            shown += os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0 and b"Memory of one GPU" in shown and b"gfx942 default" in shown
    assert (b"\x1b[" in shown) == coloured and b"Installing" not in shown


def test_a_terminal_that_knows_only_ascii():
    reply = run_script("serve", "plan", *HARDWARE, *TEXT, "--env", "WORD=größe", env={"PYTHONIOENCODING": "ascii"})
    assert reply.code == 0 and "Memory of one GPU" in reply.stdout


def test_export_and_install_skill_say_where_they_wrote(tmp_path):
    assert (
        f"Wrote {tmp_path}/c.yaml" in serve("export", "compose", *HARDWARE, "--out", tmp_path / "c.yaml", *TEXT).stdout
    )
    assert f"{tmp_path}/serving-llms-on-instinct" in serve("install-skill", tmp_path, *TEXT).stdout


@pytest.mark.parametrize(("nodes", "most_bytes"), [(1, 3000), (2, 4650), (16, 6000)])
def test_a_plan_stays_near_4_kb(nodes, most_bytes):
    reply = serve("plan", *HARDWARE, "--gpu-count", 8, "--nodes", nodes)
    assert done(reply) and len(reply.stdout) < most_bytes


def test_explain_shows_the_command_of_every_rank():
    assert "--explain" in serve("plan", *HARDWARE, "--nodes", 4, *TEXT).stdout
    assert re.findall(r"--node-rank (\d)", serve("plan", *HARDWARE, "--nodes", 4, "--explain", *TEXT).stdout) == [
        *"0123"
    ]


@pytest.mark.parametrize("out", ["-", "/dev/stdout"])
def test_out_can_be_stdout(out, tmp_path):
    def run(*words):
        return run_script("serve", *words, *HARDWARE, "--out", out, cwd=tmp_path)

    assert done(run("plan"))["format"] == done(run("plan", *TEXT))["format"] == 1
    for_people = run("export", "compose", *TEXT)
    assert done(run("export", "compose"))["content"] == for_people.stdout
    assert for_people.stdout.startswith("name: ") and "Wrote to stdout" in for_people.stderr
    assert not any(tmp_path.iterdir())


def test_out_keeps_a_private_file_private_and_a_link_a_link(tmp_path):
    (tmp_path / "plan.json").touch(0o600)
    (tmp_path / "link").symlink_to("plan.json")
    printed = done(serve("plan", *HARDWARE, "--out", tmp_path / "link"))
    assert (tmp_path / "link").is_symlink() and (tmp_path / "plan.json").stat().st_mode & 0o777 == 0o600
    assert json.loads((tmp_path / "plan.json").read_text())["command"] == printed["command"]


def test_next_uses_the_python_that_ran_this(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    python, script, *words = shlex.split(done(serve("plan", *HARDWARE, "--explain", "--tp", 1))["next"])
    assert (python, script, words) == (sys.executable, f"{CHECKOUT}/scripts/serve.py", ["up", "--tp", "1"])
