"""Bringing a slot to hold given tokens, and saving at the boundaries on the way."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Protocol

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind, CacheError, Checkpoint
from kvchat.backend.events import Restored
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.images import has_images
from kvchat.backend.prompt.boundaries import Boundary
from kvchat.backend.slots.checkpoints import SlotCheckpoints, save_unsaved
from kvchat.backend.slots.plan import (
    COLD,
    Action,
    Plan,
    choose,
    from_slot,
    is_chance_match,
    step_size,
)
from kvchat.backend.slots.slot import Slot
from kvchat.backend.tokens import NEGLIGIBLE, Tokens
from kvchat.backend.turns.counting import Span
from kvchat.backend.turns.save_policy import Decision, SaveCosts, decide

_RESTORE_ATTEMPTS = 3
_STEP_SECONDS = 1.0
_STOP_GRACE_SECONDS = 1.7
# A shorter request says little about the engine's speed.
_TIMED_TOKENS = 24
_PARTIAL_TOKENS = 256


class PrefillListener(Protocol):
    def on_restore(self, checkpoint: Checkpoint) -> None: ...

    def on_restored(self, restored: Restored) -> None: ...

    def on_progress(self, evaluated: Span) -> None:
        """The engine has evaluated these tokens. An empty span is where a request starts."""

    def between_steps(self) -> None:
        """May raise: the slot's contents are known here, so nothing is lost."""


class _SlotLost(Exception):
    """The engine holds much less than was thought, and a checkpoint has more."""


class Prefiller:
    """Owns the way from what a slot holds to a prompt: plan, restore, then read in short steps."""

    def __init__(
        self, checkpoints: SlotCheckpoints, slot: Slot, cancel: Cancel, listener: PrefillListener
    ) -> None:
        self.slot = slot
        # How many tokens of the target are in place.
        self.position = 0
        self.from_disk = False
        # Why a checkpoint that was there gave nothing.
        self.problem: str | None = None
        self._checkpoints = checkpoints
        self._cancel = cancel
        self._listener = listener
        self._plan = COLD
        self._may_replan = False

    @property
    def step(self) -> int:
        return step_size(self._checkpoints.speed.tokens_per_second, _STEP_SECONDS)

    @property
    def reply_ahead(self) -> int:
        """Tokens of a reply past `position` that the engine can reuse if a request spans them."""
        contents = self.slot.contents
        return contents.reply_length if contents and self.position == len(contents.tokens) else 0

    def plan(
        self, target: Tokens, boundary: int, ends_in_reply: bool = False
    ) -> tuple[Plan, Checkpoint | None]:
        """The best way to begin on `target`, whose first `boundary` tokens are old history."""
        checkpoints, contents = self._checkpoints, self.slot.contents
        namespace = checkpoints.namespace
        if checkpoints.exact and not (contents and contents.loaded):
            contents = None
        kept = from_slot(contents, namespace.key, target, namespace.can_cut_back, ends_in_reply)
        if kept.position >= boundary and len(target) - kept.position <= NEGLIGIBLE * 4:
            return kept, None
        checkpoints.cache.packer.wait_for(namespace, checkpoints.user.owner, target, kept.position)
        longest = self.slot.cells if self.slot.engine.slots > 1 else None
        checkpoint = checkpoints.best(target, longest)
        if checkpoint and is_chance_match(checkpoint, boundary, len(target)):
            checkpoint = checkpoints.best(target[:boundary], longest)
        if checkpoints.exact and checkpoint and checkpoint.shared > kept.position:
            kept = COLD
        return choose(kept, checkpoint, boundary), checkpoint

    def begin(self, target: Tokens, boundary: int, ends_in_reply: bool = False) -> None:
        """Put the longest usable prefix of `target` in the slot."""
        for _ in range(_RESTORE_ATTEMPTS):
            plan, checkpoint = self.plan(target, boundary, ends_in_reply)
            self._save_what_would_be_lost(plan)
            if plan.action is not Action.RESTORE or (checkpoint and self._restore(checkpoint)):
                break
        else:
            plan = COLD
        self.slot.invalidate() if plan == COLD else self.slot.hand_to(self._checkpoints.user)
        self.from_disk = self.slot.contents is not None and self.slot.contents.restored
        self._plan, self.position = plan, plan.position
        if plan.action is Action.REWIND:
            self._read(self._checkpoints.image_prompts.at_most(target[: plan.position]))

    def advance(self, target: Tokens, boundary_id: BoundaryId | None) -> None:
        """Read until the slot holds exactly `target`. With an id, progress survives a stop."""
        exact, prompts = self._checkpoints.exact, self._checkpoints.image_prompts
        target = target if self.slot.holds(target) else prompts.at_most(target)
        while not self.slot.holds(target):
            self._listener.between_steps()
            end = self.position + self.reply_ahead + self.step
            # A few tokens left over would cost a request of their own.
            is_last = exact or end + self.step // 2 >= len(target)
            self._read(tokens := target if is_last else prompts.at_least(target, end))
            if boundary_id and not exact:
                partial = replace(boundary_id, kind=BoundaryKind.PROGRESS, latest=False)
                self._keep_progress(Boundary(partial, tokens), is_last)

    def decide(self, boundary: Boundary, back_to_back: bool) -> Decision:
        """What the save policy says of a boundary that lies at or ahead of the position."""
        if self._checkpoints.exact:
            # Exact mode goes on from each state only after saving and loading it.
            return Decision.SAVE
        if self._checkpoints.read_only:
            return Decision.SKIP
        return decide(boundary.id, self.costs(boundary.tokens), back_to_back)

    def costs(self, tokens: Tokens) -> SaveCosts:
        checkpoints, length = self._checkpoints, len(tokens)
        unsaved = checkpoints.unsaved_tokens(tokens)
        ahead = checkpoints.speed.read_seconds(min(max(length - self.position, 0), unsaved)) or 0
        return SaveCosts(
            write_seconds=checkpoints.write_seconds(length),
            reread_seconds=checkpoints.speed.read_seconds(unsaved),
            seconds_since_save=time.time() - (self.slot.saved_at or time.time()) + ahead,
            can_cut_back=checkpoints.namespace.can_cut_back,
            is_too_close=unsaved < checkpoints.cache.store.settings.min_step,
            wears_disk=checkpoints.wears_disk(length),
        )

    def replanning(self, read: Callable[[], None]) -> None:
        """Call `read`, and once more if the engine turns out to have lost the slot's contents."""
        try:
            self._may_replan = True
            read()
        except _SlotLost:
            self.slot.invalidate()
            self._may_replan = False
            read()
        finally:
            self._may_replan = False

    def follow(
        self, target: Tokens, chunks: Generator[Chunk, None, None]
    ) -> Generator[Chunk, None, None]:
        """Pass on a request's chunks, and believe the engine's counts in them over the plan."""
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
                        raise _SlotLost
                yield chunk

    def _restorable_instead(self, cached: int, target: Tokens) -> int:
        """If the engine reuses less than was planned: how much a checkpoint would give."""
        if cached >= self.position - NEGLIGIBLE:
            return 0
        if self._plan.action is Action.RESTORE:
            self.problem = "the engine did not reuse the restored state"
            return 0
        checkpoint = self._checkpoints.best(target[:-1]) if self._may_replan else None
        return checkpoint.shared if checkpoint else 0

    def _note_speed(self, chunk: Chunk) -> None:
        read = self.position - (chunk.cached_tokens or 0)
        if self.position == chunk.prompt_tokens and read >= _TIMED_TOKENS and chunk.seconds:
            self._checkpoints.speed = self._checkpoints.speed.after_reading(read, chunk.seconds)

    def _read(self, tokens: Tokens) -> None:
        user, prompts = self._checkpoints.user, self._checkpoints.image_prompts
        with self._stopping_late() as cancel:
            for _ in self.follow(tokens, self.slot.prefill(user, tokens, cancel, prompts)):
                pass
        self.position = len(tokens)

    @contextmanager
    def _stopping_late(self) -> Iterator[Cancel]:
        """On a stop, give the current step a moment to end: aborting it loses a hybrid's state."""
        late = Cancel()
        loses_nothing = self._checkpoints.namespace.can_cut_back or self._checkpoints.exact
        timer = threading.Timer(0 if loses_nothing else _STOP_GRACE_SECONDS, late.stop)
        timer.daemon = True
        try:
            with self._cancel.on_stop(timer.start):
                yield late
        finally:
            timer.cancel()

    def _keep_progress(self, progress: Boundary, is_last: bool) -> None:
        if self._checkpoints.read_only:
            return
        if not is_last and self.decide(progress, back_to_back=True) is Decision.SAVE:
            self._checkpoints.save(self.slot, progress.id)
        elif self._checkpoints.unsaved_tokens(progress.tokens) >= min(
            _PARTIAL_TOKENS, 2 * self.step
        ):
            self.slot.set_unsaved(progress.id)

    def _save_what_would_be_lost(self, plan: Plan) -> None:
        contents = self.slot.contents
        is_kept = contents and plan == Plan(Action.KEEP, len(contents.tokens))
        if not is_kept or self._checkpoints.read_only:
            save_unsaved(self._checkpoints.cache, self.slot)

    def _restore(self, checkpoint: Checkpoint) -> bool:
        self._listener.on_restore(checkpoint)
        started = time.monotonic()
        try:
            self._checkpoints.restore(self.slot, checkpoint)
        except CacheError as error:
            self.problem = self.problem or error.problem
            return False
        reading = self._checkpoints.speed.read_seconds(checkpoint.shared)
        self._listener.on_restored(Restored(checkpoint.shared, time.monotonic() - started, reading))
        return True
