"""Keeping the packs within the disk budget. The caller holds the cache's lock."""

import shutil
import sqlite3
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.eviction import next_victims
from kvchat.backend.checkpoints.index import Index
from kvchat.backend.checkpoints.packs import Packs, Stored
from kvchat.backend.checkpoints.records import EVICTED, NO_ROOM_FOR_PILE, PILE_AT_LIMIT, CacheError

_DEFAULT_BYTES = 20 * 10**9
_LARGEST_PACK = 256 * 2**20
_LARGEST_CHUNK = 8 * 2**20
_SLACK_BYTES = 64 * 1024
# Freeing a little more than is needed spares the next saves from rewriting packs.
_LOW_WATER = 0.9


def bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.glob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


def default_budget(folder: Path) -> int:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return min(_DEFAULT_BYTES, (shutil.disk_usage(existing).free + bytes_in(folder)) // 4)


def largest_chunk(limit: int) -> int:
    """Several chunks must fit in a pack, or rewriting one would overstep the budget."""
    return min(_pack_size(limit) // 2, _LARGEST_CHUNK)


def _pack_size(limit: int) -> int:
    return min(max(limit // 16, _SLACK_BYTES), _LARGEST_PACK)


def live_bytes(db: sqlite3.Connection) -> dict[int, int]:
    """The bytes of each pack that some checkpoint uses."""
    return dict(db.execute("SELECT pack, sum(length) FROM chunks GROUP BY pack"))


class Budget:
    def __init__(self, index: Index, packs: Packs, limit: int) -> None:
        self._index = index
        self._packs = packs
        self._limit = limit
        self.pack_size = _pack_size(limit)

    def room(self) -> int:
        """Bytes for chunks, after the index, its journal, and a copy of one pack."""
        index = self._index.path.stat().st_size if self._index.path.exists() else 0
        return self._limit - self.pack_size - 2 * index - _SLACK_BYTES

    def check_room_for_pile(self, db: sqlite3.Connection) -> None:
        """Raises CacheError if a pile's state, which has just been entered, must not be stored.

        Each question goes through a pile in the same order. Evicting its first files to store its
        last ones would leave no checkpoint in place for when its turn comes.
        """
        if ledger.pile_bytes(db) > self._limit // 2:
            raise CacheError(PILE_AT_LIMIT)
        if _total(db, "SELECT sum(length) FROM chunks") > self.room() * _LOW_WATER:
            raise CacheError(NO_ROOM_FOR_PILE)

    def enforce(self, newcomer: int | None = None) -> None:
        """Evict and rewrite until the packs, with the chunks still to be written, fit."""
        room = max(self.room(), 0)
        with self._index.transaction(write=False) as db:
            unwritten = _total(db, "SELECT sum(length) FROM chunks WHERE pack IS NULL")
            if _total(db, "SELECT sum(size) FROM packs") + unwritten <= room:
                return
        while (live := self._evict_some(room, newcomer)) is None:
            pass
        self.rewrite(tolerated=(room - live) // 4)

    def _evict_some(self, room: int, newcomer: int | None) -> int | None:
        """One short transaction's worth. Once there is no more to do, the bytes that are left."""
        with self._index.transaction() as db:
            live = _total(db, "SELECT sum(length) FROM chunks")
            if live <= room * _LOW_WATER:
                return live
            victims = next_victims(ledger.held(db), live - room * _LOW_WATER)
            # What matters goes only when it must, not to reach the low water.
            spare = [v for v in victims if v.pile or not (v.latest or v.pinned or v.id == newcomer)]
            if live <= room and not spare:
                return live
            for victim in spare or victims[:1]:
                ledger.drop(db, victim.id, EVICTED)
        return None

    def rewrite(self, tolerated: int = 0, only: Collection[int] | None = None) -> None:
        """Copy the live chunks out of packs until at most `tolerated` dead bytes are left."""
        with self._index.transaction(write=False) as db:
            live = live_bytes(db)
            sizes = dict(db.execute("SELECT id, size FROM packs"))
        sizes = {pack: size for pack, size in sizes.items() if only is None or pack in only}
        dead = {pack: size - live.get(pack, 0) for pack, size in sizes.items()}
        order = sorted(sizes, key=lambda pack: live.get(pack, 0) / max(sizes[pack], 1))
        if not tolerated and dead.get(newest := max(sizes, default=0)):
            # Chunks are copied into the newest pack. Emptying that later would copy them again.
            order.sort(key=lambda pack: pack != newest and pack in live)
        for pack in order:
            if sum(dead.values()) <= tolerated and sizes[pack]:
                return
            self._empty(pack)
            del dead[pack]

    def free_sparse_packs(self) -> None:
        """Rewrite packs that are over a third dead. That copies at most twice what it frees."""
        with self._index.transaction(write=False) as db:
            live = live_bytes(db)
            sizes = db.execute("SELECT id, size FROM packs").fetchall()
        self.rewrite(only={pack for pack, size in sizes if 3 * live.get(pack, 0) < 2 * size})

    def _empty(self, pack: int) -> None:
        source, places = self._packs.path(pack), []
        with self._index.transaction(write=False) as db:
            query = "SELECT id, digest, length, pack, start FROM chunks WHERE pack = ? ORDER BY 5"
            chunks = [Stored(*row) for row in db.execute(query, (pack,))]
            newest = self._packs.newest(db)
        if chunks:
            target = (pack + 1, 0) if newest[0] == pack else newest
            moved = ((chunk.id, data) for chunk, data in self._packs.read(chunks))
            places = self._packs.append(target, moved, self.pack_size)
        with self._index.transaction() as db:
            self._packs.commit(db, places)
            db.execute("DELETE FROM packs WHERE id = ?", (pack,))
        source.unlink(missing_ok=True)


def _total(db: sqlite3.Connection, query: str) -> int:
    return int(db.execute(query).fetchone()[0] or 0)
