"""A message that has not been sent, in the form that outlives a restart."""

from dataclasses import dataclass, field

from kvchat.sessions.chat.records import Attachment, new_id


@dataclass(frozen=True, slots=True)
class DraftFile:
    """Something that waits to go with a draft."""

    name: str
    # What cannot be read again, such as a command's output or the clipboard's image. If there is
    # none, `name` is a path, a glob or an address, which is read when the message is sent.
    attachments: tuple[Attachment, ...] = ()


@dataclass(frozen=True, slots=True)
class StoredDraft:
    """A chat can have several: one from each terminal, queued messages, and an edit."""

    text: str
    # The start and end in `text` of each paste that the editor shows as a marker. None if that
    # is unknown, and the editor then folds a long text as a whole.
    folds: tuple[tuple[int, int], ...] | None = None
    files: tuple[DraftFile, ...] = ()
    # For an edit: the message's id, and the positions of its attachments that were taken off.
    editing_id: str | None = None
    detached: tuple[int, ...] = ()
    # Each change is stored under a new id, so a terminal replaces only a version that it has seen.
    id: str = field(default_factory=new_id, compare=False)
