"""A queue for the threads of one process.

The engine's own queue works across processes by polling files. Many threads polling it at once
would take the cores from the engine, so they wait here first.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kvchat.backend.waiting import Wait

_CHECK_CANCEL_SECONDS = 0.1


class ThreadQueue:
    """First come, first served."""

    def __init__(self) -> None:
        self._places: list[object] = []
        self._moved = threading.Condition()

    @contextmanager
    def front(self, width: int, waiting_for: str, silent_for: float = 0.3) -> Iterator[None]:
        """Wait to be among the first `width`, and stay there during the block. Cancellable."""
        place, wait = object(), Wait(lambda: waiting_for, silent_for=silent_for)
        with self._moved:
            self._places.append(place)
        try:
            while not self._await(place, width):
                wait.check()
            yield
        finally:
            with self._moved:
                self._places.remove(place)
                self._moved.notify_all()

    def _await(self, place: object, width: int) -> bool:
        with self._moved:
            return self._moved.wait_for(
                lambda: place in self._places[:width], _CHECK_CANCEL_SECONDS
            )
