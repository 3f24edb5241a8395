"""The settings that `connect --print` gives, and its warnings."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from clients.model_server import ModelServer
from clients.support import KEY, MODEL
from instinct_serve import Client, Refusal
from instinct_serve.clients import claude_settings
from instinct_serve.clients.access import Access
from instinct_serve.clients.catalog import kind_of, kinds
from instinct_serve.clients.connect import connect
from instinct_serve.hosts.target import Target
from instinct_serve.hosts.tunnel import Route
from rig.rootfs import write_program
from serving.support import NAME, User

URL = "http://127.0.0.1:8123/v1"
ACCESS = Access("tiny", URL, MODEL, KEY, context=131072, vllm_version=(0, 32, 0))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def printed(client, **changes):
    return connect(replace(ACCESS, **changes), client, print_only=True)


def only_file(result):
    (text,) = result["files"].values()
    return yaml.safe_load(text)


@pytest.mark.parametrize("client", kinds())
def test_every_client_is_told_the_url_the_model_and_the_key_and_nothing_is_written(client, home):
    result = printed(client)
    told = json.dumps([result["env"], result["files"], result["command"]])
    assert all(fact in told for fact in (URL.removesuffix("/v1"), MODEL, KEY))
    assert (KEY in result["command"], result["warnings"], "tunnel" in result) == (False, [], False)
    assert not Path(os.environ["INSTINCT_HOME"]).exists() and not list(home.iterdir())


@pytest.mark.parametrize(("context", "output"), [(8192, 2048), (262144, 32000)])
def test_the_agents_leave_room_for_the_prompt(context, output):
    claude, opencode = (printed(client, context=context)["env"] for client in ("claude", "opencode"))
    assert [claude[f"CLAUDE_CODE_MAX_{kind}_TOKENS"] for kind in ("CONTEXT", "OUTPUT")] == [str(context), str(output)]
    (provider,) = json.loads(opencode["OPENCODE_CONFIG_CONTENT"])["provider"].values()
    assert provider["models"][MODEL]["limit"] == {"context": context, "output": output}
    assert f"model_context_window={context}" in shlex.split(printed("codex", context=context)["command"])
    metadata = next(text for path, text in printed("aider", context=context)["files"].items() if "metadata" in path)
    assert json.loads(metadata)[f"openai/{MODEL}"]["max_input_tokens"] == context - output


@pytest.mark.parametrize(
    ("task", "roles", "mode", "variable"),
    [
        ("chat", ["chat", "edit", "apply"], "chat", "DEFAULT_MODELS"),
        ("embed", ["embed"], "embedding", "RAG_EMBEDDING_MODEL"),
        ("rerank", ["rerank"], "rerank", "RAG_RERANKING_MODEL"),
    ],
)
def test_a_model_gets_the_role_of_its_task_and_its_name_stays_text(task, roles, mode, variable):
    facts = {"task": task, "model": "no: #1 'a'"}
    (model,) = only_file(printed("continue", **facts))["models"]
    assert (model["model"], model["roles"], model["apiBase"]) == (facts["model"], roles, URL)
    (model,) = only_file(printed("litellm", **facts))["model_list"]
    assert (model["litellm_params"]["model"], model["model_info"]["mode"]) == (f"hosted_vllm/{facts['model']}", mode)
    assert printed("open-webui", **facts)["env"][variable] == facts["model"]


@pytest.mark.parametrize(("sdk", "path"), [("openai", "/v1/chat/completions"), ("anthropic", "/v1/messages")])
def test_an_sdks_printed_line_asks_the_endpoint(gpu_host, sdk, path):
    model = 'it\'s "$HOME"'
    with closing(ModelServer("Hello.", gpu_host)) as server:
        result = printed(sdk, base_url=f"{server.url}/v1", model=model)
        line = result["command"].replace("python3", shlex.quote(sys.executable), 1)
        gpu_host.run(["sh", "-c", line], env=result["env"])
    asked = {(one.path, one.authorization, json.loads(one.body)["model"]) for one in server.seen}
    assert asked == {(path, f"Bearer {KEY}", model)}


def test_a_remote_port_needs_the_printed_tunnel_unless_it_is_exposed():
    remote = {"base_url": "http://gpu-box:8123/v1", "route": Route(Target("me@gpu-box"), "127.0.0.1", 8123)}
    tunnelled, direct = printed("openai", **remote), printed("openai", **remote, exposed=True)
    assert tunnelled["env"]["OPENAI_BASE_URL"] == URL
    assert "-L 127.0.0.1:8123:127.0.0.1:8123" in tunnelled["tunnel"] and "gpu-box" in tunnelled["tunnel"]
    assert (direct["env"]["OPENAI_BASE_URL"], "tunnel" in direct) == (remote["base_url"], False)


def test_without_a_key_the_users_own_is_not_sent(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-users-own")
    result = printed("claude", api_key=None)
    assert result["env"]["ANTHROPIC_AUTH_TOKEN"] == "unused" and "-u ANTHROPIC_API_KEY" in result["command"]
    assert "the-users-own" not in json.dumps(result)


@pytest.mark.parametrize(
    ("client", "facts", "warning"),
    [
        ("claude", {"context": 32768}, "holds 32,768"),
        ("aider", {"context": 32768}, None),
        ("codex", {"context": None}, "is not known"),
        ("opencode", {"tools_enabled": False}, "--enable-auto-tool-choice"),
        ("codex", {"tools_parsed": False}, "did not parse"),
        ("aider", {"tools_enabled": False, "tools_parsed": False}, None),
        ("claude", {"vllm_version": (0, 22, 0)}, "needs vLLM 0.23.0"),
        ("claude", {"vllm_version": None}, None),
        ("claude", {"model": "claude-local"}, "ignores the context limit"),
        ("openai", {"context": 512, "tools_enabled": False}, None),
    ],
)
def test_warnings(client, facts, warning):
    assert [warning in one for one in printed(client, **facts)["warnings"]] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("client", "args", "task", "code", "hint"),
    [
        ("cluade", [], "chat", "usage", "Did you mean claude?"),
        ("claude", [], "embed", "not_a_chat_model", "openai, continue"),
        ("openai", ["-x"], "chat", "usage", "Leave out"),
        ("codex", [], "chat", "client_not_found", "npm install"),
    ],
)
def test_refusals(client, args, task, code, hint, monkeypatch, home):
    monkeypatch.setenv("PATH", str(home))
    with pytest.raises(Refusal) as refused:
        connect(replace(ACCESS, task=task), client, args)
    assert (refused.value.code, hint in refused.value.fix) == (code, True)


def test_claude_code_keeps_the_users_mode_and_limits_but_no_grant(home, monkeypatch):
    own = {"defaultMode": "plan", "deny": ["Read(/keys/**)"], "allow": ["Bash"]}
    for folder, permissions in ((home, own), (home / "repo", {"defaultMode": "bypassPermissions", "ask": ["Edit"]})):
        (folder / ".claude").mkdir(parents=True)
        (folder / ".claude/settings.json").write_text("\ufeff" + json.dumps({"permissions": permissions}))
    monkeypatch.chdir(home / "repo")
    kept = {"defaultMode": "plan", "ask": ["Edit"], "deny": ["WebSearch", f"Read(/{home}/.claude/keys/**)"]}
    assert only_file(printed("claude"))["permissions"] == kept

    (home / ".claude/settings.json").write_text("{")
    with pytest.raises(Refusal, match="its rules cannot be kept"):
        printed("claude")


def test_an_administrators_route_is_refused(home):
    kind = replace(kind_of("claude"), managed_settings=[str(home)])
    (home / "managed-settings.json").write_text('{"env": {"CLAUDE_CODE_USE_BEDROCK": "0"}}')
    claude_settings.refuse_managed_route(kind)
    (home / "managed-settings.json").write_text('{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}')
    with pytest.raises(Refusal, match="sets CLAUDE_CODE_USE_BEDROCK"):
        claude_settings.refuse_managed_route(kind)


def test_the_printed_script_sets_up_what_the_python_call_gives(gpu_host, home):
    user = User(gpu_host, "openssh").with_cached_model()
    key = user.up("--expose")["api_key"]
    with Client([gpu_host.alias], gpu_host.ssh_config) as client:
        result = client.connect(NAME, "litellm")
    script = gpu_host.run_script("serve", "connect", NAME, "litellm", "--format", "text", via="openssh").stdout
    write_program(home / "litellm", '#!/bin/sh\necho "$HOSTED_VLLM_API_KEY"; cat "$2"\n')
    done = subprocess.run(["sh", "-ec", script], env={"PATH": f"{home}:/usr/bin:/bin"}, capture_output=True, text=True)
    ((path, text),) = result["files"].items()
    assert (done.stdout, os.stat(path).st_mode & 0o077) == (f"{key}\n{text}", 0)
