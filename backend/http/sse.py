"""The events of a streamed answer: server-sent events, or one JSON object on each line.

Libraries for the first kind drop the `error:` field that some servers use, so it is read here.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kvchat.backend.errors import ProtocolError

EventReader = Callable[[Iterable[bytes]], Iterator[dict[str, Any]]]

MAX_EVENT_BYTES = 16 * 2**20
DONE = "[DONE]"
_LINE_END = re.compile(rb"\r\n|\n|\r(?=[^\n])")


def read_events(blocks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Each event's JSON object. An `error:` field comes as {"error": ...}; the end as {DONE: 1}."""
    data: list[str] = []
    for line in _lines(blocks):
        field, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if field == "data":
            data.append(value)
        elif field == "error":
            yield {"error": _parsed(value) or value}
        elif not line:
            if text := "\n".join(data).strip():
                yield _event(text)
            data = []
    # Some servers close without the last blank line. Half an event is a cut, and is dropped.
    if (text := "\n".join(data).strip()) == DONE or _parsed(text):
        yield _event(text)


def read_json_lines(blocks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Each line's JSON object. Half an object at the end is a cut, and is dropped."""
    lines = (line for line in _lines(blocks) if line.strip())
    for line in lines:
        if (event := _parsed(line)) is not None:
            yield event
        elif not line.startswith("{") or next(lines, None):
            raise ProtocolError(line)


def _lines(blocks: Iterable[bytes]) -> Iterator[str]:
    """Split as bytes: text splitters also break at U+2028, which may stand inside a reply."""
    rest = b""
    for block in blocks:
        *lines, rest = _LINE_END.split(rest + block)
        if len(rest) > MAX_EVENT_BYTES:
            raise ProtocolError(rest[:4096].decode(errors="replace"))
        yield from (line.decode(errors="replace") for line in lines)
    if rest:
        yield rest.decode(errors="replace").rstrip("\r")


def _event(text: str) -> dict[str, Any]:
    if text == DONE:
        return {DONE: 1}
    if (event := _parsed(text)) is None:
        raise ProtocolError(text)
    return event


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
