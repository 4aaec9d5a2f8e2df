"""A home's chats and engine, for one process."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import KvchatError
from kvchat.backend.events import ignore
from kvchat.backend.home import Home
from kvchat.backend.waiting import cancellable
from kvchat.sessions.arguments import check_callable, check_type, checked_items, checked_path
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.records import Chat, ChatRecord, UndoneImport
from kvchat.sessions.conversation.activities import Activities
from kvchat.sessions.conversation.conversation import Conversation
from kvchat.sessions.conversation.histories import live_tags
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.config import Config, load_config, remember
from kvchat.sessions.settings.targets import first_settings, with_flags
from kvchat.sessions.settings.validation import build
from kvchat.sessions.store.chats import Store

if TYPE_CHECKING:
    from kvchat.backend.service import Backend, CacheStats
    from kvchat.sessions.exchange.importers.importer import ImportResult
    from kvchat.sessions.tools.catalogue import ToolCatalogue


class Workspace:
    """Owns a process's store, backend and open conversations, and the config that they read.

    Close it, or use `with`: closing waits for the last saves, and erases what was deleted.
    """

    def __init__(self, home: Home | Path | str | None = None, config: Config | None = None) -> None:
        check_type("config", config, Config, optional=True)
        if home is None:
            home = Home.locate()
        self.home = home if isinstance(home, Home) else Home.under(checked_path("home", home))
        self.config = config or load_config(self.home)
        self.store = Store(self.home)
        self.activities = Activities(lambda chat_id: self.backend.runner(chat_id))
        # The sets of tools that each new chat starts with.
        self.new_chat_tools: Sequence[str] = ()
        self._conversations: dict[str, Conversation] = {}
        self._backend: Backend | None = None
        self._deleted: set[str] = set()
        self._guard = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def backend(self) -> "Backend":
        """Made on first use, since importing it would slow commands that need no engine."""
        from kvchat.backend.service import Backend

        with self._guard:
            if self._backend is None:
                self._backend = Backend(self.home, self.config.cache)
            return self._backend

    @cached_property
    def tool_catalogue(self) -> "ToolCatalogue":
        from kvchat.sessions.tools.catalogue import ToolCatalogue

        return ToolCatalogue(self.home)

    # Chats

    def new_chat(self, settings: ChatSettings | None = None) -> Conversation:
        """An empty chat, which is stored with its first message."""
        check_type("settings", settings, ChatSettings, optional=True)
        chat = Chat(settings=first_settings(settings or ChatSettings(), self.config))
        conversation = self._open(ChatRecord(chat, ()), stored=False)
        if self.new_chat_tools:
            conversation.tools.want(*self.new_chat_tools)
        return conversation

    def open_chat(self, chat: str, settings: ChatSettings | None = None) -> Conversation:
        """The chat whose id starts with `chat`. `settings` beat those that it remembers."""
        check_type("chat", chat, str)
        check_type("settings", settings, ChatSettings, optional=True)
        known = chat if chat in self._conversations else self.store.find(chat)
        conversation = self._conversations.get(known) or self._open(self.store.load(known), True)
        if settings and settings.chosen():
            conversation.override_settings(partial(with_flags, settings, config=self.config))
        return conversation

    def temporary_chat(
        self, settings: ChatSettings | None = None, chat: str | None = None
    ) -> Conversation:
        """An empty chat, or a copy of a stored one, of which nothing is ever stored.

        It starts from any checkpoint that fits, and makes none.
        """
        check_type("settings", settings, ChatSettings, optional=True)
        flags = settings or ChatSettings()
        if chat is None:
            record = ChatRecord(Chat(settings=first_settings(flags, self.config)), ())
        else:
            record = self.store.load(self.store.find(chat))
            chosen = with_flags(flags, record.chat.settings, self.config)
            record = replace(record, chat=replace(record.chat, settings=chosen))
        conversation = Conversation(self, record, stored=False)
        conversation.is_temporary = True
        return conversation

    def add_fork(self, record: ChatRecord, source_id: str) -> Conversation:
        """Store a copy of part of an open chat, sharing that chat's checkpoints."""
        record = replace(record, chat=replace(record.chat, updated_at=time.time(), source=None))
        self.store.add_chat(record)
        if self._conversations[source_id].chat.cache_scope is None:
            tags = live_tags(self.backend.tags(source_id), record.messages)
            self.backend.share(source_id, record.chat.id, tags)
        return self._open(record, stored=True)

    def delete_chat(self, chat_id: str) -> ChatRecord:
        """The result is what `restore_chat` takes. The checkpoints go when the workspace closes."""
        check_type("chat_id", chat_id, str)
        self.activities.stop(chat_id, wait=True)
        record = self.store.delete_chat(chat_id)
        self._forget([chat_id])
        return record

    def delete_chats(self, chat_ids: Sequence[str]) -> None:
        """Delete all of them for good, or none. The checkpoints go when the workspace closes."""
        chat_ids = checked_items("chat_ids", chat_ids, str)
        for chat_id in chat_ids:
            self.activities.stop(chat_id, wait=True)
        self.store.delete_chats(chat_ids)
        self._forget(chat_ids)

    def _forget(self, deleted: Sequence[str]) -> None:
        for chat_id in deleted:
            self._conversations.pop(chat_id, None)
        self._deleted.update(deleted)

    def restore_chat(self, record: ChatRecord) -> None:
        check_type("record", record, ChatRecord)
        self.store.restore_chat(record)
        self._deleted.discard(record.chat.id)

    # Models, engine and cache

    def needs_setup(self, settings: ChatSettings) -> bool:
        """Whether this is a first run: nothing is chosen, and nothing has been fetched."""
        check_type("settings", settings, ChatSettings)
        chosen = settings.over(self.config.chat)
        if chosen.model or chosen.url or chosen.server:
            return False
        from kvchat.backend.models.resolve import local_model

        return not any(local_model(self.home, name) for name in (None, "smollm2-135m"))

    def choose_model(self, name: str) -> None:
        """Make this the model of new chats."""
        chosen = build(ChatSettings, {"model": name})
        with self._guard:
            remember(self.home, "model", chosen.model)
            self.config = replace(self.config, chat=chosen.over(self.config.chat))

    def stop_engine(self) -> bool:
        from kvchat.backend.engine.state import stop_engine

        if self._backend:
            self._backend.finish_saves()
        return stop_engine(self.home)

    def cache_stats(self) -> "CacheStats":
        return self.backend.cache_stats()

    def clear_cache(self) -> None:
        self.backend.clear_cache()

    # Files

    def import_files(
        self,
        sources: Sequence[Path | BinaryIO],
        listener: Listener = ignore,
        model: str | None = None,
        confirm: Callable[[str], bool] | None = None,
    ) -> "ImportResult":
        """`model` is for bundles, and `confirm` is asked before an engine is installed for one."""
        from kvchat.sessions.exchange.transfer import import_files

        check_callable("listener", listener)
        model = ChatSettings(model=model).model
        files = [
            each if hasattr(each, "read") else checked_path("An item of sources", each)
            for each in checked_items("sources", sources)
        ]

        def import_bundle(path: Path, import_id: str) -> "ImportResult":
            from kvchat.sessions.exchange import bundles

            return bundles.import_bundle(
                self.store, self.open_chat, path, listener, model, confirm, import_id
            )

        result = import_files(self.store, files, listener, import_bundle)
        for chat_id in self._conversations.keys() & set(result.chat_ids):
            self._conversations[chat_id].refresh()
        return result

    def undo_import(self, import_id: str | None = None) -> UndoneImport:
        """Remove what an import added, by default the latest. Chats changed since then stay."""
        undone = self.store.undo_import(self.store.find_import(import_id).id)
        self._forget(undone.deleted)
        for chat_id in undone.reverted:
            conversation = self.open_chat(chat_id)
            conversation.refresh()
            conversation.lost_messages = True
        return undone

    def export_file(self, chat_ids: Sequence[str], format: str, out: Path | None) -> None:
        from kvchat.sessions.exchange.transfer import export_file

        chat_ids = checked_items("chat_ids", chat_ids, str)
        export_file(self.store, chat_ids, format, None if out is None else checked_path("out", out))

    def export_bundle(
        self,
        chat_id: str,
        out: Path,
        listener: Listener = ignore,
        settings: ChatSettings | None = None,
    ) -> int:
        """Write a chat with its checkpoints, warming it first if need be. Returns their number."""
        from kvchat.sessions.exchange.bundles import export_bundle

        return export_bundle(self.open_chat(chat_id, settings), checked_path("out", out), listener)

    # Closing

    def close(self, listener: Listener = ignore) -> None:
        """Stop all replies, finish saving, and erase the checkpoints of what was deleted.

        Raises KvchatError if they could not be erased. A later `close` then tries again.
        """
        if self._closed:
            return
        self._closed = True
        with cancellable(listener, Cancel()), closing(self.store):
            self.activities.stop(wait=True)
            try:
                self._close_backend(listener)
            finally:
                if "tool_catalogue" in vars(self):
                    self.tool_catalogue.close()

    def _close_backend(self, listener: Listener) -> None:
        trimmed = [each for each in self._conversations.values() if each.lost_messages]
        has_deleted = bool(self._deleted or trimmed)
        if not (self._backend or has_deleted or self.home.pending_erasure.exists()):
            return
        try:
            with closing(self.backend) as backend:
                try:
                    backend.forget(self._deletions(trimmed, listener))
                finally:
                    with suppress(KvchatError):
                        backend.finish_saves(listener)
                        # Chats that were never sent to, and those that a killed process deleted.
                        backend.forget_all_but(self.store.chat_ids)
        except KvchatError as error:
            if has_deleted:
                raise KvchatError(
                    "What you deleted is gone from the chats, but its checkpoints could not be "
                    f"erased: {error.problem.rstrip('.')}.",
                    error.next_step
                    or "kvchat tries again each time it closes. `kvchat cache clear` erases them.",
                ) from error

    def _deletions(
        self, trimmed: Sequence[Conversation], listener: Listener
    ) -> dict[str, set[str] | None]:
        """The deleted chats, and the tags of the messages that `trimmed` chats have lost."""
        deletions: dict[str, set[str] | None] = dict.fromkeys(self._deleted)
        for conversation in trimmed:
            with suppress(KvchatError):
                self.backend.finish_saves(listener)
                conversation.refresh()
            tags = self.backend.tags(conversation.chat.id)
            deletions[conversation.chat.id] = tags - live_tags(tags, conversation.tree)
        return deletions

    def _open(self, record: ChatRecord, stored: bool) -> Conversation:
        return self._conversations.setdefault(record.chat.id, Conversation(self, record, stored))
