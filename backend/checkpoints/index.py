"""The SQLite file that describes the checkpoints. Like them, it may vanish at any moment."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kvchat.backend.checkpoints.records import CacheError
from kvchat.backend.checkpoints.schema import VERSION, bring_up_to_date, version_of
from kvchat.backend.errors import KvchatError
from kvchat.backend.home import private_folder
from kvchat.backend.waiting import Wait

_UNWRITABLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")
_BUSY = ("SQLITE_BUSY", "SQLITE_LOCKED")
_BUSY_SECONDS = 0.2
# SQLite does not notice damage inside a value, which then fails in the code that uses it.
_SYMPTOMS = (sqlite3.DatabaseError, ValueError, TypeError, OverflowError, LookupError)
_STORED_AS = {"INT": "integer", "INTEGER": "integer", "TEXT": "text", "BLOB": "blob"}
_NULLABLE = ("checksum", "parent", "remote_name", "pack", "start", "fate")
_CUT_ARRAYS = """SELECT 1 FROM checkpoints c LEFT JOIN contents USING (id)
    WHERE length(tokens) IS NOT 4 * c.length OR length(runs) % 16"""


class Index:
    """Owns the index file: its connections, and the decision that it is damaged and must go."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "index.db"
        self.was_damaged = False

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        """A connection of its own each time, so that a deleted folder is simply made again."""
        with self.diagnosing(), closing(self._connect()) as db:
            _when_free(partial(_begin, db, write))
            yield db
            _when_free(partial(db.execute, "COMMIT"))

    @contextmanager
    def diagnosing(self) -> Iterator[None]:
        """Turn a full disk or real damage into CacheError. Any other failure is a bug."""
        try:
            yield
        except _SYMPTOMS as error:
            if _error_name(error).startswith((*_UNWRITABLE, *_BUSY)):
                raise CacheError(f"the cache cannot be written ({error})") from error
            if not _is_damaged(self.path):
                raise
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

    def verify_table(self, db: sqlite3.Connection, table: str) -> None:
        """Inside a transaction: treat the index as damaged unless this table is sound."""
        if db.execute(f"PRAGMA integrity_check({table})").fetchone()[0] != "ok":
            raise sqlite3.DatabaseError(f"the table {table} is damaged")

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
        return sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)


def _begin(db: sqlite3.Connection, write: bool) -> None:
    db.rollback()
    # Every state is checked before use, so nothing here is worth waiting for the disk.
    db.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = ON")
    bring_up_to_date(db)
    db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    # Reading takes the lock now, so that the caller's own statements never wait.
    if version_of(db) != VERSION:
        raise CacheError("the cache is another kvchat version's; `kvchat cache clear` starts anew")


def _when_free(action: Callable[[], object]) -> None:
    """SQLite's own wait for a lock cannot be cancelled, so it is kept short and repeated."""
    wait = Wait(lambda: "the cache's index, which another process is using", preemptible=False)
    while True:
        try:
            action()
            return
        except sqlite3.OperationalError as error:
            if not _error_name(error).startswith(_BUSY):
                raise
            wait.pause()


def _is_damaged(path: Path) -> bool:
    """Whether the file's pages, tables or values are not as kvchat writes them."""
    schema = "SELECT name, sql FROM sqlite_master ORDER BY name"
    try:
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as fresh:
            bring_up_to_date(fresh)
            expected = fresh.execute(schema).fetchall()
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as db:
            return (
                db.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok"
                or db.execute(schema).fetchall() != expected
                or any(db.execute(query).fetchone() for query in _bad_value_queries(db))
            )
    except (sqlite3.DatabaseError, UnicodeError) as error:
        return not _error_name(error).startswith((*_UNWRITABLE, *_BUSY))


def _bad_value_queries(db: sqlite3.Connection) -> Iterator[str]:
    yield _CUT_ARRAYS
    columns = "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c"
    for table, column, declared in db.execute(columns).fetchall():
        if kind := _STORED_AS.get(declared):
            allowed = f"'{kind}', 'null'" if column in _NULLABLE else f"'{kind}'"
            yield f"SELECT 1 FROM {table} WHERE typeof({column}) NOT IN ({allowed})"
        if kind == "text":
            # Fetching text that is not UTF-8 fails.
            db.execute(f"SELECT {column} FROM {table}").fetchall()


def _error_name(error: Exception) -> str:
    return str(getattr(error, "sqlite_errorname", ""))
