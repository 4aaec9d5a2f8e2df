"""Private SQLite files, and locks between processes that the system frees when one dies."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from kvchat.backend.errors import KvchatError
from kvchat.backend.home import private_folder
from kvchat.sessions.errors import StoreError

_MAINTENANCE_SECONDS = 600


def create_private(path: Path) -> None:
    """Make an empty file if there is none. SQLite gives its side files the same mode."""
    try:
        private_folder(path.parent)
    except KvchatError as error:
        raise StoreError(error.problem, error.next_step) from error
    # Never open one that exists: closing it would drop every lock that this process has on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def connect(path: Path, timeout: float = 0, frozen: bool = False) -> sqlite3.Connection:
    """A connection to a file that exists, which begins no transaction by itself."""
    return sqlite3.connect(
        f"{path.absolute().as_uri()}?mode={'ro&immutable=1' if frozen else 'rw'}",
        uri=True,
        timeout=timeout,
        isolation_level=None,
        check_same_thread=False,
    )


def result_code(error: BaseException) -> int:
    """SQLite's primary result code, or 0 for an error that has none."""
    return (getattr(error, "sqlite_errorcode", None) or 0) & 0xFF


def take_lock(path: Path, timeout: float) -> sqlite3.Connection:
    """Lock `path` until the result is closed. SQLite's own locks are portable, and loaded."""
    create_private(path)
    lock = connect(path, timeout)
    try:
        lock.execute("PRAGMA journal_mode = MEMORY")
        lock.execute("BEGIN EXCLUSIVE")
    except BaseException:
        lock.close()
        raise
    return lock


def is_locked(path: Path) -> bool:
    try:
        with closing(connect(path)) as probe:
            probe.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return result_code(error) == sqlite3.SQLITE_BUSY
    return False


@contextmanager
def maintenance(database: Path, wait: bool = True) -> Iterator[None]:
    """One process at a time migrates, backs up, scrubs or recovers."""
    lock = take_lock(database.with_suffix(".lock"), _MAINTENANCE_SECONDS if wait else 0)
    with closing(lock):
        yield
