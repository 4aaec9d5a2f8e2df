"""From a goal to the steps that reach it. Nothing here touches an engine or a disk.

A reply, warming, reading ahead and the save after a turn differ only in their goals.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeAlias

from kvchat.backend.cache_policy import CachePolicy, Keep
from kvchat.backend.checkpoints.records import THINNED, BoundaryKind
from kvchat.backend.images import image_spans
from kvchat.backend.prompt.save_points import MIN_PROGRESS_TOKENS, SavePoint
from kvchat.backend.slots.plan import LONG_MESSAGE, Action, Start, step_size
from kvchat.backend.tokens import NEGLIGIBLE, Tokens
from kvchat.backend.turns.save_policy import Decision, SaveCosts, decide

# This many of a long prompt's tokens are left to the request for the reply, because the engine can
# step back only within its last request.
_LAST_TOKENS = 32
# One reading of a long text makes at most about this many states for later changes to start from.
_MAX_PROGRESS_SAVES = 8
# The points that `/tree` and a miss's reason ask about, whether or not they have a checkpoint.
_RECORDED = (BoundaryKind.MESSAGE, BoundaryKind.ATTACHMENTS)
# What `ask --each` may save. Its chats have one message, so these points lie before the question.
# That holds for a divergence too, since none of its stored states contains a question.
_BEFORE_THE_QUESTION = (BoundaryKind.MESSAGE, BoundaryKind.ATTACHMENTS, BoundaryKind.DIVERGENCE)
_NEVER_SAVED = "the engine stopped before the state was saved"


class Purpose(Enum):
    # The tokens are a prompt to answer.
    REPLY = auto()
    # The slot is to hold the tokens, and their end is saved whatever that costs.
    HOLD = auto()
    # The tokens are read only if their end has no checkpoint, and is worth one.
    SAVE = auto()
    # The slot is to hold a draft. That may never be sent, so nothing of it is saved.
    READ_AHEAD = auto()


@dataclass(frozen=True)
class Goal:
    purpose: Purpose
    tokens: Tokens
    # How many of them are older history. Reading those again is what a restore must spare.
    old: int
    # The points to consider, given the starting position and how far a stored state agrees.
    points: Callable[[int, int], Sequence[SavePoint]] = lambda position, agreed: ()
    # What the state at the end of the tokens is saved as.
    end: SavePoint | None = None
    # What the state is saved as if reading is stopped half way.
    progress: SavePoint | None = None
    # Points before this position are saved as in a script, and later ones as for a person.
    back_to_back_until: int = 0
    may_wait_for_pause: bool = False
    # Whether the tokens end inside a reply, which the slot may hold more of.
    ends_in_reply: bool = False


@dataclass(frozen=True)
class Costs:
    # None until the engine has been timed.
    tokens_per_second: float | None
    # These two take the length of a state.
    write_seconds: Callable[[int], float]
    wears_disk: Callable[[int], bool]
    seconds_since_save: float
    can_cut_back: bool
    # The setting `cache.min_step`.
    min_step: int


@dataclass(frozen=True)
class Begin:
    """Keep, rewind or empty the slot, or restore a checkpoint into it."""

    start: Start


@dataclass(frozen=True)
class Prefill:
    """Read until the slot holds exactly this many tokens."""

    length: int


@dataclass(frozen=True)
class Save:
    point: SavePoint


@dataclass(frozen=True)
class SaveInAPause:
    """Leave the save for a pause of this length, or for whoever takes the slot next."""

    point: SavePoint
    seconds: float


@dataclass(frozen=True)
class Record:
    """Note that the owner keeps this point, and why it has no checkpoint if it has none."""

    point: SavePoint
    unsaved_for: str | None = None


@dataclass(frozen=True)
class Generate:
    pass


Step: TypeAlias = Begin | Prefill | Save | SaveInAPause | Record | Generate


def plan(
    goal: Goal,
    start: Start,
    points: Sequence[SavePoint],
    saved: int,
    costs: Costs,
    policy: CachePolicy,
) -> list[Step]:
    """`points` are in order, and `saved` is how many of the tokens a restart would give."""
    walk, end = _Walk(goal, start, saved, costs, policy), goal.end
    if end and goal.purpose is Purpose.SAVE:
        if end.position <= saved:
            return [Record(end)]
        if walk.decide(end) is Decision.SKIP:
            return [Record(_not_latest(end), THINNED)]
    steps: list[Step] = [Begin(start)]
    for point in points:
        steps += walk.visit(point)
    return [*steps, *walk.finish()]


class _Walk:
    """Follows the position and the last save along the tokens, as the steps would move them."""

    def __init__(
        self, goal: Goal, start: Start, saved: int, costs: Costs, policy: CachePolicy
    ) -> None:
        self._goal, self._start, self._costs, self._policy = goal, start, costs, policy
        self._position = start.position
        self._saved = saved
        self._seconds_since_save = costs.seconds_since_save

    def visit(self, point: SavePoint) -> Iterator[Step]:
        if self._is_saved(point):
            if point.kind in _RECORDED:
                # Whichever chat made the state, it now outlives that chat's deletion.
                yield Record(point)
        elif self._can_stop_at(point):
            if self.decide(point) is Decision.SAVE:
                yield from self._save(point)
            elif point.kind in _RECORDED:
                yield Record(point, THINNED)

    def finish(self) -> Iterator[Step]:
        goal, end = self._goal, self._goal.end
        if goal.purpose is Purpose.REPLY:
            if self._is_rest_long():
                yield Prefill(_last_request_start(goal.tokens))
            yield Generate()
        elif end is None:
            yield Prefill(len(goal.tokens))
        elif self._is_saved(end):
            yield Record(end)
        elif goal.may_wait_for_pause and self.decide(end) is Decision.SAVE_IN_A_PAUSE:
            yield Prefill(end.position)
            yield Record(_not_latest(end), _NEVER_SAVED)
            yield SaveInAPause(end, self._costs_at(end).pause_seconds)
        else:
            yield from self._save(end)

    def decide(self, point: SavePoint) -> Decision:
        if self._policy.exact:
            # Exact mode goes on from each state only after saving and loading it.
            return Decision.SAVE
        keep = self._policy.keep
        if keep is Keep.ATTACHMENTS and point.kind is BoundaryKind.ATTACHMENTS:
            # This is the one state that was asked for, however quick its tokens are to read again.
            return Decision.SAVE
        is_kept = keep is Keep.ATTACHMENTS and point.kind in _BEFORE_THE_QUESTION
        if not (is_kept or keep is Keep.CHECKPOINTS):
            return Decision.SKIP
        back_to_back = point.position < self._goal.back_to_back_until
        return decide(point.id, self._costs_at(point), back_to_back)

    def _is_saved(self, point: SavePoint) -> bool:
        # An exact chat that reads past a checkpoint must split its reading there all the same.
        limit = min(self._position, self._saved) if self._policy.exact else self._saved
        return point.position <= limit

    def _can_stop_at(self, point: SavePoint) -> bool:
        start = self._start
        if point.kind not in _RECORDED:
            # A request that ends within the reply that the slot holds would throw the rest away.
            margin = LONG_MESSAGE if point.kind is BoundaryKind.STEP else 0
            return point.position > max(self._position, start.position + start.reply_ahead) + margin
        # A slot that has still to step back is not at its position yet.
        is_at_position = point.position == self._position and start.action is not Action.STEP_BACK
        return is_at_position or point.position > self._position

    def _save(self, point: SavePoint) -> Iterator[Step]:
        yield Prefill(point.position)
        if point.kind not in (BoundaryKind.PROGRESS, BoundaryKind.DIVERGENCE):
            yield Record(_not_latest(point))
        yield Save(point)
        self._position = self._saved = point.position
        self._seconds_since_save = 0

    def _is_rest_long(self) -> bool:
        """A long message is read in steps, so that stopping keeps what was read."""
        start, costs = self._start, self._costs
        left = len(self._goal.tokens) - max(self._position, start.position + start.reply_ahead)
        # A dense slot keeps what it has read even when a request is aborted.
        one_request = step_size(costs.tokens_per_second) if costs.can_cut_back else 0
        return left > max(one_request, LONG_MESSAGE) and not self._policy.exact

    def _costs_at(self, point: SavePoint) -> SaveCosts:
        costs, speed = self._costs, self._costs.tokens_per_second
        unsaved = point.position - self._saved
        ahead = min(max(point.position - self._position, 0), unsaved)
        return SaveCosts(
            write_seconds=costs.write_seconds(point.position),
            reread_seconds=unsaved / speed if speed else None,
            seconds_since_save=self._seconds_since_save + (ahead / speed if speed else 0),
            can_cut_back=costs.can_cut_back,
            is_too_close=unsaved < self._min_gap(point.kind),
            wears_disk=costs.wears_disk(point.position),
        )

    def _min_gap(self, kind: BoundaryKind) -> int:
        """The fewest tokens that a state of this kind should lie beyond the last one."""
        if kind is BoundaryKind.PROGRESS:
            return max(MIN_PROGRESS_TOKENS, len(self._goal.tokens) // _MAX_PROGRESS_SAVES)
        return NEGLIGIBLE + 1 if kind is BoundaryKind.DIVERGENCE else self._costs.min_step


def _last_request_start(prompt: Tokens) -> int:
    """How much of a long prompt is read before the request that asks for the reply.

    The save after the reply may have the engine read that request again. So an image is kept out
    of it, if enough tokens follow the image for the engine to go back to.
    """
    start = max(len(prompt) - _LAST_TOKENS, 0)
    after_images = max((image.stop + 1 for image in image_spans(prompt)), default=0)
    return after_images if start < after_images <= len(prompt) - NEGLIGIBLE else start


def _not_latest(point: SavePoint) -> SavePoint:
    """The owner's last saved state must keep its rank until this one is really on disk."""
    return replace(point, id=replace(point.id, latest=False))
