"""Choosing the context to ask Ollama for.

Ollama loads the model again, and so forgets the chat, whenever `num_ctx` differs from that of the
loaded model. A loaded context is therefore kept while it is large enough, and grows in big steps.
"""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import ContextOverflow, ProtocolError, RequestRefused
from kvchat.backend.events import Status
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.http.connection import Connection, Json
from kvchat.backend.waiting import current_report

_SMALLEST_CONTEXT = 8192
# Growth stops here if Ollama does not tell the model's limit.
_ASSUMED_LIMIT = 2**20
# The room that is kept for a reply that has no `max_tokens`.
_REPLY_TOKENS, _THINKING_REPLY_TOKENS = 4096, 8192
_IMAGE_TOKENS, _FRAMING_TOKENS = 2048, 8
# Ollama has no call that counts tokens. This count is on the high side for common tokenisers.
_ABOUT_A_TOKEN = re.compile(r"[A-Za-z]{1,6}|[\x80-\u07ff]{1,3}|\S|\n")
_OUT_OF_MEMORY = re.compile("requires more .{0,10}memory|out of memory|unable to allocate")


class ContextChooser:
    """Keeps no record of the loaded context: other programs change it, so Ollama is asked."""

    def __init__(
        self, connection: Connection, limit: int | None, own: int | None, chosen: int | None
    ) -> None:
        """`limit` is the model's, `own` is its Modelfile's context, and `chosen` is the user's."""
        self._connection = connection
        # None if neither the user nor Ollama has told it.
        self.largest = min(filter(None, (limit, chosen)), default=None)
        self._ceiling = self.largest or _ASSUMED_LIMIT
        self._preferred = self._ceiling if chosen else own or 0

    def first_size(self, body: Json, max_tokens: int | None, thinks: bool, cancel: Cancel) -> int:
        """A context that should hold the request's prompt and its reply."""
        room = _THINKING_REPLY_TOKENS if thinks else _REPLY_TOKENS
        if max_tokens and max_tokens > 0:
            room = max_tokens
        need = _estimate_tokens(body) + room
        loaded = self._loaded_size(cancel)
        if loaded and loaded >= max(need, self._preferred):
            size = loaded
        elif self._preferred >= min(need, self._ceiling):
            size = self._preferred
        else:
            size = max(_SMALLEST_CONTEXT, 1 << (need - 1).bit_length())
        size = min(size, self._ceiling)
        if size != loaded:
            self._report_loading(size)
        return size

    def growing_from(
        self, size: int, ask: Callable[[int], Generator[Chunk, None, None]]
    ) -> Generator[Chunk, None, None]:
        """Stream `ask(size)`, and double the size while Ollama finds the prompt too long."""
        while True:
            try:
                yield from ask(size)
                return
            except ContextOverflow as error:
                if size >= self._ceiling:
                    raise ContextOverflow(error.prompt_tokens, size) from None
                size = min(size * 2, self._ceiling)
                self._report_loading(size)
            except RequestRefused as error:
                if not _OUT_OF_MEMORY.search(error.reason):
                    raise
                raise RequestRefused(
                    error.status,
                    f"Ollama has no memory for a context of {size:,} tokens. {error.problem}",
                    "Give a smaller --ctx-size, or choose a smaller model.",
                ) from None

    def _loaded_size(self, cancel: Cancel) -> int | None:
        name = (self._connection.model or "").lower()
        with suppress(RequestRefused, ProtocolError, LookupError, TypeError, ValueError):
            for model in self._connection.transport.call("/api/ps", cancel=cancel)["models"]:
                if str(model["name"]).lower() in (name, f"{name}:latest"):
                    return int(model["context_length"])
        return None

    def _report_loading(self, size: int) -> None:
        model = self._connection.model
        current_report()(Status(f"loading {model} with a context of {size:,} tokens"))


def _estimate_tokens(body: Json) -> int:
    messages = body.get("messages", ())
    texts = [body.get("prompt", ""), json.dumps(body.get("tools", ""), ensure_ascii=False)]
    for message in messages:
        texts += [message["content"], message.get("thinking", "")]
        texts += [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls", ())]
    images = sum(len(message.get("images", ())) for message in messages)
    tokens = sum(len(_ABOUT_A_TOKEN.findall(text)) for text in texts)
    return tokens + images * _IMAGE_TOKENS + len(messages) * _FRAMING_TOKENS
