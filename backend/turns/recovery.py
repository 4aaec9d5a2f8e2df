"""What to do, and what to say, when an engine or server goes away during a request."""

import time

from kvchat.backend.engine.log import failure_in, read_log
from kvchat.backend.engine.target import ServerTarget, Target
from kvchat.backend.errors import ConnectionLost, EngineError
from kvchat.backend.events import Notice
from kvchat.backend.home import Home
from kvchat.backend.replies.request import Request
from kvchat.backend.slots.connector import Connector, is_up
from kvchat.backend.waiting import POLL_SECONDS

_ATTEMPTS = 3
_NOTICING_SECONDS = 1
_KEPT_TEXT = "The text so far is kept: /continue goes on from it."


class EngineRecovery:
    """Counts the failures of one reply or job. A method that returns means "try again"."""

    def __init__(self, home: Home, connector: Connector, target: Target) -> None:
        self._home = home
        self._connector = connector
        self._target = target
        self._failures = 0

    @property
    def is_last_attempt(self) -> bool:
        """The last attempt keeps off the GPU, which may be what runs out of memory."""
        return self._failures >= _ATTEMPTS - 1

    def after_job_failed(self, error: ConnectionLost) -> None:
        if isinstance(self._target, ServerTarget):
            raise error
        self._count(error)

    def after_reply_failed(
        self, error: ConnectionLost, request: Request, in_mid_text: bool
    ) -> None:
        if isinstance(self._target, ServerTarget):
            self._reconnect(self._target, error, request, in_mid_text)
        elif in_mid_text:
            self._await_end()
            raise ConnectionLost("The engine stopped in mid-reply.", _KEPT_TEXT) from error
        else:
            self._count(error)
            engine = self._connector.last_engine(self._target)
            leaves_gpu = self.is_last_attempt and engine is not None and engine.about.gpu_layers
            again = "Falling back to the CPU." if leaves_gpu else "Starting it again."
            request.report(Notice(f"The engine stopped. {again}"))

    def _reconnect(
        self, target: ServerTarget, error: ConnectionLost, request: Request, in_mid_text: bool
    ) -> None:
        if not self._connector.was_reached(target) or (self.is_last_attempt and not in_mid_text):
            raise error
        self._failures += 1
        is_back = self._connector.reconnect(target, request.report, request.cancel)
        if in_mid_text:
            state = "It answers again." if is_back else "It has not come back."
            raise ConnectionLost(f"{error.problem} {state}", _KEPT_TEXT) from error
        if not is_back:
            raise error

    def _count(self, error: ConnectionLost) -> None:
        self._failures += 1
        self._await_end()
        if self._failures >= _ATTEMPTS:
            cause, next_step = failure_in(read_log(self._home.engine_log))
            next_step = f"{next_step} Its log is {self._home.engine_log}.".strip()
            raise EngineError(f"The engine keeps stopping: {cause}.", next_step) from error

    def _await_end(self) -> None:
        """Give the supervisor a moment to notice that its engine is dead."""
        engine = self._connector.last_engine(self._target)
        deadline = time.monotonic() + _NOTICING_SECONDS
        while engine and is_up(self._home, engine) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
