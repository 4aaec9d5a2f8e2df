"""Doing a job while the user reads or types, and reporting how things then stand."""

from concurrent.futures import wait
from dataclasses import dataclass, replace

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.checkpoints.packer import PendingSave
from kvchat.backend.checkpoints.records import DAMAGED
from kvchat.backend.events import Background, Notice, Report, Restored, SaveState
from kvchat.backend.replies.counting import BackgroundDelay, Span
from kvchat.backend.replies.image_support import NOT_SAVED, as_seen, can_keep_states
from kvchat.backend.replies.miss_reasons import NOT_READ_BACK
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.connector import QueueHead
from kvchat.backend.slots.plan import FRAMING_TOKENS
from kvchat.backend.slots.pool import is_idle
from kvchat.backend.slots.queue import Rejoin
from kvchat.backend.slots.slot import Slot
from kvchat.backend.tokens import NEGLIGIBLE
from kvchat.backend.turns.engine_notes import note_engine, with_model_options
from kvchat.backend.turns.execute import Executor
from kvchat.backend.turns.jobs import CheckSaved, Job, JobGoals, ReadAhead, Resume, SaveTurn, Warm
from kvchat.backend.turns.plan import Begin, Prefill, Purpose, Save, Step
from kvchat.backend.waiting import POLL_SECONDS, Wait


@dataclass
class PrepareResult:
    # The length of the history, and how much of it the engine had to evaluate.
    tokens: int = 0
    evaluated: int = 0
    checkpoints: int = 0
    # Why the history's state is not saved.
    problem: str | None = None


class BackgroundWork:
    """One job under way. It may take several attempts, since it gives way to replies."""

    def __init__(self, cache: Cache, job: Job, report: Report, cancel: Cancel) -> None:
        self.job, self.report, self.cancel = job, report, cancel
        self.result = PrepareResult()
        # Whether the chat's next request came straight after its last, and now waits for this.
        self.back_to_back = False
        # Set if the work went on after the user had sent a message.
        self.delay: BackgroundDelay | None = None
        # Set if the save was put off: how long the user must pause before it is made.
        self.pause_seconds: float | None = None
        # Set if the job is to go on in an engine with this context, once this attempt has ended.
        self.larger_context: int | None = None
        self._cache = cache
        self._storing: PendingSave | None = None
        self._damage: str | None = None

    def begin(self, head: QueueHead) -> int | None:
        """Begin an attempt. Returns the tokens of context that it needs, or None for no slot."""
        engine, job, index = head.engine, self.job, self._cache.boundary_index
        self._head = head
        self._goals = self.pause_seconds = self.larger_context = None
        if not can_keep_states(engine, job.has_images):
            return None
        note_engine(index, engine)
        self._history = with_model_options(index, engine.signature, as_seen(engine, job.history))
        self._checkpoints = SlotCheckpoints(self._cache, engine, job.policy)
        self._goals = goals = JobGoals(self._checkpoints, replace(job, history=self._history))
        length = self.result.tokens = len(goals.tokens)
        self.larger_context = self._context_to_grow_to(length)
        if self.larger_context and (not goals.fits or self._is_saved(goals)):
            return None
        wants_end = goals.fits and length > NEGLIGIBLE and not isinstance(job, CheckSaved)
        wants_end = wants_end and (isinstance(job, Resume) or not self._is_saved(goals))
        if not (wants_end or goals.draft or isinstance(job, Warm)):
            return None
        need = max(len(goals.draft or ()), length) + 1
        if not isinstance(job, SaveTurn):
            # The state that is restored may be longer than the history, and then be cut back.
            checkpoint = self._checkpoints.lookup(goals.tokens).checkpoint
            need = max(need, checkpoint.length if checkpoint else 0) + FRAMING_TOKENS
        return min(need, engine.about.context_size or need)

    def _context_to_grow_to(self, length: int) -> int | None:
        """The larger context that the job should restart the engine with, or None.

        While the chat still fits, growing is left for later if anyone else uses the engine.
        """
        engine, job = self._head.engine, self.job
        if not isinstance(job, Resume | Warm):
            return None
        fits = length + 1 < (engine.about.context_size or 0)
        # No text has more tokens than bytes, so a short draft need not be counted.
        text = job.draft.text.encode(errors="replace") if isinstance(job, ReadAhead) else b""
        if text and engine.larger_context(length + len(text)):
            length += len(engine.api.tokenize(text.decode()))
        if length >= (engine.about.grows_to or 0) or not (context := engine.larger_context(length)):
            return None
        return None if fits and (self._head.queue.has_user() or not is_idle(engine)) else context

    def use(self, slot: Slot) -> None:
        """Reach the job's goals. Raises Rejoin to give way to someone who waits for a reply."""
        goals = self._goals
        assert goals is not None
        executor = Executor(self._checkpoints, slot, self.cancel, self)
        self._read_late: list[Span] = []
        if isinstance(self.job, SaveTurn) and not executor.holds_own_chat:
            # The slot has lost the chat, and closing kvchat must not wait for a long re-read.
            saved = len(goals.tokens) - self._checkpoints.unsaved_tokens(goals.tokens)
            if saved < goals.last_question_start - NEGLIGIBLE and not self.job.policy.exact:
                return
        is_hurried = self.cancel.hurried_at is not None
        try:
            for goal in goals.each(self.back_to_back, is_hurried, self._is_saved(goals)):
                self._is_reading_ahead = goal.purpose is Purpose.READ_AHEAD
                self._total = len(goal.tokens) if self._is_reading_ahead else len(goals.tokens)
                executor.reach(goal)
        finally:
            self._storing, self.pause_seconds = executor.last_save, executor.pause_seconds
            problem = executor.problem or self._damage
            if problem:
                self.report(Notice(f"Part of the chat was read again: {problem}."))
            if (since := self.cancel.hurried_at) and not self.cancel.stopped:
                reason = "the chat was still being read in the background"
                if isinstance(self.job, SaveTurn):
                    reason = NOT_READ_BACK
                tokens, reason = goals.draft or goals.tokens, problem or reason
                self.delay = BackgroundDelay(since, tokens, self._read_late, reason)

    def conclude(self) -> None:
        """With the slot released: wait for the last save to be stored, and report the result."""
        result, goals = self.result, self._goals
        if goals is None:
            has_slots = self._head.engine.pool is not None
            result.problem = NOT_SAVED if has_slots else "this server cannot save its state"
            return self.report(SaveState("unavailable", reason=result.problem))
        if self.pause_seconds:
            reason = "a large state is saved when you pause"
            return self.report(SaveState("unsaved", result.tokens, reason, is_deferred=True))
        storing = Wait(self._cache.packer.describe_wait, silent_for=5)
        while self._storing and not self._storing.done():
            storing.check()
            if self.cancel.hurried_at:
                return None
            wait([self._storing], timeout=POLL_SECONDS)
        if isinstance(self.job, Warm):
            self._cache.packer.finish()
            result.checkpoints = self._cache.boundary_index.count_saved(
                self._checkpoints.namespace, self.job.policy.owner, self._history.prompt_digest
            )
        if not goals.fits:
            result.problem = "the chat is longer than the context"
            return self.report(SaveState("unavailable", result.tokens, result.problem))
        if not self._is_saved(goals):
            result.problem = (self._storing and self._storing.result()) or "it has no checkpoint"
            return self.report(SaveState("unsaved", result.tokens, result.problem))
        return self.report(SaveState("saved", result.tokens))

    def _is_saved(self, goals: JobGoals) -> bool:
        return len(goals.tokens) <= NEGLIGIBLE or self._checkpoints.covers(goals.tokens)

    # Following the engine's progress

    def before_step(self, step: Step) -> None:
        if isinstance(step, Save) and step.point.position == self.result.tokens:
            self.report(SaveState("saving", self.result.tokens))
        if not isinstance(step, Begin | Prefill):
            # What has just been read is recorded and saved even if the work is asked to end.
            return
        self.cancel.check()
        # Saving a turn never gives way: that would throw away what the reply has read.
        if not isinstance(self.job, SaveTurn) and self._head.queue.has_user():
            raise Rejoin
        if isinstance(step, Begin) and self._goals:
            # Unpacking ahead may have found the damage, and dropped the state before the plan.
            known = self._checkpoints.find_boundary(self._goals.end.id)
            if known and not known.saved and known.unsaved_for == DAMAGED:
                self._damage = DAMAGED
            if step.start.checkpoint:
                self.report(Background("restoring", 0, step.start.position))

    def on_restored(self, restored: Restored) -> None:
        # Other jobs restore only to make a checkpoint, which spares the user no wait.
        if isinstance(self.job, Resume):
            self.report(restored)

    def on_progress(self, evaluated: Span) -> None:
        start, position = evaluated
        self.result.evaluated += position - start
        if self.cancel.hurried_at:
            self._read_late.append(evaluated)
        position = min(position, self._total)
        left = self._checkpoints.speed.read_seconds(self._total - position)
        if self._is_reading_ahead:
            self.report(Background("reading ahead", position, self._total, left))
        else:
            self.report(Background("warming", position, self._total, left))
