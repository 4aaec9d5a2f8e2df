"""Chat trees, their store, and the conversation that drives an engine.

The names here are kvchat's Python API. They load on first use, to keep start-up quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvchat.backend.errors import Cancelled, ContextOverflow, KvchatError
    from kvchat.backend.events import Counts, Delta
    from kvchat.sessions.attachments.images import image_attachment
    from kvchat.sessions.chat.filters import ChatFilter
    from kvchat.sessions.chat.records import Attachment, Chat, ChatSummary, Message, Run, SearchHit
    from kvchat.sessions.chat.tools import Permission, PermissionRequest, Refusal
    from kvchat.sessions.chat.tree import Tree
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.sessions.settings.chat_settings import ChatSettings
    from kvchat.sessions.workspace import Workspace

__all__ = [
    "Attachment",
    "Cancelled",
    "Chat",
    "ChatFilter",
    "ChatSettings",
    "ChatSummary",
    "ContextOverflow",
    "Conversation",
    "Counts",
    "Delta",
    "KvchatError",
    "Message",
    "Permission",
    "PermissionRequest",
    "Refusal",
    "Run",
    "SearchHit",
    "Tree",
    "Workspace",
    "image_attachment",
]
_MODULES = (
    "backend.errors",
    "backend.events",
    "sessions.settings.chat_settings",
    "sessions.chat.filters",
    "sessions.chat.records",
    "sessions.chat.tools",
    "sessions.chat.tree",
    "sessions.attachments.images",
    "sessions.workspace",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if found := getattr(import_module(f"kvchat.{module}"), name, None):
                return found
        raise AttributeError(name)
