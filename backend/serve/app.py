"""The HTTP side. Each request blocks a thread of its own, and its events come back to the loop."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from kvchat.backend.cancel import Cancel
from kvchat.backend.error_log import log_unforeseen
from kvchat.backend.events import Delta, Event, Notice, Reading, Report
from kvchat.backend.home import Home
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.access import Access
from kvchat.backend.serve.answerer import Answerer
from kvchat.backend.serve.checked_reply import generate_checked
from kvchat.backend.serve.client_hints import client_hints
from kvchat.backend.serve.errors import ApiError, api_error
from kvchat.backend.serve.parsing import ClientRequest, Parser, ServedModel
from kvchat.backend.serve.prompt_size import PromptSizes
from kvchat.backend.serve.protocols.anthropic_messages import AnthropicMessages
from kvchat.backend.serve.protocols.interface import Json, ReplyWriter, WireProtocol
from kvchat.backend.serve.protocols.openai_chat import ChatCompletions
from kvchat.backend.serve.protocols.openai_responses import Responses
from kvchat.backend.serve.protocols.openai_text import TextCompletions

_CHAT = ChatCompletions()
_MESSAGES = AnthropicMessages()
PROTOCOLS: tuple[WireProtocol, ...] = (_CHAT, TextCompletions(), Responses(), _MESSAGES)
MOST_REQUESTS = 32
MOST_BODY_BYTES = 32 * 2**20
KEEP_ALIVE_SECONDS = 5.0
_MAX_IGNORED_NAMES = 200


@dataclass(frozen=True)
class Finished:
    """The last event of a request."""

    # The protocol's name, or the path of a request that has none.
    kind: str
    outcome: Outcome
    error: ApiError | None = None
    is_side: bool = False
    was_stopped: bool = False


# Hears each request's events, with its number, on that request's thread.
Monitor = Callable[[int, Event | Finished], None]


class _Exchange:
    """One request under way. Its thread calls `post`; the loop calls the rest."""

    def __init__(self, number: int, protocol: WireProtocol, monitor: Monitor) -> None:
        self.protocol = protocol
        self.cancel = Cancel()
        # That of the latest reply that was generated for it.
        self.outcome = Outcome()
        self.is_side = False
        # These two are set once the request has been parsed.
        self.writer: ReplyWriter | None = None
        self.is_streamed = False
        self._number, self._monitor = number, monitor
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | Finished] = asyncio.Queue()

    def post(self, event: Event | Finished) -> None:
        is_streamed = self.is_streamed and isinstance(event, Reading | Delta)
        if is_streamed or isinstance(event, Finished):
            # The loop is closed if the server has stopped meanwhile.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._events.put_nowait, event)
        self._monitor(self._number, event)

    async def next_event(self, seconds: float) -> Event | Finished | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._events.get()
        return None


class Endpoint:
    """Owns the routes, and the requests that are under way."""

    def __init__(
        self,
        home: Home,
        answerer: Answerer,
        sizes: PromptSizes,
        parser: Parser,
        model: ServedModel,
        access: Access,
        monitor: Monitor,
    ) -> None:
        self._home, self._answerer, self._parser, self._model = home, answerer, parser, model
        self._sizes = sizes
        self._access = access
        self._monitor = monitor
        self._numbers = itertools.count(1)
        self._exchanges: set[_Exchange] = set()
        self._threads = ThreadPoolExecutor(MOST_REQUESTS, "kvchat-serve")
        self._started = datetime.now(UTC).replace(microsecond=0)
        self._is_stopping = False
        self._ignored_names: set[str] = set()
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route(f"{_MESSAGES.path}/count_tokens", self._count_tokens, methods=["POST"]),
        ]
        for protocol in PROTOCOLS:
            routes.append(Route(protocol.path, partial(self._complete, protocol), methods=["POST"]))
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), self._refuse)
        cors = Middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
        )
        middleware = [cors] if access.origins else []
        self.app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    def stop(self) -> None:
        """Cancel all requests, and take no more."""
        self._is_stopping = True
        for exchange in list(self._exchanges):
            exchange.cancel.stop()

    def join(self) -> None:
        self._threads.shutdown()

    async def _health(self, request: Request) -> Response:
        self._access.check_sender(request.headers)
        if self._is_stopping:
            raise ApiError(503, "kvchat serve is stopping.")
        return _json({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        self._access.check(request.headers)
        page = {"has_more": False, "first_id": self._model.name, "last_id": self._model.name}
        return _json({"object": "list", "data": [self._model_entry()], **page})

    async def _one_model(self, request: Request) -> Response:
        self._access.check(request.headers)
        if request.path_params["name"] != self._model.name:
            problem = f"This server has only the model {self._model.name}."
            raise ApiError(404, problem, param="model", code="model_not_found")
        return _json(self._model_entry())

    def _model_entry(self) -> Json:
        """With the fields of OpenAI's clients, and then those of Anthropic's."""
        name, size = self._model.name, self._model.context_size
        entry: Json = {"id": name, "object": "model", "created": int(self._started.timestamp())}
        entry |= {"owned_by": "kvchat", "max_model_len": size}
        entry |= {"type": "model", "display_name": name, "created_at": self._started.isoformat()}
        return entry | {"max_input_tokens": size}

    async def _count_tokens(self, request: Request) -> Response:
        def count(body: bytes) -> int:
            try:
                return self._sizes.count(self._parse(_MESSAGES, body)[0].history)
            except Exception as error:
                raise self._explained(error) from error

        self._access.check(request.headers)
        return _json({"input_tokens": await run_in_threadpool(count, await _read_body(request))})

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            offered = ", ".join(["GET /v1/models", *(f"POST {each.path}" for each in PROTOCOLS)])
            error = ApiError(error.status_code, f"{error.detail}. This server offers {offered}.")
        elif not isinstance(error, ApiError):
            error = ApiError(400, "The client left before it had sent the request.")
        path = request.url.path
        protocol = next((each for each in PROTOCOLS if each.path == path), None)
        kind = protocol.name if protocol else path
        self._monitor(next(self._numbers), Finished(kind, Outcome(), error))
        is_anthropic = path.startswith(_MESSAGES.path) or "anthropic-version" in request.headers
        return _failure(protocol or (_MESSAGES if is_anthropic else _CHAT), error)

    async def _complete(self, protocol: WireProtocol, request: Request) -> Response:
        self._access.check(request.headers)
        if self._is_stopping:
            raise ApiError(503, "kvchat serve is stopping.")
        if len(self._exchanges) >= MOST_REQUESTS:
            raise ApiError(429, f"{MOST_REQUESTS} requests are waiting already. Try again later.")
        exchange = _Exchange(next(self._numbers), protocol, self._monitor)
        self._exchanges.add(exchange)
        try:
            body = await _read_body(request)
        except BaseException:
            self._exchanges.discard(exchange)
            raise
        self._threads.submit(self._work, exchange, body, request.headers)
        leaving = asyncio.create_task(_stop_on_disconnect(request, exchange.cancel))
        try:
            # The status is held back for a while, because clients act on a 400 for an overflow.
            event = await exchange.next_event(KEEP_ALIVE_SECONDS)
            while event is None and not exchange.is_streamed:
                event = await exchange.next_event(KEEP_ALIVE_SECONDS)
        finally:
            leaving.cancel()
        if isinstance(event, Finished) and event.error:
            return _failure(protocol, event.error)
        assert exchange.writer is not None
        if not exchange.is_streamed:
            return _json(exchange.writer.whole(exchange.outcome))
        return _EventStream(_stream(exchange, exchange.writer, event), exchange.cancel)

    def _work(self, exchange: _Exchange, body: bytes, headers: Mapping[str, str]) -> None:
        failure = None
        try:
            request, exchange.writer = self._parse(exchange.protocol, body)
            request = replace(request, hints=client_hints(headers, request))
            self._log_ignored(exchange, request)
            # A stream may begin only after this, since its status could then no longer be 400.
            self._sizes.refuse_overflow(request.history, len(body))
            exchange.is_streamed = request.stream
            generate = partial(self._generate, exchange, headers.get("user-agent", ""))
            generate_checked(generate, request, self._model, exchange.post)
        except Exception as error:
            failure = self._explained(error)
        self._exchanges.discard(exchange)
        was_stopped = failure is not None and exchange.cancel.stopped
        kind = exchange.protocol.name
        exchange.post(Finished(kind, exchange.outcome, failure, exchange.is_side, was_stopped))
        try:
            self._answerer.conversations.drop_old()
        except Exception as error:
            log_unforeseen(self._home, error)

    def _explained(self, error: Exception) -> ApiError:
        if failure := api_error(error):
            return failure
        log_unforeseen(self._home, error)
        return ApiError(500, "kvchat failed unexpectedly. `kvchat doctor` names the log.")

    def _parse(self, protocol: WireProtocol, body: bytes) -> tuple[ClientRequest, ReplyWriter]:
        images_in_use: Collection[str] = ()
        try:
            request, writer = protocol.parse(body, self._parser, self._model)
            images_in_use = request.history.images
        finally:
            self._parser.images.trim(images_in_use)
        return request, writer

    def _log_ignored(self, exchange: _Exchange, request: ClientRequest) -> None:
        names = [name[:40] for name in request.ignored if name[:40] not in self._ignored_names]
        if names and len(self._ignored_names) + len(names) <= _MAX_IGNORED_NAMES:
            self._ignored_names.update(names)
            exchange.post(Notice(f"These fields are ignored: {', '.join(names)}."))

    def _generate(
        self, exchange: _Exchange, client: str, request: ClientRequest, report: Report
    ) -> Outcome:
        outcome = exchange.outcome = Outcome()
        exchange.is_side = self._answerer.answer(request, client, outcome, report, exchange.cancel)
        return outcome


class _EventStream(StreamingResponse):
    def __init__(self, events: AsyncIterator[str], cancel: Cancel) -> None:
        super().__init__(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        self._cancel = cancel

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette alone would notice a disconnect only at the next write."""
        leaving = asyncio.create_task(_stop_on_disconnect(Request(scope, receive), self._cancel))
        try:
            with suppress(OSError):
                await self.stream_response(send)
        finally:
            leaving.cancel()
            self._cancel.stop()


async def _stream(
    exchange: _Exchange, writer: ReplyWriter, event: Event | Finished | None
) -> AsyncIterator[str]:
    yield writer.keep_alive()
    due = time.monotonic() + KEEP_ALIVE_SECONDS
    while not isinstance(event, Finished):
        text = writer.more(event) if isinstance(event, Delta) else ""
        if text or time.monotonic() >= due:
            yield text or writer.keep_alive()
            due = time.monotonic() + KEEP_ALIVE_SECONDS
        event = await exchange.next_event(due - time.monotonic())
    yield writer.failure(event.error) if event.error else writer.ending(event.outcome)


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"A request may have at most {MOST_BODY_BYTES // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _stop_on_disconnect(request: Request, cancel: Cancel) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    cancel.stop()


def _json(value: Json, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(value), status, headers, "application/json")


def _failure(protocol: WireProtocol, error: ApiError) -> Response:
    return _json(protocol.error_body(error), error.status)
