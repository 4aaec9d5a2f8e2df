"""Stopping work from another thread."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvchat.backend.errors import Cancelled


class Cancel:
    """Tells running work that it is in someone's way, in three strengths.

    `hurry` asks it to leave out what is optional, `preempt` to end where it loses nothing, and
    `stop` to end at once. Each implies the ones before it.
    """

    def __init__(self) -> None:
        self._asked = threading.Event()
        self._hooks: list[Callable[[], None]] = []
        # Makes each hook run once, however many threads stop. A signal handler may re-enter it.
        self._guard = threading.RLock()
        self.stopped = False
        # When someone began to wait for this work, by `time.monotonic`.
        self.hurried_at: float | None = None
        # Set while someone waits for the reply to leave off reasoning, and answer.
        self.wants_answer = False

    @property
    def asked(self) -> bool:
        """Whether the work has been pre-empted or stopped."""
        return self._asked.is_set()

    def hurry(self) -> None:
        self.hurried_at = self.hurried_at or time.monotonic()

    def preempt(self) -> None:
        self.hurry()
        self._asked.set()

    def stop(self) -> None:
        with self._guard:
            hooks = [] if self.stopped else list(self._hooks)
            self.stopped = True
            self.preempt()
        for hook in hooks:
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
        with self._guard:
            self.check_stopped()
            self._hooks.append(hook)
        try:
            yield
        finally:
            with self._guard:
                self._hooks.remove(hook)
