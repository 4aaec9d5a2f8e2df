"""Deletions and writes to undo. They outlive the screen that made them, until the app ends."""

from itertools import count
from typing import TYPE_CHECKING, Generic, TypeVar
from weakref import WeakKeyDictionary

from kvchat.sessions.chat.records import ChatRecord, Message

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.sessions.file_writes import FileWrite
    from kvchat.sessions.workspace import Workspace


T = TypeVar("T")

# Each action has a number from one sequence, so that /undo can tell which kind came last.
_NUMBERS = count(1)
_BRANCHES: "WeakKeyDictionary[Conversation, list[tuple[int, list[Message]]]]" = WeakKeyDictionary()
_CHATS: "WeakKeyDictionary[Workspace, list[tuple[int, ChatRecord]]]" = WeakKeyDictionary()
_FILES: "WeakKeyDictionary[Workspace, list[tuple[int, FileWrite]]]" = WeakKeyDictionary()


class UndoStack(Generic[T]):
    """Actions of one kind, newest last. It is true while there is one to undo."""

    def __init__(self, actions: list[tuple[int, T]]) -> None:
        self._actions = actions

    def __bool__(self) -> bool:
        return bool(self._actions)

    @property
    def latest(self) -> T:
        return self._actions[-1][1]

    @property
    def latest_number(self) -> int:
        """Higher for a later action, and 0 if there is none."""
        return self._actions[-1][0] if self._actions else 0

    def add(self, action: T) -> T:
        self._actions.append((next(_NUMBERS), action))
        return action

    def forget_latest(self) -> T:
        return self._actions.pop()[1]


class DeletedBranches(UndoStack[list[Message]]):
    def __init__(self, conversation: "Conversation") -> None:
        super().__init__(_BRANCHES.setdefault(conversation, []))
        self._conversation = conversation

    def delete(self, message_id: str) -> list[Message]:
        return self.add(self._conversation.delete_branch(message_id))

    def undo(self) -> list[Message]:
        self._conversation.restore_branch(self.latest)
        return self.forget_latest()


class DeletedChats(UndoStack[ChatRecord]):
    def __init__(self, workspace: "Workspace") -> None:
        super().__init__(_CHATS.setdefault(workspace, []))
        self._workspace = workspace

    def delete(self, chat_id: str) -> None:
        self.add(self._workspace.delete_chat(chat_id))

    def undo(self) -> ChatRecord:
        self._workspace.restore_chat(self.latest)
        return self.forget_latest()


class WrittenFiles(UndoStack["FileWrite"]):
    def __init__(self, workspace: "Workspace") -> None:
        super().__init__(_FILES.setdefault(workspace, []))
