"""Making a model leave off reasoning, and answer.

The engine writes the end of the reasoning into the reply as it streams, so nothing is read again.
"""

import time

from kvchat.backend.engine.handle import Engine
from kvchat.backend.errors import RequestRefused
from kvchat.backend.events import Notice
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.replies.request import Request

_INSTEAD = "Stop the reply, and ask again with thinking off or a lower effort."
_SERVER_CANNOT = f"This server cannot end a model's reasoning early. {_INSTEAD}"
_OLD_BUILD = (
    "This build of llama.cpp cannot end the reasoning on request. Update it, or stop the reply "
    "and ask again with thinking_budget set."
)
_UNKNOWN_END = f"The engine does not know how this model ends its reasoning. {_INSTEAD}"
# Reasoning that was already on its way still arrives after the engine has been told to end it.
_LATE_SECONDS = 3
_LATE_TOKENS = 32


class ReasoningEnd:
    """Follows one stream, and passes `Cancel.wants_answer` on to the engine while it reasons."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine = engine
        self._request = request
        self._pieces_seen = len(request.outcome.reasoning)
        # The time and the count of tokens. Reasoning that passes both has not been ended.
        self._should_end_by: tuple[float, int] | None = None

    def after(self, chunk: Chunk) -> None:
        """Call it once the chunk's text and reasoning are in the outcome."""
        outcome, cancel = self._request.outcome, self._request.cancel
        if len(outcome.reasoning) == self._pieces_seen:
            return
        self._pieces_seen = len(outcome.reasoning)
        if not outcome.reasoning[-1]:
            cancel.wants_answer = False
            self._should_end_by = None
        elif cancel.wants_answer:
            cancel.wants_answer = False
            self._ask(chunk.reply_id)
        elif self._should_end_by:
            moment, tokens = self._should_end_by
            if time.monotonic() > moment and outcome.reasoning_tokens > tokens:
                self._should_end_by = None
                self._request.report(Notice(_UNKNOWN_END))

    def _ask(self, reply_id: str) -> None:
        if not self._engine.dialect.ends_reasoning:
            self._request.report(Notice(_SERVER_CANNOT))
            return
        try:
            self._engine.api.end_reasoning(reply_id)
        except RequestRefused:
            self._request.report(Notice(_OLD_BUILD))
        else:
            late = self._request.outcome.reasoning_tokens + _LATE_TOKENS
            self._should_end_by = time.monotonic() + _LATE_SECONDS, late


def budget_notice(engine: Engine, request: Request) -> Notice | None:
    """What to say if a finished reply shows that `thinking_budget` has no effect."""
    budget, outcome = request.sampling.thinking_budget, request.outcome
    if budget is None or not any(outcome.reasoning):
        return None
    if not engine.dialect.ends_reasoning:
        return Notice("This server cannot end the reasoning, so thinking_budget does nothing.")
    if outcome.reasoning_tokens > budget + _LATE_TOKENS:
        return Notice(f"The engine could not hold {engine.about.model} to its thinking_budget.")
    return None
