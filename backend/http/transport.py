"""HTTP to one server. The only module that sees httpx or its errors."""

import json
import socket
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx
from socksio import SOCKSError

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import (
    ConnectionLost,
    EngineError,
    KvchatError,
    ProtocolError,
    RequestRefused,
    Stalled,
)
from kvchat.backend.http.address import is_loopback
from kvchat.backend.http.refusals import IN_STREAM, refusal
from kvchat.backend.http.sse import DONE, EventReader, read_events
from kvchat.backend.network_variables import advice_on_failure, making_client
from kvchat.backend.waiting import current_cancel

_CONNECT_SECONDS = 10
_NOT_CONNECTED = (
    httpx.ConnectError,
    httpx.ConnectTimeout,
    httpx.InvalidURL,
    httpx.ProxyError,
    SOCKSError,
)
_PROXY_STATUSES = (407, 502, 504)
# A shorter header value is no key, and hiding it would garble the server's words.
_SHORTEST_SECRET = 8


class Transport:
    """Owns a server's address and secrets. Raises only kvchat's errors, which hide the secrets."""

    def __init__(
        self,
        url: str,
        key: str | None = None,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
        query: str = "",
    ) -> None:
        self.url = url
        self.is_local = is_loopback(urlsplit(url).hostname or "")
        self._query = query
        self._timeout = timeout
        words = (word for value in (headers or {}).values() for word in value.split())
        secrets = [word for word in words if len(word) >= _SHORTEST_SECRET] + ([key] if key else [])
        self._secrets = sorted(secrets, key=len, reverse=True)
        # llama.cpp fails about one request in ten on a connection that a stream has used.
        sent = httpx.Headers({"Connection": "close", "Content-Type": "application/json"})
        if key:
            sent["Authorization"] = f"Bearer {key}"
        sent.update(headers)
        with making_client():
            self._client = httpx.Client(
                headers=sent,
                timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
                # A proxy from the environment must not see a local chat.
                trust_env=not self.is_local,
                # Loading certificates takes longer than a short turn, and plain HTTP needs none.
                verify=url.startswith("https:") and httpx.create_ssl_context(),
            )

    def call(self, path: str, body: object = None, cancel: Cancel | None = None) -> Any:
        """GET, or POST if there is a body. Returns the JSON of the answer."""
        with self._open(path, body, cancel or current_cancel()) as response:
            content = response.read()
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise self.protocol_error(content.decode(errors="replace")) from None

    def times_out(self, path: str, seconds: float) -> bool:
        """Whether a GET goes unanswered for that long. Any other failure counts as an answer."""
        try:
            self._client.get(self._address(path), timeout=seconds)
        except httpx.HTTPError as error:
            return isinstance(error, httpx.TimeoutException)
        return False

    def stream(
        self, path: str, body: object, cancel: Cancel, read: EventReader = read_events
    ) -> Generator[dict[str, Any], None, None]:
        """The events of a streamed answer. Closing the generator stops the server's work."""
        with self._open(path, body, cancel) as response:
            content_type = response.headers.get("content-type", "event-stream")
            if "event-stream" in content_type or "ndjson" in content_type:
                events: Iterable[dict[str, Any]] = read(response.iter_bytes())
            else:
                events = self._whole_answer(response.read(), read)
            for event in events:
                cancel.check_stopped()
                if event.get("error"):
                    raise self._refusal(IN_STREAM, json.dumps(event).encode(), {})
                yield event
        cancel.check_stopped()

    def protocol_error(self, sample: object) -> ProtocolError:
        return ProtocolError(self._hide_secrets(str(sample)))

    def _whole_answer(self, content: bytes, read: EventReader) -> list[dict[str, Any]]:
        """The events of a server that ignores `stream`, or that mislabels its stream."""
        with suppress(ValueError, AttributeError, RecursionError):
            answer = json.loads(content)
            if answer.get("choices") or answer.get("error"):
                return [answer, {DONE: 1}]
        if events := list(read([content])):
            return events
        raise self.protocol_error(content.decode(errors="replace"))

    @contextmanager
    def _open(self, path: str, body: object, cancel: Cancel) -> Iterator[httpx.Response]:
        sockets: list[socket.socket] = []

        def trace(step: str, info: dict[str, Any]) -> None:
            if step.endswith(("connect_tcp.complete", "start_tls.complete")):
                sockets.append(info["return_value"].get_extra_info("socket"))
                cancel.check_stopped()

        def hang_up() -> None:
            # Closing would not wake the thread that is blocked in a read.
            for each in sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
                    # On Windows it is the other way round.
                    if sys.platform == "win32":
                        each.close()

        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with (
                cancel.on_stop(hang_up),
                self._client.stream(
                    method, self._address(path), content=content, extensions={"trace": trace}
                ) as response,
            ):
                if response.status_code >= 300:
                    raise self._refusal(response.status_code, response.read(), response.headers)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, SOCKSError) as error:
            cancel.check_stopped()
            raise self._translated(error) from None

    def _address(self, path: str) -> str:
        joint = "&" if "?" in path else "?"
        return self.url + path + (joint + self._query if self._query else "")

    def _translated(self, error: Exception) -> EngineError:
        detail = self._hide_secrets(str(error)).rstrip(".")
        if isinstance(error, _NOT_CONNECTED):
            advice = advice_on_failure(self.url, detail, uses_proxies=not self.is_local)
            if "WRONG_VERSION_NUMBER" in detail or "RECORD_LAYER_FAILURE" in detail:
                advice = "It does not seem to speak HTTPS: try http://."
            return ConnectionLost(
                f"Cannot reach the server at {self.url} ({detail}).",
                advice or "Start it, or check the address.",
            )
        if isinstance(error, httpx.TimeoutException):
            return Stalled(
                f"The server at {self.url} stalled: it sent nothing for {self._timeout:g} s.",
                "Check on it, or raise `timeout` in its profile.",
            )
        return ConnectionLost(
            f"The server at {self.url} broke the connection ({detail}).",
            self._proxy_advice() or "Read its log.",
        )

    def _refusal(self, status: int, content: bytes, headers: Mapping[str, str]) -> KvchatError:
        error = refusal(status, self._hide_secrets(content.decode(errors="replace")), headers)
        if status in _PROXY_STATUSES and (advice := self._proxy_advice()):
            return RequestRefused(status, error.problem, advice)
        return error

    def _proxy_advice(self) -> str | None:
        return advice_on_failure(self.url, "", uses_proxies=not self.is_local)

    def _hide_secrets(self, text: str) -> str:
        # Servers quote a wrong key back, and errors are stored with the chat.
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
