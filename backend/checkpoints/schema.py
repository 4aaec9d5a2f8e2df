"""The tables of the index, and the migration from those of 0.1.0 and 0.2.0."""

import sqlite3

from kvchat.backend.checkpoints.records import BoundaryKind

VERSION = 2
_TABLES = """
CREATE TABLE IF NOT EXISTS spaces (key TEXT PRIMARY KEY, fingerprint TEXT, can_cut_back INT);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS checkpoints (
    id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT, digest TEXT, length INT, size INT,
    checksum BLOB, parent INT, ready INT, remote_name TEXT, used_at REAL, UNIQUE (key, digest));
CREATE INDEX IF NOT EXISTS checkpoints_by_parent ON checkpoints (parent);
CREATE TABLE IF NOT EXISTS contents (id INTEGER PRIMARY KEY, tokens BLOB, runs BLOB);
-- `holders` sums the ids of the checkpoints that use a chunk: with one use, it names the user.
CREATE TABLE IF NOT EXISTS chunks (
    id INTEGER PRIMARY KEY, digest BLOB, length INT, pack INT, start INT, uses INT, holders INT);
CREATE TABLE IF NOT EXISTS packs (id INTEGER PRIMARY KEY AUTOINCREMENT, size INT);
-- A mark is a boundary of one owner. `tag` names its message, and `kind` is a BoundaryKind's name.
CREATE TABLE IF NOT EXISTS marks (
    owner TEXT, key TEXT, context TEXT, tag TEXT, kind TEXT, position INT, owner_group TEXT,
    length INT, digest TEXT, latest INT DEFAULT 0, fate TEXT,
    PRIMARY KEY (owner, key, context, tag, kind, position)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS marks_by_state ON marks (key, digest, owner_group);
CREATE TABLE IF NOT EXISTS pins (owner TEXT, tag TEXT, PRIMARY KEY (owner, tag)) WITHOUT ROWID;
"""
# Version 1 of the index ended a tag with its kind. Bundles still do.
TAG_SUFFIXES = {
    BoundaryKind.ATTACHMENTS: "/material",
    BoundaryKind.RETRY: "/retry",
    BoundaryKind.RETRY_BASE: "/read",
    BoundaryKind.CONTINUE: "/continue",
    BoundaryKind.STEP: "/step",
    BoundaryKind.PROGRESS: "/partial",
    BoundaryKind.MESSAGE: "",
}


def split_suffixed_tag(tag: str) -> tuple[str, BoundaryKind]:
    """The message's tag and the kind: "m1/retry" gives "m1" and RETRY."""
    kind = next(kind for kind, suffix in TAG_SUFFIXES.items() if tag.endswith(suffix))
    return tag.removesuffix(TAG_SUFFIXES[kind]), kind


def version_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def bring_up_to_date(db: sqlite3.Connection) -> None:
    """Create the tables or migrate them, in one transaction. A later version's are left alone."""
    if version_of(db) >= VERSION:
        return
    db.execute("PRAGMA auto_vacuum = FULL")
    db.execute("BEGIN IMMEDIATE")
    # Another process may have done the work while this one waited for the lock.
    if (version := version_of(db)) < VERSION:
        if version == 1:
            _migrate_version_1(db)
        else:
            _create_tables(db)
        db.execute(f"PRAGMA user_version = {VERSION}")
    db.execute("COMMIT")


def _create_tables(db: sqlite3.Connection) -> None:
    # `executescript` would commit the caller's transaction.
    for statement in _TABLES.split(";"):
        db.execute(statement)


def _migrate_version_1(db: sqlite3.Connection) -> None:
    """Tables are copied and not altered, since the check for damage compares their SQL."""
    db.execute("DROP INDEX marks_by_state")
    db.execute("ALTER TABLE marks RENAME TO old_marks")
    db.execute("ALTER TABLE checkpoints RENAME TO old_checkpoints")
    _create_tables(db)
    db.execute(
        "INSERT INTO checkpoints SELECT id, key, digest, length, size, checksum, parent, ready, "
        "remote_name, used_at FROM old_checkpoints"
    )
    old_marks = "SELECT owner, key, context, tag, length, digest, latest, fate FROM old_marks"
    for owner, key, context, suffixed_tag, length, *rest in db.execute(old_marks).fetchall():
        tag, kind = split_suffixed_tag(str(suffixed_tag))
        position = length if kind is BoundaryKind.PROGRESS else 0
        group = "served" if str(owner).startswith("serve:") else ""
        db.execute(
            "INSERT INTO marks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (owner, key, context, tag, kind.name, position, group, length, *rest),
        )
    db.execute("DROP TABLE old_marks")
    db.execute("DROP TABLE old_checkpoints")
