"""Unpacking checkpoints for the engine, if possible before a turn asks for them."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.records import Checkpoint
from kvchat.backend.checkpoints.staging import Staging, discard
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.events import ignore
from kvchat.backend.tokens import Tokens
from kvchat.backend.waiting import POLL_SECONDS, Wait, cancellable


class _Early(NamedTuple):
    """A state that is being unpacked before anyone has asked for it."""

    file: Path
    tokens: Future[Tokens]
    cancel: Cancel


class Unpacker:
    """Owns the state files on their way to the engine, and the thread that makes one early."""

    def __init__(self, store: CheckpointStore) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "kvchat-unpacker")
        self._ahead: dict[int, _Early] = {}
        self._guard = threading.Lock()
        self._last_discard: Future[None] | None = None

    @contextmanager
    def ahead(self, checkpoint: Checkpoint | None, staging: Staging) -> Iterator[None]:
        """Unpack a likely checkpoint during the block. A wrong guess is thrown away."""
        early = self._begin(checkpoint, staging) if checkpoint else None
        try:
            yield
        finally:
            # A turn may have taken this file, and another turn may have begun one of its own.
            if checkpoint and early and self._take(checkpoint, only=early):
                self._throw_away(early)

    def give_up(self, checkpoint: Checkpoint) -> None:
        """Stop unpacking a checkpoint early, since the whole state will not be needed."""
        if early := self._take(checkpoint):
            self._throw_away(early)

    @contextmanager
    def unpacked(
        self, checkpoint: Checkpoint, staging: Staging, shared_rows: bool = True
    ) -> Iterator[tuple[Path, Tokens]]:
        """A verified state in the engine's folder, and its tokens. Raises CacheError.

        Without `shared_rows`, the file may have a hole where its first cache's rows belong.
        """
        if shared_rows and staging.own and (early := self._take(checkpoint)):
            try:
                _wait_for(early.tokens)
                yield early.file, early.tokens.result()
            finally:
                self._throw_away(early)
        else:
            file = staging.create(checkpoint.size)
            try:
                yield file, self._store.fetch(checkpoint, file, shared_rows)
            finally:
                self._discard(file)

    def finish(self) -> None:
        """Wait until the states that were read or thrown away are gone."""
        if self._last_discard:
            _wait_for(self._last_discard)

    def _begin(self, checkpoint: Checkpoint, staging: Staging) -> _Early | None:
        with self._guard:
            if checkpoint.id in self._ahead:
                return None
            file, cancel = staging.create(checkpoint.size), Cancel()
            fetching = self._thread.submit(self._fetch, checkpoint, file, cancel)
            early = self._ahead[checkpoint.id] = _Early(file, fetching, cancel)
        return early

    def _fetch(self, checkpoint: Checkpoint, file: Path, cancel: Cancel) -> Tokens:
        with cancellable(ignore, cancel):
            return self._store.fetch(checkpoint, file)

    def _take(self, checkpoint: Checkpoint, only: _Early | None = None) -> _Early | None:
        with self._guard:
            if only and self._ahead.get(checkpoint.id) is not only:
                return None
            return self._ahead.pop(checkpoint.id, None)

    def _throw_away(self, early: _Early) -> None:
        early.cancel.stop()
        self._discard(early.file)

    def _discard(self, file: Path) -> None:
        """Freeing a large file would delay the first token. The thread does it after any fetch."""
        with self._guard:
            self._last_discard = self._thread.submit(discard, file)


def _wait_for(work: Future[Any]) -> None:
    waiting = Wait(lambda: "a checkpoint to be unpacked", preemptible=False, silent_for=5)
    while wait([work], timeout=POLL_SECONDS).not_done:
        waiting.check()
