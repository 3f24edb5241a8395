"""Real clients, real vLLM and the key guard between them. One server answers them all."""

import json

import requests

from rig import clients, cpu_vllm
from rig.rootfs import inside
from serving.support import User

NAME = "team-chat"
QUESTION = "What is the capital of France?"
PAGE = "https://chat.example"
# The small model rambles, and Claude Code asks on after an answer that was cut off. So a full stop, token 30, ends it.
ONE_SENTENCE = {"eos_token_id": [2, 30], "temperature": 0, "max_new_tokens": 32}
# Told that it is Claude, it talks about that.
NOT_CLAUDE = "{% set messages = messages[1:] if 'Claude' in messages[0]['content'] else messages %}"


def test_the_sdks_the_coding_clients_and_a_browser_get_in(vllm_host):
    settings = inside(vllm_host.home(), "brief/generation_config.json")
    settings.write_text(json.dumps(ONE_SENTENCE))
    (tokenizer,) = cpu_vllm.model_cache().glob("*/snapshots/*/tokenizer_config.json")
    template = vllm_host.home() / "chat.jinja"
    template.write_text(NOT_CLAUDE + json.loads(tokenizer.read_text())["chat_template"])
    args = ["--enforce-eager", "--generation-config", str(settings.parent), "--allowed-origins", json.dumps([PAGE])]
    args += ["--chat-template", str(template)]
    chat = {"model": cpu_vllm.MODEL, "image": cpu_vllm.IMAGE, "expose": True, "env": {"OMP_NUM_THREADS": 1}}
    file = vllm_host.home() / "stack.yaml"
    file.write_text(json.dumps({"format": 1, "name": "team", "services": {"chat": {**chat, "args": args}}}))
    User(vllm_host).run("apply", file, "--yes")
    up = User(vllm_host).run("status", NAME)

    outside = vllm_host.url(up["port"], vllm_host.address)
    body = {"model": cpu_vllm.MODEL, "max_tokens": 1, "messages": [{"role": "user", "content": QUESTION}]}
    for key, status in ((up["api_key"], 200), ("wrong", 401)):
        reply = requests.post(f"{outside}/v1/messages", json=body, headers={"x-api-key": key}, timeout=60)
        assert reply.status_code == status

    def preflight(path, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = requests.options(outside + path, headers=headers, timeout=30)
        return reply.status_code, reply.headers.get("Access-Control-Allow-Origin"), reply.text

    assert preflight("/v1/chat/completions", PAGE) == (200, PAGE, "OK")
    assert preflight("/v1/chat/completions", "https://other.example")[:2] == (400, None)
    # This route would answer any method.
    assert preflight("/metrics", PAGE)[2] == "OK"
    assert requests.options(f"{outside}/metrics", headers={"Origin": PAGE}, timeout=30).status_code == 401

    replies = {
        client: clients.ask(vllm_host, NAME, client, QUESTION) for client in ("openai", "anthropic", *clients.VERSIONS)
    }
    assert {client: reply for client, reply in replies.items() if reply.code or "Paris" not in reply.stdout} == {}
    assert "A test tool call did not parse" in replies["claude"].stderr
