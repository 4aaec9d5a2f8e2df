"""What each import added, so that any later process can undo it.

An addition is a run of message keys in one chat. Keys are never given to another message, so the
messages that a chat gains later, from the user or from another import, lie outside the run.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select

from kvchat.sessions.chat.records import OWN_SOURCE, Chat, ChatRecord, ImportSummary
from kvchat.sessions.errors import NotFound
from kvchat.sessions.store import drafts, rows
from kvchat.sessions.store.messages import next_key
from kvchat.sessions.store.tables import (
    chats,
    import_additions,
    imports,
    is_unused_summary,
    messages,
)


@dataclass(frozen=True)
class Reversal:
    """How to take an import back out of one chat."""

    chat_id: str
    # The leaf and date that the chat goes back to. None if the import created it.
    before: tuple[str | None, float] | None
    message_ids: list[str]
    # The user or a later import has built on what was added, so it has to stay.
    in_use: bool


def begin(connection: Connection, import_id: str) -> None:
    """Even an import that adds nothing is listed, or undoing it would undo the one before."""
    values = {"id": import_id, "imported_at": time.time()}
    connection.execute(insert(imports).prefix_with("OR IGNORE"), values)


def note_additions(
    connection: Connection, import_id: str, records: Sequence[ChatRecord], extended: bool = False
) -> None:
    """Call it just before these messages are stored. An `extended` chat is given as it was."""
    values, key = [], next_key(connection)
    for record in records:
        chat, labels = record.chat, [message.label for message in record.messages]
        values.append(
            {
                "import_id": import_id,
                "chat_id": chat.id,
                "first_key": key,
                "end_key": (key := key + len(record.messages)),
                "leaf_before": chat.active_message_id if extended else None,
                "updated_at_before": chat.updated_at if extended else None,
                "edits_digest": _edits_digest(None if extended else chat, labels),
            }
        )
    connection.execute(insert(import_additions), values)


def forget_chat(connection: Connection, chat_id: str) -> None:
    """Put a chat out of reach of every undo."""
    connection.execute(delete(import_additions).where(import_additions.c.chat_id == chat_id))


def forget(connection: Connection, import_id: str) -> None:
    connection.execute(delete(imports).where(imports.c.id == import_id))


def summaries(connection: Connection) -> list[ImportSummary]:
    """The latest first, whatever the clock said."""
    added = import_additions.c
    source = func.coalesce(chats.c.source, OWN_SOURCE)
    counted = select(added.import_id, source, func.count(added.chat_id.distinct()))
    counted = counted.join_from(import_additions, chats, chats.c.id == added.chat_id)
    counts: dict[str, dict[str, int]] = {}
    for import_id, name, count in connection.execute(counted.group_by(added.import_id, source)):
        counts.setdefault(import_id, {})[name] = count
    listed = select(imports.c.id, imports.c.imported_at).order_by(imports.c.key.desc())
    return [
        ImportSummary(
            import_id,
            when,
            sum(counts.get(import_id, {}).values()),
            tuple(counts.get(import_id, ())),
        )
        for import_id, when in connection.execute(listed)
    ]


def find(connection: Connection, prefix: str | None) -> ImportSummary:
    """The one import whose id starts with `prefix`, or without one the latest."""
    known = summaries(connection)
    if not known:
        raise NotFound("There is no import to undo.", "`kvchat delete` removes any chat.")
    matches = (
        known[:1]
        if prefix is None
        else [each for each in known if prefix and each.id.startswith(prefix)]
    )
    if len(matches) != 1:
        raise NotFound(
            f"{prefix!r} is not the id of one import.", "`kvchat import --history` lists them."
        )
    return matches[0]


def reversals(connection: Connection, import_id: str) -> Iterator[Reversal]:
    own = select(import_additions).where(import_additions.c.import_id == import_id)
    by_chat: dict[str, list[Row[Any]]] = {}
    for addition in connection.execute(
        own.order_by(import_additions.c.first_key, import_additions.c.end_key)
    ):
        by_chat.setdefault(addition.chat_id, []).append(addition)
    for chat_id, additions in by_chat.items():
        yield _reversal(connection, chat_id, additions)


def _reversal(connection: Connection, chat_id: str, additions: list[Row[Any]]) -> Reversal:
    chat = rows.chat_from(connection.execute(select(chats).where(chats.c.id == chat_id)).one())
    links = select(messages.c.key, messages.c.id, messages.c.parent_id, messages.c.label)
    links = links.add_columns(is_unused_summary().label("is_unused_summary"))
    stored = connection.execute(
        links.where(messages.c.chat_id == chat_id).order_by(messages.c.key)
    ).all()
    added: set[str] = set()
    in_use = False
    for addition in additions:
        own = [each for each in stored if addition.first_key <= each.key < addition.end_key]
        added.update(each.id for each in own)
        created = chat if addition.updated_at_before is None else None
        in_use |= addition.edits_digest != _edits_digest(created, [each.label for each in own])
    # Merely opening a chat can prepare a summary, so that is no work of the user's.
    others = [each for each in stored if each.id not in added and not each.is_unused_summary]
    if (first := additions[0]).updated_at_before is None:
        draft = drafts.read(connection, chat_id)
        return Reversal(chat_id, None, list(added), in_use or bool(others or draft))
    in_use |= any(each.parent_id in added for each in others)
    # A message added elsewhere since then has given the chat its date.
    used_since = any(each.key >= first.first_key for each in others)
    leaf = first.leaf_before if chat.active_message_id in added else chat.active_message_id
    if leaf not in {each.id for each in others}:
        leaf = others[-1].id if others and leaf else None
    updated_at = chat.updated_at if used_since else first.updated_at_before
    return Reversal(chat_id, (leaf, updated_at), list(added), in_use)


def _edits_digest(chat: Chat | None, labels: Sequence[str | None]) -> str:
    """Covers what a user can write without adding a message. A hash, so that it holds no text."""
    edits = [chat and (chat.title, chat.pinned, chat.settings.system), list(filter(None, labels))]
    return blake2b(rows.to_json(edits).encode(errors="surrogatepass"), digest_size=8).hexdigest()
