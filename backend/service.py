"""The backend as `sessions` and `serve` see it.

To follow a message, start at `Backend.generate`. Then read `turns/responder.py`, which takes a
slot, `turns/reply.py`, which reads the prompt and generates, and `turns/follow_up.py`, which saves.
"""

import time
import zipfile
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.bundle_states import (
    UNREADABLE,
    StatesManifest,
    read_states,
    write_states,
)
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.checkpoints.erasure import Deletions
from kvchat.backend.checkpoints.records import CacheError
from kvchat.backend.checkpoints.staging import Staging, client_name, sweep
from kvchat.backend.checkpoints.stats import CacheStats
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.server import server_models, server_signature
from kvchat.backend.engine.spec import known_signature
from kvchat.backend.engine.state import RunFolder, running_engine
from kvchat.backend.engine.target import ServerTarget, Target
from kvchat.backend.errors import ConnectionLost, EngineError, KvchatError
from kvchat.backend.events import Report, ignore
from kvchat.backend.home import Home
from kvchat.backend.images import Image
from kvchat.backend.locks import Presence, present
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.thinking import ThinkingControl, thinking_control
from kvchat.backend.prompt.tool_support import require_tool_support
from kvchat.backend.settings import CacheSettings
from kvchat.backend.slots.checkpoints import save_unsaved
from kvchat.backend.slots.connector import Connector, is_up
from kvchat.backend.slots.pool import forget_owners, idle_slots, is_resident
from kvchat.backend.slots.queue import Rejoin
from kvchat.backend.turns.counting import BackgroundDelay
from kvchat.backend.turns.coverage import Coverage, coverage, likely_checkpoint
from kvchat.backend.turns.follow_up import FollowUp
from kvchat.backend.turns.image_support import check_images
from kvchat.backend.turns.jobs import Job, JobRun, PrepareResult, Resume, SaveTurn
from kvchat.backend.turns.model_defaults import default_settings, thinking_notice, with_defaults
from kvchat.backend.turns.recovery import EngineRecovery
from kvchat.backend.turns.request import Request
from kvchat.backend.turns.responder import Responder, responder_at
from kvchat.backend.waiting import cancellable

# With the plain types that its calls take, return and raise.
__all__ = ["UNREADABLE", "Backend", "CacheError", "CacheStats", "StatesManifest"]


class Backend:
    """Owns this process's turns, and is the only door to engines, slots and checkpoints.

    Calls block, and report on the caller's thread. A chat has one call under way at a time.
    """

    def __init__(self, home: Home, settings: CacheSettings) -> None:
        self._home = home
        self._run = RunFolder(home.run)
        self._presence = Presence(self._run.clients, client_name(self._run.clients))
        self._cache = Cache(home, settings, self._presence.name)
        self._connector = Connector(home, self._cache)
        # By chat: the saving of its last turn, and background work that kept its user waiting.
        self._follow_ups: dict[str, FollowUp] = {}
        self._delays: dict[str, BackgroundDelay | None] = {}

    # Turns

    def generate(self, target: Target, request: Request) -> None:
        """One turn: wait for a slot, stream the reply into `request.outcome`, save the state.

        Returns when the reply ends. The slot then passes to a `FollowUp`, so no caller has to
        remember to save. An engine that dies before any text is started again.
        """
        outcome, recovery = request.outcome, EngineRecovery(self._home, self._connector, target)
        report, cancel, images = request.report, request.cancel, bool(request.history.images)
        with cancellable(report, cancel):
            attempt = request = self._after_earlier_work(target, request)
            while True:
                written = len(outcome.text) + len(outcome.calls)
                queueing = self._connector.queue_head(
                    target, report, cancel, images, avoid_gpu=recovery.is_last_attempt
                )
                try:
                    with self._unpacking_ahead(target, request.history), queueing as head:
                        if self._reply(responder_at(head, self._cache, images), request, attempt):
                            return
                    # The reply has used up its share of a context that several slots share.
                    attempt = request.continuation()
                except Rejoin:
                    continue
                except ConnectionLost as error:
                    in_mid_text = len(outcome.text) + len(outcome.calls) > written
                    recovery.after_reply_failed(error, attempt, in_mid_text)

    def wait_for_save(
        self, owner: str, report: Report, cancel: Cancel, now: bool = True
    ) -> PrepareResult | None:
        """Follow the saving of a chat's last turn, if that is due. Cancelling does not end it."""
        if (follow_up := self._follow_ups.get(owner)) is None:
            return None
        with cancellable(report, cancel):
            follow_up.wait(report, now)
        self._follow_ups.pop(owner, None)
        self._delays.pop(owner, None)
        return follow_up.run.result

    def prepare(self, target: Target, job: Job, report: Report, cancel: Cancel) -> PrepareResult:
        """Do a job ahead of the user, and report whether its history's state is saved."""
        owner = job.history.policy.owner
        follow_up = self._follow_ups.get(owner)
        is_done_by_saving = follow_up is not None and follow_up.serves(target, job)
        result = self.wait_for_save(owner, report, cancel, now=not is_done_by_saving)
        if result and is_done_by_saving:
            return result
        run, likely = JobRun(job, report, cancel), job.history if isinstance(job, Resume) else None
        with cancellable(report, cancel), self._unpacking_ahead(target, likely):
            self._queue_and_run(target, run)
        return run.result

    def _after_earlier_work(self, target: Target, request: Request) -> Request:
        """End the saving of the chat's last turn, and tell the request how long that took."""
        history, back_to_back = request.history, request.reply_tag is None
        if follow_up := self._follow_ups.get(history.policy.owner):
            back_to_back |= follow_up.make_way_for(target, history)
        delay = self._delays.pop(history.policy.owner, None)
        delay = delay if delay and delay.has_just_ended else None
        return replace(request, delay=delay, back_to_back=back_to_back)

    def _reply(self, responder: Responder, request: Request, attempt: Request) -> bool:
        """One attempt at the request. Its slot is released, or passes to the follow-up."""
        outcome, engine = request.outcome, responder.head.engine
        outcome.model, outcome.model_path = engine.about.model, engine.model_path
        started = request.delay.since if request.delay else time.monotonic()
        is_complete = was_stopped = False
        try:
            if request.history.tools:
                require_tool_support(engine)
            attempt = with_defaults(replace(attempt, started=started), engine)
            is_complete = responder.reply(check_images(engine, attempt))
            if is_complete and (notice := thinking_notice(engine, request)):
                self._connector.tell_once(request.report, notice)
        except BaseException as error:
            # A chat goes on from a reply that was stopped. A failure leaves the slot unknown.
            was_stopped = outcome.has_output and not isinstance(error, KvchatError)
            raise
        finally:
            if (is_complete or was_stopped) and (answered := request.next_history(was_stopped)):
                save = partial(self._save_turn, responder)
                follow_up = FollowUp(self._home, responder.head, SaveTurn(answered), save)
                self._follow_ups[answered.policy.owner] = follow_up
            else:
                responder.release()
        return is_complete

    def _save_turn(self, responder: Responder, run: JobRun) -> None:
        """Runs on the follow-up's thread."""
        try:
            # A save is never worth starting an engine for, or replacing another chat's.
            if not is_up(self._home, responder.head.engine):
                raise EngineError("the engine has stopped")
            if responder.save_turn(run):
                return
        finally:
            responder.release()
            self._delays[run.job.history.policy.owner] = run.delay
        self._queue_and_run(responder.head.target, run)

    def _queue_and_run(self, target: Target, run: JobRun) -> None:
        recovery = EngineRecovery(self._home, self._connector, target)
        while True:
            images = run.job.has_images
            try:
                with self._connector.queue_head(
                    target, run.report, run.cancel, images, background=True
                ) as head:
                    run.cancel.check()
                    return responder_at(head, self._cache, images).prepare(run)
            except Rejoin:
                continue
            except ConnectionLost as error:
                if isinstance(run.job, SaveTurn):
                    raise
                recovery.after_job_failed(error)
            finally:
                self._delays[run.job.history.policy.owner] = run.delay

    def _unpacking_ahead(
        self, target: Target, history: History | None
    ) -> AbstractContextManager[None]:
        """Unpack the likely checkpoint while the model loads and the prompt is tokenised."""
        checkpoint = None
        if history and not isinstance(target, ServerTarget):
            state = running_engine(self._home)
            if not (state and is_resident(self._run.slots, state.instance, history.policy.owner)):
                signature = known_signature(self._home, target)
                checkpoint = likely_checkpoint(self._cache.boundary_index, signature, history)
        staging = Staging(self._run.staging, self._cache.client, own=True)
        return self._cache.unpacker.ahead(checkpoint, staging)

    # Engines

    def engine(
        self, target: Target, report: Report, cancel: Cancel, images: bool = False
    ) -> Engine:
        """The target's engine, started if need be. With `images`, it has the model's projector."""
        with self._connector.queue_head(target, report, cancel, images) as head:
            return head.engine

    def restart(self, target: Target, report: Report, cancel: Cancel) -> None:
        """Make the engine forget all that it holds, once no reply is in progress."""
        with self._connector.queue_head(target, report, cancel) as head:
            head.reset_engine()

    def server_models(self, target: Target) -> list[str]:
        """The names that a server lists. Empty for kvchat's own engine."""
        return server_models(target, Cancel()) if isinstance(target, ServerTarget) else []

    def last_engine(self, target: Target) -> Engine | None:
        """The engine that last served the target. It may have stopped since."""
        return self._connector.last_engine(target)

    def model_defaults(self, target: Target, history: History) -> dict[str, float]:
        """What the model's defaults set for this history. Empty until its engine has been seen."""
        engine = self.last_engine(target)
        return default_settings(engine, history) if engine else {}

    def thinking_control(self, target: Target) -> ThinkingControl | None:
        """None if the model's template is not known."""
        engine = self.last_engine(target)
        return thinking_control(engine.template) if engine and engine.template else None

    def count_tokens(self, target: Target, text: str) -> int | None:
        """None if no engine is at hand that can tell."""
        with suppress(KvchatError):
            if engine := self._connector.answering_engine(target):
                return len(engine.api.tokenize(text.encode(errors="replace").decode()))
        return None

    def count_image_tokens(self, target: Target, image: Image) -> int | None:
        """None if no engine is at hand that has the model's projector and can tell."""
        with suppress(KvchatError):
            engine = self._connector.answering_engine(target)
            if engine and engine.vision and engine.projector_token:
                return engine.vision.count(engine.api, image)
        return None

    def sampler_defaults(self, target: Target) -> dict[str, float]:
        """The numbers that the engine samples with unless told otherwise, if it is at hand."""
        with suppress(KvchatError, LookupError, TypeError, AttributeError):
            if engine := self._connector.answering_engine(target):
                values = engine.api.props()["default_generation_settings"]["params"]
                return {k: v for k, v in values.items() if isinstance(v, int | float)}
        return {}

    # Checkpoints. These calls need no engine.

    def coverage(self, target: Target, history: History) -> Coverage | None:
        """None for a server that keeps no checkpoints, or has not been seen."""
        index = self._cache.boundary_index
        if isinstance(target, ServerTarget):
            return coverage(index, server_signature(target), history)
        return coverage(index, known_signature(self._home, target), history) or Coverage({})

    def tags(self, owner: str) -> set[str]:
        """The tags of the messages at which an owner keeps a boundary."""
        return self._cache.boundary_index.tags(owner)

    def pin(self, owner: str, tags: Collection[str]) -> None:
        """Name the owner's boundaries that eviction should keep longest."""
        self._cache.boundary_index.pin(owner, tags)

    def share(self, owner: str, new_owner: str, tags: Collection[str]) -> None:
        self._cache.boundary_index.share(owner, new_owner, tags)

    def forget(self, deletions: Deletions) -> None:
        """Erase owners' tokens from the cache: all (None), or those at the messages with some tags.

        Raises CacheError. Any later call finishes what a failed one left, even with no deletions.
        """
        for owner, tags in deletions.items():
            if tags is None and (follow_up := self._follow_ups.pop(owner, None)):
                follow_up.abandon(wait=True)
        try:
            if deletions:
                self._cache.finish()
                sweep(self._run.staging, self._run.clients)
                forget_owners(self._run.path, deletions)
        except OSError as error:
            raise CacheError(f"a slot's record could not be written ({error.strerror})") from error
        finally:
            self._cache.store.release(deletions)

    def forget_all_but(self, owners: Callable[[], Collection[str]], group: str = "") -> None:
        """Erase the group's other owners, unless another process is alive and may need them."""
        if present(self._run.clients) == [self._presence.name]:
            unknown = self._cache.boundary_index.owners(group).difference(owners())
            self._cache.store.release(dict.fromkeys(unknown), thorough=False)

    def owners_by_tag(self, group: str, tag_starts: Collection[str]) -> dict[str, str]:
        """Who in the group keeps each boundary whose tag, up to its dot, is among `tag_starts`."""
        return self._cache.boundary_index.owners_by_tag(group, tag_starts)

    def retire(self, group: str, keep: int) -> None:
        """Let eviction spare the ends of only this many of the group's owners, the latest."""
        self._cache.boundary_index.retire(group, keep)

    def write_bundle(
        self, owner: str, tags: Collection[str], bundle: zipfile.ZipFile
    ) -> StatesManifest:
        """Add the states with these tags to a zip. Raises CacheError."""
        return write_states(self._cache.store, owner, tags, bundle)

    def read_bundle(
        self, path: Path, manifest: StatesManifest, owner: str, scope: str, report: Report
    ) -> None:
        """Verify a bundle's states, and store them for `owner` alone. Raises CacheError."""
        with cancellable(report, Cancel()):
            read_states(self._cache.store, path, manifest, owner, scope, report)

    def cache_stats(self) -> CacheStats:
        return self._cache.store.stats()

    def clear_cache(self) -> None:
        self.finish_saves()
        self._cache.store.clear()

    # Ending

    def finish_saves(self, report: Report = ignore) -> None:
        """Wait until the last turn of every chat is on disk."""
        with cancellable(report, Cancel()):
            for owner, follow_up in list(self._follow_ups.items()):
                follow_up.finish(report)
                self._follow_ups.pop(owner, None)
            self._cache.finish()

    def save_stopped_reads(self, target: Target) -> None:
        """Save what stopped requests had read. Otherwise that waits for the slot's next user."""
        if engine := self._connector.answering_engine(target):
            with suppress(EngineError), idle_slots(engine) as slots:
                for slot in slots:
                    save_unsaved(self._cache, slot)

    def close(self) -> None:
        """Give up whatever `finish_saves` has not finished."""
        for follow_up in self._follow_ups.values():
            follow_up.abandon()
        self._cache.packer.abandon()
        self._presence.close()
