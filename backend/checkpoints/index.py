"""The SQLite file that describes the checkpoints. Like them, it may vanish at any moment."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from kvchat.backend.checkpoints.records import CacheError
from kvchat.backend.errors import KvchatError
from kvchat.backend.home import private_folder

VERSION = 1
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS spaces (key TEXT PRIMARY KEY, fingerprint TEXT, can_cut_back INT);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS checkpoints (
    id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT, digest TEXT, length INT, size INT,
    checksum BLOB, parent INT, ready INT, partial INT, remote_name TEXT, used_at REAL,
    UNIQUE (key, digest));
CREATE TABLE IF NOT EXISTS contents (id INTEGER PRIMARY KEY, tokens BLOB, runs BLOB);
-- `holders` sums the ids of the checkpoints that use a chunk: with one use, it names the user.
CREATE TABLE IF NOT EXISTS chunks (
    id INTEGER PRIMARY KEY, digest BLOB, length INT, pack INT, start INT, uses INT, holders INT);
CREATE TABLE IF NOT EXISTS packs (id INTEGER PRIMARY KEY AUTOINCREMENT, size INT);
CREATE TABLE IF NOT EXISTS marks (
    owner TEXT, key TEXT, context TEXT, tag TEXT, length INT, digest TEXT,
    latest INT DEFAULT 0, fate TEXT, PRIMARY KEY (owner, key, context, tag)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS marks_by_state ON marks (key, digest);
CREATE TABLE IF NOT EXISTS pins (owner TEXT, tag TEXT, PRIMARY KEY (owner, tag)) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_PASSING = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "index.db"
        self.was_damaged = False

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        """A connection of its own each time, so that a deleted folder is simply made again."""
        try:
            with closing(self._connect()) as db:
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db
                db.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith((*_PASSING, "SQLITE_READONLY")):
                raise CacheError(f"the cache cannot be written ({error})") from error
            self.was_damaged = True
            self.remove()
            raise CacheError("the cache's index was damaged") from error

    def rows(self, sql: str, *values: object) -> Sequence[Any]:
        """A query's rows. An index that cannot be read has none."""
        with suppress(CacheError):
            if self.path.exists():
                with self.transaction(write=False) as db:
                    return db.execute(sql, values).fetchall()
        return []

    def note(self, sql: str, *values: object) -> None:
        """A write whose loss does no harm."""
        with suppress(CacheError), self.transaction() as db:
            db.execute(sql, values)

    def remove(self) -> None:
        for path in (self.path, self.path.with_name("index.db-journal")):
            with suppress(OSError):
                path.unlink()

    def _connect(self) -> sqlite3.Connection:
        try:
            if not self.path.exists():
                private_folder(self.folder)
                self.path.touch(0o600)
        except (OSError, KvchatError) as error:
            raise CacheError(f"the cache folder {self.folder} cannot be written") from error
        db = sqlite3.connect(self.path, timeout=30, isolation_level=None)
        try:
            # Every state is checked before use, so nothing here is worth waiting for the disk.
            db.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = ON")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version == 0:
                db.executescript(_SCHEMA)
            elif version != VERSION:
                raise sqlite3.DatabaseError("the index is from another version")
        except BaseException:
            db.close()
            raise
        return db
