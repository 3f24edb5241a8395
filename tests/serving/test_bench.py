"""The bandwidth limit, the verdict, the prompts and the life of a run. test_real_vllm.py measures for real."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from cli.in_process import refused, serve
from instinct_serve.arguments import parse_arguments
from instinct_serve.cli.text import print_result
from instinct_serve.errors import Refusal
from instinct_serve.formats.prompts import read_prompts
from instinct_serve.hardware import named_hardware
from instinct_serve.models.speed import Speed, Workload
from instinct_serve.planning.plan import Explanation, Placement, Plan, ServerSpec
from instinct_serve.serving.bench import Level, single_stream
from instinct_serve.serving.http import Server
from instinct_serve.serving.measuring import Measured, Run, cancel, measure
from instinct_serve.shell import Result
from rig.host import wait_until
from rig.rootfs import write_program

MI300X = named_hardware("mi300x")  # 5.3 TB a second
PLAN = Plan(ServerSpec("acme/m", "image"), Placement("m", MI300X, ()), Explanation(bytes_read_per_token=53 * 10**9))


@pytest.mark.parametrize(
    ("plan", "limit"),
    [
        (PLAN, 100),
        (PLAN.with_spec(arguments=parse_arguments(["-tp", "4", "-pp", "2"], "user")), 400),
        (PLAN.with_placement(hardware=replace(MI300X, vram_gb=MI300X.vram_gb / 8)), 12.5),
        (PLAN.with_explanation(bytes_read_per_token=None), None),
    ],
    ids=["one GPU", "stages take turns", "a partition", "unread checkpoint"],
)
def test_the_limit(plan, limit):
    speed = single_stream(plan, time_per_token_ms=100)
    assert speed["single_stream_tokens_per_s"] == 10
    assert speed["bandwidth_limit_tokens_per_s"] == (limit and pytest.approx(limit, rel=0.01))


def test_the_chart_is_drawn_to_scale(capsys):
    times = {"time_to_first_token_ms": 30, "time_to_first_token_p99_ms": 45, "time_per_token_ms": 100, "failed": 0}
    levels = [{"concurrency": count, "output_tokens_per_s": 10 * count, **times} for count in (1, 8)]
    slow = [{"name": "eager mode", "evidence": "--enforce-eager is set.", "fix": "Leave it out."}]
    result = {"name": "vllm-m", "input_tokens": 8, "output_tokens": 8, "levels": levels, "slow_fallbacks": slow}
    print_result(result | single_stream(PLAN, 100), "bench")
    shown = capsys.readouterr().out
    assert [line.count("#") for line in shown.splitlines() if "#" in line] == [5, 40, 4, 40]
    assert "eager mode" in shown


@pytest.mark.parametrize(("speed", "verdict"), [(599, "below"), (600, "within"), (1500, "within"), (1501, "above")])
def test_a_level_is_judged_by_the_predicted_range(speed, verdict):
    measured = Measured(8, 0, 30, 45, 10, speed, 8, 8, 0, 1)
    assert Level(8, measured, Speed(10, 1000, (600, 1500))).verdict == verdict
    assert Level(8, measured, None).verdict is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_as_people_save_them(tmp_path, encoding):
    user, answer = {"role": "user", "content": "Grüß\u2028dich"}, {"role": "assistant", "content": "Hallo"}
    rows = [
        user["content"],
        {"prompt": user["content"], "max_tokens": 7, "id": 1},
        {"messages": [user, answer]},
        {"body": {"messages": [{"role": "user", "content": [{"type": "text", "text": user["content"]}]}]}},
    ]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "p.jsonl").write_bytes(text.encode(encoding))
    found = read_prompts(tmp_path / "p.jsonl").items
    assert [(one.messages, one.max_tokens) for one in found] == [((user,), most) for most in (None, 7, None, None)]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("private words", "Line 2"),
        ('{"text": "private"}', "no prompt"),
        ('{"prompt": ["private", 1]}', "only text"),
        ('{"prompt": "private", "max_tokens": "9"}', "max_tokens"),
        ('{"messages": [{"role": "user", "content": [{"image_url": "private"}]}]}', "only text"),
        ('{"messages": ["private"]}', "no role"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_a_bad_line_is_named_and_not_quoted(tmp_path, line, said):
    (tmp_path / "p.jsonl").write_text(f'"fine"\n{line}\n')
    message = refused(serve("bench", "chat", "--prompts", tmp_path / "p.jsonl"), "usage")
    assert said in message and "private" not in message


class Here:
    """A runtime whose container is this machine."""

    def __init__(self):
        self.shell, self.lines = self, []

    def run(self, argv, stdin="", timeout=60):
        self.lines.append(argv)
        done = subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=timeout, check=False)
        return Result(done.returncode, done.stdout, done.stderr)

    def exec(self, container, argv, stdin="", timeout=60):
        return self.run(argv, stdin, timeout)


@pytest.fixture
def server(tmp_path, monkeypatch, closed_port):
    """Its benchmark never ends. Each run leaves its pid, its command line and its stdin in a file *.run."""
    note = f'{{ echo $$ "$@"; cat; }} > {tmp_path}/$$; mv {tmp_path}/$$ {tmp_path}/$$.run; exec sleep 600'
    write_program(tmp_path / "vllm", f"#!/bin/sh\n{note}\n")
    write_program(tmp_path / "python3", f'#!/bin/sh\n[ "$1" = -I ] && exec {sys.executable} "$@"\n{note}\n')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    origin = lambda plan: f"http://127.0.0.1:{closed_port}"  # noqa: E731
    for name in ("measuring.inner_origin", "http.inner_origin", "http.host_origin"):
        monkeypatch.setattr(f"instinct_serve.serving.{name}", origin)
    server = Server(Here(), PLAN, "m")
    yield server
    cancel(server, "one")


def test_a_run_is_found_again_and_its_prompts_are_on_no_command_line(server, tmp_path):
    (tmp_path / "p.jsonl").write_text('"private words"')
    run = Run(Workload(2, 8, 8), 1, read_prompts(tmp_path / "p.jsonl"), "one")
    assert [measure(server, run, wait=0), measure(server, run, wait=0.5)] == [None, None]
    (note,) = wait_until(lambda: [*tmp_path.glob("*.run")], "the run")
    line, _, stdin = note.read_text().rpartition("--disable-tqdm")
    assert stdin.count("private words") == 2 and "private" not in line + str(server.runtime.lines)

    cancel(server, "one")
    command = Path(f"/proc/{note.stem}/cmdline")
    wait_until(lambda: not (command.exists() and command.read_bytes()), "the run's end")
    assert not [*tmp_path.glob("instinct-bench-*")]


def test_a_run_is_ended_at_its_limit(server):
    with pytest.raises(Refusal) as raised:
        measure(server, Run(Workload(2, 8, 8), 1, limit=0.2))
    assert raised.value.known == {"too_slow": True}
