"""`config.toml` and the environment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from kvchat.backend.errors import ConfigError
from kvchat.backend.home import Home, private_folder, write_private
from kvchat.backend.settings import CacheSettings, EngineSettings, setting
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.validation import build, table, unknown_name

_LOCK_SECONDS = 10


@dataclass(frozen=True)
class ServerProfile:
    url: str = setting("", "The server's address, or its whole endpoint.", url=True)
    api_key_env: str | None = setting(None, "The environment variable that holds its key.")
    model: str | None = setting(None, "The model to ask for. Default: the first that it lists.")
    slot_dir: str | None = setting(None, "Its `--slot-save-path`, as seen from here.")
    timeout: float = setting(600.0, "Seconds of silence after which it has stalled.", least=0.1)
    headers: Mapping[str, str] | None = setting(
        None,
        "A table of more headers. `${NAME}` stands for an environment variable.",
        table="headers",
    )
    body: Mapping[str, object] | None = setting(
        None, "A table of more fields for each request. A chat's settings come first.", table="body"
    )


@dataclass(frozen=True)
class InterfaceSettings:
    theme: str = setting(
        "dark", "`terminal` uses the terminal's own colours.", choices=("dark", "light", "terminal")
    )
    counts: bool = setting(True, "The line of counts under each reply. `/counts` changes it.")


@dataclass(frozen=True)
class ModelSettings:
    folders: tuple[str, ...] = setting((), "More folders to search for GGUF files.")


@dataclass(frozen=True)
class ToolSettings:
    allow: tuple[str, ...] = setting((), "Sets or tools that run without asking.")
    max_steps: int = setting(50, "Most replies that call tools in a row.", least=1)
    timeout: float = setting(120.0, "Seconds that a call may take.", least=0.1)
    result_limit: int = setting(
        24_000,
        "Characters of a result that the model sees, and at most one for each token of the "
        "context. Fixed when a chat's tools are chosen.",
        least=200,
    )


SECTIONS: dict[str, Any] = {
    "engine": EngineSettings,
    "cache": CacheSettings,
    "models": ModelSettings,
    "tools": ToolSettings,
    "ui": InterfaceSettings,
}
NAMED_SECTIONS: dict[str, Any] = {"servers": ServerProfile, "presets": ChatSettings}


@dataclass(frozen=True)
class Config:
    chat: ChatSettings = field(default_factory=ChatSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    cache: CacheSettings = field(default_factory=CacheSettings)
    models: ModelSettings = field(default_factory=ModelSettings)
    ui: InterfaceSettings = field(default_factory=InterfaceSettings)
    servers: dict[str, ServerProfile] = field(default_factory=dict)
    presets: dict[str, ChatSettings] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    tools: ToolSettings = field(default_factory=ToolSettings)


def load_config(home: Home, environment: Mapping[str, str] = os.environ) -> Config:
    """The file's settings, overridden by `KVCHAT_NAME` and `KVCHAT_SECTION_NAME` variables."""
    path = home.config_file
    try:
        config = _from_document(_read(path))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error.problem}", error.next_step) from error
    changes: dict[str, Any] = {
        name: replace(getattr(config, name), **_overrides(kind, f"KVCHAT_{name}_", environment))
        for name, kind in SECTIONS.items()
    }
    chat = ChatSettings(**_overrides(ChatSettings, "KVCHAT_", environment))
    return replace(config, chat=chat.over(config.chat), **changes)


def remember(home: Home, name: str, value: object, section: tuple[str, ...] = ()) -> None:
    """Write one setting to `config.toml`, keeping the user's comments and layout."""
    import tomlkit
    from filelock import FileLock, Timeout

    path = home.config_file.resolve()
    try:
        # Without the lock, two processes could each write back the file as it was before the other.
        with FileLock(private_folder(home.run) / "config.lock", _LOCK_SECONDS, mode=0o600):
            _read(path)
            document = tomlkit.parse(_text(path))
            place: Any = document
            for part in section:
                place = place.setdefault(part, {})
            place[name] = value
            write_private(path, tomlkit.dumps(document).encode())
    except Timeout as error:
        problem = f"Another kvchat is still writing {path}."
        raise ConfigError(problem, "Resume or close it, and try again.") from error
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.", "Edit it by hand.") from error


def _text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"It cannot be read ({error}).", "Save it as UTF-8 text.") from error


def _read(path: Path) -> dict[str, Any]:
    if not (text := _text(path)):
        return {}
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{error}.", "Correct that line.") from error


def _from_document(document: dict[str, Any]) -> Config:
    parts: dict[str, Any] = {}
    for name, kind in SECTIONS.items():
        parts[name] = build(kind, table(document.pop(name, {}), name), f"{name}.")
    for name, kind in NAMED_SECTIONS.items():
        parts[name] = {
            entry: build(kind, table(values, f"{name}.{entry}"), f"{name}.{entry}.")
            for entry, values in table(document.pop(name, {}), name).items()
        }
    keys = {name: str(key) for name, key in table(document.pop("keys", {}), "keys").items()}
    known = [each.name for each in fields(ChatSettings)]
    known += [*SECTIONS, *NAMED_SECTIONS, "keys"]
    known += [f"{name}.{each.name}" for name, kind in SECTIONS.items() for each in fields(kind)]
    for name in document.keys() - known:
        raise unknown_name(name, known)
    for name, profile in parts["servers"].items():
        if not profile.url:
            raise ConfigError(f"[servers.{name}] has no url.", 'Add url = "http://HOST:PORT".')
    return Config(chat=build(ChatSettings, document), keys=keys, **parts)


def _overrides(kind: Any, prefix: str, environment: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for name in (each.name for each in fields(kind)):
        variable = (prefix + name).upper()
        if text := environment.get(variable):
            try:
                values[name] = getattr(build(kind, {name: text}), name)
            except ConfigError as error:
                raise ConfigError(f"{variable}: {error.problem}", error.next_step) from error
    return values
