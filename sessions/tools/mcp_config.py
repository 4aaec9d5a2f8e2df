"""`mcp.json`, in the format that other MCP clients use."""

import io
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from kvchat.backend.errors import ConfigError, KvchatError

_SHAPE = 'Write {"mcpServers": {NAME: {"command": …, "args": […]} or {"url": …}}}.'
# `${NAME}`, `${env:NAME}` or `${NAME:-default}`. The default may hold another variable.
_VARIABLE = re.compile(r"\$\{(env:)?([^}]*?)(?::-((?:\$\{[^}]*\}|[^}])*))?\}")
# As a shell reads it: a `~` that begins a path, alone or after `--option=`.
_HOME_PREFIX = re.compile(r"^([\w-]+=)?~(?=/|$)")


@dataclass(frozen=True, repr=False)
class ServerConfig:
    """One server, with its variables filled in. It holds secrets, so it is never stored."""

    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    # The environment variables that were filled in. Their names tell which values are secrets.
    variables: dict[str, str] = field(default_factory=dict)


def read_servers(path: Path) -> dict[str, object]:
    """The entries by name, unchecked, so that one that is wrong does not stop the others."""
    try:
        raw = path.read_bytes()
        document = json.loads(raw) if raw.strip() else {}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.", "Fix the file.") from error
    except ValueError as error:
        hint = "Correct it. JSON allows no comments, and no comma after the last item."
        raise ConfigError(f"{path} is not valid JSON: {error}.", hint) from None
    match document:
        case {"mcpServers": dict(servers)} | {"servers": dict(servers)}:
            return {name: entry for name, entry in servers.items() if not _is_disabled(entry)}
    if document == {}:
        return {}
    raise ConfigError(f"{path} lists no servers.", _SHAPE)


def server_config(name: str, entry: object) -> ServerConfig:
    try:
        if not isinstance(entry, dict):
            raise ValueError("is not an object")
        if entry.get("type") == "sse":
            raise ValueError("uses the old SSE transport, where kvchat needs streamable HTTP")
        if not isinstance(args := entry.get("args") or [], list):
            raise ValueError("has args that are not a list")
        values = _Values()
        env = _read_env_file(name, values.expand(entry.get("envFile") or ""))
        config = ServerConfig(
            command=values.expand(entry.get("command") or ""),
            args=tuple(map(values.expand, args)),
            env=env | values.expand_table(entry.get("env")),
            cwd=values.expand(entry.get("cwd") or "") or None,
            url=values.expand(entry.get("url") or entry.get("serverUrl") or ""),
            headers=values.expand_table(entry.get("headers")),
            variables=values.variables,
        )
        if not (config.command or urlsplit(config.url).scheme in ("http", "https")):
            raise ValueError("has neither a command nor an HTTP url")
    except KeyError as error:
        problem = f"The server {name} of mcp.json needs the variable {error.args[0]}."
        next_step = "Set it in the environment."
        if ":" in error.args[0]:
            next_step = (
                "Only VS Code can ask for that. Write ${NAME}, and set NAME in the environment."
            )
        raise ConfigError(problem, next_step) from None
    except ValueError as error:
        raise ConfigError(f"The server {name} of mcp.json {error}.", _SHAPE) from None
    return config


def _is_disabled(entry: object) -> bool:
    return isinstance(entry, dict) and entry.get("disabled") is True


class _Values:
    """Turns the values of one entry into text, and records the environment variables used."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}

    def expand_table(self, table: object) -> dict[str, str]:
        if not isinstance(table := table or {}, dict):
            raise ValueError("has env or headers that are not an object")
        return {name: self.expand(value) for name, value in table.items()}

    def expand(self, value: object) -> str:
        """Fills in `~` and variables. Raises KeyError for a variable that has no value."""
        if isinstance(value, list | dict):
            raise ValueError("has a list or object where text belongs")
        if not isinstance(value, str):
            return json.dumps(value)
        return _VARIABLE.sub(self._fill, _HOME_PREFIX.sub(r"\1${userHome}", value))

    def _fill(self, match: re.Match[str]) -> str:
        env_prefix, name, default = match.groups()
        if not env_prefix and (value := _editor_variable(name)) is not None:
            return value
        if default is not None and not os.environ.get(name):
            return self.expand(default)
        self.variables[name] = os.environ[name]
        return self.variables[name]


def _editor_variable(name: str) -> str | None:
    """The variables that VS Code defines. Its workspace is kvchat's working folder."""
    match name:
        case "userHome":
            return str(Path.home())
        case "workspaceFolder" | "workspaceRoot" | "cwd":
            return str(Path.cwd())
        case "workspaceFolderBasename" | "workspaceRootFolderName":
            return Path.cwd().name
        case "pathSeparator" | "/":
            return os.sep
    return None


def _read_env_file(server_name: str, path: str) -> dict[str, str]:
    if not path:
        return {}
    # These are imported late, since most runs start no server.
    from dotenv import dotenv_values

    from kvchat.sessions.decoding import decode_text

    try:
        text = decode_text(Path(path).read_bytes(), path).text
    except (OSError, KvchatError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.problem.rstrip(".")
        raise ConfigError(
            f"The server {server_name} of mcp.json cannot read its envFile {path}: {cause}.",
            "Correct the file or its path. A relative path starts at the working folder.",
        ) from None
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}
