"""What the HTTP side needs of a wire protocol: parse a request, stream events, word an error."""

from typing import Protocol

from kvchat.backend.events import Delta
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.parsing import ClientRequest, Parser, ServedModel

Json = dict[str, object]


class ReplyWriter(Protocol):
    """Words the reply to one request. All methods but `whole` return server-sent events."""

    def whole(self, outcome: Outcome) -> Json:
        """The body of a reply that is not streamed."""

    def keep_alive(self) -> str:
        """Opens the stream, and is repeated whenever there has been nothing to say for a while."""

    def more(self, delta: Delta) -> str:
        """Empty if the delta holds nothing that can be sent yet."""

    def ending(self, outcome: Outcome) -> str: ...

    def failure(self, error: ApiError) -> str:
        """Ends a stream whose status of 200 has been sent already."""


class WireProtocol(Protocol):
    """A protocol keeps no state. To offer a new one, add it to `PROTOCOLS` in `app.py`."""

    # Where its requests are posted.
    path: str
    # Its word in the terminal's log.
    name: str

    def parse(
        self, raw: bytes, parser: Parser, model: ServedModel
    ) -> tuple[ClientRequest, ReplyWriter]:
        """Raises ApiError for a request that cannot be served as it asks."""

    def error_body(self, error: ApiError) -> Json: ...
