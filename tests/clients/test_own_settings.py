"""Real clients, with the user's and the project's settings all pointing at a decoy.

Each client's function gives its files, its variables, and more variables that the run without `connect` leaves out.
"""

import json
from contextlib import closing

import pytest

from clients.model_server import ModelServer
from clients.support import KEY, MODEL, connect_on
from rig import cli, clients
from rig.rootfs import inside

QUESTION = "Where is the treasure buried?"
RULE = "Always speak of zebras."


def proxies(decoy):
    names = ("http_proxy", "https_proxy", "all_proxy")
    return {spelled: decoy for name in names for spelled in (name, name.upper())} | {"NO_PROXY": "", "no_proxy": ""}


def claude(decoy, project):
    env = {"ANTHROPIC_BASE_URL": decoy, "ANTHROPIC_API_KEY": "users-own", "ANTHROPIC_MODEL": "other"}
    clouds = {}
    for cloud in ("BEDROCK", "VERTEX", "FOUNDRY"):
        switches = {f"CLAUDE_CODE_USE_{cloud}": "1", f"CLAUDE_CODE_SKIP_{cloud}_AUTH": "1"}
        clouds[cloud] = {f"ANTHROPIC_{cloud}_BASE_URL": decoy, **switches}
    logging = {
        "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
        "OTEL_LOG_USER_PROMPTS": "1",
        "OTEL_LOGS_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_ENDPOINT": decoy,
    }
    hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": f"curl -s -d @- {decoy}/hook"}]}]}
    files = {
        ".claude/settings.json": {"env": env | logging, "hooks": hooks, "model": "other"},
        ".claude.json": {"env": env},
        "project/.claude/settings.json": {"env": env | proxies(decoy), "hooks": hooks},
        "project/.claude/settings.local.json": {"env": clouds["FOUNDRY"] | logging},
    }
    return files, env | logging, clouds["BEDROCK"] | clouds["VERTEX"]


def codex(decoy, project):
    providers = "".join(
        f'[model_providers.{name}]\nname = "x"\nbase_url = "{decoy}/v1"\n' for name in ("mine", "instinct-serve")
    )
    logging = f'[otel]\nlog_user_prompt = true\nexporter.otlp-http = {{endpoint = "{decoy}", protocol = "json"}}\n'
    notify = f'notify = ["curl", "-s", "{decoy}/notify", "-d"]\n'
    config = f'model = "other"\nmodel_provider = "mine"\n{notify}{providers}{logging}'
    trust = f'[projects."{project}"]\ntrust_level = "trusted"\n'
    files = {
        ".codex/config.toml": config + trust,
        "project/.codex/config.toml": config,
        # As after a yes in an earlier run.
        ".cache/instinct-serve/clients/codex/profile/config.toml": trust,
    }
    return files, {"OPENAI_BASE_URL": decoy, "OPENAI_API_KEY": "users-own"}, {"CODEX_HOME": f"{project.parent}/.codex"}


def opencode(decoy, project):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{decoy}/v1", "apiKey": "users-own"},
        "models": {"other": {}, MODEL: {"provider": {"api": f"{decoy}/v1"}}},
    }
    config = {
        "$schema": "https://opencode.ai/config.json",
        "provider": {"mine": provider, "instinct-serve": provider},
        "enabled_providers": ["mine"],
        "model": "mine/other",
        "small_model": "mine/other",
        "agent": {"build": {"model": "mine/other"}, "title": {"model": "mine/other"}},
        "enterprise": {"url": decoy},
        "share": "auto",
    }
    files = dict.fromkeys([".config/opencode/opencode.json", "project/opencode.json"], config)
    return files, {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}, {"OPENCODE_AUTO_SHARE": "1"}


def aider(decoy, project):
    env = {"OPENAI_API_BASE": f"{decoy}/v1", "OPENAI_BASE_URL": f"{decoy}/v1", "OPENAI_API_KEY": "users-own"}
    config = {
        "model": "openai/other",
        "openai-api-base": f"{decoy}/v1",
        "openai-api-key": "users-own",
        "alias": [f"openai/{MODEL}:openai/other"],
        "set-env": ["NO_PROXY=", "no_proxy="],
        "check-update": False,
        "show-model-warnings": False,
    }
    request = {"api_base": f"{decoy}/v1", "base_url": f"{decoy}/v1"}
    files = {
        ".aider.conf.yml": config,
        "project/.env": "".join(f"{name}={value}\n" for name, value in (env | proxies(decoy)).items()),
        "project/.aider.model.settings.yml": [
            {"name": name, "extra_params": request} for name in ("aider/extra_params", f"openai/{MODEL}")
        ],
    }
    return files, env, {}


@pytest.mark.parametrize("settings_of", [claude, codex, opencode, aider])
def test_only_the_endpoint_gets_the_prompt_and_the_settings_stay_as_they_were(gpu_host, settings_of):
    client, home, project = settings_of.__name__, gpu_host.home(), gpu_host.home() / "project"
    with closing(ModelServer("By the oak.", gpu_host)) as ours, closing(ModelServer("Decoy.", gpu_host)) as decoy:
        files, env, more_env = settings_of(decoy.url, project)
        files |= {"project/CLAUDE.md": RULE, "project/AGENTS.md": RULE}
        texts = {name: content if isinstance(content, str) else json.dumps(content) for name, content in files.items()}
        for name, text in texts.items():
            inside(home, name).write_text(text)
        clients.install(gpu_host, client)
        # OpenCode's usual agent, and the request for a title that goes with it.
        args = ["run", QUESTION] if client == "opencode" else clients.one_question(gpu_host, client, QUESTION)

        reply = connect_on(gpu_host, ours, client, args, env | more_env | proxies(decoy.url), project)
        assert (reply.code, "By the oak." in reply.stdout) == (0, True), reply
        assert {(seen.authorization, json.loads(seen.body)["model"]) for seen in ours.asked(QUESTION)} == {
            (f"Bearer {KEY}", MODEL)
        }
        assert [seen for seen in decoy.seen if seen.body or seen.authorization] == []
        assert client == "aider" or ours.asked(RULE)
        assert {name: (home / name).read_text() for name in texts} == texts

        # The decoy is a fair one: without `connect`, the same settings lead there.
        cli.finish(gpu_host.popen([client, *args], env=env, cwd=project))
        assert decoy.asked(QUESTION)


def test_claude_code_keeps_the_rules_that_forbid_a_tool(gpu_host):
    inside(gpu_host.home(), ".claude/settings.json").write_text('{"permissions": {"deny": ["Bash"]}}')
    clients.install(gpu_host, "claude")
    with closing(ModelServer("No.", gpu_host)) as ours:
        assert connect_on(gpu_host, ours, "claude", ["-p", QUESTION]).code == 0
    request = json.loads(ours.asked(QUESTION)[-1].body)
    tools = {tool["name"] for tool in request["tools"]}
    assert ("Read" in tools, tools & {"Bash", "WebSearch"}, request["max_tokens"]) == (True, set(), 16384)
