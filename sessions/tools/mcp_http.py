"""The connection to an MCP server over streamable HTTP."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

import httpx2
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from kvchat.sessions.tools.mcp_config import ServerConfig
from kvchat.sessions.tools.mcp_supervisor import too_large_reply

_CONNECT_SECONDS = 30
_UNKNOWN_SESSION = re.compile(rb"session.?id|invalid session|not initialized", re.IGNORECASE)


@asynccontextmanager
async def http_transport(config: ServerConfig, max_bytes: int) -> AsyncIterator[Any]:
    """Yields the SDK's streams. A message of more than `max_bytes` fails its request."""

    async def check(response: httpx2.Response) -> None:
        # The SDK limits the events of a stream itself, but reads any other body whole.
        if response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            return
        body = await _read_at_most(response, max_bytes)
        if body is None:
            body = json.dumps(too_large_reply(None)).encode()
        response.stream = httpx2.ByteStream(body)
        # The specification asks for a 404 to an unknown session, but many servers send a 400.
        was_refused = response.status_code == HTTPStatus.BAD_REQUEST
        has_session = MCP_SESSION_ID in response.request.headers
        if was_refused and has_session and _UNKNOWN_SESSION.search(body):
            response.status_code = HTTPStatus.NOT_FOUND

    async with httpx2.AsyncClient(
        # A compressed body could unpack to far more than the limit.
        headers={**config.headers, "Accept-Encoding": "identity"},
        timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None),
        event_hooks={"response": [check]},
    ) as http:
        transport = streamable_http_client(
            config.url, http_client=http, max_sse_event_size=max_bytes
        )
        async with transport as streams:
            yield streams


async def _read_at_most(response: httpx2.Response, max_bytes: int) -> bytes | None:
    """Returns None for a longer body. It reads the raw stream, so the response stays unread."""
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    body = bytearray()
    try:
        async for chunk in response.stream:
            body += chunk
            if len(body) > max_bytes:
                return None
    finally:
        await response.stream.aclose()
    return bytes(body)
