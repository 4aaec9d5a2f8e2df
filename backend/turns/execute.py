"""Carrying out plans on a slot. No other code in a turn restores, reads, saves or generates."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Protocol, TypeAlias

from kvchat.backend.cache_policy import Keep
from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.packer import PendingSave
from kvchat.backend.checkpoints.records import CacheError, Checkpoint
from kvchat.backend.errors import Cancelled, ContextOverflow, EngineError
from kvchat.backend.events import Restored
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.images import has_images
from kvchat.backend.prompt.save_points import SavePoint
from kvchat.backend.replies.counting import Span
from kvchat.backend.slots.checkpoints import SlotCheckpoints, save_unsaved
from kvchat.backend.slots.plan import COLD, Action, step_size
from kvchat.backend.slots.slot import Slot
from kvchat.backend.slots.starts import find_start
from kvchat.backend.tokens import NEGLIGIBLE, Tokens
from kvchat.backend.turns import plan as steps
from kvchat.backend.turns.plan import Costs, Goal, Purpose, Step, plan

Chunks: TypeAlias = Generator[Chunk, None, None]

# After this many plans have failed, the next plan starts from an empty slot, so that it relies on
# no saved state.
_MAX_FAILED_PLANS = 4
_STOP_GRACE_SECONDS = 1.7
# A shorter request says little about the engine's speed.
_TIMED_TOKENS = 24
_MIN_KEPT_PROGRESS = 256


class Listener(Protocol):
    def before_step(self, step: Step) -> None:
        """May raise to end the work. Between steps the slot's contents are known, and are kept."""

    def on_restored(self, restored: Restored) -> None: ...

    def on_progress(self, evaluated: Span) -> None:
        """The engine has evaluated these tokens. An empty span is where a request starts."""


class _PlanAgain(Exception):
    """Something that the plan took for granted has turned out otherwise."""


class Executor:
    """Uses a slot for one reply or job. Where the engine's counts differ from a plan, they win."""

    def __init__(
        self, checkpoints: SlotCheckpoints, slot: Slot, cancel: Cancel, listener: Listener
    ) -> None:
        # How many tokens of the goal are in place.
        self.position = 0
        self.from_disk = False
        # Why a checkpoint that was there gave nothing.
        self.problem: str | None = None
        self.last_save: PendingSave | None = None
        # Set if the last save was put off: how long the user must pause before it is made.
        self.pause_seconds: float | None = None
        self._checkpoints = checkpoints
        self._slot = slot
        self._cancel = cancel
        self._listener = listener
        self._start = COLD
        self._saved = 0
        self._was_timed = self._has_lost_slot = False

    @property
    def holds_own_chat(self) -> bool:
        return self._slot.belongs_to(self._checkpoints.user.owner)

    @property
    def holds_own_reply(self) -> bool:
        contents = self._slot.contents
        return self.holds_own_chat and contents is not None and contents.reply_from is not None

    def reach(self, goal: Goal) -> None:
        """Plan the way to a goal that needs no reply, and follow it."""
        self._reach(goal, lambda: None)

    def answer(
        self, goal: Goal, body: dict[str, object], consume: Callable[[Chunks], bool]
    ) -> None:
        """Reach a prompt, and pass the reply's stream to `consume`.

        `consume` returns whether another request goes on from this one, as after a call to a tool.
        """
        slot, policy, goes_on = self._slot, self._checkpoints.policy, False

        def generate() -> None:
            nonlocal goes_on
            user = self._checkpoints.user
            chunks = slot.generate(user, goal.tokens, self.position, body, self._cancel)
            goes_on = consume(self._follow(goal.tokens, chunks))

        try:
            if policy.keep.hides_slot:
                slot.reveal(policy.owner)
            self._reach(goal, generate)
        except (EngineError, ContextOverflow):
            slot.invalidate()
            raise
        finally:
            # Releasing a slot writes its tokens to its record, unless they are hidden or gone.
            if policy.keep.hides_slot and goes_on:
                slot.hide()
            elif policy.keep.hides_slot:
                slot.invalidate()

    def _reach(self, goal: Goal, generate: Callable[[], None]) -> None:
        try:
            for failures in range(_MAX_FAILED_PLANS + 1):
                try:
                    for step in self._plan(goal, from_nothing=failures == _MAX_FAILED_PLANS):
                        self._listener.before_step(step)
                        self._carry_out(step, goal, generate)
                    return
                except _PlanAgain:
                    continue
        finally:
            self._checkpoints.store_speed()

    def _plan(self, goal: Goal, from_nothing: bool) -> list[Step]:
        checkpoints, slot = self._checkpoints, self._slot
        is_reply = goal.purpose is Purpose.REPLY
        start, agreed = COLD, 0
        if from_nothing:
            self._has_lost_slot = True
        else:
            start, agreed = find_start(
                checkpoints, slot, goal.tokens, goal.old, is_reply, goal.ends_in_reply
            )
        points = goal.points(start.position, agreed)
        self._saved = start.position
        if points or goal.end:
            self._saved = len(goal.tokens) - checkpoints.unsaved_tokens(goal.tokens)
        speed = checkpoints.speed.tokens_per_second
        self._was_timed = speed is not None or from_nothing or checkpoints.exact
        costs = Costs(
            tokens_per_second=speed,
            write_seconds=checkpoints.write_seconds,
            wears_disk=checkpoints.wears_disk,
            seconds_since_save=time.time() - (slot.saved_at or time.time()),
            can_cut_back=checkpoints.namespace.can_cut_back,
            min_step=checkpoints.cache.store.settings.min_step,
        )
        return plan(goal, start, points, self._saved, costs, checkpoints.policy)

    def _carry_out(self, step: Step, goal: Goal, generate: Callable[[], None]) -> None:
        match step:
            case steps.Begin(start):
                self._start = start
                self._begin(goal.tokens)
            case steps.Prefill(length):
                self._prefill(goal, length)
            case steps.Save(point):
                self._save(point)
            case steps.SaveInAPause(point, seconds):
                self._slot.set_unsaved(point.id)
                self.pause_seconds = seconds
            case steps.Record(point, unsaved_for):
                self._checkpoints.record_boundary(
                    point.id, goal.tokens[: point.position], unsaved_for
                )
            case steps.Generate():
                generate()

    def _begin(self, tokens: Tokens) -> None:
        checkpoints, slot, start = self._checkpoints, self._slot, self._start
        # A save that was put off is made now, unless this work goes on from that very state and
        # will save a longer one.
        keeps_all = start.action is Action.KEEP and slot.holds(tokens[: start.position])
        if not keeps_all or checkpoints.policy.keep is not Keep.CHECKPOINTS:
            save_unsaved(checkpoints.cache, slot)
        if start.checkpoint:
            self._restore(start.checkpoint)
        if start.action is Action.COLD:
            slot.invalidate()
        slot.hand_to(checkpoints.user, tokens)
        self.from_disk |= slot.contents is not None and slot.contents.restored
        self.position = start.position
        if start.action is Action.REWIND:
            self._read(checkpoints.image_prompts.at_most(tokens[: start.position]))

    def _restore(self, checkpoint: Checkpoint) -> None:
        started = time.monotonic()
        try:
            self._checkpoints.restore(self._slot, checkpoint)
        except CacheError as error:
            self.problem = self.problem or error.problem
            raise _PlanAgain from error
        reading = self._checkpoints.speed.read_seconds(checkpoint.shared)
        self._listener.on_restored(Restored(checkpoint.shared, time.monotonic() - started, reading))

    def _save(self, point: SavePoint) -> None:
        try:
            self.last_save = self._checkpoints.save(self._slot, point.id)
        except Cancelled:
            # The slot still holds what was read, so whoever takes it next makes this save.
            if not (self._checkpoints.exact or self._checkpoints.read_only):
                self._slot.set_unsaved(point.id)
            raise
        self._saved = point.position

    def _prefill(self, goal: Goal, length: int) -> None:
        """Read in requests of about a second. Between them the slot is known, so work can stop."""
        checkpoints, slot, images = self._checkpoints, self._slot, self._checkpoints.image_prompts
        target = goal.tokens[:length]
        target = target if slot.holds(target) else images.at_most(target)
        while not slot.holds(target):
            step, contents = step_size(checkpoints.speed.tokens_per_second), slot.contents
            is_at_reply = contents is not None and self.position == len(contents.tokens)
            end = self.position + step + (contents.reply_length if contents and is_at_reply else 0)
            # A few tokens left over would cost a request of their own.
            is_last = checkpoints.exact or end + step // 2 >= len(target)
            self._read(target if is_last else images.at_least(target, end))
            is_worth_keeping = self.position - self._saved >= min(_MIN_KEPT_PROGRESS, 2 * step)
            may_keep = checkpoints.policy.keep is Keep.CHECKPOINTS and not checkpoints.exact
            if goal.progress and is_worth_keeping and may_keep:
                slot.set_unsaved(replace(goal.progress.id, position=self.position))
            if not is_last:
                self._listener.before_step(steps.Prefill(length))
                if not self._was_timed and checkpoints.speed.tokens_per_second:
                    # The first reading on an engine is planned before its speed is known.
                    raise _PlanAgain

    def _read(self, tokens: Tokens) -> None:
        user, images = self._checkpoints.user, self._checkpoints.image_prompts
        with self._stopping_late() as cancel:
            for _ in self._follow(tokens, self._slot.prefill(user, tokens, cancel, images)):
                pass
        self.position = len(tokens)

    def _follow(self, target: Tokens, chunks: Chunks) -> Chunks:
        """Pass on a request's chunks, and move the position by the counts in them."""
        restorable: int | None = None
        with closing(chunks):
            for chunk in chunks:
                if chunk.cached_tokens is not None and restorable is None:
                    restorable = self._restorable_instead(chunk.cached_tokens, target)
                    self.position = chunk.cached_tokens
                    self._listener.on_progress((self.position, self.position))
                if chunk.position is not None and chunk.position > self.position:
                    batch, self.position = chunk.position - self.position, chunk.position
                    # Encoding an image says nothing about the speed of reading text.
                    if not has_images(target[chunk.cached_tokens or 0 :]):
                        self._note_speed(chunk)
                    self._listener.on_progress((self.position - batch, self.position))
                    # The engine has begun its next batch, and hanging up does not stop that one.
                    if (restorable or 0) > self.position + batch + NEGLIGIBLE:
                        self._listener.on_progress((self.position, self.position + batch))
                        break
                yield chunk
            else:
                return
        self._slot.invalidate()
        self._has_lost_slot = True
        raise _PlanAgain

    def _restorable_instead(self, cached: int, target: Tokens) -> int:
        """If the engine reuses less than was planned: how much a checkpoint would give."""
        if cached >= self.position - NEGLIGIBLE:
            return 0
        if self._start.action is Action.RESTORE:
            self.problem = "the engine did not reuse the restored state"
            return 0
        checkpoint = (
            None if self._has_lost_slot else self._checkpoints.lookup(target[:-1]).checkpoint
        )
        return checkpoint.shared if checkpoint else 0

    def _note_speed(self, chunk: Chunk) -> None:
        read = self.position - (chunk.cached_tokens or 0)
        if self.position == chunk.prompt_tokens and read >= _TIMED_TOKENS and chunk.seconds:
            self._checkpoints.speed = self._checkpoints.speed.after_reading(read, chunk.seconds)

    @contextmanager
    def _stopping_late(self) -> Iterator[Cancel]:
        """On a stop, give the current request a moment to end: aborting loses a hybrid's state."""
        late = Cancel()
        loses_nothing = self._checkpoints.namespace.can_cut_back or self._checkpoints.exact
        timer = threading.Timer(0 if loses_nothing else _STOP_GRACE_SECONDS, late.stop)
        timer.daemon = True
        try:
            with self._cancel.on_stop(timer.start):
                yield late
        finally:
            timer.cancel()
