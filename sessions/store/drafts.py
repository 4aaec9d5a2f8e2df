"""Writes and reads each chat's drafts, within a transaction that the caller holds."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, zip_longest
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from kvchat.sessions.chat.drafts import DraftFile, StoredDraft
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.store.rows import Values, attachment_from, to_json
from kvchat.sessions.store.tables import draft_files, drafts


def read(connection: Connection, chat_id: str) -> list[StoredDraft]:
    """The oldest first."""
    query = select(drafts).where(drafts.c.chat_id == chat_id).order_by(drafts.c.key)
    return [
        StoredDraft(
            text=row.text,
            folds=row.folds and tuple((start, end) for start, end in json.loads(row.folds)),
            files=_read_files(connection, row.key),
            editing_id=row.editing_id,
            detached=tuple(json.loads(row.detached)),
            id=row.id,
        )
        for row in connection.execute(query).all()
    ]


def replace(
    connection: Connection, chat_id: str, old: Sequence[StoredDraft], new: Sequence[StoredDraft]
) -> None:
    """Store `new` in place of whichever of `old` are still stored. Other drafts stay."""
    for before, after in zip_longest(old, new):
        key = before and connection.scalar(select(drafts.c.key).where(drafts.c.id == before.id))
        if key and after and after.files == before.files:
            # Typing must not write a large attachment again and again.
            connection.execute(update(drafts).where(drafts.c.key == key), _values(chat_id, after))
            continue
        if key:
            connection.execute(delete(drafts).where(drafts.c.key == key))
        if after:
            row = _values(chat_id, after) | {"key": key}
            _add_files(connection, connection.execute(insert(drafts), row).lastrowid, after.files)


def remove_all(connection: Connection, chat_id: str) -> None:
    connection.execute(delete(drafts).where(drafts.c.chat_id == chat_id))


def _values(chat_id: str, draft: StoredDraft) -> Values:
    return {
        "id": draft.id,
        "chat_id": chat_id,
        "text": draft.text,
        "folds": None if draft.folds is None else to_json(draft.folds),
        "editing_id": draft.editing_id,
        "detached": to_json(draft.detached),
    }


def _add_files(connection: Connection, draft_key: int, files: Sequence[DraftFile]) -> None:
    """One row for each attachment, or a row without one for a file that is only named."""
    for position, file in enumerate(files):
        row = {"draft_key": draft_key, "position": position, "name": file.name}
        for content in [_content(each) for each in file.attachments] or [{}]:
            connection.execute(insert(draft_files), row | content)


def _read_files(connection: Connection, draft_key: int) -> tuple[DraftFile, ...]:
    query = select(draft_files).where(draft_files.c.draft_key == draft_key)
    rows = connection.execute(query.order_by(draft_files.c.key))
    return tuple(
        DraftFile(name, tuple(_attachment(row) for row in group if row.attachment))
        for (_, name), group in groupby(rows, key=lambda row: (row.position, row.name))
    )


def _content(attachment: Attachment) -> Values:
    values = asdict(attachment)
    image_data = values["image"].pop("data") if attachment.image else None
    return {"attachment": to_json(values), "image_data": image_data}


def _attachment(row: Any) -> Attachment:
    values = json.loads(row.attachment)
    if values["image"]:
        values["image"]["data"] = row.image_data
    return attachment_from(values)
