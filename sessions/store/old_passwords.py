"""Removes the passwords and keys that the Python API of 0.1.0 stored as part of addresses.

This runs before the migration to version 5, because the backup taken for it must not hold them.
It uses only columns that every earlier version has, so it can also clean older backups.
"""

import json
import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from kvchat.sessions.settings.chat_settings import LOCAL_SETTINGS, stored_settings
from kvchat.sessions.settings.validation import without_secrets_in_addresses
from kvchat.sessions.store.files import connect

# A database of this version or a later one holds none.
CLEAN_SINCE_VERSION = 5


def remove_passwords(database: Path, backups: Iterable[Path], timeout: float) -> None:
    for backup in backups:
        # A damaged backup must not keep the chats from opening.
        with suppress(sqlite3.Error, OSError, ValueError):
            before = backup.stat()
            _clean(backup, timeout)
            # A backup's date tells when its content was current.
            os.utime(backup, ns=(before.st_atime_ns, before.st_mtime_ns))
    _clean(database, timeout)


def _clean(path: Path, timeout: float) -> None:
    with closing(connect(path, timeout)) as connection:
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("BEGIN IMMEDIATE")
        chats = "SELECT id, settings FROM chats WHERE json_valid(CAST(settings AS TEXT))"
        for chat_id, text in connection.execute(chats).fetchall():
            settings = json.loads(text)
            if (cleaned := _without_passwords(settings)) != settings:
                change = "UPDATE chats SET settings = ? WHERE id = ?"
                connection.execute(change, (json.dumps(cleaned), chat_id))
        # The error of a reply that broke off quotes the server's address.
        errors = "SELECT message_key, error FROM runs WHERE typeof(error) = 'text'"
        for key, error in connection.execute(errors).fetchall():
            if (public := without_secrets_in_addresses(error)) != error:
                connection.execute("UPDATE runs SET error = ? WHERE message_key = ?", (public, key))
        connection.execute("COMMIT")
        if connection.total_changes:
            # Rows leave copies behind when they move between pages, and the log holds old pages.
            connection.execute("VACUUM")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _without_passwords(settings: dict[str, object]) -> dict[str, object]:
    """The settings, with each that names a host or a file as kvchat reads it today."""
    valid = stored_settings(settings).chosen()
    return {
        name: valid[name] if name in LOCAL_SETTINGS else value
        for name, value in settings.items()
        if name in valid or name not in LOCAL_SETTINGS
    }
