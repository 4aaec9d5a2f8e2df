"""One MCP server, through the official SDK. Importing this takes about a second."""

import asyncio
import logging
import os
import re
import shutil
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from kvchat.backend.home import private_folder, private_opener
from kvchat.backend.units import format_bytes
from kvchat.sessions.chat.tools import Tool
from kvchat.sessions.tools.mcp_config import ServerConfig
from kvchat.sessions.tools.mcp_http import http_transport
from kvchat.sessions.tools.mcp_results import tool_result
from kvchat.sessions.tools.mcp_secrets import Secrets
from kvchat.sessions.tools.mcp_supervisor import TOO_LARGE
from kvchat.sessions.tools.toolset import Arguments, ToolError, ToolResult, new_tool

T = TypeVar("T")

# What a server may send. docs/tools.md states these limits.
MAX_MESSAGE_BYTES = 16_000_000
MAX_TOOLS = 1_000
MAX_TOOL_LIST_CHARACTERS = 2_000_000
MAX_LOG_LINE_CHARACTERS = 10_000

_CLOSE_SECONDS = 6
_LARGEST_LOG = 1_000_000
# Our own mark for a message over the limit, and httpx2's words for such an event in a stream.
_TOO_LARGE_ERROR = re.compile(f"{TOO_LARGE}|Server-sent event exceeded")
_SUPERVISOR = Path(__file__).with_name("mcp_supervisor.py")


class McpServer:
    """Owns a server's connection, and the thread that serves it.

    The server starts with the first request, and again with the first one after it has died.
    If an HTTP server has forgotten the session, the request is sent again in a new session.
    """

    scope = ""

    def __init__(self, name: str, config: ServerConfig, logs: Path) -> None:
        self.name = name
        self._config = config
        self._secrets = Secrets(config)
        self._log = logs / f"mcp-{re.sub(r'[^A-Za-z0-9_-]', '_', name)}.log"
        self._connection: asyncio.Task[None] | None = None
        self._client: asyncio.Future[Client] | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="kvchat-mcp", daemon=True)
        self._thread.start()

    def list_tools(self) -> Future[list[Tool]]:
        return self._submit(self._list)

    def call(self, name: str, arguments: Arguments) -> Future[ToolResult]:
        async def call(client: Client) -> ToolResult:
            result = tool_result(await client.call_tool(name, dict(arguments)))
            return replace(result, text=self._secrets.hide(result.text))

        return self._submit(call)

    def close(self) -> None:
        wait([asyncio.run_coroutine_threadsafe(self._disconnect(), self._loop)], _CLOSE_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _serve(self) -> None:
        # The SDK logs tracebacks, which would otherwise be drawn over the screen.
        handler = _ThreadLog(self._write_log)
        logging.getLogger("mcp").addHandler(handler)
        self._loop.set_exception_handler(lambda _, facts: self._write_log(f"{facts}\n"))
        self._loop.run_forever()
        logging.getLogger("mcp").removeHandler(handler)
        self._loop.close()

    def _submit(self, request: Callable[[Client], Awaitable[T]]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(self._attempt(request), self._loop)

    async def _attempt(
        self, request: Callable[[Client], Awaitable[T]], may_resend: bool = True
    ) -> T:
        if self._client is None or self._connection is None or self._connection.done():
            self._client = self._loop.create_future()
            self._connection = asyncio.create_task(self._stay_connected(self._client))
        connection = self._connection
        try:
            # Shielded, so that a server that is slow to start is there for the next request.
            client = await asyncio.shield(self._client)
        except Exception as error:
            raise self._failure("could not be started or reached", error) from None
        try:
            return await request(client)
        except ToolError:
            raise
        except Exception as error:
            cause = _first_cause(error)
        if _TOO_LARGE_ERROR.search(str(cause)):
            raise ToolError(
                f"The server {self.name} answered with more than {format_bytes(MAX_MESSAGE_BYTES)},"
                " which is the limit, so its answer was dropped.",
                "Ask for less at a time.",
            )
        is_session_lost = isinstance(cause, SessionNotFoundError)
        is_lost = is_session_lost or isinstance(cause, ConnectionClosedError)
        if isinstance(cause, MCPError) and not is_lost:
            raise ToolError(self._secrets.hide(str(cause)))
        # Another chat's request may have made a new connection meanwhile, which must stay.
        if connection is self._connection:
            await self._disconnect()
        if not is_session_lost:
            raise self._failure("failed, so the outcome is unknown", cause)
        if not may_resend:
            raise self._failure("refused its own new session", cause)
        # The server refused the request without running it, so it cannot run twice.
        return await self._attempt(request, may_resend=False)

    async def _stay_connected(self, connected: asyncio.Future[Client]) -> None:
        """The SDK must be entered and left by one task."""
        try:
            async with self._connect() as client:
                connected.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            if not connected.done():
                connected.set_exception(error)

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.cancel()
            await asyncio.wait([connection])

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Client]:
        config = self._config
        async with AsyncExitStack() as stack:
            if config.command:
                parameters = _process_parameters(config)
                reader, writer = os.pipe()
                threading.Thread(target=self._copy_to_log, args=(reader,), daemon=True).start()
                transport = stdio_client(parameters, stack.enter_context(os.fdopen(writer, "w")))
            else:
                transport = http_transport(config, MAX_MESSAGE_BYTES)
            # The SDK's check of a result against its schema would discard the result of a call
            # that has run. It also lists the tools, and a lost session there would repeat the call.
            client = Client(transport, cache=None, validate_tool_results=False)
            yield await stack.enter_async_context(client)

    async def _list(self, client: Client) -> list[Tool]:
        tools: list[Tool] = []
        cursors: set[str | None] = set()
        cursor = None
        while cursor not in cursors:
            cursors.add(cursor)
            page = await client.list_tools(cursor=cursor)
            cursor = page.next_cursor
            # kvchat has no MCP "tasks", so a tool that needs them could only fail.
            tools += [
                self._tool(each)
                for each in page.tools
                if not (each.execution and each.execution.task_support == "required")
            ]
            self._check_list_size(tools)
        return tools

    def _tool(self, listed: types.Tool) -> Tool:
        description = self._secrets.hide(listed.description or "")
        schema = {key: self._secrets.hide_in_json(v) for key, v in listed.input_schema.items()}
        return new_tool(self.name, listed.name, description, schema)

    def _check_list_size(self, tools: list[Tool]) -> None:
        characters = sum(len(each.name + each.description + each.parameters) for each in tools)
        if len(tools) > MAX_TOOLS:
            excess = f"{MAX_TOOLS:,} tools"
        elif characters > MAX_TOOL_LIST_CHARACTERS:
            excess = f"{MAX_TOOL_LIST_CHARACTERS:,} characters of tool definitions"
        else:
            return
        raise ToolError(
            f"The server {self.name} lists more than {excess}, which is the limit.",
            "Set it up to offer fewer tools.",
        )

    def _failure(self, what: str, error: BaseException) -> ToolError:
        cause = _first_cause(error)
        detail = self._secrets.hide(str(cause) or type(cause).__name__).rstrip(".")
        self._write_log(f"kvchat: {detail}\n")
        return ToolError(f"The server {self.name} {what}: {detail}.", f"See {self._log}.")

    def _copy_to_log(self, reader: int) -> None:
        """Copies the server's stderr. Of a very long line, only the start is kept."""
        limit = MAX_LOG_LINE_CHARACTERS + self._secrets.max_length
        with os.fdopen(reader, encoding="utf-8", errors="replace") as output:
            while line := output.readline(limit):
                if len(line) < limit or line.endswith("\n"):
                    self._write_log(line)
                    continue
                # The piece may end in the first half of a secret, so that much is left off.
                start = self._secrets.hide_in_log(line)[: -self._secrets.max_length or None]
                self._write_log(f"{start} [kvchat cut this line]\n")
                while line and not line.endswith("\n"):
                    line = output.readline(limit)

    def _write_log(self, text: str) -> None:
        with suppress(Exception):
            private_folder(self._log.parent)
            if self._log.exists() and self._log.stat().st_size > _LARGEST_LOG:
                self._log.replace(self._log.with_suffix(".log.1"))
            with open(self._log, "ab", opener=private_opener) as log:
                log.write(self._secrets.hide_in_log(text).encode(errors="replace"))


class _ThreadLog(logging.Handler):
    """Takes the records of the thread that made it."""

    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self._write, self._thread_id = write, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread_id:
            self._write(self.format(record) + "\n")


def _process_parameters(config: ServerConfig) -> StdioServerParameters:
    cwd = config.cwd and Path(config.cwd).expanduser()
    command = os.path.expanduser(config.command)  # noqa: PTH111 - Path would drop a leading "./"
    is_relative = cwd and "/" in command
    if not (is_relative or shutil.which(command, path=config.env.get("PATH"))):
        raise FileNotFoundError(f"there is no program {config.command}")
    parameters = partial(StdioServerParameters, env=config.env, cwd=cwd)
    if sys.platform == "win32":
        # There the SDK ties the server to this process with a job object.
        return parameters(command=command, args=list(config.args))
    supervisor = ["-I", "-S", str(_SUPERVISOR), str(os.getpid()), str(MAX_MESSAGE_BYTES)]
    return parameters(command=sys.executable, args=[*supervisor, command, *config.args])


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
