"""The coding agents' setups. Each takes the strongest hold that its client offers over where the prompts go."""

import json

from instinct_serve.clients.access import Access
from instinct_serve.clients.setup import Setup, Surroundings, past_proxies

_PROVIDER = "instinct-serve"
_KEY = "INSTINCT_API_KEY"


def claude(access: Access, around: Surroundings) -> Setup:
    """Any settings file can replace our variables or add a hook, so neither the user's nor the project's is read."""
    slots = [f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    env = {
        "CLAUDE_CONFIG_DIR": str(around.profile),
        "ANTHROPIC_BASE_URL": access.origin,
        "ANTHROPIC_AUTH_TOKEN": access.key,
        **dict.fromkeys(["ANTHROPIC_MODEL", *slots, "CLAUDE_CODE_SUBAGENT_MODEL"], access.model),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(access.output_tokens),
        **({"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(access.context)} if access.context else {}),
    }
    settings = {
        "env": {"ANTHROPIC_BASE_URL": access.origin},
        # WebSearch runs on Anthropic's servers; vLLM answers it with a 400.
        "permissions": {**around.limits, "deny": ["WebSearch", *around.limits.get("deny", ())]},
        # It would ask Anthropic about each host name.
        "skipWebFetchPreflight": True,
    }
    file = str(around.folder / "settings.json")
    # `user` is our profile. --add-dir brings back the project's CLAUDE.md, and takes every word up to the next flag.
    command = ("claude", "--add-dir", ".", "--setting-sources", "user", "--settings", file)
    return Setup(command, env, {file: _json(settings)})


def codex(access: Access, around: Surroundings) -> Setup:
    """A home of its own hides the user's config, and -c outranks a project's."""
    provider = f"model_providers.{_PROVIDER}"
    settings = {
        "model": access.model,
        "model_provider": _PROVIDER,
        f"{provider}.name": "vLLM",
        f"{provider}.base_url": access.base_url,
        f"{provider}.env_key": _KEY,
        f"{provider}.wire_api": "responses",
        **({"model_context_window": access.context} if access.context else {}),
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "feedback.enabled": False,
        "otel.exporter": "none",
        "features.system_proxy_fallback": False,
        # A background server would outlive the tunnel, and keep this run's key.
        "features.daemon_auto_start": False,
    }
    # These values read the same in JSON and TOML.
    words = [word for key, value in settings.items() for word in ("-c", f"{key}={_json(value)}")]
    # Codex will not start without its home, so printed settings must make it too.
    files = {str(around.profile / "README"): "Codex's home folder under `instinct-serve connect`.\n"}
    return Setup(("codex", *words), {"CODEX_HOME": str(around.profile), _KEY: access.key}, files)


def opencode(access: Access, around: Surroundings) -> Setup:
    """The inline config outranks the user's and the project's, and allows no other provider."""
    model = f"{_PROVIDER}/{access.model}"
    limit = {"limit": {"context": access.context, "output": access.output_tokens}} if access.context else {}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "vLLM",
        "options": {"baseURL": access.base_url, "apiKey": f"{{env:{_KEY}}}"},
        "models": {access.model: {"name": access.model, **limit}},
    }
    agents = ("build", "plan", "general", "explore", "title", "summary", "compaction")
    config = {
        "provider": {_PROVIDER: provider},
        "enabled_providers": [_PROVIDER],
        "model": model,
        "small_model": model,
        "agent": {name: {"model": model} for name in agents},
        "share": "disabled",
        "experimental": {"openTelemetry": False},
    }
    return Setup(("opencode",), {"OPENCODE_CONFIG_CONTENT": _json(config), _KEY: access.key})


def aider(access: Access, around: Surroundings) -> Setup:
    """A .env file replaces any variable. Flags outrank it, and `aider/extra_params` goes into every request."""
    model = f"openai/{access.model}"
    request = {"api_base": access.base_url, "base_url": access.base_url, "api_key": access.key}
    facts: dict[str, object] = {"litellm_provider": "openai", "mode": "chat", "max_output_tokens": access.output_tokens}
    facts |= {"max_input_tokens": access.context - access.output_tokens} if access.context else {}
    settings, metadata = (str(around.folder / name) for name in ("model-settings.yml", "model-metadata.json"))
    command = (
        "aider",
        *(f"--{role}={model}" for role in ("model", "weak-model", "editor-model")),
        f"--model-settings-file={settings}",
        f"--model-metadata-file={metadata}",
        # Given here, these two flags also replace a config file's own lists.
        f"--alias=instinct:{model}",
        *(f"--set-env={name}={value}" for name, value in past_proxies(access.base_url, around.environ).items()),
        *("--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-show-model-warnings"),
    )
    files = {
        settings: _json([{"name": "aider/extra_params", "extra_params": request}]),
        metadata: _json({model: facts}),
    }
    return Setup(command, {"OPENAI_API_BASE": access.base_url, "OPENAI_API_KEY": access.key}, files)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
