"""A whole stack of real vLLM on the CPU, through real nginx."""

import json
import math

from rig import adapters, cpu_vllm, gateway
from serving.support import User
from stacks.support import GATEWAY, Caller, Team, actions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_one_file_serves_chat_with_an_adapter_embeddings_and_rerank(vllm_host):
    home = vllm_host.home()
    cpu_vllm.add_pooling_models(vllm_host.hub_cache())
    gateway.add_image(vllm_host)
    (home / "chat.jinja").write_text(adapters.TEMPLATE)
    chat = {"model": cpu_vllm.MODEL, "max_model_len": 1024, "args": ["--chat-template", str(home / "chat.jinja")]}
    services = {
        "chat": {**chat, "lora": {"tickets": str(adapters.write_adapter(home / "tickets"))}},
        "embed": {"model": cpu_vllm.EMBEDDER, "task": "embed"},
        "rerank": {"model": cpu_vllm.RERANKER, "task": "rerank"},
    }
    team, top = (
        Team(User(vllm_host, "openssh")),
        {"image": cpu_vllm.IMAGE, "args": "--enforce-eager", "gateway": GATEWAY},
    )
    team.apply(services, "--timeout", "0", code=75, **top)
    for name in services:  # each within the rig's time for one command
        team.user.run("wait", f"team-{name}")
    result = team.apply(services, **top)
    assert [one["gpus"] for one in result["services"]] == [[0]] * 3
    assert set(actions(result).values()) == {"keep"}
    caller = Caller(vllm_host, result)
    assert caller.models() >= {"chat", "tickets", "embed", "rerank", cpu_vllm.MODEL}

    def likelihood(model):
        reply = caller.post(
            "/v1/chat/completions", model=model, messages=QUESTION, max_tokens=1, temperature=0, logprobs=True
        )
        return reply.json()["choices"][0]["logprobs"]["content"][0]["logprob"]

    assert not math.isclose(likelihood("chat"), likelihood("tickets"), abs_tol=1e-4)
    tokens = caller.post("/tokenize", model="chat", messages=QUESTION).json()["tokens"]
    assert "host's own template" in caller.post("/detokenize", model="chat", tokens=tokens).json()["prompt"]

    asking = {"model": "chat", "temperature": 0}
    stream = caller.post("/v1/chat/completions", **asking, messages=QUESTION, max_tokens=12, stream=True)
    chunks = [json.loads(line[6:]) for line in stream.text.splitlines() if line.startswith("data: {")]
    assert "Paris" in "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    message = caller.post("/v1/messages", {"x-api-key": caller.key}, **asking, messages=QUESTION, max_tokens=12)
    assert "Paris" in message.json()["content"][0]["text"]
    assert "Paris" in caller.post("/v1/responses", **asking, input=QUESTION, max_output_tokens=12).text
    assert caller.post("/tokenize", model="chat", prompt="word " * 220_000).json()["count"] > 200_000

    assert len(caller.post("/v1/embeddings", model="embed", input="Hello").json()["data"][0]["embedding"]) == 384
    ranked = caller.post(
        "/v1/rerank", model="rerank", query="Where is Paris?", documents=["Cats purr.", "Paris is in France."]
    )
    assert ranked.json()["results"][0]["index"] == 1
