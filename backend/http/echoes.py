"""What a server sends with a call and wants back unchanged, such as a signature of its reasoning.

Gemini puts `extra_content` on a call, and OpenRouter puts `reasoning_details` on the message. Both
refuse the next step without it. A call's `echo` is a JSON object that holds those fields and their
`origin`, which names the server and the model. No other server or model is sent them.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kvchat.backend.events import ToolCall
from kvchat.backend.http.call_pieces import CallPiece
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.http.connection import Json

# The kinds of `reasoning_details` that stream in pieces, and the field that each piece adds to.
_STREAMED = {"reasoning.text": "text", "reasoning.summary": "summary"}


def collecting_echoes(chunks: Iterable[Chunk], origin: str) -> Iterator[Chunk]:
    """The chunks with each echo's origin. A last chunk puts the reasoning details on a call."""
    details: list[Json] = []
    last_piece = None
    for chunk in chunks:
        for detail in chunk.reasoning_details:
            _add_detail(details, detail)
        if chunk.calls:
            last_piece = chunk.calls[-1]
            chunk = replace(chunk, calls=tuple(_from(origin, piece) for piece in chunk.calls))
        yield chunk
    if details and last_piece:
        piece = CallPiece(last_piece.number, "", "", "", {"reasoning_details": details})
        yield Chunk(calls=(_from(origin, piece),))


def with_echoes(messages: Sequence[Json], calls: Sequence[ToolCall], origin: str) -> list[Json]:
    """The messages with the echoes of `calls`, which are the calls that they show, in order."""
    stored = iter(calls)
    own_ids: dict[str, str] = {}
    result = []
    for message in messages:
        if shown := message.get("tool_calls"):
            originals = [next(stored) for _ in shown]
            echoes = [_echo_of(call, origin) for call in originals]
            if any(echoes):
                # A signature may name its call, so these calls get back the server's own ids.
                own_ids |= {a["id"]: b.id for a, b in zip(shown, originals, strict=True) if b.id}
                message = _with_echo_fields(message, echoes, own_ids)
        elif message.get("tool_call_id") in own_ids:
            message = message | {"tool_call_id": own_ids[message["tool_call_id"]]}
        result.append(message)
    return result


def _with_echo_fields(message: Json, echoes: list[Json], own_ids: dict[str, str]) -> Json:
    message = message | {"tool_calls": [dict(call) for call in message["tool_calls"]]}
    for call, echo in zip(message["tool_calls"], echoes, strict=True):
        call["id"] = own_ids.get(call["id"], call["id"])
        if "extra_content" in echo:
            call["extra_content"] = echo["extra_content"]
        if "reasoning_details" in echo:
            message["reasoning_details"] = echo["reasoning_details"]
    return message


def _echo_of(call: ToolCall, origin: str) -> Json:
    if not call.echo:
        return {}
    # An imported file may hold anything here.
    with suppress(ValueError, RecursionError):
        echo = json.loads(call.echo)
        if isinstance(echo, dict) and echo.get("origin") == origin:
            return echo
    return {}


def _from(origin: str, piece: CallPiece) -> CallPiece:
    return piece._replace(echo=piece.echo | {"origin": origin}) if piece.echo else piece


def _add_detail(details: list[Json], piece: Json) -> None:
    """The pieces of one block are joined, because its signature is of the whole text."""
    last = details[-1] if details else {}
    name = _STREAMED.get(str(piece.get("type")))
    is_same_block = all(last.get(key) == piece.get(key) for key in ("type", "index"))
    if name and is_same_block and not last.get("signature"):
        text = f"{last.get(name) or ''}{piece.get(name) or ''}"
        details[-1] = last | {key: value for key, value in piece.items() if value} | {name: text}
    else:
        details.append(piece)
