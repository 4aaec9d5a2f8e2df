"""The backend as `sessions` sees it: answer a thread, or get ready for its next message."""

import time
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.packer import Packer
from kvchat.backend.checkpoints.staging import client_name
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.log import failure_in, read_log
from kvchat.backend.engine.server import server_signature
from kvchat.backend.engine.spec import known_signature
from kvchat.backend.engine.state import RunFolder, running_engine, stop_engine
from kvchat.backend.engine.target import ServerTarget, Target
from kvchat.backend.errors import Cancelled, ConnectionLost, EngineError, KvchatError
from kvchat.backend.events import Notice, Report, SaveState
from kvchat.backend.home import Home
from kvchat.backend.locks import POLL_SECONDS, Presence
from kvchat.backend.turns.connector import Connector, Rejoin
from kvchat.backend.turns.costs import Coverage, coverage, fitted, note_engine
from kvchat.backend.turns.idle import Errand, GiveWay, Idle, Tally
from kvchat.backend.turns.kept import KeptSlots
from kvchat.backend.turns.misses import conditions_of
from kvchat.backend.turns.plain import plain_reply
from kvchat.backend.turns.pool import drained, retake
from kvchat.backend.turns.reader import SlotLost
from kvchat.backend.turns.reply import Reply
from kvchat.backend.turns.shelf import Cache, Shelf
from kvchat.backend.turns.stream import Request
from kvchat.backend.turns.thread import Outcome, Sampling, Thread, Turn

_ATTEMPTS = 3
_IDLE_SECONDS = 5
_BURIAL_SECONDS = 1
_CANNOT_SAVE = "this server cannot save its state"
_KEPT_TEXT = "The text so far is kept: /continue goes on from it."


class Backend:
    def __init__(self, home: Home, store: CheckpointStore) -> None:
        self._home = home
        clients = RunFolder(home.run).clients
        self._presence = Presence(clients, client_name(clients))
        self._cache = Cache(store, Packer(store), self._presence.name)
        self._connector = Connector(home, self._presence.name)
        self._kept = KeptSlots()
        self._engines: dict[Target, Engine] = {}
        self._visited: dict[str, Engine] = {}

    def engine(self, target: Target, report: Report, cancel: Cancel) -> Engine:
        """The target's engine, started if need be."""
        with self._connector.visit(target, report, cancel) as visit:
            return self._note(target, visit.engine, report)

    def restart(self, target: Target, report: Report, cancel: Cancel) -> None:
        """Make the engine forget all that it holds, once no reply is in progress."""
        with self._connector.visit(target, report, cancel) as visit:
            if (engine := visit.engine).pool:
                with drained(engine.pool, engine.slots, visit.pause):
                    stop_engine(self._home) if engine.is_own else engine.api.clear(0)

    def last_engine(self, target: Target) -> Engine | None:
        """The engine that last served the target. It may have stopped since."""
        return self._engines.get(target)

    def coverage(self, target: Target, thread: Thread) -> Coverage | None:
        """None for a server that keeps no checkpoints, or has not been seen."""
        marks = self._cache.store.marks
        if isinstance(target, ServerTarget):
            return coverage(marks, server_signature(target), thread)
        return coverage(marks, known_signature(self._home, target), thread) or Coverage({})

    def reply(
        self,
        target: Target,
        thread: Thread,
        sampling: Sampling,
        outcome: Outcome,
        report: Report,
        cancel: Cancel,
    ) -> None:
        """Stream a reply into `outcome`. An engine that dies before any text is started again."""
        self._kept.release(thread.owner)
        request, failures = Request(thread, sampling, outcome, report, cancel), 0
        while True:
            written = len(outcome.text)
            try:
                if not self._reply(target, request, avoid_gpu=failures == _ATTEMPTS - 1):
                    return
                request = _continued(thread, sampling, request)
            except (ConnectionLost, SlotLost) as error:
                failures += 1
                hopeless = failures == _ATTEMPTS
                self._recover(target, error, len(outcome.text) > written, hopeless, request)

    def attend(self, target: Target, errand: Errand, report: Report, cancel: Cancel) -> Tally:
        """Do the idle work for a thread, and report whether its state is saved."""
        tally, failures = Tally(), 0
        while True:
            try:
                self._attend(target, errand, tally, report, cancel)
                return tally
            except (GiveWay, Rejoin):
                continue
            except (ConnectionLost, SlotLost) as error:
                failures += 1
                if isinstance(error, ConnectionLost) and isinstance(target, ServerTarget):
                    raise
                if failures == _ATTEMPTS:
                    raise self._failure(error) from error
                self._bury(target, error)

    def forget(self, owner: str) -> None:
        """Let go of all that is in flight for an owner, so that its checkpoints can be erased."""
        self._kept.release(owner)
        self._visited.pop(owner, None)
        self.finish_saves()

    def finish_saves(self) -> None:
        self._cache.packer.finish()

    def close(self) -> None:
        try:
            self._kept.release_all()
            for owner, engine in self._visited.items():
                with suppress(KvchatError):
                    self._flush(engine, owner)
            self.finish_saves()
        finally:
            self._presence.close()

    def _reply(self, target: Target, request: Request, avoid_gpu: bool) -> bool:
        """One request. True if it ended only because its share of the context was used up."""
        thread, outcome, report = request.thread, request.outcome, request.report
        with self._connector.visit(target, report, request.cancel, avoid_gpu=avoid_gpu) as visit:
            engine = self._note(target, visit.engine, report)
            thread = self._fitted(engine, thread)
            request = replace(request, thread=thread, started=time.monotonic())
            outcome.model, outcome.model_path = engine.about.model, engine.model_path
            outcome.conditions = conditions_of(engine, thread)
            if engine.pool is None:
                visit.ticket.leave()
                plain_reply(engine, request)
                return False
            shelf = self._shelf(engine, thread)
            reply = Reply(shelf, request)
            lease = visit.lease(thread.owner, reply.need, shelf.flush)
        before = outcome.completion_tokens or 0
        try:
            reply.run(lease)
        except (Cancelled, KeyboardInterrupt):
            self._kept.keep(thread.owner, target, lease)
            raise
        except BaseException:
            lease.held = None
            lease.release()
            raise
        used = (outcome.completion_tokens or 0) - before
        if outcome.finish_reason == "length" and reply.allowance and used >= reply.allowance:
            lease.release()
            return True
        self._kept.keep(thread.owner, target, lease)
        return False

    def _attend(
        self, target: Target, errand: Errand, tally: Tally, report: Report, cancel: Cancel
    ) -> None:
        thread = errand.thread
        kept = self._kept.take(thread.owner, target)
        with ExitStack() as slot:
            idle = None
            if kept:
                slot.callback(kept.release)
                idle = self._idle(kept.engine, errand, tally, report, cancel)
            if kept and idle and idle.fits and idle.need <= kept.cells:
                idle.run(kept)
            else:
                slot.close()
                idle = self._queue_for(target, errand, tally, report, cancel)
        if idle is None:
            report(SaveState("unavailable", reason=tally.problem))
            return
        if idle.put_off:
            report(SaveState("unsaved", tally.tokens, "a large state is saved when you pause"))
            cancel.sleep(_IDLE_SECONDS)
            report(SaveState("saving", tally.tokens))
            idle.saving = self._flush(self._visited[thread.owner], thread.owner)
        idle.conclude()

    def _queue_for(
        self, target: Target, errand: Errand, tally: Tally, report: Report, cancel: Cancel
    ) -> Idle | None:
        thread = errand.thread
        if errand.depth == "finish":
            # Never worth starting an engine for, or replacing another's.
            engine = self._visited.get(thread.owner)
            if engine is None or not self._is_up(engine):
                tally.problem = "the engine has stopped" if engine else _CANNOT_SAVE
                return None
        with self._connector.visit(target, report, cancel, background=True) as visit:
            engine = self._note(target, visit.engine, report)
            cancel.check()
            if engine.pool is None:
                tally.problem = _CANNOT_SAVE
                return None
            idle = self._idle(engine, errand, tally, report, cancel)
            if not idle.has_work:
                return idle
            lease = visit.lease(thread.owner, idle.need, idle.shelf.flush)
        try:
            idle.run(lease)
        finally:
            lease.release()
        return idle

    def _flush(self, engine: Engine, owner: str) -> "Future[str | None] | None":
        if engine.pool is None or (lease := retake(engine, owner)) is None:
            return None
        try:
            shelf = Shelf(
                self._cache, engine, lease.held.scope if lease.held else None, exact=False
            )
            saving = shelf.flush(lease)
            shelf.note_pace()
            return saving
        finally:
            lease.release()

    def _idle(
        self, engine: Engine, errand: Errand, tally: Tally, report: Report, cancel: Cancel
    ) -> Idle:
        errand = replace(errand, thread=self._fitted(engine, errand.thread))
        return Idle(self._shelf(engine, errand.thread), errand, tally, report, cancel)

    def _fitted(self, engine: Engine, thread: Thread) -> Thread:
        return fitted(self._cache.store.marks, engine.signature, thread)

    def _shelf(self, engine: Engine, thread: Thread) -> Shelf:
        self._visited[thread.owner] = engine
        return Shelf(self._cache, engine, thread.scope, thread.exact)

    def _note(self, target: Target, engine: Engine, report: Report) -> Engine:
        if self._engines.get(target) is not engine and engine.pool:
            note_engine(self._cache.store.marks, engine)
        self._engines[target] = engine
        report(engine.about)
        return engine

    def _is_up(self, engine: Engine) -> bool:
        state = running_engine(self._home)
        return not engine.is_own or (state is not None and state.instance == engine.instance)

    def _recover(
        self, target: Target, error: Exception, cut_off: bool, hopeless: bool, request: Request
    ) -> None:
        """Return if the request should be made again, and raise what to tell the user if not."""
        if isinstance(error, ConnectionLost) and isinstance(target, ServerTarget):
            if not self._connector.was_reached(target) or (hopeless and not cut_off):
                raise error
            is_back = self._connector.reconnect(target, request.report, request.cancel)
            if cut_off:
                state = "It answers again." if is_back else "It has not come back."
                raise ConnectionLost(f"{error.problem} {state}", _KEPT_TEXT) from error
            if not is_back:
                raise error
            return
        self._bury(target, error)
        if cut_off:
            raise ConnectionLost("The engine stopped in mid-reply.", _KEPT_TEXT) from error
        if hopeless:
            raise self._failure(error) from error
        if isinstance(error, ConnectionLost):
            request.report(Notice("The engine stopped, and is being started again."))

    def _bury(self, target: Target, error: Exception) -> None:
        """Give the supervisor a moment to notice that its engine is dead."""
        engine, deadline = self._engines.get(target), time.monotonic() + _BURIAL_SECONDS
        if isinstance(error, ConnectionLost) and engine:
            while self._is_up(engine) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)

    def _failure(self, error: Exception) -> EngineError:
        if isinstance(error, SlotLost):
            return EngineError("Another client keeps taking the server's slot.", "Try again later.")
        cause, next_step = failure_in(read_log(self._home.engine_log))
        next_step = f"{next_step} Its log is {self._home.engine_log}.".strip()
        return EngineError(f"The engine keeps stopping: {cause}.", next_step)


def _continued(thread: Thread, sampling: Sampling, request: Request) -> Request:
    """The request that goes on from all that has been generated for `thread`."""
    outcome, turns = request.outcome, thread.turns
    begun = turns[-1] if turns[-1].role == "assistant" else Turn("assistant", "", "")
    so_far = replace(
        begun,
        text=begun.text + "".join(outcome.text),
        reasoning=begun.reasoning + "".join(outcome.reasoning),
    )
    left = sampling.max_tokens and sampling.max_tokens - (outcome.completion_tokens or 0)
    history = thread.first(len(turns) - (begun is turns[-1]))
    return replace(
        request, thread=history.then(so_far), sampling=replace(sampling, max_tokens=left)
    )
