"""The engine work going on in this process. What the user does now comes before the rest."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.target import Target
from kvchat.backend.errors import Cancelled, KvchatError
from kvchat.backend.events import Report, ignore
from kvchat.backend.waiting import POLL_SECONDS, Wait, cancellable
from kvchat.sessions.arguments import check_callable

if TYPE_CHECKING:
    from kvchat.backend.turns.runner import TurnRunner

_STOP_SECONDS = 10


class ActivityKind(StrEnum):
    # Work that the user waits for: a reply, a summary or a replay.
    REPLY = "reply"
    # Waiting for the save after a reply. It neither interrupts other chats nor yields to them.
    SAVING = "saving"
    # Work ahead of the user. It yields to any chat's reply, and to newer background work.
    BACKGROUND = "background"


@dataclass(eq=False)
class _Activity:
    chat_id: str
    kind: ActivityKind
    target: Target
    cancel: Cancel = field(default_factory=Cancel)
    ended: threading.Event = field(default_factory=threading.Event)

    def yields_to(self, new: "_Activity") -> bool:
        if self.chat_id == new.chat_id:
            return True
        return self.kind == ActivityKind.BACKGROUND and new.kind != ActivityKind.SAVING


class Activities:
    """Owns the `Cancel` of each running piece of work. A chat's runner keeps its work in order."""

    def __init__(self, runner_of: Callable[[str], "TurnRunner"]) -> None:
        self._runner_of = runner_of
        self._running: list[_Activity] = []
        self._guard = threading.Lock()

    @contextmanager
    def begin(
        self, chat_id: str, kind: ActivityKind, target: Target, listener: Report = ignore
    ) -> Iterator[Cancel]:
        """Cancel the work that must yield, and wait for this chat's. During a reply, refuse.

        Every wait inside the block obeys the `Cancel` that it gives, and tells `listener`.
        """
        check_callable("listener", listener)
        mine = _Activity(chat_id, kind, target)
        with self._guard:
            if self.is_replying(chat_id):
                if kind != ActivityKind.REPLY:
                    raise Cancelled
                raise KvchatError("This chat is still replying.", "Wait for it, or stop it.")
            earlier = [other for other in self._running if other.yields_to(mine)]
            self._running.append(mine)
        try:
            with cancellable(listener, mine.cancel):
                for other in earlier:
                    # A model that is loading or downloading goes on, unless it is the wrong one.
                    other.cancel.preempt() if other.target == target else other.cancel.stop()
                with self._runner_of(chat_id).in_order():
                    yield mine.cancel
        finally:
            with self._guard:
                self._running.remove(mine)
            mine.ended.set()

    def is_replying(self, chat_id: str) -> bool:
        running = self._running[:]
        return any(each.kind == ActivityKind.REPLY and each.chat_id == chat_id for each in running)

    def end_reasoning(self, chat_id: str) -> None:
        for each in self._running[:]:
            if each.chat_id == chat_id and each.kind == ActivityKind.REPLY:
                each.cancel.wants_answer = True

    def stop(self, chat_id: str | None = None, wait: bool = False) -> None:
        """Stop one chat's work, or all. With `wait`, give it up to ten seconds to end."""
        chosen = [each for each in self._running[:] if chat_id in (None, each.chat_id)]
        for each in chosen:
            each.cancel.stop()
        deadline = time.monotonic() + _STOP_SECONDS
        waiting = Wait(lambda: "the work that was stopped to end", preemptible=False)
        for each in chosen if wait else ():
            while not each.ended.wait(POLL_SECONDS) and time.monotonic() < deadline:
                waiting.check()
