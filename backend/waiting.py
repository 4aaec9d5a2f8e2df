"""Every wait on an engine, a lock or another process can be cancelled, and says what it is for.

Such waits lie many calls below the work that a user started, so that work's `Cancel` and listener
are set once for the thread, with `cancellable`, and not passed through each call.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from kvchat.backend.cancel import Cancel
from kvchat.backend.events import Report, Waiting, ignore

POLL_SECONDS = 0.01
# A shorter wait is not worth a message.
_NOTICEABLE_SECONDS = 0.3
_DESCRIBE_EVERY_SECONDS = 1.0

_current: ContextVar[tuple[Report, Cancel]] = ContextVar("current work")


@contextmanager
def cancellable(report: Report, cancel: Cancel) -> Iterator[None]:
    """During the block, this thread's waits and HTTP calls obey `cancel` and tell `report`."""
    token = _current.set((report, cancel))
    try:
        yield
    finally:
        _current.reset(token)


def current_cancel() -> Cancel:
    return _current.get((ignore, Cancel()))[1]


def current_report() -> Report:
    return _current.get((ignore, Cancel()))[0]


class Wait:
    """One wait by polling. `describe` finishes the sentence "waiting for …"."""

    def __init__(
        self,
        describe: Callable[[], str],
        preemptible: bool = True,
        silent_for: float = _NOTICEABLE_SECONDS,
    ) -> None:
        self._describe = describe
        self._preemptible = preemptible
        self._report, self._cancel = _current.get((ignore, Cancel()))
        self._describe_at = time.monotonic() + silent_for
        self._described = ""

    @property
    def is_noticeable(self) -> bool:
        return bool(self._described)

    def check(self) -> None:
        """Raises Cancelled if the work has been cancelled."""
        if self._preemptible:
            self._cancel.check()
        else:
            self._cancel.check_stopped()
        if time.monotonic() >= self._describe_at:
            self._describe_at = time.monotonic() + _DESCRIBE_EVERY_SECONDS
            if (text := self._describe()) != self._described:
                self._described = text
                self._report(Waiting.on(text))

    def pause(self) -> None:
        self.check()
        time.sleep(POLL_SECONDS)


def describe_process(pid: int | None) -> str:
    if pid is None:
        return "another process"
    if pid == os.getpid():
        return "other work in this process"
    return f"suspended process {pid}" if is_suspended(pid) else f"process {pid}"


def is_suspended(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False
