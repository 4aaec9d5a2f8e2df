"""The checkpoints of a home: found by their tokens, stored once, and checked before use."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from kvchat.backend.cache_policy import PILE_GROUP
from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.assembly import assemble, relative, split_slot_file
from kvchat.backend.checkpoints.boundary_index import BoundaryIndex, put_boundary
from kvchat.backend.checkpoints.budget import (
    Budget,
    bytes_in,
    default_budget,
    largest_chunk,
)
from kvchat.backend.checkpoints.chunks import Piece, checksum, cut, digest, pieces_at
from kvchat.backend.checkpoints.erasure import Deletions, erase, note_pending
from kvchat.backend.checkpoints.index import Index
from kvchat.backend.checkpoints.lookup import ANYONE, Keepers, find, related_states
from kvchat.backend.checkpoints.packs import Packs
from kvchat.backend.checkpoints.records import (
    DAMAGED,
    EVICTED,
    TOO_LARGE,
    BoundaryId,
    BoundaryKind,
    CacheError,
    CacheNamespace,
    Checkpoint,
    Match,
)
from kvchat.backend.checkpoints.slotfile import UnknownLayout, holds
from kvchat.backend.checkpoints.stats import CacheStats, OwnerUsage
from kvchat.backend.checkpoints.usage import usage_by_owner
from kvchat.backend.home import Home
from kvchat.backend.locks import locked
from kvchat.backend.settings import CacheSettings
from kvchat.backend.tokens import Tokens, as_tokens, token_digest


class CheckpointStore:
    """Owns the packs and their index. Writers take one lock; readers take none."""

    def __init__(self, home: Home, settings: CacheSettings) -> None:
        self.settings = settings
        self.index = Index(home.checkpoints)
        self.boundary_index = BoundaryIndex(self.index)
        self.packs = Packs(home.checkpoints)
        # Sound states that an engine turned down. They stay on disk, and a new save replaces them.
        self.refused: set[int] = set()
        # Outside the cache folder, so that deleting the folder cannot let two writers in.
        self._lock = home.run / "checkpoints.lock"
        self._pending_erasure = home.pending_erasure

    @property
    def limit(self) -> int:
        chosen = self.settings.budget
        return default_budget(self.index.folder) if chosen is None else chosen

    def lookup(
        self,
        namespace: CacheNamespace,
        tokens: Tokens,
        keepers: Keepers = ANYONE,
        longest: int | None = None,
    ) -> Match:
        """The checkpoint that gives most of `tokens`, and how far any state agrees with them."""
        with suppress(CacheError):
            if self.index.path.exists():
                with self.index.transaction(write=False) as db:
                    return find(db, namespace, tokens, keepers, longest, self.refused)
        return Match(None, 0)

    def tokens_of(self, checkpoint: Checkpoint) -> Tokens:
        """Not verified. Empty if the checkpoint is gone, or the index cannot be read."""
        with suppress(CacheError), self.index.transaction(write=False) as db:
            return ledger.tokens_of(db, checkpoint.id)
        return as_tokens()

    def add_file(
        self,
        namespace: CacheNamespace,
        boundary_id: BoundaryId,
        tokens: Tokens,
        path: Path,
        cut_size: int,
        between_chunks: Callable[[], None] = lambda: None,
    ) -> None:
        """Store a slot file. `cut_size` is the size of its chunks if its layout is unknown."""
        with self.index.transaction(write=False) as db:
            related = related_states(db, namespace, boundary_id.owner, tokens)
        with self.index.diagnosing():
            relatives = [each for state in related if (each := relative(self.packs, *state))]
        with path.open("rb") as file:
            try:
                largest = largest_chunk(self.limit)
                pieces = split_slot_file(file, relatives, largest, namespace.is_exact)
            except UnknownLayout:
                pieces = pieces_at(file, cut(path, cut_size, between_chunks))
            self.add(namespace, boundary_id, tokens, pieces, between_chunks)

    def add(
        self,
        namespace: CacheNamespace,
        boundary_id: BoundaryId,
        tokens: Tokens,
        pieces: Sequence[Piece],
        between_chunks: Callable[[], None] = lambda: None,
    ) -> None:
        """Store the state that `pieces` make up. Only those that are new are read and written."""
        exists = "SELECT id FROM checkpoints WHERE key = ? AND digest = ?"
        state = (namespace.key, token_digest(tokens))
        with self.writing() as budget:
            distinct = {piece.digest or number: piece.length for number, piece in enumerate(pieces)}
            if sum(distinct.values()) > budget.room():
                raise CacheError(TOO_LARGE, "Raise cache.budget.")
            with self.index.transaction() as db:
                put_boundary(db, namespace, boundary_id, tokens)
                if row := db.execute(exists, state).fetchone():
                    if row[0] not in self.refused:
                        return
                    ledger.drop(db, row[0], None)
                added, novel = _enter(db, namespace, boundary_id, tokens, pieces)
                if boundary_id.group == PILE_GROUP:
                    budget.check_room_for_pile(db)
            budget.enforce(newcomer=added)
            with self.index.transaction(write=False) as db:
                if not db.execute(exists, state).fetchone():
                    raise CacheError(EVICTED)
                newest = self.packs.newest(db)
            # No transaction is open during the copy, so readers never wait for it.
            digests: list[tuple[bytes, int]] = []
            chunks = _read_and_hash(novel, digests, between_chunks)
            places = self.packs.append(newest, chunks, budget.pack_size)
            with self.index.transaction() as db:
                self.packs.commit(db, places)
                db.executemany("UPDATE chunks SET digest = ? WHERE id = ?", digests)
                whole = (chunk.digest for chunk in ledger.chunks_of(db, added))
                ready = "UPDATE checkpoints SET ready = 1, checksum = ? WHERE id = ?"
                db.execute(ready, (checksum(namespace.key, tokens, whole), added))
                ledger.thin_before(db, added, boundary_id, self.settings.min_step)
            if boundary_id.kind is BoundaryKind.STEP:
                budget.free_sparse_packs()

    def fetch(self, checkpoint: Checkpoint, destination: Path, shared_rows: bool = True) -> Tokens:
        """Write a verified state to `destination`, and return its tokens.

        Without `shared_rows`, the file may have a hole where its first cache's rows belong.
        """
        try:
            tokens, _ = self._assemble(checkpoint.id, destination, shared_rows)
            if tokens is None:
                # A writer may have moved its chunks. With the lock held, a failure is real.
                with self.writing():
                    tokens, lost = self._assemble(checkpoint.id, destination, shared_rows)
                    if tokens is None:
                        with self.index.transaction() as db:
                            ledger.drop(db, checkpoint.id, DAMAGED)
                            ledger.drop_users_of(db, lost)
                        raise CacheError(DAMAGED)
        except OSError as error:
            raise CacheError(f"the checkpoint could not be unpacked ({error.strerror})") from error
        self.index.note(
            "UPDATE checkpoints SET used_at = ? WHERE id = ?", time.time(), checkpoint.id
        )
        return tokens

    def release(self, deletions: Deletions, thorough: bool = True) -> None:
        """Forget boundaries, and erase every state that nobody else keeps. Raises CacheError.

        This also finishes any earlier erasure that failed. `thorough` also erases what eviction
        has dropped but left in the packs.
        """
        was_pending = self._pending_erasure.exists()
        if not (was_pending or (deletions and any(self.index.folder.glob("*")))):
            return
        with locked(self._lock, "the cache"):
            if deletions:
                note_pending(self._pending_erasure, deletions)
            try:
                with self._mended() as budget:
                    is_thorough = thorough or was_pending
                    erase(
                        self.index,
                        self.packs,
                        budget,
                        self._pending_erasure,
                        deletions,
                        is_thorough,
                    )
            except CacheError:
                if self.index.path.exists():
                    raise
                # The index was damaged. Without it no byte of the packs can be used again.
                with _as_cache_error():
                    self._remove_files()

    def clear(self) -> None:
        with locked(self._lock, "the cache"):
            self._remove_files()

    def stats(self) -> CacheStats:
        with suppress(CacheError):
            self.release({})
        if bytes_in(self.index.folder) > self.limit:
            with suppress(CacheError), self.writing() as budget:
                budget.enforce()
        rows = self.index.rows(
            "SELECT count(*), sum(size) FILTER (WHERE remote_name IS NULL) "
            "FROM checkpoints WHERE ready"
        )
        stored, whole = rows[0] if rows else (0, 0)
        by_group = self.index.rows(
            "SELECT owner_group, count(DISTINCT id) FROM marks JOIN checkpoints "
            "USING (key, digest) WHERE ready GROUP BY owner_group"
        )
        usage: list[OwnerUsage] = []
        if stored:
            with suppress(CacheError), self.index.transaction(write=False) as db:
                usage = usage_by_owner(db)
        return CacheStats(
            path=self.index.folder,
            bytes=bytes_in(self.index.folder),
            checkpoints=stored,
            budget=self.limit,
            state_bytes=whole or 0,
            tokens_saved=int(self.boundary_index.recall("tokens saved") or 0),
            seconds_saved=float(self.boundary_index.recall("seconds saved") or 0),
            checkpoints_by_group=dict(by_group),
            usage=tuple(usage),
        )

    @contextmanager
    def writing(self) -> Iterator[Budget]:
        """Be the only writer, after clearing away what a killed one left."""
        with locked(self._lock, "the cache"), self._mended() as budget:
            yield budget

    @contextmanager
    def _mended(self) -> Iterator[Budget]:
        with _as_cache_error():
            try:
                with self.index.diagnosing():
                    self._mend()
                    yield Budget(self.index, self.packs, self.limit)
            except OSError:
                with suppress(OSError, CacheError):
                    self._mend()
                raise

    def _remove_files(self) -> None:
        self.index.remove()
        self.refused.clear()
        for path in (*self.index.folder.glob("*.pack"), self._pending_erasure):
            path.unlink(missing_ok=True)

    def _mend(self) -> None:
        with self.index.transaction() as db:
            unfinished = db.execute("SELECT id FROM checkpoints WHERE NOT ready").fetchall()
            for (checkpoint,) in unfinished:
                ledger.drop(db, checkpoint, "saving the checkpoint was cut short")
            ledger.drop_users_of(db, self.packs.mend(db))

    def _assemble(
        self, checkpoint: int, destination: Path, shared_rows: bool
    ) -> tuple[Tokens | None, set[int]]:
        """The state's tokens if all is as it was stored, and the chunks that are not."""
        with self.index.transaction(write=False) as db:
            query = "SELECT key, checksum FROM checkpoints WHERE id = ? AND ready"
            if (row := db.execute(query, (checkpoint,)).fetchone()) is None:
                return None, set()
            tokens, chunks = ledger.tokens_of(db, checkpoint), ledger.chunks_of(db, checkpoint)
        with self.index.diagnosing():
            if checksum(row[0], tokens, (chunk.digest for chunk in chunks)) != row[1]:
                return None, set()
            try:
                lost = assemble(self.packs, chunks, destination, shared_rows)
            except UnknownLayout:
                return None, set()
        return (tokens if not lost and holds(destination, tokens) else None), lost


@contextmanager
def _as_cache_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(f"the cache could not be written ({error.strerror})") from error


def _read_and_hash(
    pieces: dict[int, Piece], digests: list[tuple[bytes, int]], between: Callable[[], None]
) -> Iterator[tuple[int, bytes | bytearray]]:
    """Each piece is read once, and hashed on a second thread while the caller writes it."""
    with ThreadPoolExecutor(1) as hasher:
        for chunk, piece in pieces.items():
            between()
            hashing = hasher.submit(digest, data := piece.read())
            yield chunk, data
            digests.append((hashing.result(), chunk))


def _enter(
    db: sqlite3.Connection,
    namespace: CacheNamespace,
    boundary_id: BoundaryId,
    tokens: Tokens,
    pieces: Sequence[Piece],
) -> tuple[int, dict[int, Piece]]:
    """Enter a checkpoint that is not ready yet. Returns it, and the pieces to write, by chunk."""
    related = related_states(db, namespace, boundary_id.owner, tokens)
    known = {chunk.digest: chunk.id for chunks, _ in related for chunk in chunks}
    # Shareable chunks are numbered upwards and the rest downwards, which keeps a chat's rows in
    # one run of ids, and so in one query.
    lowest, highest = db.execute("SELECT min(id), max(id) FROM chunks").fetchone()
    shareable = count(max(highest or 0, 0) + 1)
    private = count(min(lowest or 0, 0) - sum(not piece.shareable for piece in pieces))
    ids: list[int] = []
    novel: dict[int, Piece] = {}
    for piece in pieces:
        if (chunk := known.get(piece.digest) if piece.digest else None) is None:
            novel[chunk := next(shareable if piece.shareable else private)] = piece
            known[piece.digest or b""] = chunk
        ids.append(chunk)
    rows = ((chunk, piece.length) for chunk, piece in novel.items())
    db.executemany("INSERT INTO chunks VALUES (?, x'', ?, NULL, NULL, 0, 0)", rows)
    size = sum(piece.length for piece in pieces)
    return ledger.insert(db, namespace.key, tokens, ids, size=size, ready=False), novel
