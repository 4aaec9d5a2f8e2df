"""Whether a state is worth saving. The engine writes all of it each time, and holds the slot."""

from dataclasses import dataclass
from enum import Enum, auto

from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind
from kvchat.backend.prompt.history import ROOT_TAG

# Back to back, saves may add this share to the time.
_SHARE_OF_TIME = 0.1
# But a boundary is saved once reading to it again would cost this many writes.
_MOST_WRITES_TO_REREAD = 5
# A kill in the middle of a long message loses at most about this much reading.
PROGRESS_SECONDS = 20
# A longer write would delay the user's next message, so a dense state waits for a pause.
_SLOW_WRITE_SECONDS = 0.5
_SHORTEST_PAUSE_SECONDS = 3
# Without a RAM disk each save writes the whole state to the SSD, so optional ones are made rarer.
_WEAR_FACTOR = 10


class Decision(Enum):
    SAVE = auto()
    # Save it if the user pauses. If they send first, the next state covers this one.
    SAVE_IN_A_PAUSE = auto()
    SKIP = auto()


@dataclass(frozen=True)
class SaveCosts:
    write_seconds: float
    # What going on from here after a restart would take without this state. None if not known.
    reread_seconds: float | None
    seconds_since_save: float = 0.0
    # Whether any later state can be cut back to this one.
    can_cut_back: bool = False
    # Whether it is too close to the last checkpoint, such as closer than `cache.min_step`.
    is_too_close: bool = False
    # Whether the engine's whole file goes to the SSD, for want of a RAM disk.
    wears_disk: bool = False

    @property
    def optional_write_seconds(self) -> float:
        """What a save is taken to cost where no promise calls for it."""
        return self.write_seconds * (_WEAR_FACTOR if self.wears_disk else 1)

    @property
    def pause_seconds(self) -> float:
        return max(_SHORTEST_PAUSE_SECONDS, 2 * self.optional_write_seconds)


def decide(boundary: BoundaryId, costs: SaveCosts, back_to_back: bool) -> Decision:
    """`back_to_back` is for scripts, queued messages and warming. Otherwise a person chats."""
    write, reread = costs.write_seconds, costs.reread_seconds
    optional_write = costs.optional_write_seconds
    is_cheap = optional_write <= _SHARE_OF_TIME * costs.seconds_since_save
    is_costly_to_lose = reread is None or reread >= _MOST_WRITES_TO_REREAD * write
    # A dense state is cut back to wherever a later prompt differs, so it needs no such help.
    helps_a_change = not (costs.can_cut_back or costs.is_too_close)
    if boundary.kind is BoundaryKind.PROGRESS:
        is_affordable = reread is None or optional_write <= _SHARE_OF_TIME * reread
        is_overdue = (reread or 0) >= PROGRESS_SECONDS * max(1, optional_write)
        worthwhile = is_overdue or (helps_a_change and is_affordable)
    elif boundary.kind is BoundaryKind.DIVERGENCE:
        worthwhile = helps_a_change and (reread is None or write <= reread)
    elif boundary.kind is BoundaryKind.ATTACHMENTS:
        # Even if a later state could be cut back to it: this one is smaller, and evicted later.
        worthwhile = reread is None or write <= reread
    elif boundary.kind is BoundaryKind.STEP:
        # The user waits during a whole tool turn, so each step is saved as in a script.
        worthwhile = is_cheap or is_costly_to_lose
    elif boundary.kind is not BoundaryKind.MESSAGE:
        # These are the states for `/retry` and `/continue`.
        worthwhile = optional_write <= (reread or 0)
    elif boundary.message_tag == ROOT_TAG:
        # Every new chat starts from the system prompt.
        worthwhile = True
    elif not back_to_back:
        if costs.can_cut_back and optional_write > _SLOW_WRITE_SECONDS:
            return Decision.SAVE_IN_A_PAUSE
        worthwhile = True
    else:
        worthwhile = not costs.is_too_close and (
            is_cheap or (is_costly_to_lose and not costs.can_cut_back)
        )
    return Decision.SAVE if worthwhile else Decision.SKIP
