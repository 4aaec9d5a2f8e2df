"""The way in to the store: each read or change of a chat, as one transaction."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Self, TypedDict, Unpack

from sqlalchemy import Connection, delete, literal_column, select, update

from kvchat.backend.errors import Cancelled
from kvchat.backend.home import Home
from kvchat.sessions.arguments import check_type
from kvchat.sessions.chat.drafts import StoredDraft
from kvchat.sessions.chat.filters import ChatFilter
from kvchat.sessions.chat.records import (
    Chat,
    ChatRecord,
    ChatSummary,
    ImportSummary,
    Message,
    SearchHit,
    UndoneImport,
)
from kvchat.sessions.chat.tools import ChatTools
from kvchat.sessions.chat.tree import Tree, is_prepared_summary
from kvchat.sessions.errors import NotFound, StoreError
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.store import chat_rows, drafts, imports, listing, rows, search, tables, upkeep
from kvchat.sessions.store import messages as message_rows
from kvchat.sessions.store.database import Database
from kvchat.sessions.store.replies import RepliesInProgress
from kvchat.sessions.store.tables import chats

# Scrubbing rewrites the file. Past this size the wait would be felt, so it is left for `close`.
SCRUB_AT_ONCE_BYTES = 16_000_000
_NEW_CHAT = ""


class ChatChanges(TypedDict, total=False):
    title: str
    pinned: bool
    settings: ChatSettings
    active_message_id: str | None
    cache_scope: str | None


@dataclass(frozen=True)
class DeletedBranch:
    """What a deletion removed, parents first, and where the active leaf was before and after."""

    messages: list[Message]
    leaf_before: str | None
    leaf_after: str | None


class Store:
    """Owns every chat of one home, and is the truth about them.

    Each change is one transaction, made against what is stored at that moment, so it is safe across
    threads and processes. Failures raise StoreError.
    """

    def __init__(self, home: Home, *, tidy: bool = True) -> None:
        """With `tidy`, closing finishes any scrub and takes the daily backup if it is due."""
        self._tidy = tidy
        self._database = Database(home.database)
        self._replies = RepliesInProgress(self._database, home.data / "writers")
        # Lets a branch that is put back take its old place among its siblings.
        self._deleted_keys: dict[str, dict[str, int]] = {}
        # Lets a chat that is put back keep its draft.
        self._deleted_drafts: dict[str, list[StoredDraft]] = {}
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._tidy &= not isinstance(error, KeyboardInterrupt)
        self.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            # The command's own work is done, so a failure only leaves these for the next exit.
            with suppress(StoreError, Cancelled):
                if self._tidy and not self._database.damaged:
                    self.scrub()
                    upkeep.back_up_if_due(self._database)
        finally:
            self._replies.close()
            self._database.close()

    def wait_until_writable(self) -> None:
        """Return once no other writer holds the database."""
        with self._database.connection() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    def scrub(self) -> None:
        """Wipe deleted text from every file of the store."""
        upkeep.scrub(self._database)

    # Reading

    def load(self, chat_id: str) -> ChatRecord:
        """A whole chat. A reply whose writer has died comes back as interrupted."""
        self._replies.close_abandoned()
        with self._database.read() as connection:
            return _record(connection, chat_id)

    def reload(self, chat_id: str, known: Tree) -> ChatRecord:
        """As `load`, without reading again the messages that `known` holds unchanged."""
        self._replies.close_abandoned()
        with self._database.read() as connection:
            chat = chat_rows.read(connection, chat_id)
            return ChatRecord(chat, message_rows.read_again(connection, chat_id, known))

    def revision(self) -> int:
        """A number that stays the same for as long as no chat changes. It reads no messages."""
        self._replies.close_abandoned()
        return self._database.revision()

    def chat(self, chat_id: str) -> Chat:
        with self._database.read() as connection:
            return chat_rows.read(connection, chat_id)

    def find(self, prefix: str) -> str:
        """The id of the one chat that starts with `prefix`. `last` is the latest."""
        check_type("A chat's id", prefix, str)
        if prefix == "last":
            if (latest := self.latest()) is None:
                raise NotFound("There is no chat yet.", "Start one with `kvchat` or `kvchat ask`.")
            return latest
        matches = [known for known in self.chat_ids() if prefix and known.startswith(prefix)]
        if prefix in matches:
            return prefix
        if len(matches) > 1:
            raise NotFound(f"{len(matches)} chats start with {prefix!r}.", "Give more of the id.")
        if not matches:
            raise chat_rows.not_found(prefix)
        return matches[0]

    def latest(self) -> str | None:
        """The chat used last. One that a wrong clock dated in the future comes after the rest."""
        is_ahead = chats.c.updated_at > time.time() + rows.CLOCK_SLACK_SECONDS
        with self._database.read() as connection:
            newest = select(chats.c.id).order_by(is_ahead, chats.c.updated_at.desc()).limit(1)
            return connection.scalars(newest).first()

    def chat_ids(self) -> set[str]:
        with self._database.read() as connection:
            return set(connection.scalars(select(chats.c.id)))

    def list_chats(
        self, only: ChatFilter | None = None, limit: int | None = None
    ) -> list[ChatSummary]:
        """Pinned chats first, then the newest, then imported ones that have no date."""
        check_type("only", only or ChatFilter(), ChatFilter)
        check_type("limit", limit or 0, int)
        with self._database.read() as connection:
            return listing.summaries(connection, only, limit)

    def sources(self) -> list[str]:
        """The sources of the stored chats, in alphabetical order."""
        with self._database.read() as connection:
            return listing.sources(connection)

    def list_imports(self) -> list[ImportSummary]:
        """The imports that can be undone, the latest first."""
        with self._database.read() as connection:
            return imports.summaries(connection)

    def find_import(self, prefix: str | None = None) -> ImportSummary:
        """The import whose id starts with `prefix`, or else the latest."""
        check_type("An import's id", prefix or "", str)
        with self._database.read() as connection:
            return imports.find(connection, prefix)

    def search(
        self, words: str, limit: int = 50, only: ChatFilter | None = None
    ) -> list[SearchHit]:
        """Messages of any branch that hold all the words, the latest first.

        Those that hold them only in an attachment or a tool's result come after all the others.
        """
        check_type("words", words, str)
        check_type("limit", limit, int)
        self._replies.close_abandoned()
        with self._database.read() as connection:
            in_chats = listing.passes(connection, only) if only else None
            return search.find(connection, words, min(limit, sys.maxsize), in_chats)

    def recent_inputs(self, limit: int = 200) -> list[str]:
        """What the user sent last, newest first and without repeats."""
        columns = tables.messages.c
        # A literal, so that SQLite can tell that the partial index applies.
        typed = select(columns.text).where(columns.role == literal_column("'user'"))
        typed = typed.order_by(columns.created_at.desc(), columns.key.desc()).limit(limit)
        with self._database.read() as connection:
            return [text for text in dict.fromkeys(connection.scalars(typed)) if text]

    def drafts(self, chat_id: str | None) -> list[StoredDraft]:
        """What is unsent in a chat. None stands for the new chat that is not stored yet."""
        with self._database.read() as connection:
            return drafts.read(connection, chat_id or _NEW_CHAT)

    # Writing

    def add_chat(self, record: ChatRecord) -> None:
        with self._database.write() as connection:
            if chat_rows.exists(connection, record.chat.id):
                raise StoreError(f"Chat {record.chat.id} is already stored.", "Open it instead.")
            chat_rows.add(connection, [record])

    def merge_chat(self, record: ChatRecord, import_id: str | None = None) -> int:
        """Add a chat, or only the messages that it lacks. Returns how many were added.

        With an `import_id`, `undo_import` can take them out again.
        """
        return self.merge_chats([record], import_id)[0]

    def merge_chats(self, records: Sequence[ChatRecord], import_id: str | None = None) -> list[int]:
        """`merge_chat` for several, in one transaction."""
        if not records:
            return []
        with self._database.write() as connection:
            if import_id:
                imports.begin(connection, import_id)
            wanted = chats.c.id.in_([record.chat.id for record in records])
            stored = set(connection.scalars(select(chats.c.id).where(wanted)))
            new = {r.chat.id: r for r in reversed(records) if r.chat.id not in stored}
            chat_rows.add(connection, list(reversed(new.values())), import_id)
            return [
                len(record.messages)
                if new.pop(record.chat.id, None)
                else chat_rows.extend(connection, record, import_id)
                for record in records
            ]

    def update_chat(self, chat_id: str, **changes: Unpack[ChatChanges]) -> None:
        """Change only the given fields. The chat keeps its place in the list."""
        with self._database.write() as connection:
            values = rows.chat_values(replace(chat_rows.read(connection, chat_id), **changes))
            if leaf := changes.get("active_message_id"):
                message_rows.require(connection, chat_id, leaf)
            if changes:
                chat_rows.change(connection, chat_id, {name: values[name] for name in changes})

    def change_settings(
        self, chat_id: str, change: Callable[[ChatSettings], ChatSettings]
    ) -> ChatSettings:
        """Apply `change` to the settings as they are stored now, and return the result."""
        with self._database.write() as connection:
            settings = change(chat_rows.read(connection, chat_id).settings)
            chat_rows.change(connection, chat_id, {"settings": rows.to_json(settings.chosen())})
        return settings

    def change_tools(self, chat_id: str, change: Callable[[ChatTools], ChatTools]) -> ChatTools:
        """Apply `change` to the tools as they are stored now, and return the result."""
        with self._database.write() as connection:
            tools = change(chat_rows.read(connection, chat_id).tools)
            chat_rows.change(connection, chat_id, {"tools": rows.tools_value(tools)})
        return tools

    def answering(self, chat_id: str, message_id: str) -> AbstractContextManager[None]:
        """During the block, no process can delete this message or its chat."""
        return self._replies.answering(chat_id, message_id)

    def add_messages(
        self, chat_id: str, messages: Sequence[Message], *, activate: bool = True
    ) -> None:
        """Store them in one transaction, parents first. The last becomes the active leaf."""
        if not messages:
            return
        values: rows.Values = {}
        # Merely opening a chat can prepare a summary, which must not make that chat the latest.
        if not is_prepared_summary(messages[-1]):
            values["updated_at"] = time.time()
        if activate:
            values["active_message_id"] = messages[-1].id
        with self._database.write() as connection:
            if values:
                chat_rows.change(connection, chat_id, values)
            self._add_messages(connection, chat_id, messages)

    def update_stream(self, chat_id: str, message_id: str, text: str, reasoning: str) -> None:
        """Commit a streaming reply's text so far."""
        live = message_rows.at(chat_id, message_id) & (tables.messages.c.status == "streaming")
        with self._database.write() as connection:
            connection.execute(
                update(tables.messages).where(live), {"text": text, "reasoning": reasoning}
            )

    def finish_message(self, chat_id: str, message: Message) -> None:
        """Store a reply's final text, status and run. Its label stays as it is stored."""
        with self._database.write(flush=True) as connection:
            message_rows.finish(connection, chat_id, message)

    def set_label(self, chat_id: str, message_id: str, label: str | None) -> None:
        with self._database.write() as connection:
            message_rows.require(connection, chat_id, message_id)
            labelled = update(tables.messages).where(message_rows.at(chat_id, message_id))
            connection.execute(labelled, {"label": label})

    def save_drafts(
        self, chat_id: str | None, new: Sequence[StoredDraft], replacing: Sequence[StoredDraft] = ()
    ) -> None:
        """Store `new` in place of `replacing`, which the caller last read or stored.

        Drafts that another terminal has stored since are kept too. If another terminal has deleted
        the chat, `new` goes to the new chat.
        """
        key = chat_id or _NEW_CHAT
        with self._database.write() as connection:
            if key != _NEW_CHAT and not chat_rows.exists(connection, key):
                if key in self._deleted_drafts:
                    return
                key = _NEW_CHAT
            drafts.replace(connection, key, replacing, new)

    # Deleting, and undoing it

    def delete_branch(self, chat_id: str, message_id: str) -> DeletedBranch:
        """Delete a message and all that is stored below it, whoever added it."""
        with self._database.write(flush=True) as connection:
            before = after = chat_rows.read(connection, chat_id).active_message_id
            message_rows.require(connection, chat_id, message_id)
            tree = Tree(message_rows.read(connection, chat_id))
            removed = self._remove(connection, chat_id, [message_id])
            if before in removed:
                after = tree.leaf_without(message_id)
                chat_rows.change(connection, chat_id, {"active_message_id": after})
        self._deleted_keys.setdefault(chat_id, {}).update(removed)
        self._scrub_if_quick()
        return DeletedBranch([each for each in tree if each.id in removed], before, after)

    def restore_branch(self, chat_id: str, branch: DeletedBranch) -> None:
        """Put back the messages that are missing, and the active leaf unless it has moved since."""
        with self._database.write() as connection:
            values: rows.Values = {"updated_at": time.time()}
            leaf = chat_rows.read(connection, chat_id).active_message_id
            stored = message_rows.ids(connection, chat_id)
            missing = [each for each in branch.messages if each.id not in stored]
            self._add_messages(connection, chat_id, missing)
            if leaf == branch.leaf_after and any(each.id == branch.leaf_before for each in missing):
                values["active_message_id"] = branch.leaf_before
            chat_rows.change(connection, chat_id, values)

    def delete_chat(self, chat_id: str) -> ChatRecord:
        """Returns all that was deleted, for `restore_chat`."""
        with self._database.write(flush=True) as connection:
            record = _record(connection, chat_id)
            draft = drafts.read(connection, chat_id)
            self._remove_chat(connection, chat_id)
        self._deleted_keys.pop(chat_id, None)
        self._deleted_drafts[chat_id] = draft
        self._scrub_if_quick()
        return record

    def delete_chats(self, chat_ids: Sequence[str]) -> None:
        """Delete all of them for good, or none if one is missing or is being answered."""
        with self._database.write(flush=True) as connection:
            for chat_id in dict.fromkeys(chat_ids):
                self._remove_chat(connection, chat_rows.read(connection, chat_id).id)
        self._scrub_if_quick()

    def undo_import(self, import_id: str) -> UndoneImport:
        """Remove what an import added, except from chats in which something has built on it."""
        with self._database.write(flush=True) as connection:
            undone = UndoneImport(imports.find(connection, import_id).id, [], [], [])
            for reversal in imports.reversals(connection, undone.id):
                chat_id = reversal.chat_id
                if reversal.in_use:
                    undone.kept.append(chat_id)
                elif reversal.before is None:
                    self._remove_chat(connection, chat_id)
                    undone.deleted.append(chat_id)
                else:
                    self._remove(connection, chat_id, reversal.message_ids)
                    leaf, updated_at = reversal.before
                    chat_rows.change(
                        connection, chat_id, {"active_message_id": leaf, "updated_at": updated_at}
                    )
                    undone.reverted.append(chat_id)
            imports.forget(connection, undone.id)
        self._scrub_if_quick()
        return undone

    def restore_chat(self, record: ChatRecord) -> None:
        """Put a deleted chat back with its draft. If it was imported again, add what that lacks."""
        chat_id = record.chat.id
        with self._database.write() as connection:
            if chat_rows.exists(connection, chat_id):
                chat_rows.extend(connection, record)
                imports.forget_chat(connection, chat_id)
            else:
                chat_rows.add(connection, [record])
                drafts.replace(connection, chat_id, (), self._deleted_drafts.get(chat_id, ()))
        self._deleted_drafts.pop(chat_id, None)

    def _add_messages(
        self, connection: Connection, chat_id: str, messages: Sequence[Message]
    ) -> None:
        parents = {message.parent_id for message in messages} - {each.id for each in messages}
        keys = [message_rows.require(connection, chat_id, each) for each in filter(None, parents)]
        # A child's key must follow its parent's, and a parent that was stored again has a new key.
        old_keys = self._deleted_keys.get(chat_id, {})
        if any(old_keys.get(each.id, 0) <= max(keys, default=0) for each in messages):
            old_keys = {}
        streaming = any(message.status == "streaming" for message in messages)
        owner = self._replies.owner() if streaming else None
        message_rows.add(connection, {chat_id: messages}, owner, old_keys)

    def _remove_chat(self, connection: Connection, chat_id: str) -> None:
        self._remove(connection, chat_id, None)
        drafts.remove_all(connection, chat_id)
        connection.execute(delete(chats).where(chats.c.id == chat_id))

    def _remove(
        self, connection: Connection, chat_id: str, tops: Sequence[str] | None
    ) -> dict[str, int]:
        """`message_rows.remove`, refused if a reply is being written into what it removes."""
        claimed = self._replies.claimed(connection, chat_id)
        removed = message_rows.remove(connection, chat_id, tops)
        noun = "chat" if tops is None else "branch"
        self._replies.refuse_if_live([each for each in claimed if each.message_id in removed], noun)
        upkeep.note_deletion(connection)
        return removed

    def _scrub_if_quick(self) -> None:
        # The deletion stands even if this fails, and `close` tries again.
        with suppress(StoreError, OSError, Cancelled):
            if self._database.path.stat().st_size <= SCRUB_AT_ONCE_BYTES:
                self.scrub()


def _record(connection: Connection, chat_id: str) -> ChatRecord:
    return ChatRecord(chat_rows.read(connection, chat_id), message_rows.read(connection, chat_id))
