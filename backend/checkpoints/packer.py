"""Packing saved states on a thread, so that the slot is held only for the engine's own write."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.lookup import Keepers
from kvchat.backend.checkpoints.records import BoundaryId, CacheError, CacheNamespace
from kvchat.backend.checkpoints.staging import discard, is_in_ram
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.errors import Cancelled
from kvchat.backend.events import Event, Waiting
from kvchat.backend.tokens import Tokens, common_length
from kvchat.backend.waiting import POLL_SECONDS, Wait, cancellable

# Resolves to None once the checkpoint is stored, or else to the reason why it is not.
PendingSave: TypeAlias = Future[str | None]

# Each waiting file is a whole state, perhaps in RAM.
_MOST_WAITING = 2
_LONGEST_PAUSE_SECONDS = 5
_USUAL_WAIT = "a checkpoint to be written"


class _Job(NamedTuple):
    key: str
    boundary_id: BoundaryId
    tokens: Tokens
    done: PendingSave


class Packer:
    """Owns the state files that the engine has written, until they are in the store."""

    def __init__(self, store: CheckpointStore, log_error: Callable[[Exception], None]) -> None:
        self._store = store
        self._log_error = log_error
        self._thread = ThreadPoolExecutor(1, "kvchat-packer")
        self._cancel = Cancel()
        self._jobs: list[_Job] = []
        self._guard = threading.Lock()
        # For each reply that waits for its first token: until when packing holds back.
        self._pauses: dict[object, float] = {}
        self._waiting_for = _USUAL_WAIT

    def submit(
        self,
        namespace: CacheNamespace,
        boundary_id: BoundaryId,
        tokens: Tokens,
        file: Path,
        chunk_size: int,
    ) -> PendingSave:
        """Take over `file`."""
        with self._guard:
            done = self._thread.submit(self._pack, namespace, boundary_id, tokens, file, chunk_size)
            waiting = (job for job in self._jobs if not job.done.done())
            self._jobs = [*waiting, _Job(namespace.key, boundary_id, tokens, done)]
        self._wait(self._jobs[:-_MOST_WAITING])
        return done

    def finish(self) -> None:
        """Wait until all that was submitted can be found."""
        self._wait(self._jobs)

    def abandon(self) -> None:
        """Give up what is not yet stored, for good."""
        self._cancel.stop()

    def covered(self, namespace: CacheNamespace, keepers: Keepers, target: Tokens) -> int:
        """How many tokens of `target` the states that are still being packed will give."""
        return max((_usable(job, namespace, keepers, target) for job in self._jobs), default=0)

    def wait_for(
        self, namespace: CacheNamespace, keepers: Keepers, target: Tokens, held: int
    ) -> None:
        """Wait only for the states that would give more of `target` than the `held` tokens."""
        self._wait([job for job in self._jobs if _usable(job, namespace, keepers, target) > held])

    def describe_wait(self) -> str:
        return self._waiting_for

    @contextmanager
    def paused(self) -> Iterator[Callable[[], object]]:
        """Leave the cores to the engine. Yields a function that ends this one pause early."""
        pause = object()
        self._pauses[pause] = time.monotonic() + _LONGEST_PAUSE_SECONDS
        try:
            yield lambda: self._pauses.pop(pause, None)
        finally:
            self._pauses.pop(pause, None)

    def _wait(self, jobs: list[_Job]) -> None:
        waiting = Wait(self.describe_wait, preemptible=False)
        while wait([job.done for job in jobs], timeout=POLL_SECONDS).not_done:
            self._pauses.clear()
            waiting.check()

    def _between_chunks(self) -> None:
        while self._pauses and time.monotonic() < max(self._pauses.copy().values(), default=0):
            time.sleep(POLL_SECONDS)
        self._cancel.check()

    def _note_wait(self, event: Event) -> None:
        if isinstance(event, Waiting):
            self._waiting_for = event.what

    def _pack(
        self,
        namespace: CacheNamespace,
        boundary_id: BoundaryId,
        tokens: Tokens,
        file: Path,
        chunk_size: int,
    ) -> str | None:
        with cancellable(self._note_wait, self._cancel):
            try:
                # A file on disk must be gone before the system gets round to writing it out.
                between = self._between_chunks if is_in_ram(file) else self._cancel.check
                self._store.add_file(namespace, boundary_id, tokens, file, chunk_size, between)
                return None
            except Cancelled:
                return "kvchat ended before the state was stored"
            except CacheError as error:
                reason = error.problem
            except OSError:
                reason = "the saved state vanished"
            except Exception as error:
                # Nobody may ever ask for this result, so the failure must leave a trace here.
                self._log_error(error)
                reason = "storing the state failed unexpectedly; `kvchat doctor` names the log"
            finally:
                self._waiting_for = _USUAL_WAIT
                discard(file)
            self._store.boundary_index.explain(namespace, tokens, reason)
            return reason


def _usable(job: _Job, namespace: CacheNamespace, keepers: Keepers, target: Tokens) -> int:
    if job.done.done() or job.key != namespace.key:
        return 0
    shared = common_length(job.tokens, target)
    is_kept = keepers.include(job.boundary_id.group, job.boundary_id.owner)
    can_cut_back = is_kept and namespace.can_cut_back and not namespace.is_exact
    return shared if shared == len(job.tokens) or can_cut_back else 0
