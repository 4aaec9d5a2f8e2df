"""A reply as a list of blocks, each of which opens, grows and closes before the next opens.

Anthropic's messages and OpenAI's responses both stream in this way.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from kvchat.backend.events import Delta, ToolCall
from kvchat.backend.prompt.tool_messages import parse_arguments
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.protocols.interface import Json

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    # Of a call, this is its arguments.
    text: str = ""
    call_id: str = ""
    name: str = ""


class BlockWriter(ABC):
    """Cuts deltas into blocks. A subclass words the events, each of which has a `type`."""

    def __init__(self, shows_reasoning: bool) -> None:
        self.blocks: list[Block] = []
        self._shows_reasoning = shows_reasoning
        self._has_started = False
        self._opened_calls = 0
        # What came while a call was open. It follows the calls, so that none is cut in two.
        self._held: list[tuple[BlockKind, str]] = []

    @abstractmethod
    def started(self) -> list[Json]: ...

    @abstractmethod
    def still_working(self) -> Json: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, piece: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def finished(self, outcome: Outcome) -> list[Json]: ...

    @abstractmethod
    def whole_reply(self, outcome: Outcome) -> Json:
        """The body that holds `blocks`."""

    def whole(self, outcome: Outcome) -> Json:
        self._add("reasoning", "".join(outcome.reasoning))
        self._add("text", "".join(outcome.text))
        self._add_calls(outcome.calls, is_last=True)
        return self.whole_reply(outcome)

    def keep_alive(self) -> str:
        events = [self.still_working()] if self._has_started else self.started()
        self._has_started = True
        return self.written(events)

    def more(self, delta: Delta) -> str:
        events = []
        pieces: list[tuple[BlockKind, str]] = [("reasoning", delta.reasoning), ("text", delta.text)]
        if self._opened_calls:
            self._held += pieces
        else:
            events = [event for piece in pieces for event in self._add(*piece)]
        return self.written(events + self._add_calls(delta.calls, is_last=False))

    def ending(self, outcome: Outcome) -> str:
        events = self._add_calls(outcome.calls, is_last=True)
        events += [event for piece in self._held for event in self._add(*piece)]
        events += self.closed(self.blocks[-1]) if self.blocks else []
        return self.written(events + self.finished(outcome))

    def written(self, events: list[Json]) -> str:
        return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)

    def _add(self, kind: BlockKind, piece: str) -> list[Json]:
        if not piece or (kind == "reasoning" and not self._shows_reasoning):
            return []
        is_open = self.blocks and self.blocks[-1].kind == kind
        events = [] if is_open else self._open(Block(len(self.blocks), kind))
        self.blocks[-1].text += piece
        return [*events, self.grew(self.blocks[-1], piece)]

    def _add_calls(self, calls: tuple[ToolCall, ...], is_last: bool) -> list[Json]:
        events: list[Json] = []
        for number, call in enumerate(calls):
            if number == self._opened_calls:
                # A server may send a call's name late, or mix the pieces of two calls.
                if not (is_last or (call.name and (number == 0 or _is_whole(calls[number - 1])))):
                    break
                events += self._open(Block(len(self.blocks), "call", "", call.id, call.name))
                self._opened_calls += 1
            if number == self._opened_calls - 1:
                arguments = (call.arguments or "{}") if is_last else call.arguments
                events += self._add("call", arguments[len(self.blocks[-1].text) :])
        return events

    def _open(self, block: Block) -> list[Json]:
        events = self.closed(self.blocks[-1]) if self.blocks else []
        self.blocks.append(block)
        return events + self.opened(block)


def _is_whole(call: ToolCall) -> bool:
    return bool(call.arguments.strip()) and parse_arguments(call.arguments) is not None
