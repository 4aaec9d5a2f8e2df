"""Stopping work from another thread."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvchat.backend.errors import Cancelled


class Cancel:
    """A request to stop. `stop` acts at once; `preempt` lets a model finish loading first."""

    def __init__(self) -> None:
        self._asked = threading.Event()
        self._hooks: list[Callable[[], None]] = []
        self.stopped = False
        self.preempted_at: float | None = None

    @property
    def asked(self) -> bool:
        return self._asked.is_set()

    def preempt(self) -> None:
        self.preempted_at = self.preempted_at or time.monotonic()
        self._asked.set()

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopped = True
        self._asked.set()
        for hook in list(self._hooks):
            hook()

    def check(self) -> None:
        if self.asked:
            raise Cancelled

    def check_stopped(self) -> None:
        if self.stopped:
            raise Cancelled

    def sleep(self, seconds: float) -> None:
        self._asked.wait(seconds)
        self.check()

    @contextmanager
    def on_stop(self, hook: Callable[[], None]) -> Iterator[None]:
        """Call `hook` if a stop comes during the block, to break a blocking call."""
        self._hooks.append(hook)
        try:
            self.check_stopped()
            yield
        finally:
            self._hooks.remove(hook)
