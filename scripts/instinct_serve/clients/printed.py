"""The setups of clients that the user starts: libraries, an editor's extension and servers."""

import json

from instinct_serve.clients.access import Access
from instinct_serve.clients.setup import Setup, Surroundings
from instinct_serve.runtimes.yaml_text import yaml_text

_HELLO = '[{"role": "user", "content": "Hello"}]'


def openai(access: Access, around: Surroundings) -> Setup:
    model, most = f"model={_literal(access.model)}", f"max_tokens={min(access.output_tokens, 512)}"
    call = {
        "chat": f"chat.completions.create({model}, messages={_HELLO}, {most}).choices[0].message.content",
        "completion": f'completions.create({model}, prompt="Hello", {most}).choices[0].text',
        "embed": f'embeddings.create({model}, input="Hello").data[0].embedding[:4]',
    }[access.task]
    command = ("python3", "-c", f"import openai; print(openai.OpenAI().{call})")
    return Setup(command, {"OPENAI_BASE_URL": access.base_url, "OPENAI_API_KEY": access.key})


def anthropic(access: Access, around: Surroundings) -> Setup:
    given = f"model={_literal(access.model)}, messages={_HELLO}, max_tokens={min(access.output_tokens, 512)}"
    command = ("python3", "-c", f"import anthropic; print(anthropic.Anthropic().messages.create({given}).content)")
    return Setup(command, {"ANTHROPIC_BASE_URL": access.origin, "ANTHROPIC_AUTH_TOKEN": access.key})


def continue_(access: Access, around: Surroundings) -> Setup:
    model: dict[str, object] = {"name": access.name, "provider": "vllm", "model": access.model}
    model |= {"apiBase": access.base_url, "apiKey": access.key}
    model["roles"] = ["chat", "edit", "apply"] if access.task == "chat" else [access.task]
    if access.task == "chat" and access.tools_enabled and access.tools_parsed is not False:
        model["capabilities"] = ["tool_use"]
    if access.task == "chat" and access.context:
        model["defaultCompletionOptions"] = {"contextLength": access.context, "maxTokens": access.output_tokens}
    file, config = str(around.folder / "config.yaml"), {"name": access.name, "version": "1.0.0", "schema": "v1"}
    return Setup(("cn", "--config", file), files={file: yaml_text([{**config, "models": [model]}])})


def open_webui(access: Access, around: Surroundings) -> Setup:
    env = {
        "chat": {"OPENAI_API_BASE_URL": access.base_url, "OPENAI_API_KEY": access.key, "DEFAULT_MODELS": access.model},
        "embed": {
            "RAG_EMBEDDING_ENGINE": "openai",
            "RAG_EMBEDDING_MODEL": access.model,
            "RAG_OPENAI_API_BASE_URL": access.base_url,
            "RAG_OPENAI_API_KEY": access.key,
        },
        "rerank": {
            "ENABLE_RAG_HYBRID_SEARCH": "True",
            "RAG_RERANKING_ENGINE": "external",
            "RAG_RERANKING_MODEL": access.model,
            "RAG_EXTERNAL_RERANKER_URL": f"{access.base_url}/rerank",
            "RAG_EXTERNAL_RERANKER_API_KEY": access.key,
        },
    }[access.task]
    return Setup(("open-webui", "serve", "--host", "127.0.0.1", "--port", "3000"), env)


def litellm(access: Access, around: Surroundings) -> Setup:
    key = "HOSTED_VLLM_API_KEY"
    request = {"model": f"hosted_vllm/{access.model}", "api_base": access.base_url, "api_key": f"os.environ/{key}"}
    facts: dict[str, object] = {"mode": "embedding" if access.task == "embed" else access.task}
    facts |= {"max_input_tokens": access.context} if access.context else {}
    config = {"model_list": [{"model_name": access.model, "litellm_params": request, "model_info": facts}]}
    file = str(around.folder / "config.yaml")
    # The proxy holds our key and asks for none, and by default it listens on every address.
    return Setup(("litellm", "--config", file, "--host", "127.0.0.1"), {key: access.key}, {file: yaml_text([config])})


def _literal(text: str) -> str:
    """A Python string in double quotes, which a shell line shows more plainly than single ones."""
    return json.dumps(text, ensure_ascii=False)
