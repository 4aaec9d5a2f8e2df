"""The work done while the user reads or types: restore, read on to the next boundary, save."""

from concurrent.futures import wait
from dataclasses import replace
from typing import Literal

from kvchat.backend.checkpoints.packer import PendingSave
from kvchat.backend.checkpoints.records import THINNED, BoundaryKind, Checkpoint
from kvchat.backend.events import Background, Restored, SaveState
from kvchat.backend.prompt.boundaries import LEAST_MATERIAL, Boundary, boundaries_of
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.plan import FRAMING_TOKENS, LONG_MESSAGE
from kvchat.backend.slots.queue import Queue, Rejoin
from kvchat.backend.slots.slot import Slot
from kvchat.backend.tokens import NEGLIGIBLE, Tokens, starts_with
from kvchat.backend.turns.counting import BackgroundDelay, Span
from kvchat.backend.turns.jobs import CheckSaved, JobRun, ReadAhead, Resume, SaveTurn, Warm
from kvchat.backend.turns.miss_reasons import NOT_READ_BACK
from kvchat.backend.turns.prefill import Prefiller
from kvchat.backend.turns.save_points import destination, last_reply_points
from kvchat.backend.turns.save_policy import Decision, decide
from kvchat.backend.waiting import POLL_SECONDS, Wait

_UNFINISHED_LINE = 500
_NEVER_SAVED = "the engine stopped before the state was saved"


class PrepareJob:
    """Owns one attempt at a job on one engine. `run` needs a slot; `conclude` does not."""

    def __init__(self, checkpoints: SlotCheckpoints, run: JobRun, queue: Queue) -> None:
        self._checkpoints = checkpoints
        self._run, self._job = run, run.job
        self._queue = queue
        self._context = checkpoints.engine.about.context_size or 2**31
        renderer = PromptRenderer(checkpoints.engine, checkpoints.image_prompts)
        self._end = destination(renderer, run.job)
        self._length = run.result.tokens = len(self._end.tokens)
        self._boundaries = boundaries_of(
            renderer, run.job.history, self._end.tokens, checkpoints.recall
        )
        self._draft = self._draft_tokens(renderer)
        self._activity: Literal["warming", "reading ahead"] = "warming"
        self._saving: PendingSave | None = None
        self._read_late: list[Span] = []

    @property
    def need(self) -> int:
        """Tokens of the shared context that the job may fill."""
        checkpoint = self._checkpoints.best(self._end.tokens)
        longest = max(len(self._draft or ()), self._length, checkpoint.length if checkpoint else 0)
        return min(longest + FRAMING_TOKENS, self._context)

    @property
    def has_work(self) -> bool:
        if isinstance(self._job, Warm) or self._draft:
            return True
        if isinstance(self._job, CheckSaved) or not self._fits or self._length <= NEGLIGIBLE:
            return False
        return isinstance(self._job, Resume) or not self._is_saved()

    def run(self, slot: Slot) -> None:
        self._prefiller = Prefiller(self._checkpoints, slot, self._run.cancel, self)
        try:
            self._prefiller.replanning(self._work)
        finally:
            self._checkpoints.store_speed()
            if (since := self._run.cancel.hurried_at) and not self._run.cancel.stopped:
                reason = "the chat was still being read in the background"
                reason = NOT_READ_BACK if isinstance(self._job, SaveTurn) else reason
                tokens = self._draft or self._end.tokens
                self._run.delay = BackgroundDelay(since, tokens, self._read_late, reason)

    def conclude(self) -> None:
        """Wait for the last save to be stored, and report how things stand."""
        run, checkpoints, history = self._run, self._checkpoints, self._job.history
        if run.pause_seconds:
            run.report(SaveState("unsaved", self._length, "a large state is saved when you pause"))
            return
        storing = Wait(checkpoints.cache.packer.describe_wait, silent_for=5)
        while self._saving and not self._saving.done():
            storing.check()
            if run.cancel.hurried_at:
                return
            wait([self._saving], timeout=POLL_SECONDS)
        if isinstance(self._job, Warm):
            checkpoints.cache.packer.finish()
            known = checkpoints.cache.boundary_index.of_owner(
                checkpoints.namespace, history.policy.owner, history.prompt_digest
            )
            run.result.checkpoints = sum(record.saved for record in known.values())
        if not self._fits:
            run.result.problem = "the chat is longer than the context"
            run.report(SaveState("unavailable", self._length, run.result.problem))
        elif self._is_saved():
            run.report(SaveState("saved", self._length))
        else:
            run.result.problem = (self._saving and self._saving.result()) or "it has no checkpoint"
            run.report(SaveState("unsaved", self._length, run.result.problem))

    # The work

    def _work(self) -> None:
        job, prefiller, end = self._job, self._prefiller, self._end
        if isinstance(job, Warm):
            self._save_boundaries(0)
        elif not self._is_saved():
            start = prefiller.plan(end.tokens, self._length)[0].position
            if isinstance(job, SaveTurn) and not self._is_worth_saving(start):
                return
            self._save_boundaries(start)
        if self._fits and self._length > NEGLIGIBLE:
            self._save_end()
        if self._draft:
            self._activity = "reading ahead"
            prefiller.begin(self._draft, self._length)
            # A draft may never be sent, so its text has no place in the cache.
            prefiller.advance(self._draft, None)

    def _is_worth_saving(self, start: int) -> bool:
        """Not if the slot has lost the chat: closing kvchat must not wait for a long re-read."""
        job = self._job
        question_start = self._boundaries.length(job.history.last_question)
        is_near = start >= question_start - NEGLIGIBLE
        if not (is_near or self._prefiller.slot.belongs_to(job.history.policy.owner)):
            return False
        if self._prefiller.decide(self._end, self._run.back_to_back) is not Decision.SKIP:
            return True
        self._checkpoints.note(replace(self._end.id, latest=False), self._end.tokens, THINNED)
        return False

    def _save_boundaries(self, start: int) -> None:
        checkpoints = self._checkpoints
        for boundary in self._boundaries.after(start):
            if len(boundary.tokens) + 1 >= self._context:
                return
            self.between_steps()
            if checkpoints.covers(boundary.tokens):
                checkpoints.note(boundary.id, boundary.tokens)
            elif self._prefiller.decide(boundary, back_to_back=True) is Decision.SAVE:
                self._read_to(boundary)
                checkpoints.save(self._prefiller.slot, boundary.id)
            else:
                checkpoints.note(boundary.id, boundary.tokens, THINNED)

    def _save_end(self) -> None:
        checkpoints, prefiller, end = self._checkpoints, self._prefiller, self._end
        if self._is_saved():
            checkpoints.note(end.id, end.tokens)
            if isinstance(self._job, Resume):
                prefiller.begin(end.tokens, self._length)
            # Restoring is also when damage is found.
            if self._is_saved():
                return
        self._save_last_reply_points()
        self._read_to(end)
        may_wait = isinstance(self._job, SaveTurn) and self._job.may_wait_for_pause
        if may_wait and prefiller.decide(end, back_to_back=False) is Decision.SAVE_IN_A_PAUSE:
            prefiller.slot.set_unsaved(end.id)
            checkpoints.note(replace(end.id, latest=False), end.tokens, _NEVER_SAVED)
            self._run.pause_seconds = prefiller.costs(end.tokens).pause_seconds
        else:
            self._run.report(SaveState("saving", self._length))
            self._saving = checkpoints.save(prefiller.slot, end.id)

    def _save_last_reply_points(self) -> None:
        checkpoints, history = self._checkpoints, self._job.history
        start = self._boundaries.length(history.last_question)
        for point in last_reply_points(checkpoints, history, start, self._end.tokens):
            length = len(point.tokens)
            # A quick tool always hurries this, and the turn's end will need these states.
            is_hurried = self._run.cancel.hurried_at and not history.last_step
            if is_hurried or length + 1 >= self._context:
                return
            reread = checkpoints.speed.read_seconds(length - start)
            costs = replace(self._prefiller.costs(point.tokens), reread_seconds=reread)
            decision = decide(point.id, costs, back_to_back=False)
            if decision is Decision.SAVE and not checkpoints.covers(point.tokens):
                self._read_to(point, ends_in_reply=point.id.kind is BoundaryKind.CONTINUE)
                checkpoints.save(self._prefiller.slot, point.id)

    def _read_to(self, boundary: Boundary, ends_in_reply: bool = False) -> None:
        self.between_steps()
        ends_in_reply |= boundary is self._end and boundary.id.kind is BoundaryKind.RETRY
        self._prefiller.begin(boundary.tokens, len(boundary.tokens), ends_in_reply)
        self._prefiller.advance(boundary.tokens, boundary.id)
        self._checkpoints.note(replace(boundary.id, latest=False), boundary.tokens)

    @property
    def _fits(self) -> bool:
        return self._length + 1 < self._context

    def _is_saved(self) -> bool:
        return self._length <= NEGLIGIBLE or self._checkpoints.covers(self._end.tokens)

    def _draft_tokens(self, renderer: PromptRenderer) -> Tokens | None:
        if not isinstance(self._job, ReadAhead) or self._checkpoints.exact:
            return None
        job, text = self._job, self._job.draft
        if job.images and not self._checkpoints.engine.vision:
            return None
        # Only a dense state can take back a change, so others leave the line being typed alone.
        finished, _, unfinished = text.rpartition("\n")
        can_cut_back = self._checkpoints.namespace.can_cut_back
        if finished and len(unfinished) < _UNFINISHED_LINE and not can_cut_back:
            text = finished
        tokens = renderer.draft(job.history, text.rstrip(), job.images)
        if len(tokens) >= self._context - 1:
            return None
        if job.material_length:
            # Sending saves the state after the attachments, so reading must not pass that point.
            material = renderer.draft(job.history, job.draft[: job.material_length], job.images)
            tokens = material if len(material) >= self._length + LEAST_MATERIAL else tokens
        worthwhile = self._length + LONG_MESSAGE < len(tokens) < self._context - 1
        return tokens if worthwhile and starts_with(tokens, self._end.tokens) else None

    # Following the engine's progress

    def between_steps(self) -> None:
        self._run.cancel.check()
        # Saving a turn never gives way: that would throw away what the reply has read.
        if not isinstance(self._job, SaveTurn) and self._queue.has_user():
            raise Rejoin

    def on_restore(self, checkpoint: Checkpoint) -> None:
        self._run.report(Background("restoring", 0, checkpoint.shared))

    def on_restored(self, restored: Restored) -> None:
        # Other jobs restore only to make a checkpoint, which spares the user no wait.
        if isinstance(self._job, Resume):
            self._run.report(restored)

    def on_progress(self, evaluated: Span) -> None:
        (start, position), run = evaluated, self._run
        is_draft = self._activity == "reading ahead"
        total = len(self._draft or ()) if is_draft else self._length
        run.result.evaluated += position - start
        if run.cancel.hurried_at:
            self._read_late.append(evaluated)
        left = self._checkpoints.speed.read_seconds(max(total - position, 0))
        run.report(Background(self._activity, min(position, total), total, left))
