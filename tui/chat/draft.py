"""What the user has written in a chat and not yet sent, and how it is stored and restored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvchat.sessions.attachments.sources import File, Source, find_source
from kvchat.sessions.chat.drafts import DraftFile, StoredDraft
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.records import Attachment, Message
from kvchat.sessions.chat.tree import Tree
from kvchat.tui.chat.files import Pending
from kvchat.tui.chat.mentions import absolute_name
from kvchat.tui.widgets.pastes import Pastes

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation

ReadAttachments = Callable[[Listener], tuple[Attachment, ...]]


@dataclass
class Draft:
    # As the editor shows it, with long pastes folded.
    shown: str = ""
    # From /attach and !command. What is named with @ is part of the text.
    files: list[Pending] = field(default_factory=list)
    # During an edit: the original message, and the draft to return to afterwards.
    editing: Message | None = None
    aside: "Draft | None" = None
    # The positions of the original message's attachments that /detach has taken off.
    detached: frozenset[int] = frozenset()
    # Whether the changes to files that were attached earlier stay behind this time.
    leaves_changes_out: bool = False

    def follows(self, conversation: "Conversation") -> str | None:
        """The id of the message after which this one would be sent."""
        if self.editing:
            return self.editing.parent_id
        return leaf.id if (leaf := conversation.leaf) else None

    def parts(self) -> list["Draft"]:
        """The draft that is set aside and then this one, each only if it holds anything."""
        own = [replace(self, aside=None)] if self.shown or self.files or self.editing else []
        return [*(self.aside.parts() if self.aside else ()), *own]


class Outgoing(NamedTuple):
    """A message ready to send, with the draft to go back to if it cannot be."""

    text: str
    attachments: tuple[Attachment, ...]
    draft: Draft
    # Gives the attachments instead, off the interface's thread. It may report notices.
    read: ReadAttachments | None = None


def joined(drafts: Iterable[Draft]) -> Draft:
    """One draft that holds all of these. The last edit stays an edit, with the rest set aside."""
    parts = [part for draft in drafts for part in draft.parts()]
    edit = next((part for part in reversed(parts) if part.editing), None)
    rest = [part for part in parts if part is not edit]
    plain = Draft(
        "\n".join(part.shown for part in rest if part.shown),
        list(dict.fromkeys(file for part in rest for file in part.files)),
        leaves_changes_out=any(part.leaves_changes_out for part in rest),
    )
    return replace(edit, aside=plain) if edit else plain


def to_stored(draft: Draft, pastes: Pastes) -> list[StoredDraft]:
    return [
        StoredDraft(
            text=pastes.expand(part.shown),
            folds=pastes.folds(part.shown),
            files=tuple(map(_stored_file, part.files)),
            editing_id=part.editing.id if part.editing else None,
            detached=tuple(sorted(part.detached)),
        )
        for part in draft.parts()
    ]


def from_stored(stored: Iterable[StoredDraft], pastes: Pastes, tree: Tree) -> Draft:
    """An edit of a message that is no longer in `tree` becomes an ordinary draft."""
    return joined(
        Draft(
            shown=pastes.refold(each.text, each.folds),
            files=[_pending(file) for file in each.files],
            editing=tree[each.editing_id] if each.editing_id and each.editing_id in tree else None,
            detached=frozenset(each.detached),
        )
        for each in dict.fromkeys(stored)
    )


def _stored_file(item: Pending) -> DraftFile:
    if isinstance(item, Source):
        return DraftFile(absolute_name(item))
    return DraftFile(item.name, item.attachments)


def _pending(file: DraftFile) -> Pending:
    from kvchat.sessions.attachments.material import Material

    if file.attachments:
        return Material(file.name, file.attachments)
    # A file that has gone stays in the draft, whose line above the editor then says so.
    return find_source(file.name) or File(Path(file.name))
