"""A chat in memory, with every change to it written through to the store."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import date
from enum import Enum
from typing import TYPE_CHECKING, Final, Unpack, cast

from kvchat.backend.images import Image
from kvchat.sessions.arguments import check_type, checked_items
from kvchat.sessions.chat.records import (
    Attachment,
    ChatRecord,
    Message,
    Role,
    describe_attachments,
    new_id,
    title_from,
)
from kvchat.sessions.chat.tools import ChatTools
from kvchat.sessions.chat.tree import Tree, is_prepared_summary
from kvchat.sessions.conversation.attached_files import AttachedFiles
from kvchat.sessions.errors import InputError, StillReplying
from kvchat.sessions.settings.chat_settings import LOCAL_SETTINGS, ChatSettings
from kvchat.sessions.store.chats import ChatChanges, DeletedBranch, Store
from kvchat.sessions.store.wait_limit import WriteGuard

if TYPE_CHECKING:
    from kvchat.sessions.attachments.changes import FileChanges

MAX_MESSAGE_CHARACTERS = 20_000_000
# Leading @paths are left out of a title, which they would fill.
_MENTION = re.compile(r'^(\s*@("[^"]*"|\S+))+')


class Leaf(Enum):
    ACTIVE = "active"


# The default for `after`: the active leaf. None cannot serve, since it means a new root.
ACTIVE: Final = Leaf.ACTIVE
After = str | None | Leaf
# A string or a path is read as `ask --attach` reads it.
Attachable = Attachment | str | os.PathLike[str]


def new_message(
    parent_id: str | None,
    role: Role,
    text: str,
    reasoning: str = "",
    attachments: tuple[Attachment, ...] = (),
) -> Message:
    return Message(
        new_id(), parent_id, role, text, reasoning, created_at=time.time(), attachments=attachments
    )


class ChatEditor:
    """Owns this process's copy of one chat: `chat` and `tree`.

    A change sends the store only what it changes, never the copy, so it cannot undo another
    process's work. `refresh` brings the copy up to date. All methods are safe across threads.
    """

    def __init__(self, store: Store, record: ChatRecord, stored: bool) -> None:
        self.chat = record.chat
        self.tree = Tree(record.messages)
        # A reload replaces the tree, so it is looked up at each call.
        self.files = AttachedFiles(lambda end: self.tree.path(end))
        # A new chat is stored with its first message.
        self.stored = stored
        # A temporary one never is, and neither are its states.
        self.is_temporary = False
        # Whether a branch was deleted, so that its checkpoints must be erased at exit.
        self.lost_messages = False
        # Differs from the leaf in `chat` if another process moved it during a reply here.
        self._stored_leaf = record.chat.active_message_id
        self._revision: int | None = None
        # Settings in force here that are not stored yet. None clears one.
        self._overrides: dict[str, object] = {}
        self._deleted: dict[str, DeletedBranch] = {}
        # Replies from this process whose stored text is behind the tree's.
        self._unfinished: set[str] = set()
        self._last_posted: str | None = None
        self._replies_running = 0
        self._store = store
        self._guard = WriteGuard()

    @property
    def leaf(self) -> Message | None:
        active = self.chat.active_message_id
        return self.tree[active] if active is not None and active in self.tree else None

    def path(self) -> list[Message]:
        """The active branch, from its root."""
        return self.tree.path(self.resolve(ACTIVE))

    def resolve(self, after: After) -> str | None:
        """The id that a prefix or ACTIVE stands for. None is above the roots."""
        if after is ACTIVE:
            return self.leaf.id if self.leaf else None
        return None if after is None else self.tree.find(after).id

    def post(
        self, text: str, attachments: Sequence[Attachable] = (), after: After = ACTIVE
    ) -> Message:
        """Store a user's message and make it the leaf. `after=None` starts a new root.

        Of a source that the branch has seen, only the changes are attached.
        """
        attachments = checked_items("attachments", attachments)
        if not all(isinstance(each, Attachment) for each in attachments):
            from kvchat.sessions.attachments.material import gather

            attachments = self.files.only_changes(gather(attachments), self.resolve(after))
        attachments = cast(tuple[Attachment, ...], attachments)
        _check_message(text, attachments)
        with self._guard:
            end = self.resolve(after)
            attachments = self.files.fitted_to_branch(attachments, end)
            # Fitting can leave out a diff, and that may have been all that the message had.
            _check_message(text, attachments)
            message = new_message(end, "user", text, attachments=attachments)
            message = replace(message, day=self.day_after(message.parent_id))
            self.add([message])
            self._last_posted = message.id
        return message

    def day_after(self, parent_id: str | None) -> str | None:
        """The `day` of a message that is sent now. Storing it keeps its prompt the same."""
        settings = self.chat.settings
        day = date.today().isoformat() if settings.follow_date else settings.date
        has_moved_on = day != settings.date or any(each.day for each in self.tree.path(parent_id))
        return day if has_moved_on else None

    def changed_files(self, after: After = ACTIVE) -> "FileChanges":
        """How the files on disk differ from those that the branch has seen."""
        return self.files.changes(self.resolve(after))

    def edit_reply(self, message_id: str, text: str) -> Message:
        """Store a sibling of a reply or a summary with other text, and make it the leaf."""
        check_type("text", text, str)
        _check_size(len(text))
        old = self.tree.find(message_id)
        message = new_message(old.parent_id, old.role, text, old.reasoning, old.attachments)
        message = replace(message, first_kept_id=old.first_kept_id)
        self.add([message])
        return message

    def select(self, message_id: str | None) -> None:
        """Make a message the active leaf."""
        self.update(active_message_id=self.resolve(message_id))

    def rename(self, title: str) -> None:
        check_type("title", title, str)
        self.update(title=" ".join(title.split()))

    def set_pinned(self, pinned: bool) -> None:
        # 0 and 1 pass too.
        check_type("pinned", pinned, int)
        self.update(pinned=bool(pinned))

    def set_label(self, message_id: str, label: str | None) -> None:
        check_type("label", label, str, optional=True)
        with self._guard:
            message = replace(self.tree.find(message_id), label=label or None)
            if self.stored:
                self._store.set_label(self.chat.id, message.id, message.label)
            self.tree.put(message)

    def delete_branch(self, message_id: str) -> list[Message]:
        """Delete a message and all that is stored below it. Returns what `restore_branch` takes."""
        with self._guard:
            if self.is_temporary:
                raise InputError("A temporary chat has nothing to delete.", "Select another leaf.")
            top = self.tree.find(message_id).id
            own_replies = (each for each in self.tree.subtree(top) if each.id in self._unfinished)
            if any(reply.status == "streaming" for reply in own_replies):
                raise StillReplying("That branch is still replying.", "Stop the reply first.")
            self._deleted[top] = branch = self._store.delete_branch(self.chat.id, top)
            self.lost_messages = True
            self._reload()
            return branch.messages

    def restore_branch(self, messages: Sequence[Message]) -> None:
        """Undo `delete_branch`. The active leaf goes back too, unless it has moved since."""
        if not (messages := checked_items("messages", messages, Message)):
            return
        with self._guard:
            branch = self._deleted.get(messages[0].id, DeletedBranch([], None, None))
            self._store.restore_branch(self.chat.id, replace(branch, messages=list(messages)))
            self._deleted.pop(messages[0].id, None)
            self._reload()

    # Other processes

    def refresh(self) -> None:
        """Take in what other processes have stored. Raises NotFound if one deleted the chat."""
        with self._guard:
            if self.stored:
                self._reload()

    def refresh_if_changed(self) -> bool:
        """`refresh`, and whether it found anything. Cheap enough to call every second."""
        with self._guard:
            if not self.stored or (revision := self._store.revision()) == self._revision:
                return False
            changed = self._reload()
            self._revision = revision
            return changed

    def _reload(self) -> bool:
        record = self._store.reload(self.chat.id, self.tree)
        messages = [
            replace(self.tree[each.id], label=each.label)
            if each.id in self._unfinished and each.id in self.tree
            else each
            for each in record.messages
        ]
        tree = self.tree if messages == list(self.tree) else Tree(messages)
        leaf, before = self.chat.active_message_id, self.chat
        moved = record.chat.active_message_id != self._stored_leaf
        if (leaf is not None and leaf not in tree) or (moved and not self._awaits_reply(tree)):
            leaf = record.chat.active_message_id
        settings = record.chat.settings.with_values(self._overrides)
        chat = replace(record.chat, active_message_id=leaf, settings=settings)
        changed = tree is not self.tree or chat != replace(before, updated_at=chat.updated_at)
        self.tree, self.chat, self._stored_leaf = tree, chat, record.chat.active_message_id
        return changed

    def _awaits_reply(self, tree: Tree) -> bool:
        """Whether the leaf must stay where it is, because a reply is running or about to."""
        leaf = self.chat.active_message_id
        is_unanswered = leaf is not None and leaf == self._last_posted and not tree.children(leaf)
        return is_unanswered or self._replies_running > 0

    # Settings

    def override_settings(self, change: Callable[[ChatSettings], ChatSettings]) -> None:
        """Change the settings for this process only, until `store_overrides`."""
        with self._guard:
            before, after = self.chat.settings, change(self.chat.settings)
            names = {name for name, value in vars(after).items() if value != getattr(before, name)}
            self._overrides |= {name: getattr(after, name) for name in _with_related(names)}
            self.chat = replace(self.chat, settings=after)

    def store_overrides(self) -> None:
        with self._guard:
            if self._overrides:
                self.change_settings(set(self._overrides), lambda settings: settings)

    def change_settings(
        self, names: set[str], change: Callable[[ChatSettings], ChatSettings]
    ) -> None:
        """Apply to the stored settings a `change` of those called `names`, and keep the rest."""
        with self._guard:
            names = _with_related(names)
            taken = {name: value for name, value in self._overrides.items() if name in names}
            left = {name: value for name, value in self._overrides.items() if name not in names}
            if self.stored:
                settings = self._store.change_settings(
                    self.chat.id, lambda stored: change(stored.with_values(taken))
                )
            else:
                settings = change(self.chat.settings)
            self._overrides = left
            self.chat = replace(self.chat, settings=settings.with_values(left))

    def change_tools(self, change: Callable[[ChatTools], ChatTools]) -> None:
        with self._guard:
            if self.stored:
                tools = self._store.change_tools(self.chat.id, change)
            else:
                tools = change(self.chat.tools)
            self.chat = replace(self.chat, tools=tools)

    # For the code that writes replies

    @contextmanager
    def answering(self, message_id: str) -> Iterator[None]:
        """During the block no process can delete this message, or move the leaf shown here."""
        with self._guard:
            self._replies_running += 1
        try:
            with self._store.answering(self.chat.id, message_id) if self.stored else nullcontext():
                yield
        finally:
            with self._guard:
                self._replies_running -= 1

    def add(self, messages: Sequence[Message], activate: bool = True) -> None:
        with self._guard:
            chat = self.chat
            if not is_prepared_summary(messages[-1]):
                chat = replace(chat, updated_at=time.time())
            if activate:
                chat = replace(chat, active_message_id=messages[-1].id)
            if self.stored:
                self._store.add_messages(chat.id, messages, activate=activate)
            elif not self.is_temporary:
                chat = replace(chat, title=chat.title or _title(messages[0]))
                self._store.add_chat(ChatRecord(chat, tuple(messages)))
            for message in messages:
                self.tree.put(message)
            self._unfinished.update(each.id for each in messages if each.status == "streaming")
            self.chat, self.stored = chat, not self.is_temporary
            if activate:
                self._stored_leaf = messages[-1].id

    def stream(self, message: Message) -> None:
        """Store a reply's text so far."""
        with self._guard:
            if self.stored:
                self._store.update_stream(self.chat.id, message.id, message.text, message.reasoning)
            self._put_reply(message)

    def finish(self, message: Message) -> Message:
        """Store a reply's final form. Returns it with any label that it was given meanwhile."""
        with self._guard:
            message = self._put_reply(message)
            if self.stored:
                self._store.finish_message(self.chat.id, message)
            self._unfinished.discard(message.id)
            return message

    def _put_reply(self, message: Message) -> Message:
        if message.id in self.tree:
            self.tree.put(message := replace(message, label=self.tree[message.id].label))
        return message

    def update(self, **changes: Unpack[ChatChanges]) -> None:
        with self._guard:
            if self.stored:
                self._store.update_chat(self.chat.id, **changes)
            self.chat = replace(self.chat, **changes)
            self._stored_leaf = changes.get("active_message_id", self._stored_leaf)


def _check_message(text: str, attachments: Sequence[Attachment]) -> None:
    check_type("text", text, str)
    for each in attachments:
        check_type("An attachment's name", each.name, str)
        check_type("An attachment's text", each.text, str)
        check_type("An attachment's image", each.image, Image, optional=True)
    if not text.strip() and not attachments:
        raise InputError("The message is empty.", "Type something to send.")
    _check_size(len(text) + sum(len(each.text) for each in attachments))


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_CHARACTERS:
        raise InputError(
            f"The message has {size:,} characters; the limit is {MAX_MESSAGE_CHARACTERS:,}.",
            "Send it in parts.",
        )


def _with_related(names: set[str]) -> set[str]:
    """The settings that say where a chat runs only make sense together."""
    return names if names.isdisjoint(LOCAL_SETTINGS) else names.union(LOCAL_SETTINGS)


def _title(first: Message) -> str:
    if not first.attachments:
        return title_from(first.text)
    names = describe_attachments(first.attachments)
    question = _MENTION.sub("", first.text).strip()
    if " @" in question:
        return title_from(question)
    return title_from(f"{names}: {question}" if question else names)
