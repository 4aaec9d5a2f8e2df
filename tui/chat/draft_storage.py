"""Keeps each open chat's draft and queued messages in the store, so that they outlive the app."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from kvchat.sessions.chat.drafts import StoredDraft
from kvchat.tui.chat.draft import from_stored, to_stored
from kvchat.tui.chat.view_model import ChatViewModel
from kvchat.tui.widgets.pastes import Pastes

if TYPE_CHECKING:
    from kvchat.sessions.store.chats import Store

# Drafts by the id of their chat. All chats that are not stored yet share the key None.
_DraftsByChat = dict[str | None, list[StoredDraft]]


class DraftStorage:
    """Writes only what has changed, and replaces only drafts that this window has seen."""

    def __init__(self, store: "Store", pastes: Pastes) -> None:
        self._store = store
        self._pastes = pastes
        # The stored drafts that this window last read or wrote, and what the window held at that
        # time. The two differ when several stored drafts were joined into one on loading.
        self._in_store: _DraftsByChat = {}
        self._saved: _DraftsByChat = {}

    def load(self, chat: ChatViewModel) -> None:
        """Give a newly opened chat the draft that it was left with."""
        key = _key(chat)
        self._in_store[key] = self._store.drafts(key)
        chat.draft = from_stored(self._in_store[key], self._pastes, chat.conversation.tree)
        self._saved[key] = to_stored(chat.draft, self._pastes)

    def forget(self, chat: ChatViewModel) -> None:
        """Leave a chat's stored draft as it is, for whichever window opens the chat next."""
        self._in_store.pop(_key(chat), None)
        self._saved.pop(_key(chat), None)

    def store_again(self, chat: ChatViewModel) -> None:
        """Have the next save write a chat's draft even if it has not changed."""
        self._saved.pop(_key(chat), None)

    def save(self, chats: Iterable[ChatViewModel]) -> None:
        for key, drafts in self._unsent(chats).items():
            if drafts != self._saved.get(key, []):
                self._store.save_drafts(key, drafts, replacing=self._in_store.get(key, []))
                self._in_store[key] = self._saved[key] = drafts

    def unsent_text(self, chats: Iterable[ChatViewModel]) -> str:
        drafts = (draft for drafts in self._unsent(chats).values() for draft in drafts)
        return "\n".join(draft.text for draft in drafts if draft.text)

    def _unsent(self, chats: Iterable[ChatViewModel]) -> _DraftsByChat:
        # Once a new chat is stored, its draft has to be removed from under the key None.
        unsent: _DraftsByChat = {None: []} if None in self._saved else {}
        for chat in chats:
            for draft in chat.unsent_drafts:
                unsent.setdefault(_key(chat), []).extend(to_stored(draft, self._pastes))
        return unsent


def _key(chat: ChatViewModel) -> str | None:
    return chat.conversation.chat.id if chat.conversation.stored else None
