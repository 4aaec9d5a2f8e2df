"""What answers a history: an engine whose states kvchat saves, or a server that cannot save."""

from dataclasses import replace
from typing import Protocol

from kvchat.backend.cache_policy import Keep
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.errors import ContextOverflow, EngineError
from kvchat.backend.prompt.history import History
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.connector import QueueHead
from kvchat.backend.slots.slot import Slot
from kvchat.backend.turns.coverage import adapted, note_engine
from kvchat.backend.turns.image_support import as_seen, can_keep_states
from kvchat.backend.turns.jobs import JobRun
from kvchat.backend.turns.miss_reasons import conditions_of
from kvchat.backend.turns.prepare import PrepareJob
from kvchat.backend.turns.reply import Reply
from kvchat.backend.turns.request import Request
from kvchat.backend.turns.uncached import UncachedResponder


class Responder(Protocol):
    """Made at the head of an engine's queue, for one reply or one job. It leaves the queue."""

    head: QueueHead

    def reply(self, request: Request) -> bool:
        """Stream into the request's outcome. False if the rest must be asked for anew.

        The slot stays taken afterwards, for `save_turn`, until `release`.
        """

    def save_turn(self, run: JobRun) -> bool:
        """Do a SaveTurn job on the reply's slot. False if it has to queue for another."""

    def prepare(self, run: JobRun) -> None: ...

    def release(self) -> None: ...


def responder_at(head: QueueHead, cache: Cache, images: bool) -> Responder:
    is_cached = can_keep_states(head.engine, images)
    return CachedResponder(head, cache) if is_cached else UncachedResponder(head)


class CachedResponder:
    """Owns a slot from admission to release."""

    def __init__(self, head: QueueHead, cache: Cache) -> None:
        self.head = head
        self._cache = cache
        self._slot: Slot | None = None
        note_engine(cache.boundary_index, head.engine)

    def reply(self, request: Request) -> bool:
        history = self._adapted(request.history)
        request.outcome.conditions = conditions_of(self.head.engine, history)
        reply = Reply(self._checkpoints(history), replace(request, history=history))
        self._slot = self.head.take_slot(history.policy.owner, reply.need)
        try:
            if history.policy.keep is Keep.NOTHING:
                self._slot.reveal(history.policy.owner)
            return reply.run(self._slot)
        except (EngineError, ContextOverflow):
            self._slot.invalidate()
            raise
        finally:
            if history.policy.keep is Keep.NOTHING and request.outcome.calls:
                # The turn's next step goes on from here.
                self._slot.hide()
            elif history.policy.keep is Keep.NOTHING:
                # Releasing the slot would write its tokens to its record.
                self._slot.invalidate()

    def save_turn(self, run: JobRun) -> bool:
        job = self._job(run)
        if job.has_work:
            if self._slot is None or job.need > self._slot.cells:
                return False
            job.run(self._slot)
        self.release()
        job.conclude()
        return True

    def prepare(self, run: JobRun) -> None:
        job = self._job(run)
        try:
            if job.has_work:
                self._slot = self.head.take_slot(run.job.history.policy.owner, job.need)
                job.run(self._slot)
        finally:
            self.head.leave()
            self.release()
        job.conclude()

    def release(self) -> None:
        slot, self._slot = self._slot, None
        if slot:
            slot.release()

    def _job(self, run: JobRun) -> PrepareJob:
        history = self._adapted(run.job.history)
        run.job = replace(run.job, history=history)
        return PrepareJob(self._checkpoints(history), run, self.head.queue)

    def _adapted(self, history: History) -> History:
        history = as_seen(self.head.engine, history)
        return adapted(self._cache.boundary_index, self.head.engine.signature, history)

    def _checkpoints(self, history: History) -> SlotCheckpoints:
        return SlotCheckpoints(self._cache, self.head.engine, history.policy)
