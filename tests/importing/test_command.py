"""`import` as people use it: files as they are saved, secrets, and input that makes no sense."""

import codecs
import contextlib
import json
import random
import re
import textwrap

import pytest
import yaml

from cli.in_process import done, refused, serve
from importing.support import DOCKER, IMAGE, imported
from importing.test_compose import FILE
from importing.test_scripts import SCRIPTS
from instinct_serve import Refusal
from rig import cli

PAGE = (cli.CHECKOUT / "docs/import.md").read_text()
SCRIPT, STACK = (re.search(rf"```{kind}\n(.*?)```", PAGE, re.DOTALL)[1] for kind in ("bash", "yaml"))
COMPOSE = f"services:\n  chat:\n    image: {IMAGE}\n    command: >\n      a/b\n      -tp 2\n    ports:\n    - 80:8000\n"
WRITER = "cat >c.yaml <<'END'\nport: 9000\nEND\nvllm serve a/b --config c.yaml\n"
SECRET = "Zq7-hush-4417"
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no last line break": lambda text: text.rstrip().encode(),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0").encode(),
    "colours": lambda text: text.replace("vllm", "\x1b[01;31mvllm\x1b[m").encode(),
    "indented": lambda text: textwrap.indent(text, "    ").encode(),
    "markdown": lambda text: f"It's run like this:\n\n```\n{text}```\n".encode(),
}


def test_the_example_in_the_docs(tmp_path):
    (script := tmp_path / "serve.sh").write_text(SCRIPT)
    result = done(serve("import", script, "--offline", "--out", out := tmp_path / "stack.yaml"))
    assert {one["what"] for one in result["findings"]} == {"--api-key", "--privileged", "--swap-space"}
    assert (out.read_text(), result["next"].endswith(f"apply {out}")) == (STACK, True)
    assert serve("import", "-", "--offline", "--out", "-", "--format", "text", stdin=SCRIPT.encode()).stdout == STACK
    assert "--swap-space: " in serve("import", script, "--offline", "--format", "text").stdout


def test_no_file_is_lost(tmp_path):
    (script := tmp_path / "serve.sh").write_text(SCRIPT)
    (out := tmp_path / "stack.yaml").write_text("mine")
    refused(serve("import", script, "--out", out), "file_exists")
    refused(serve("import", script, "--out", script, "--force"), "usage")
    refused(serve("import", "-", "--out", out, "--force", stdin=b"vllm serve $M"), "cannot_import")
    assert (script.read_text(), out.read_text()) == (SCRIPT, "mine")
    done(serve("import", "-", "--offline", "--out", out, "--force", "--set", "M=a/b", stdin=b"vllm serve $M"))
    assert yaml.safe_load(out.read_text())["services"]["b"]["model"] == "a/b"
    for words in ([tmp_path], [tmp_path / "none"], [script, "--set", "M"], [f"vllm serve a/b --api-key {SECRET}"]):
        assert SECRET not in refused(serve("import", *words), "usage")


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("text", [SCRIPT, WRITER, COMPOSE], ids=["script", "here-document", "compose"])
def test_a_file_reads_the_same_however_it_was_saved(text, save):
    assert imported(save(text)).stack == imported(text).stack


@pytest.mark.parametrize(
    "pasted",
    [f"$ {SCRIPT}", f"(base) me@box:~$ {SCRIPT}", SCRIPT.replace("\n", " "), SCRIPT.replace("\\\n", "\\ # why\n")],
    ids=["prompt", "long prompt", "one line", "comments"],
)
def test_a_command_reads_the_same_however_it_was_pasted(pasted):
    assert imported(pasted).stack_text == STACK


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve a/b --api-key @",
        "vllm serve a/b --api_key=@ --hf-token @",
        "vllm serve a/b --api-key first @",
        "vllm serve a/b --api-k @",
        "vllm serve --api-key x a/@",
        "vllm serve a/b\n --api-key @",
        "vllm serve a/b --api-key '@",
        "vllm serve a/b --api-key <@>",
        "vllm serve a/b --api-key @ --port @",
        "vllm serve a/b --api-key @ --served-model-name x-@",
        "vllm serve a/b --api-key ${K:-@} -tp $N",
        "export K=@; vllm serve a/b --api-key $K",
        "export MY_PASSWORD=@; export COPY=$MY_PASSWORD; vllm serve a/b",
        "export HF_TOKEN = @\nvllm serve a/b",
        "HF_TOKEN= @ vllm serve a/b",
        "https_proxy=http://me:@@proxy:3128 vllm serve a/b".replace("@@", "@\0"),
        "vllm serve 'https://store.example/m?token=@'",
        """vllm serve a/b --model-loader-extra-config '{"s3_secret_access_key": "@"}'""",
        "vllm serve a/b --kv-transfer-config.password @",
        "echo 'api-key: @' >c.yaml; vllm serve a/b --config c.yaml",
        "echo 'api-key: [@' >c.yaml; vllm serve a/b --config c.yaml",
        "hf auth login --token @; curl -H 'Authorization: Bearer @' localhost; vllm serve a/b",
        f"{DOCKER} -eHF_TOKEN=@ -e AWS_SECRET_ACCESS_KEY=@ --name @ -v /@:/k {IMAGE} a/b",
        f"{DOCKER} -e VLLM_API_KEY=@ {IMAGE} a/b",
        f"services:\n  a:\n    image: {IMAGE}\n    command: a/b\n    environment: {{HF_TOKEN: '${{T:-@}}'}}",
        f"services:\n  a:\n    image: {IMAGE}\n    command: [a/b, --api-key, @]",
        f"services:\n  a:\n    image: {IMAGE}\n    environment: {{HF_TOKEN: *@}}",
        f"services:\n  a:\n    image: {IMAGE}\n    environment:\n      HF_TOKEN: @: x",
        f"services:\n  a:\n    image: {IMAGE}\n    environment:\n      HF_TOKEN: !@ x",
    ],
    ids=lambda text: re.sub(r"\W+", "-", text)[-50:],
)
def test_a_secret_reaches_no_output(text):
    content = text.replace("@", SECRET).replace("\0", "@").encode()
    for flags in (["--out", "-"], ["--format", "text"]):
        reply = serve("import", "-", "--offline", *flags, stdin=content)
        assert reply.code in (0, 1) and "internal_error" not in reply.stdout
        assert "hush" not in (reply.stdout + reply.stderr).lower()


def test_a_secret_in_a_file_beside_the_input_is_named_without_its_value(tmp_path):
    (tmp_path / ".env").write_text(f"VLLM_API_KEY={SECRET}\n")
    result = imported(f"{DOCKER} -p 80:8000 --env-file .env {IMAGE} a/b", tmp_path)
    assert result.stack["services"]["b"]["env"] == {"VLLM_API_KEY": None}
    assert SECRET not in json.dumps(result.to_dict())


_PIECES = [*"\"'`$\\{}()[]<>|&;:=,*#!~-@%/ \n\t\u00b2\u0663", "${", "$(", "$((", "[@]", ": ", "- ", "--", "<<"]
_PIECES += ["9" * 30, "<a>", "null"]


def mangled(text: str, others: list[str], dice: random.Random) -> str:
    for _ in range(dice.randint(1, 3)):
        words = re.findall(r"\w+|\W", text) or [""]
        at, end = dice.randrange(len(words)), dice.choice((0, 1, 1, 2, 6))
        new = dice.choice(("", dice.choice(_PIECES), dice.choice(words), dice.choice(dice.choice(others).split())))
        text = "".join([*words[:at], new, *words[at + end :]])
    return text


def test_mangled_input_is_read_or_refused():
    dice, read = random.Random(1), 0
    seeds = [*SCRIPTS.values(), *[SCRIPT, COMPOSE, FILE.replace("${MODEL}", "a/b")] * 6]
    for _ in range(600):
        with contextlib.suppress(Refusal):
            result = imported(mangled(dice.choice(seeds), seeds, dice))
            assert yaml.safe_load(result.stack_text) == result.stack
            assert not re.search("[\ue000-\ue002]", json.dumps([result.to_dict(), result.stack], ensure_ascii=False))
            read += 1
    assert 100 < read < 500
