"""The sets of tools that one process can use."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from kvchat.backend.home import Home
from kvchat.sessions.settings.validation import unknown_name
from kvchat.sessions.tools.files import FILES, FileTools
from kvchat.sessions.tools.mcp_config import ServerConfig, read_servers, server_config
from kvchat.sessions.tools.toolset import ToolError, ToolSet

if TYPE_CHECKING:
    from kvchat.sessions.tools.mcp_server import McpServer


class ToolCatalogue:
    """Owns the MCP servers that have been started. All of a process's chats share them."""

    def __init__(self, home: Home) -> None:
        self._home = home
        # Each with the settings that it was started with.
        self._servers: dict[str, tuple[ServerConfig, McpServer]] = {}
        self._guard = threading.Lock()

    def names(self) -> list[str]:
        return sorted({FILES, *read_servers(self._home.mcp_file)})

    def check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name != FILES and name not in (known := self.names()):
                error = unknown_name(name, known, "set of tools")
                where = f"{error.next_step} Servers are added in {self._home.mcp_file}."
                raise ToolError(error.problem, where)

    def get(self, name: str) -> ToolSet:
        """A server that is named `files` takes the place of the built-in set."""
        entries = read_servers(self._home.mcp_file)
        if name not in entries:
            self.check_names([name])
            return FileTools(Path.cwd())
        config = server_config(name, entries[name])
        from kvchat.sessions.tools.mcp_server import McpServer

        with self._guard:
            started_with, server = self._servers.get(name, (None, None))
            if server is None or started_with != config:
                if server:
                    server.close()
                server = McpServer(name, config, self._home.logs)
                self._servers[name] = config, server
            return server

    def close(self) -> None:
        """End all servers at once, since each may take seconds."""
        with self._guard:
            servers, self._servers = self._servers, {}
        closing = [threading.Thread(target=server.close) for _, server in servers.values()]
        for thread in closing:
            thread.start()
        for thread in closing:
            thread.join()
