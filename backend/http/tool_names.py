"""Tool names that every OpenAI-style server takes. One other name fails the whole request."""

import re
from collections.abc import Iterator
from dataclasses import replace

from kvchat.backend.http.chunks import Chunk
from kvchat.backend.http.connection import Json
from kvchat.backend.tokens import digest_of

# OpenAI's rule, and Gemini's for the first character. MCP also allows dots, and longer names.
_ACCEPTED = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_DIGEST_LENGTH = 8


class ToolNames:
    """The names of one request's tools and earlier calls, as they are sent and as they return."""

    def __init__(self, body: Json) -> None:
        names = dict.fromkeys(entry["function"]["name"] for entry in _named_entries(body))
        taken = set(filter(_ACCEPTED.fullmatch, names))
        self._sent: dict[str, str] = {}
        for name in names:
            if not _ACCEPTED.fullmatch(name):
                self._sent[name] = _accepted_name(name, taken)
                taken.add(self._sent[name])
        self._own = {sent: name for name, sent in self._sent.items()}

    def in_request(self, body: Json) -> Json:
        if not self._sent:
            return body
        renamed = body | {"messages": list(map(self._in_message, body["messages"]))}
        if "tools" in body:
            renamed["tools"] = list(map(self._renamed, body["tools"]))
        if isinstance(choice := body.get("tool_choice"), dict) and "function" in choice:
            renamed["tool_choice"] = self._renamed(choice)
        return renamed

    def in_reply(self, chunk: Chunk) -> Chunk:
        if not (self._own and chunk.calls):
            return chunk
        calls = (each._replace(name=self._own.get(each.name, each.name)) for each in chunk.calls)
        return replace(chunk, calls=tuple(calls))

    def _in_message(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        return message | {"tool_calls": list(map(self._renamed, message["tool_calls"]))}

    def _renamed(self, entry: Json) -> Json:
        name = entry["function"]["name"]
        return entry | {"function": entry["function"] | {"name": self._sent.get(name, name)}}


def _named_entries(body: Json) -> Iterator[Json]:
    yield from body.get("tools", ())
    for message in body.get("messages", ()):
        yield from message.get("tool_calls", ())


def _accepted_name(name: str, taken: set[str]) -> str:
    """`a.b` becomes `a_b`. A name that is then too long, or is another tool's, ends in a digest."""
    plain = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-]|$)", "_", name)
    if _ACCEPTED.fullmatch(plain) and plain not in taken:
        return plain
    return f"{plain[: 63 - _DIGEST_LENGTH]}_{digest_of(name)[:_DIGEST_LENGTH]}"
