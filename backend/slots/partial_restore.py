"""Going back in a chat by restoring only a recurrent state or a sliding window.

The slot already holds the attention rows of every earlier token, and they are most of a long
state. The engine keeps them if a file's first cache has no cells. That is undocumented, and over
any other rows it answers wrongly with no error, so each build and device is probed first.
"""

import math
from collections.abc import Callable
from contextlib import suppress

from kvchat.backend.checkpoints.boundary_index import BoundaryIndex
from kvchat.backend.checkpoints.records import CacheError, Checkpoint
from kvchat.backend.engine.handle import Engine
from kvchat.backend.errors import Cancelled, RequestRefused
from kvchat.backend.slots.slot import Slot
from kvchat.backend.tokens import digest_of

# The rows must be at least this share of a state, or leaving them out gains too little.
_LEAST_ROW_SHARE = 0.5
# A restore over the wrong rows moves log-probabilities by 0.2 or more.
_TOLERANCE = 0.01


def is_worth_trying(engine: Engine, checkpoint: Checkpoint) -> bool:
    if engine.header is None or engine.header.family not in ("hybrid", "sliding"):
        return False
    # A window that has not begun to slide would make the probe too easy.
    is_past_window = checkpoint.length > (engine.header.window or 0)
    row_bytes = engine.token_bytes * checkpoint.length
    return is_past_window and row_bytes >= _LEAST_ROW_SHARE * checkpoint.size


class PartialRestoreProbe:
    """Whether one engine build, model and device answer the same after both kinds of restore."""

    def __init__(self, index: BoundaryIndex, engine: Engine) -> None:
        self._index = index
        facts = [engine.fingerprint, engine.arithmetic, engine.slots]
        self._name = f"partial restore {digest_of(facts)}"

    @property
    def verdict(self) -> bool | None:
        """None until the probe has run."""
        verdict = self._index.recall(self._name)
        return verdict if isinstance(verdict, bool) else None

    def run(self, slot: Slot, restore_partly: Callable[[], None]) -> bool:
        """Compare the two on the state that the slot has just restored whole. Reads two tokens."""
        assert slot.contents is not None
        token = slot.contents.tokens[-1]
        # Noted first, so that an engine that dies of the probe is never asked again.
        self._index.remember(self._name, False)
        try:
            with suppress(CacheError, RequestRefused):
                expected = slot.read_one_more(token)
                restore_partly()
                pairs = zip(expected, slot.read_one_more(token), strict=True)
                if all(math.isclose(*pair, abs_tol=_TOLERANCE) for pair in pairs):
                    self._index.remember(self._name, True)
                    return True
        except (Cancelled, KeyboardInterrupt):
            self._index.remember(self._name, None)
            raise
        return False
