"""The Python API."""

import ast
import re
import subprocess
import sys

import pytest

from cli.in_process import serve
from instinct_serve import Client, Refusal, Request
from instinct_serve.paths import PACKAGE
from rig import cli, scripted
from serving.support import MODEL, NAME, containers, leftovers


def test_a_plan_is_what_the_command_prints(capsys):
    raw = ["--max-num-seqs", "8"]
    flags = "--gpu mi300x --offline --max-model-len 4096 --env A=b --env S --expose --"
    printed = serve("plan", *flags.split(), *raw).json
    request = Request(
        gpu="mi300x", offline=True, max_model_len=4096, env={"A": "b", "S": None}, expose=True, vllm_args=raw
    )
    with Client() as client:
        assert client.plan(request).to_dict() | {"next": printed["next"]} == printed
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"tp": "2"}, "tp holds"),
        ({"tp": 0}, "tp is 0"),
        ({"gpus": "0,1"}, "gpus holds"),
        ({"gpus": [1, 1]}, "different numbers"),
        ({"vllm_args": "--enforce-eager"}, "not a list"),
        ({"vllm_args": ["--note", "hf_" + "a" * 34]}, "Hub token"),
        ({"env": {"MY_TOKEN": "x"}}, "looks like a secret"),
        ({"goal": "speed"}, "not a goal"),
        ({"port": 70000}, "not a port"),
        ({"max_model_len": "long"}, "cannot take"),
    ],
)
def test_a_bad_request_is_a_refusal(wrong, said):
    with Client() as client, pytest.raises(Refusal, match=said) as raised:
        client.plan(Request(gpu="mi300x", offline=True, **wrong))
    assert raised.value.code == "usage" and "a" * 34 not in raised.value.message


def test_from_plan_to_stop(remote):
    with Client([remote.host.alias], remote.host.ssh_config) as client:
        first, second = (client.plan(Request(MODEL, image=scripted.IMAGE, max_model_len=n)) for n in (1024, 2048))
        status = client.up(first).wait()
        assert (status.state, status.error, status.base_url) == ("ready", None, "http://127.0.0.1:8000/v1")
        assert client.get(NAME).status().to_dict() == remote.run("status", NAME)
        assert client.up(first).wait().reused
        assert client.up(second).wait().to_dict()["gpus"] == [1]
        assert {one.name: one.state for one in client.list()} == {NAME: "ready", f"{NAME}-2": "ready"}
        for name in containers(remote.host):
            client.get(name).stop()
        with pytest.raises(Refusal) as raised:
            client.get(NAME)
    assert (raised.value.code, leftovers(remote.host)) == ("not_found", [])


def test_the_documented_example_is_well_typed(tmp_path):
    example = re.search(r"```python\n(.*?)```", (cli.CHECKOUT / "docs/python.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(f"{example}\nclient.plan('a model')\n")
    argv = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", tmp_path, tmp_path / "example.py"]
    said = cli.finish(subprocess.Popen(argv, cwd=cli.CHECKOUT, **cli.PIPES)).stdout
    assert said.count("error:") == 1 and 'expected "Request"' in said


def test_planning_and_the_machine_import_nothing_that_reaches_a_host():
    pure = [
        *PACKAGE.glob("planning/*.py"),
        *(PACKAGE / f"serving/{name}.py" for name in ("machine", "retry", "failure")),
    ]
    imported = {
        name
        for path in pure
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in [getattr(node, "module", None) or node.names[0].name]
    }
    edges = r"^(os|time|subprocess|pathlib)$|\.(gather|connect|shell|paths|sources|hub|formats|docker)\b"
    assert [name for name in imported if re.search(edges, name)] == []
