"""Packing saved states on a thread, so that the slot is held only for the engine's own write."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

from kvchat.backend.checkpoints.chunks import cut
from kvchat.backend.checkpoints.records import CacheError, Place, Space
from kvchat.backend.checkpoints.staging import discard
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.tokens import Tokens

# Each waiting file is a whole state, perhaps in RAM.
_MOST_WAITING = 2
_LONGEST_PAUSE_SECONDS = 5


class Packer:
    def __init__(self, store: CheckpointStore) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "kvchat-packer")
        self._jobs: list[Future[str | None]] = []
        self._guard = threading.Lock()
        self._paused_until = 0.0

    def submit(
        self, space: Space, place: Place, tokens: Tokens, file: Path, chunk_size: int
    ) -> "Future[str | None]":
        """Take over `file`. The result is None, or why the state was not kept."""
        with self._guard:
            job = self._thread.submit(self._pack, space, place, tokens, file, chunk_size)
            self._jobs = [*(each for each in self._jobs if not each.done()), job]
        self._wait(self._jobs[:-_MOST_WAITING])
        return job

    def finish(self) -> None:
        """Wait until all that was submitted can be found."""
        self._wait(self._jobs)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the cores to the engine while the user waits for a first token."""
        self._paused_until = time.monotonic() + _LONGEST_PAUSE_SECONDS
        try:
            yield
        finally:
            self.resume()

    def resume(self) -> None:
        self._paused_until = 0.0

    def _wait(self, jobs: "list[Future[str | None]]") -> None:
        if not all(job.done() for job in jobs):
            self.resume()
            wait(jobs)

    def _pause(self) -> None:
        while self._paused_until and time.monotonic() < self._paused_until:
            time.sleep(0.01)

    def _pack(
        self, space: Space, place: Place, tokens: Tokens, file: Path, chunk_size: int
    ) -> str | None:
        try:
            self._store.add(space, place, tokens, file, cut(file, chunk_size, self._pause))
        except (CacheError, OSError) as error:
            reason = error.problem if isinstance(error, CacheError) else "the saved state vanished"
            self._store.marks.explain(space, tokens, reason)
            return reason
        finally:
            discard(file)
        return None
