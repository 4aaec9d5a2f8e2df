"""Opens, creates and migrates the file, and hands out transactions on it."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, NullPool, QueuePool, create_engine

from kvchat.sessions.errors import StoreError
from kvchat.sessions.store.backups import Backups
from kvchat.sessions.store.failures import DamagedDatabase, Unwritable, explained
from kvchat.sessions.store.files import connect, create_private, maintenance
from kvchat.sessions.store.migrations import APPLICATION_ID, MIGRATIONS, Migration
from kvchat.sessions.store.old_passwords import CLEAN_SINCE_VERSION, remove_passwords

BUSY_SECONDS = 60


class Database:
    """Owns the file's connections. Each transaction has its own, so threads can share this."""

    def __init__(self, path: Path, migrations: Sequence[Migration] = MIGRATIONS) -> None:
        self.path = path
        self.backups = Backups(path)
        self.written = False
        self.damaged = False
        self._migrations = migrations
        # Why the file can only be read, if that is so.
        self._unwritable: StoreError | None = None
        self._watcher: sqlite3.Connection | None = None
        self._watcher_guard = threading.Lock()
        self._engine = create_engine(
            "sqlite://", creator=self._connect, poolclass=QueuePool, max_overflow=-1
        )
        try:
            with explained(path):
                self._open()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._watcher_guard:
            if self._watcher is not None:
                self._watcher.close()
                self._watcher = None
        self._engine.dispose()

    def revision(self) -> int:
        """A number that differs after any commit, by this process or another."""
        # SQLite counts only the commits of other connections, so this one never writes.
        with self._watcher_guard, explained(self.path):
            self._watcher = self._watcher or self._connect()
            return int(self._watcher.execute("PRAGMA data_version").fetchone()[0])

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """A connection with no transaction begun, for statements such as VACUUM."""
        try:
            with explained(self.path), self._engine.connect() as connection:
                yield connection
        except DamagedDatabase:
            self.damaged = True
            raise

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One snapshot, whatever others write meanwhile."""
        with self.connection() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextmanager
    def write(self, flush: bool = False) -> Iterator[Connection]:
        """All or nothing. A commit survives a kill; with `flush`, a power cut as well."""
        if self._unwritable:
            raise self._unwritable
        with self.connection() as connection:
            connection.exec_driver_sql(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
            # SQLite fails a transaction that reads first and then finds another writer ahead of it.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            connection.commit()
            self.written = True

    def _connect(self) -> sqlite3.Connection:
        connection = connect(self.path, BUSY_SECONDS, frozen=self._unwritable is not None)
        try:
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA secure_delete = ON")
            # 16 MB, taken only as needed, so that an import's transaction stays in memory.
            connection.execute("PRAGMA cache_size = -16000")
        except sqlite3.Error:
            # On Windows a damaged file cannot be set aside while it is open.
            connection.close()
            raise
        return connection

    def _open(self) -> None:
        create_private(self.path)
        if self.path.stat().st_size == 0 and self.backups.newest_first():
            raise DamagedDatabase(
                self.path, "it is empty or missing; to start afresh, delete `backups` too"
            )
        try:
            version = self._version()
        except Unwritable as error:
            version = self._open_to_read(error)
        if version < len(self._migrations):
            with maintenance(self.path):
                self._migrate()

    def _open_to_read(self, error: StoreError) -> int:
        """Open without the side files that SQLite normally makes, for a full or read-only disk."""
        log = self.path.with_name(f"{self.path.name}-wal")
        if log.exists() and log.stat().st_size:
            raise error
        self._unwritable = error
        self._engine.dispose()
        self._engine = create_engine("sqlite://", creator=self._connect, poolclass=NullPool)
        if (version := self._version()) < len(self._migrations):
            raise error
        return version

    def _version(self) -> int:
        with self.read() as connection:
            version, owner, schema = (
                int(connection.exec_driver_sql(f"PRAGMA {name}").scalar_one())
                for name in ("user_version", "application_id", "schema_version")
            )
        if (version or schema) and (owner != APPLICATION_ID or version < 1):
            raise DamagedDatabase(self.path, "it is not kvchat's")
        if version > len(self._migrations):
            raise StoreError(
                f"{self.path} was written by a newer kvchat (format {version}; this one reads up "
                f"to {len(self._migrations)}).",
                "Upgrade kvchat. The file was not changed.",
            )
        return version

    def _migrate(self) -> None:
        # Another process may have done it while this one waited for the lock.
        if 0 < (version := self._version()) < len(self._migrations):
            if version < CLEAN_SINCE_VERSION:
                remove_passwords(self.path, self.backups.newest_first(), BUSY_SECONDS)
            self.backups.take(f"version-{version}")
        while (version := self._version()) < len(self._migrations):
            with self.connection() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            with self.write(flush=True) as connection:
                self._migrations[version](connection)
                connection.exec_driver_sql(f"PRAGMA user_version = {version + 1}")
        self.written = False
