"""The schema, as ordered steps. A released step never changes: append a new one."""

import json
from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from kvchat.sessions.chat.old_runs import with_chat_defaults

Migration = Callable[[Connection], None]

# "kvch", in the file's header.
APPLICATION_ID = 0x6B766368

_VERSION_1 = f"""
PRAGMA application_id = {APPLICATION_ID};

CREATE TABLE chats (
    id TEXT PRIMARY KEY NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    active_message_id TEXT,
    pinned INTEGER NOT NULL,
    cache_scope TEXT,
    title TEXT NOT NULL,
    settings TEXT NOT NULL
);
CREATE INDEX chats_by_age ON chats (updated_at);

CREATE TABLE messages (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    chat_id TEXT NOT NULL REFERENCES chats (id),
    id TEXT NOT NULL,
    parent_id TEXT,
    role TEXT NOT NULL,
    status TEXT NOT NULL,
    owner TEXT,
    created_at REAL,
    label TEXT,
    tool_call_id TEXT,
    first_kept_id TEXT,
    text TEXT NOT NULL,
    reasoning TEXT NOT NULL,
    tool_calls TEXT,
    attachments TEXT,
    UNIQUE (chat_id, id),
    FOREIGN KEY (chat_id, parent_id) REFERENCES messages (chat_id, id)
);
CREATE INDEX messages_in_order ON messages (chat_id);
CREATE INDEX messages_by_parent ON messages (chat_id, parent_id);
CREATE INDEX messages_streaming ON messages (owner) WHERE owner IS NOT NULL;
CREATE INDEX messages_typed ON messages (created_at) WHERE role = 'user';

CREATE TABLE runs (
    message_key INTEGER PRIMARY KEY REFERENCES messages (key) ON DELETE CASCADE,
    model TEXT,
    seed INTEGER,
    prompt_tokens INTEGER,
    reused_tokens INTEGER,
    reprocessed_tokens INTEGER,
    new_tokens INTEGER,
    cache_source TEXT NOT NULL,
    miss_reason TEXT,
    completion_tokens INTEGER,
    finish_reason TEXT,
    ttft_ms REAL,
    tokens_per_second REAL,
    reasoning_ms REAL,
    drafted_tokens INTEGER,
    accepted_tokens INTEGER,
    error TEXT,
    conditions TEXT,
    settings TEXT,
    logprobs TEXT
);

CREATE TABLE drafts (chat_id TEXT PRIMARY KEY NOT NULL, text TEXT NOT NULL);
CREATE TABLE chores (name TEXT PRIMARY KEY NOT NULL);

CREATE VIRTUAL TABLE search_index USING fts5 (
    words,
    content = '',
    columnsize = 0,
    prefix = 1,
    tokenize = "unicode61 remove_diacritics 2 categories 'L* N* Co Mc Mn So'"
)
"""

_VERSION_2 = """
ALTER TABLE chats ADD COLUMN source TEXT;

CREATE TABLE imports (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    imported_at REAL NOT NULL
);

CREATE TABLE import_additions (
    import_id TEXT NOT NULL REFERENCES imports (id) ON DELETE CASCADE,
    chat_id TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
    first_key INTEGER NOT NULL,
    end_key INTEGER NOT NULL,
    leaf_before TEXT,
    updated_at_before REAL,
    edits_digest TEXT NOT NULL
);
CREATE INDEX import_additions_by_import ON import_additions (import_id);
CREATE INDEX import_additions_by_chat ON import_additions (chat_id)
"""

_VERSION_3 = "ALTER TABLE chats ADD COLUMN tools TEXT"

_VERSION_4 = """
CREATE TABLE images (sha256 TEXT PRIMARY KEY NOT NULL, data BLOB NOT NULL);

CREATE TABLE message_images (
    message_key INTEGER NOT NULL REFERENCES messages (key) ON DELETE CASCADE,
    sha256 TEXT NOT NULL REFERENCES images (sha256),
    PRIMARY KEY (message_key, sha256)
);
CREATE INDEX message_images_by_hash ON message_images (sha256)
"""

_VERSION_5 = """
ALTER TABLE messages ADD COLUMN day TEXT;

ALTER TABLE drafts RENAME TO old_drafts;

CREATE TABLE drafts (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    chat_id TEXT NOT NULL,
    text TEXT NOT NULL,
    folds TEXT,
    editing_id TEXT,
    detached TEXT NOT NULL
);
CREATE INDEX drafts_by_chat ON drafts (chat_id);

CREATE TABLE draft_files (
    key INTEGER PRIMARY KEY,
    draft_key INTEGER NOT NULL REFERENCES drafts (key) ON DELETE CASCADE,
    position INTEGER NOT NULL,
    name TEXT NOT NULL,
    attachment TEXT,
    image_data BLOB
);
CREATE INDEX draft_files_by_draft ON draft_files (draft_key);

INSERT INTO drafts (id, chat_id, text, detached)
    SELECT lower(hex(randomblob(6))), chat_id, text, '[]' FROM old_drafts;
DROP TABLE old_drafts
"""


def _script(statements: str) -> Migration:
    def run(connection: Connection) -> None:
        for statement in statements.split(";"):
            connection.exec_driver_sql(statement)

    return run


def _version_5(connection: Connection) -> None:
    """Drafts are whole, messages have days, and runs hold the defaults that shaped a prompt."""
    _script(_VERSION_5)(connection)
    # A damaged row stays as it is, so that it spoils only its own chat.
    runs = """
        SELECT message_key, conditions, coalesce(settings, '{}') FROM runs
        WHERE json_valid(CAST(conditions AS TEXT))
            AND json_valid(CAST(coalesce(settings, '{}') AS TEXT))
    """
    changes = [
        (json.dumps(with_chat_defaults(json.loads(conditions), json.loads(settings))), key)
        for key, conditions, settings in connection.exec_driver_sql(runs)
    ]
    for change in changes:
        connection.exec_driver_sql("UPDATE runs SET conditions = ? WHERE message_key = ?", change)


# A database of version N has had the first N applied.
MIGRATIONS: Sequence[Migration] = (
    *map(_script, (_VERSION_1, _VERSION_2, _VERSION_3, _VERSION_4)),
    _version_5,
)
