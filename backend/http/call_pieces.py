"""Tool calls, from the pieces in which servers stream them."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kvchat.backend.errors import ProtocolError
from kvchat.backend.events import ToolCall


class CallPiece(NamedTuple):
    # None from servers that do not number their calls.
    number: int | None
    id: str
    name: str
    arguments: str
    # Fields that the server wants back with this call. See `echoes`.
    echo: dict[str, object] | None = None


def parse_pieces(entries: object) -> tuple[CallPiece, ...]:
    if not entries:
        return ()
    if not isinstance(entries, list):
        raise ProtocolError({"tool_calls": entries})
    return tuple(map(_piece, entries))


def _piece(entry: object) -> CallPiece:
    if not (isinstance(entry, dict) and isinstance(function := entry.get("function") or {}, dict)):
        raise ProtocolError({"tool_calls": entry})
    number, arguments = entry.get("index"), function.get("arguments")
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
    call_id, name = str(entry.get("id") or ""), str(function.get("name") or "")
    echo = {"extra_content": extra} if (extra := entry.get("extra_content")) else None
    return CallPiece(number if isinstance(number, int) else None, call_id, name, arguments, echo)


class CallJoiner:
    """Owns the calls of one reply as far as they have come. Each gets an id of its own."""

    def __init__(self) -> None:
        self._calls: list[ToolCall] = []
        # By a piece's number: the place of the call that it adds to.
        self._places: dict[int | None, int] = {}

    def add(self, pieces: Sequence[CallPiece]) -> tuple[ToolCall, ...]:
        for piece in pieces:
            place = self._places.get(piece.number)
            if place is None or _begins_another(self._calls[place], piece):
                place = self._places[piece.number] = len(self._calls)
                is_usable = piece.id and all(call.id != piece.id for call in self._calls)
                self._calls.append(ToolCall(piece.id if is_usable else os.urandom(6).hex(), "", ""))
            call = self._calls[place]
            name, arguments = call.name or piece.name, call.arguments + piece.arguments
            echo = call.echo
            if piece.echo:
                echo = json.dumps(json.loads(echo or "{}") | piece.echo)
            self._calls[place] = replace(call, name=name, arguments=arguments, echo=echo)
        return tuple(self._calls)


def _begins_another(call: ToolCall, piece: CallPiece) -> bool:
    """Some servers give every call the same number, or none."""
    if not (piece.name and call.name):
        return False
    is_whole = call.arguments.rstrip().endswith("}") and piece.arguments.startswith("{")
    return piece.id != call.id if piece.id else is_whole or piece.name != call.name
