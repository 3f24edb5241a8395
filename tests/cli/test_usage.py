"""Help, and command lines that are wrong in themselves."""

import importlib
import shlex
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cli.in_process import HARDWARE, done, refused, serve
from instinct_serve import __version__
from instinct_serve.cli.commands import plan
from instinct_serve.cli.parser import COMMANDS, Parser
from rig.cli import run_script, script_argv

TOKEN = "hf_" + "aB3" * 12
COMPLETE = {
    **{name: [name] for name in COMMANDS},
    **{name: [name, "vllm-x"] for name in ("wait", "logs", "stop", "diagnose", "bench", "verify")},
    "export": ["export", "compose", "--out", "-"],
    "estimate-vram": ["estimate-vram", "--model-id", "a/b"],
}


def examples_in(help_text):
    lines = help_text.partition("examples:\n")[2].partition("\n\n")[0].splitlines()
    return [
        shlex.split(line.rpartition("| ")[2].partition("serve.py ")[2] or line.partition("serve.py ")[2])
        for line in lines
    ]


@pytest.mark.parametrize(
    "asked", [["--help"], ["help", "plan"], *([name, "--help"] for name in COMMANDS)], ids=" ".join
)
def test_every_example_in_the_help_parses(asked):
    reply = serve(*asked)
    examples = examples_in(reply.stdout)
    assert reply.code == 0 and examples
    for name, *words in examples:
        module = importlib.import_module(f"instinct_serve.cli.commands.{COMMANDS[name].module}")
        parser = Parser(name, module.EXAMPLES)
        module.add_arguments(parser)
        assert parser.read(words).argv == words


@pytest.mark.parametrize("asked", [["--version"], ["plan", "--version"]])
def test_version(asked):
    reply = serve(*asked)
    assert (reply.code, reply.stdout) == (0, f"instinct-serve {__version__}\n")


@pytest.mark.parametrize("command", COMPLETE.values(), ids=COMPLETE)
@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--offl"], "Did you mean --offline?"),
        (["--format", "xml"], "invalid choice"),
        (["caf\udce9"], "not valid UTF-8"),
        (["a\x1b[2Jb"], "control character"),
    ],
)
def test_every_command_refuses_malformed_words(command, words, said):
    assert said in refused(serve(*command, *words), "usage")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "No command"),
        ("plna", "Did you mean plan?"),
        ("sync_recipes", "Did you mean sync-recipes?"),
        ("--host box plan", "comes first"),
        ("wait", "NAME"),
        ("plan a/b c/d", "too many"),
        ("detect -- x", "too many"),
        ("wait vllm-x --timeout -1", "--timeout"),
        ("stop ../x", "container name"),
        ("logs vllm-x --tail -1", "--tail"),
        ("export compose", "--out"),
        ("export helm --out x", "invalid choice"),
        ("install-skill ''", "empty"),
        ("models --gpu mi300x --gpu-count 0", "--gpu-count"),
        ("estimate-vram --model-id a/b --vram-gb -4", "--vram-gb"),
        ("estimate-vram --model-id a/b --vram-gb nan", "--vram-gb"),
        ("estimate-vram --model-id a/b --tp 0", "--tp"),
        ("detect --host me@box:0", "port"),
        ("validate --host a --host b", "one host"),
        ("plan --host a --host a", "twice"),
        ("plan --gpu-count 2", "go with --gpu"),
        ("plan --gpu h100", "mi300x"),
        ("up --tp 0", "--tp"),
        ("up --plan x --tp 2", "--tp cannot go with --plan"),
    ],
)
def test_a_wrong_command_line_names_its_fault(line, said):
    assert said in refused(serve(*shlex.split(line)), "usage")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--tp 0", "--tp"),
        ("--tp -2", "--tp"),
        ("--tp 1.5", "--tp"),
        (f"--tp {'9' * 5000}", "--tp"),
        ("--max-model-len -1", "--max-model-len"),
        ("--max-model 4096", "Did you mean --max-model-len?"),
        ("--kv-cache-dtype fp8", "after `--`"),
        ("--port 70000", "65535"),
        ("--gpus 1,1", "twice"),
        ("--gpus 4,5 --gpu-count 2", "no GPU 5"),
        ("--gpu-count 2000", "1024"),
        ("--name 'a b'", "container name"),
        ("--image 'A B'", "image reference"),
        ("--hf-cache ''", "empty"),
        ("--expose Qwen/Qwen3-8B", "before --expose"),
        ("--host box", "not at hand"),
        ("--out ''", "empty"),
        ("--out /dev/null", "regular file"),
        ("--out folder/", "regular file"),
        ("''", "empty"),
        ("-- Qwen/Qwen3-8B", "follows no flag"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrong_plan_flag_names_its_fault(line, said):
    assert said in refused(serve("plan", *HARDWARE, *shlex.split(line)), "usage")


@pytest.mark.parametrize("text", [[], ["--format", "text"]], ids=["json", "text"])
@pytest.mark.parametrize(
    ("line", "secret"),
    [
        *((f"plan Qwen/Qwen3.5-9B {words}", "s3cr3t") for words in ("--hf-token s3cr3t", "--api-key=s3cr3t")),
        ("plan --api-key s3cr3t", "s3cr3t"),
        ("plan '--api-key s3cr3t'", "s3cr3t"),
        ("plan --unheard-of s3cr3t", "s3cr3t"),
        ("--hf-token=s3cr3t plan", "s3cr3t"),
        ("stop vllm-x --token s3cr3t", "s3cr3t"),
        ("plan --env HF_TOKEN=s3cr3t", "s3cr3t"),
        ("plan --env HTTPS_PROXY=http://me:s3cr3t@proxy:3128", "s3cr3t"),
        ("plan https://me:s3cr3t@huggingface.co/Qwen/Qwen3.5-9B", "s3cr3t"),
        ("plan -- --api-key s3cr3t", "s3cr3t"),
        ("plan -- --hf_token=s3cr3t", "s3cr3t"),
        ("plan -- --api-k s3cr3t", "s3cr3t"),
        (f"plan {TOKEN}", TOKEN),
        (f"plan --env HF_TOKEN {TOKEN}", TOKEN),
        (f"plan --env OTHER={TOKEN}", TOKEN),
    ],
)
def test_a_secret_is_refused_and_not_repeated(line, secret, text):
    first, *rest = shlex.split(line)
    reply = serve(first, *text, *(HARDWARE if first == "plan" else ()), *rest)
    assert reply.code == 2 and "usage" in reply.stdout + reply.stderr
    assert secret not in reply.stdout + reply.stderr


def test_secrets_in_the_environment_stay_out_of_the_plan(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://me:s3cr3t@127.0.0.1:1")
    for name in ("HF_TOKEN", "VLLM_API_KEY", "MY_SECRET"):
        monkeypatch.setenv(name, "s3cr3t")
    reply = serve("plan", *HARDWARE, "--expose", "--env", "MY_SECRET")
    assert done(reply)["passed_env"] == ["HF_ENDPOINT", "MY_SECRET"]
    assert "s3cr3t" not in reply.stdout + reply.stderr


FLAGS = "--tp --pp --gpus --port --name --image --env --variant --enable --expose --hf-cache --max-model-len --nodes"
VLLM_FLAGS = "--max-model-len --gpu-memory-utilization --hf-overrides --revision -dp --block-size --kv-cache-dtype"
VALUES = st.sampled_from(["", "0", "2", "-1", "1e9", "{", "{}", "[]", "auto", "a=b", "~x", "²", "٣"]) | st.text(
    max_size=6
)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.sampled_from(FLAGS.split()), VALUES), max_size=1),
    st.lists(st.tuples(st.sampled_from(VLLM_FLAGS.split()), VALUES), max_size=1),
)
def test_any_value_gives_a_plan_or_a_refusal(ours, theirs):
    reply = serve("plan", *HARDWARE, *map("=".join, ours), "--", *map("=".join, theirs))
    code = reply.json.get("error", {}).get("code")
    assert code != "internal_error", reply.json
    assert refused(reply, code) if code else done(reply)["command"]


def test_a_crash_is_one_object_without_the_token(monkeypatch):
    monkeypatch.delenv("INSTINCT_DEBUG", raising=False)
    monkeypatch.setattr(plan, "run", lambda options: {}[TOKEN])
    said = refused(serve("plan"), "internal_error")
    assert "KeyError" in said and TOKEN not in said


@pytest.mark.parametrize("script", ["detect", "validate", "sync_recipes", "estimate_vram", "serve"])
def test_each_script_refuses_bytes_that_are_no_text(script):
    assert "UTF-8" in refused(run_script(script, "--host", "caf\udce9"), "usage")


@pytest.mark.parametrize(("redirect", "code"), [(">&-", 0), ("2>&- <&-", 0), (">/dev/full", 1), ("| true", 0)])
def test_a_stream_that_is_closed_or_full_gives_no_traceback(redirect, code):
    line = shlex.join(script_argv("serve", "plan", *HARDWARE, "--format", "text"))
    ended = subprocess.run(["bash", "-o", "pipefail", "-c", f"{line} {redirect}"], capture_output=True, text=True)
    assert ended.returncode == code and "Traceback" not in ended.stderr and "Exception" not in ended.stderr
