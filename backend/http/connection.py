"""One model of one server: what every dialect needs to address it and to read its streams."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlencode

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import ConnectionLost, ProtocolError, RequestRefused
from kvchat.backend.http.chunks import Chunk, parse_chunk
from kvchat.backend.http.retries import Retries
from kvchat.backend.http.sse import EventReader, read_events
from kvchat.backend.http.transport import Transport

T = TypeVar("T")
Json = dict[str, Any]

_NO_SUCH_PATH = (404, 405)


@dataclass(frozen=True)
class ServerOptions:
    """What is particular to a server that someone else started."""

    prefixes: tuple[str, ...] = ("/v1",)
    # A profile's body fields. Those of a request come first.
    body: Json = field(default_factory=dict, repr=False)


class Connection:
    """Names the model in each call, and finds the path below which OpenAI's calls are."""

    def __init__(
        self, transport: Transport, model: str | None, server: ServerOptions | None
    ) -> None:
        """`server` is None for kvchat's own engine."""
        self.transport = transport
        self.model = model
        self.profile = server.body if server else {}
        self._may_be_busy = server is not None
        self._prefixes = server.prefixes if server else ("/v1",)
        # A router wants the model named in every call, slot calls included.
        self._named = {"model": model} if model else {}

    def get(self, path: str, cancel: Cancel | None = None) -> Any:
        query = f"?{urlencode(self._named)}" if self._named else ""
        return self.transport.call(path + query, cancel=cancel)

    def post(self, path: str, body: Json) -> Any:
        return self.transport.call(path, body | self._named)

    def with_profile(self, body: Json) -> Json:
        name = "chat_template_kwargs"
        merged = self.profile | body
        if name in self.profile:
            merged[name] = self.profile[name] | body.get(name, {})
        return merged

    def stream(
        self,
        path: str,
        body: Json,
        cancel: Cancel,
        parse: Callable[[Json], Chunk] = parse_chunk,
        read: EventReader = read_events,
    ) -> Generator[Chunk, None, None]:
        """Raises ConnectionLost if the stream stops without saying that it is complete."""
        ended = False
        with closing(self.transport.stream(path, body | self._named, cancel, read)) as events:
            try:
                for chunk in map(parse, events):
                    ended = ended or chunk.done or chunk.finish_reason is not None
                    yield chunk
            except ProtocolError as error:
                raise self.transport.protocol_error(error.sample) from None
        if not ended:
            raise ConnectionLost(
                "The server's answer stopped before its end.",
                "Read its log. Some servers do this when the chat is longer than their context.",
            )

    def completion(self, body: Json, cancel: Cancel) -> Generator[Chunk, None, None]:
        """Stream from OpenAI's chat call, or from its text call if the body has a `prompt`."""
        path = "completions" if "prompt" in body else "chat/completions"
        return self.at_any_prefix(lambda prefix: self.stream(f"{prefix}/{path}", body, cancel))

    def retrying(
        self,
        ask: Callable[[], Generator[Chunk, None, None]],
        cancel: Cancel,
        correct: Callable[[RequestRefused], bool] = lambda error: False,
    ) -> Generator[Chunk, None, None]:
        """Stream `ask()`. Until anything is generated, a busy server is waited for.

        `correct` sees each refusal first, and returns True if it has changed what `ask` sends.
        """
        retries = Retries(cancel)
        while True:
            has_begun = False
            try:
                with closing(ask()) as chunks:
                    for chunk in chunks:
                        has_begun = has_begun or not chunk.is_empty
                        yield chunk
                return
            except RequestRefused as error:
                if has_begun or not self._may_be_busy:
                    raise
                if not correct(error):
                    retries.wait_or_raise(error)

    def at_any_prefix(
        self, ask: Callable[[str], Generator[T, None, None]]
    ) -> Generator[T, None, None]:
        """If no prefix has the path, the likeliest one's error is raised."""
        errors = []
        for prefix in self._prefixes:
            try:
                with closing(ask(prefix)) as answers:
                    for answer in answers:
                        self._prefixes = (prefix,)
                        yield answer
                return
            except RequestRefused as error:
                errors.append(error)
                if error.status not in _NO_SUCH_PATH or len(self._prefixes) == 1:
                    raise
        raise errors[0]
