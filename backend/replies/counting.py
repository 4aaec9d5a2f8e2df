"""Splitting a prompt into reused, reprocessed and new tokens, from what the engine reported."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from kvchat.backend.events import CacheSource, Counts
from kvchat.backend.tokens import Tokens, common_length

# The start and end of a run of tokens that the engine evaluated.
Span: TypeAlias = tuple[int, int]
_HANDOVER_SECONDS = 2


@dataclass(frozen=True)
class BackgroundDelay:
    """Background work ran on after the user had sent. That wait belongs to the reply's counts."""

    since: float
    # What that work was reading, and the parts that it evaluated while the user waited.
    tokens: Tokens
    evaluated: list[Span]
    reason: str
    ended: float = field(default_factory=time.monotonic)

    @property
    def has_just_ended(self) -> bool:
        """If not, that work was stopped for something other than the request now at hand."""
        return time.monotonic() - self.ended < _HANDOVER_SECONDS

    def spans_in(self, prompt: Tokens) -> list[Span]:
        shared = common_length(self.tokens, prompt)
        return [(start, min(end, shared)) for start, end in self.evaluated if start < shared]


def count_prompt(prompt: int, evaluated: Iterable[Span], old: int, source: CacheSource) -> Counts:
    """The first `old` tokens were there before this message. A token read twice counts once."""
    reprocessed = new = done = 0
    for start, end in sorted(evaluated):
        start, end = max(start, done), min(end, prompt)
        reprocessed += max(min(end, old) - start, 0)
        new += max(end - max(start, old), 0)
        done = max(done, end)
    reused = prompt - reprocessed - new
    return Counts(prompt, reused, reprocessed, new, source if reused else "none")
