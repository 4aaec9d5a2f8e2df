"""Keeping the packs within the disk budget. The caller holds the cache's lock."""

import shutil
import sqlite3
from contextlib import suppress
from pathlib import Path

from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.eviction import next_victim
from kvchat.backend.checkpoints.index import Index
from kvchat.backend.checkpoints.packs import Packs, Stored
from kvchat.backend.checkpoints.records import EVICTED

_DEFAULT_BYTES = 20 * 10**9
_LARGEST_PACK = 256 * 2**20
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


class Budget:
    def __init__(self, index: Index, packs: Packs, limit: int) -> None:
        self._index = index
        self._packs = packs
        self._limit = limit
        self.pack_size = min(max(limit // 16, _SLACK_BYTES), _LARGEST_PACK)

    def room(self) -> int:
        """Bytes for chunks, after the index, its journal, and a copy of one pack."""
        index = self._index.path.stat().st_size if self._index.path.exists() else 0
        return self._limit - self.pack_size - 2 * index - _SLACK_BYTES

    def enforce(self, newcomer: int | None = None) -> None:
        """Evict and rewrite until the packs, with the chunks still to be written, fit."""
        room = max(self.room(), 0)
        with self._index.transaction() as db:
            unwritten = _total(db, "SELECT sum(length) FROM chunks WHERE pack IS NULL")
            if _total(db, "SELECT sum(size) FROM packs") + unwritten <= room:
                return
            while (live := _total(db, "SELECT sum(length) FROM chunks")) > room * _LOW_WATER:
                victim = next_victim(ledger.held(db))
                if live <= room and (victim.latest or victim.pinned or victim.id == newcomer):
                    break
                ledger.drop(db, victim.id, EVICTED)
            spare = room - _total(db, "SELECT sum(length) FROM chunks")
        self.rewrite(tolerated=spare // 4)

    def rewrite(self, tolerated: int = 0) -> None:
        """Copy the live chunks out of packs until at most `tolerated` dead bytes are left."""
        with self._index.transaction(write=False) as db:
            live = dict(db.execute("SELECT pack, sum(length) FROM chunks GROUP BY pack"))
            packs = db.execute("SELECT id, size FROM packs").fetchall()
        dead = {pack: size - live.get(pack, 0) for pack, size in packs}
        for pack, size in sorted(packs, key=lambda row: live.get(row[0], 0) / max(row[1], 1)):
            if sum(dead.values()) <= tolerated and size:
                return
            self._empty(pack)
            del dead[pack]

    def _empty(self, pack: int) -> None:
        source, places = self._packs.path(pack), []
        with self._index.transaction(write=False) as db:
            query = "SELECT id, digest, length, pack, start FROM chunks WHERE pack = ? ORDER BY 5"
            chunks = [Stored(*row) for row in db.execute(query, (pack,))]
            newest = self._packs.newest(db)
        if chunks:
            places = self._packs.append(newest, source, chunks, self.pack_size)
        with self._index.transaction() as db:
            self._packs.commit(db, places)
            db.execute("DELETE FROM packs WHERE id = ?", (pack,))
        source.unlink(missing_ok=True)


def _total(db: sqlite3.Connection, query: str) -> int:
    return int(db.execute(query).fetchone()[0] or 0)
