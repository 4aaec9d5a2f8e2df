"""The turns of one owner: their order, their slot, and the save that follows each reply.

To follow a message, read `TurnRunner.reply`, then `reply.py`, `plan.py` and `execute.py`.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue

from kvchat.backend.cache_policy import CachePolicy, Keep
from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.target import LocalTarget, Target
from kvchat.backend.error_log import log_unforeseen
from kvchat.backend.errors import (
    Cancelled,
    ConnectionLost,
    ContextOverflow,
    EngineError,
    KvchatError,
)
from kvchat.backend.events import Event, Notice, Report, SaveState, Waiting, ignore
from kvchat.backend.home import Home
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.tool_support import require_tool_support
from kvchat.backend.replies.counting import BackgroundDelay
from kvchat.backend.replies.image_support import can_keep_states, check_images
from kvchat.backend.replies.miss_reasons import conditions_of
from kvchat.backend.replies.model_defaults import thinking_notice, with_defaults
from kvchat.backend.replies.reasoning_end import budget_notice
from kvchat.backend.replies.request import Request
from kvchat.backend.replies.uncached import reply_uncached
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.connector import Connector, QueueHead, is_up
from kvchat.backend.slots.queue import Rejoin
from kvchat.backend.slots.slot import Slot
from kvchat.backend.thread_queue import ThreadQueue
from kvchat.backend.turns.background import BackgroundWork, PrepareResult
from kvchat.backend.turns.engine_notes import note_engine, with_model_options
from kvchat.backend.turns.jobs import CheckSaved, Job, Resume, SaveTurn
from kvchat.backend.turns.recovery import EngineRecovery
from kvchat.backend.turns.reply import Reply
from kvchat.backend.turns.unpacking_ahead import unpacking_ahead
from kvchat.backend.waiting import POLL_SECONDS, Wait, cancellable

# No person answers this quickly, so a request within this time comes from a script or a queue.
BACK_TO_BACK_SECONDS = 0.25
_CHECK_ENGINE_SECONDS = 0.25
_UNFORESEEN = "saving failed unexpectedly; `kvchat doctor` names the log"


class _Outgrown(Exception):
    """The reply needs an engine with this context, which is larger than the running one's."""

    def __init__(self, context: int) -> None:
        self.context = context


@dataclass
class _DueSave:
    """The save after the owner's last reply. It runs on a thread while the user reads."""

    job: SaveTurn
    head: QueueHead
    # The reply's slot, until the thread releases it.
    slot: Slot | None
    # Hears the save's events on the save's thread.
    report: Report
    back_to_back_until: float
    # The same events wait here, for a caller who follows the save on a thread of their own.
    events: SimpleQueue[Event] = field(default_factory=SimpleQueue)
    is_awaited: bool = False
    # Whether it must no longer wait for a pause.
    is_due_now: bool = False
    work: BackgroundWork = field(init=False)
    thread: threading.Thread = field(init=False)


class TurnRunner:
    """Calls block, report on the caller's thread, and run one at a time in order of arrival."""

    def __init__(
        self, home: Home, cache: Cache, connector: Connector, saving: set["TurnRunner"]
    ) -> None:
        """The runner is a member of `saving` while it has a save that nobody has waited for."""
        self._home, self._cache, self._connector, self._saving = home, cache, connector, saving
        self._order = ThreadQueue()
        self._holder: int | None = None
        self._save: _DueSave | None = None
        self._save_guard = threading.Lock()
        # Background work that went on while the user waited. The next reply's counts include it.
        self._delay: BackgroundDelay | None = None

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Wait for earlier calls, and keep later ones out during the block. Blocks may nest."""
        if self._holder == threading.get_ident():
            yield
            return
        with self._order.front(1, "earlier work on this chat to end", silent_for=2):
            self._holder = threading.get_ident()
            try:
                yield
            finally:
                self._holder = None

    # Replies

    def reply(self, target: Target, request: Request) -> None:
        """Wait for a slot, and stream the reply into `request.outcome`.

        Returns when the reply ends. Its state is then saved in the background, so no caller has to
        remember to save. An engine that dies before any text is started again, and so is one
        whose context must grow.
        """
        outcome, recovery = request.outcome, EngineRecovery(self._home, self._connector, target)
        report, cancel, images = request.report, request.cancel, bool(request.history.images)
        with cancellable(report, cancel), self.in_order():
            attempt = request = self._after_earlier_work(target, request)
            while True:
                written = len(outcome.text) + len(outcome.calls)
                unpacking = self._unpacking_ahead(target, request.history, request.policy)
                queueing = self._connector.queue_head(
                    target, report, cancel, images, request.is_background, recovery.is_last_attempt
                )
                try:
                    with unpacking, queueing as head:
                        if self._attempt_reply(head, request, attempt):
                            return
                    # The reply has filled the context, or its share of one that slots share.
                    attempt = request.continuation()
                except _Outgrown as outgrown:
                    target = _with_context(target, outgrown.context)
                except Rejoin:
                    continue
                except ConnectionLost as error:
                    in_mid_text = len(outcome.text) + len(outcome.calls) > written
                    recovery.after_reply_failed(error, attempt, in_mid_text)

    def _attempt_reply(self, head: QueueHead, request: Request, attempt: Request) -> bool:
        """False if the rest of the reply must be asked for anew."""
        outcome, engine, slot = request.outcome, head.engine, None
        outcome.model, outcome.model_path = engine.about.model, engine.model_path
        started = request.delay.since if request.delay else time.monotonic()
        is_complete = was_stopped = False
        try:
            if request.history.tools:
                require_tool_support(engine)
            attempt = check_images(engine, with_defaults(replace(attempt, started=started), engine))
            if can_keep_states(engine, bool(request.history.images)):
                reply = self._cached_reply(head, attempt)
                slot = head.take_slot(request.policy.owner, reply.need)
                if context := reply.larger_context:
                    reply.save_older_text(slot)
                    raise _Outgrown(context)
                is_complete = reply.run(slot)
            else:
                # With no slot to lock, only its place in the queue keeps kvchat's own engine up.
                if not engine.is_own:
                    head.leave()
                _reply_without_slot(engine, attempt)
                is_complete = True
            if is_complete and (notice := thinking_notice(engine, request)):
                self._connector.tell_once(request.report, notice)
            if is_complete and (notice := budget_notice(engine, request)):
                self._connector.tell_once(request.report, notice)
        except BaseException as error:
            # A stopped reply is saved, since the chat goes on from it. A failure leaves the slot
            # unknown, and a reply that queues again has not ended.
            is_stop = not isinstance(error, KvchatError | _Outgrown | Rejoin)
            was_stopped = is_stop and outcome.has_output
            raise
        finally:
            if (is_complete or was_stopped) and (answered := request.next_history(was_stopped)):
                job = SaveTurn(answered, replace(request.policy, keep=Keep.CHECKPOINTS))
                until = time.monotonic() + BACK_TO_BACK_SECONDS
                self._start_saving(_DueSave(job, head, slot, request.report_save, until))
            elif slot:
                slot.release()
        return is_complete

    def _cached_reply(self, head: QueueHead, request: Request) -> Reply:
        engine = head.engine
        note_engine(self._cache.boundary_index, engine)
        history = with_model_options(self._cache.boundary_index, engine.signature, request.history)
        request.outcome.conditions = conditions_of(engine, history, request.policy)
        checkpoints = SlotCheckpoints(self._cache, engine, request.policy)
        return Reply(checkpoints, replace(request, history=history), head.queue)

    def _after_earlier_work(self, target: Target, request: Request) -> Request:
        """End the saving of the last turn, and tell the request how long that took."""
        history, back_to_back = request.history, request.reply_tag is None
        if save := self._save:
            work, saved = save.work, save.job.history
            if save.thread.is_alive():
                is_soon = time.monotonic() < save.back_to_back_until
                work.back_to_back = is_soon and not save.is_awaited
                back_to_back |= work.back_to_back
                asks_again = saved.starts_with(history)
                asks_again &= saved.last_question == history.last_question
                # A request that goes on from the reply needs these tokens read in any case. A
                # script that turns to another branch can wait, if the state is worth saving.
                goes_on = history.starts_with(saved) and target == save.head.target
                if (goes_on or work.back_to_back) and not asks_again:
                    work.cancel.hurry()
                else:
                    work.cancel.preempt()
            self._follow(save, partial(_pass_on_notice, request.report), silent_for=1)
        delay, self._delay = self._delay, None
        is_recent = delay is not None and delay.has_just_ended
        return replace(request, delay=delay if is_recent else None, back_to_back=back_to_back)

    # Work ahead of the user

    def prepare(self, target: Target, job: Job, report: Report, cancel: Cancel) -> PrepareResult:
        """Do a job ahead of the user, and report whether its history's state is saved."""
        with cancellable(report, cancel), self.in_order():
            save = self._save
            is_done_by_saving = save is not None and _saving_does_job(save, target, job)
            result = self.wait_for_save(report, cancel, now=not is_done_by_saving)
            must_grow = save and result and save.head.engine.larger_context(result.tokens)
            if result and is_done_by_saving and not must_grow:
                return result
            work = BackgroundWork(self._cache, job, report, cancel)
            likely = job.history if isinstance(job, Resume) else None
            with self._unpacking_ahead(target, likely, job.policy):
                self._queue_and_work(target, work)
            return work.result

    def _queue_and_work(
        self, target: Target, work: BackgroundWork, only: Engine | None = None
    ) -> None:
        """With `only`, fail if that engine has gone, and do not start or replace one."""
        recovery = EngineRecovery(self._home, self._connector, target)
        while True:
            queueing = self._connector.queue_head(
                target, work.report, work.cancel, work.job.has_images, background=True, only=only
            )
            try:
                with queueing as head:
                    work.cancel.check()
                    if (need := work.begin(head)) is not None:
                        self._use(head.take_slot(work.job.policy.owner, need), work)
                if work.larger_context is None:
                    return work.conclude()
                work.cancel.check()
                target = _with_context(target, work.larger_context)
            except Rejoin:
                continue
            except ConnectionLost as error:
                if only:
                    raise
                recovery.after_job_failed(error)

    def _use(self, slot: Slot, work: BackgroundWork) -> None:
        try:
            work.use(slot)
        finally:
            self._delay = work.delay
            slot.release()

    def _unpacking_ahead(
        self, target: Target, history: History | None, policy: CachePolicy
    ) -> AbstractContextManager[None]:
        return unpacking_ahead(self._home, self._cache, target, history, policy)

    # The save after a reply

    def wait_for_save(
        self, report: Report, cancel: Cancel, now: bool = True
    ) -> PrepareResult | None:
        """Follow the saving of the last turn, if that is due. Cancelling does not end it.

        With `now`, a large state no longer waits for a pause.
        """
        with cancellable(report, cancel), self.in_order():
            if (save := self._save) is None:
                return None
            self._complete(save, report, now)
            self._delay = None
            self._drop(save)
            return save.work.result

    def finish(self, report: Report) -> None:
        """Save the last turn now, unless the engine is frozen. Does not wait for other calls."""
        if save := self._save:
            # A user who stopped the reply waits least.
            frozen_after = 1 if save.job.history.messages[-1].interrupted else 5
            if self._complete(save, report, now=True, frozen_after=frozen_after):
                self._drop(save)
            save.work.cancel.stop()

    def abandon_save(self, wait: bool = False) -> None:
        if save := self._save:
            self._drop(save)
            save.work.cancel.stop()
            if wait:
                self._follow(save, ignore, silent_for=1)

    def _start_saving(self, save: _DueSave) -> None:
        def report(event: Event) -> None:
            save.events.put(event)
            save.report(event)

        with self._save_guard:
            save.work = BackgroundWork(self._cache, save.job, report, Cancel())
            save.thread = threading.Thread(target=self._run_save, args=(save,), daemon=True)
            save.thread.name = "kvchat-save"
            save.thread.start()
            self._save = save
            self._saving.add(self)

    def _drop(self, save: _DueSave) -> None:
        """Forget this save, but not a newer one that another thread has started meanwhile."""
        with self._save_guard:
            if self._save is save:
                self._save = None
                self._saving.discard(self)

    def _run_save(self, save: _DueSave) -> None:
        """Runs on the save's thread."""
        work, head = save.work, save.head
        try:
            with cancellable(work.report, work.cancel):
                # What is worth saving depends on whether the next request comes back to back.
                _sleep(work, save.back_to_back_until, lambda: save.is_awaited or head.queue.names())
                self._save_turn(save)
                if work.pause_seconds:
                    _sleep(work, time.monotonic() + work.pause_seconds, lambda: save.is_due_now)
                if work.pause_seconds and not work.cancel.hurried_at:
                    work.job = replace(save.job, may_wait_for_pause=False)
                    self._queue_and_work(head.target, work, only=head.engine)
        except Cancelled:
            work.result.problem = "saving was interrupted"
        except Exception as error:
            if not isinstance(error, KvchatError):
                log_unforeseen(self._home, error)
            work.result.problem = error.problem if isinstance(error, KvchatError) else _UNFORESEEN
            work.report(SaveState("unsaved", work.result.tokens, work.result.problem))

    def _save_turn(self, save: _DueSave) -> None:
        """Use the reply's own slot if it has room, and otherwise queue for the same engine."""
        work, head, slot = save.work, save.head, save.slot
        save.slot = None
        try:
            if not is_up(self._home, head.engine):
                raise EngineError("the engine has stopped")
            need = work.begin(head)
            if need is not None and slot and need <= slot.cells:
                in_use, slot, need = slot, None, None
                self._use(in_use, work)
        finally:
            if slot:
                slot.release()
        if need is None:
            work.conclude()
        else:
            self._queue_and_work(head.target, work, only=head.engine)

    def _complete(
        self, save: _DueSave, report: Report, now: bool, frozen_after: float | None = None
    ) -> bool:
        """False if the save is still due, because a reply on another thread has interrupted it."""
        save.is_awaited = True
        save.is_due_now |= now
        silent_for = 2 if now else math.inf
        if self._follow(save, report, silent_for, frozen_after) and save.work.cancel.hurried_at:
            if self._save is not save or self._holder not in (None, threading.get_ident()):
                return False
            # The newer request failed before any text, so this turn is still the last in the
            # chat and must be saved.
            self._start_saving(save)
            self._follow(save, report, silent_for, frozen_after)
        return True

    def _follow(
        self,
        save: _DueSave,
        report: Report,
        silent_for: float,
        frozen_after: float | None = None,
    ) -> bool:
        """Wait for the save's thread to end, passing on its events. False if the engine froze."""
        waiting_for = usual = "the last turn to be saved"
        wait = Wait(lambda: waiting_for, silent_for=silent_for)
        check_at = time.monotonic() + _CHECK_ENGINE_SECONDS
        while True:
            save.thread.join(POLL_SECONDS)
            has_ended = not save.thread.is_alive()
            while not save.events.empty():
                event = save.events.get()
                waiting_for = event.what if isinstance(event, Waiting) else usual
                report(event)
            if has_ended:
                return True
            wait.check()
            if frozen_after and time.monotonic() > check_at:
                if save.head.engine.api.is_frozen(frozen_after):
                    return False
                check_at = time.monotonic() + _CHECK_ENGINE_SECONDS


def _saving_does_job(save: _DueSave, target: Target, job: Job) -> bool:
    """Whether the save leaves the engine as the job would."""
    saved, wanted = save.job.history, job.history
    is_same = len(wanted.messages) == len(saved.messages) and wanted.starts_with(saved)
    is_same = is_same and target == save.head.target and job.policy == save.job.policy
    return is_same and type(job) in (Resume, CheckSaved)


def _with_context(target: Target, context: int) -> Target:
    assert isinstance(target, LocalTarget), "only kvchat's own engine says that it can grow"
    return replace(target, min_context=context)


def _reply_without_slot(engine: Engine, request: Request) -> None:
    """Older engines of kvchat's own save nothing with images, but their context grows too."""
    try:
        reply_uncached(engine, request)
    except ContextOverflow as overflow:
        if context := engine.larger_context(overflow.prompt_tokens or 0):
            raise _Outgrown(context) from overflow
        raise


def _pass_on_notice(report: Report, event: Event) -> None:
    if isinstance(event, Notice):
        report(event)


def _sleep(work: BackgroundWork, until: float, is_over: Callable[[], object]) -> None:
    while time.monotonic() < until and not (work.cancel.hurried_at or is_over()):
        time.sleep(POLL_SECONDS)
