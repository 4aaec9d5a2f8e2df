"""The coding agents that `kvchat launch` runs, and how each is pointed at a server.

Every setting lasts for one run, and lies over the user's own configuration. Their permission rules
and their earlier sessions therefore stay in force. No key goes on a command line, where other users
could read it.
"""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvchat.backend.errors import ConfigError
from kvchat.backend.home import write_private

# Sessions record their provider's name, so it must be the same at every launch.
_PROVIDER = "kvchat"
_KEY_VARIABLE = "KVCHAT_LAUNCH_KEY"
# A large model on a CPU may take hours to read a full context.
_TIMEOUT_MS = 6 * 3600 * 1000
# Each of these would send Claude Code's requests elsewhere, or add the user's real key to them.
_CLAUDE_OVERRIDES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)
_CLAUDE_MODELS = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
    *(f"ANTHROPIC_DEFAULT_{name}_MODEL" for name in ("HAIKU", "SONNET", "OPUS", "FABLE")),
)


@dataclass(frozen=True)
class ServerFacts:
    """What an agent is told about the server."""

    # It ends in /v1.
    url: str
    key: str
    model: str
    context_size: int
    max_reply_tokens: int
    takes_images: bool

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.takes_images else ["text"]


@dataclass(frozen=True)
class Invocation:
    arguments: list[str]
    # These are added to the environment. An empty value removes the variable.
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Agent:
    title: str
    npm_package: str
    # Takes the user's arguments, and a private folder that is removed after the run.
    configure: Callable[[ServerFacts, Sequence[str], Path], Invocation]
    # In a smaller context, its own prompt and the room that it reserves leave little for the work.
    least_context: int = 32_768


def _claude(server: ServerFacts, arguments: Sequence[str], folder: Path) -> Invocation:
    variables = {
        "ANTHROPIC_BASE_URL": server.url.removesuffix("/v1"),
        "ANTHROPIC_AUTH_TOKEN": server.key,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context_size),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.max_reply_tokens),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_TIMEOUT_MS),
        **dict.fromkeys(_CLAUDE_MODELS, server.model),
        **dict.fromkeys(_CLAUDE_OVERRIDES, ""),
    }
    # The `env` of the user's settings beats the environment, and only a flag beats those settings.
    # Auto mode needs Anthropic's server to judge each command. With it off, the user is asked.
    settings = {"env": variables, "disableAutoMode": "disable"}
    write_private(path := folder / "settings.json", json.dumps(settings).encode())
    return Invocation(["--settings", str(path), *arguments], variables)


def _codex(server: ServerFacts, arguments: Sequence[str], folder: Path) -> Invocation:
    provider = f"model_providers.{_PROVIDER}"
    settings = {
        "model": server.model,
        "model_provider": _PROVIDER,
        "model_context_window": server.context_size,
        f"{provider}.name": _PROVIDER,
        f"{provider}.base_url": server.url,
        f"{provider}.env_key": _KEY_VARIABLE,
        f"{provider}.wire_api": "responses",
        f"{provider}.stream_idle_timeout_ms": _TIMEOUT_MS,
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
    }
    # These values are written the same way in JSON and in TOML.
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    flags = [word for pair in pairs for word in ("-c", pair)]
    return Invocation([*flags, *arguments], {_KEY_VARIABLE: server.key})


def _opencode(server: ServerFacts, arguments: Sequence[str], folder: Path) -> Invocation:
    model = {
        "limit": {"context": server.context_size, "output": server.max_reply_tokens},
        "modalities": {"input": server.inputs, "output": ["text"]},
    }
    options = {"baseURL": server.url, "apiKey": server.key}
    timeouts = dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), _TIMEOUT_MS)
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": options | timeouts,
        "models": {server.model: model},
    }
    config = _opencode_config_from_environment() | {
        "model": f"{_PROVIDER}/{server.model}",
        "small_model": f"{_PROVIDER}/{server.model}",
        "enabled_providers": [_PROVIDER],
        "provider": {_PROVIDER: provider},
    }
    if list(arguments[:1]) == ["run"]:
        # Nobody can answer a question in `run`, so it leaves that tool out, except in a fork.
        # The fork would then have other tools than its session, and be read again.
        permission = config.get("permission", {})
        rules = permission if isinstance(permission, dict) else {"*": permission}
        config["permission"] = rules | {"question": "deny"}
    variables = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
    }
    return Invocation(list(arguments), variables)


def _opencode_config_from_environment() -> dict[str, Any]:
    """The user may have permission rules in the variable that kvchat has to set."""
    try:
        return dict(json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}"))
    except (ValueError, TypeError) as error:
        raise ConfigError(
            "OPENCODE_CONFIG_CONTENT is not a JSON object, so kvchat cannot add its server to it.",
            "Write it as plain JSON with no comments, or unset it.",
        ) from error


def _pi(server: ServerFacts, arguments: Sequence[str], folder: Path) -> Invocation:
    model = {
        "id": server.model,
        "name": server.model,
        "reasoning": False,
        "input": server.inputs,
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": server.context_size,
        "maxTokens": server.max_reply_tokens,
    }
    provider = {
        "baseUrl": server.url,
        "api": "openai-completions",
        "apiKey": server.key,
        "models": [model],
    }
    # Another way to add a provider is to give pi another folder, but that would also hide the
    # user's sessions, and the extensions that guard their tools. pi needs no longer time-out,
    # because the server's comments keep it waiting.
    source = f'export default (pi) => pi.registerProvider("{_PROVIDER}", {json.dumps(provider)});\n'
    write_private(path := folder / "kvchat.js", source.encode())
    flags = ["--extension", str(path), "--provider", _PROVIDER, "--model", server.model]
    return Invocation([*flags, *arguments])


# By the name of each one's command.
AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", _claude, 49_152),
    "codex": Agent("Codex", "@openai/codex", _codex),
    "opencode": Agent("opencode", "opencode-ai", _opencode),
    "pi": Agent("pi", "@earendil-works/pi-coding-agent", _pi),
}
