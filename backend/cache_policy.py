"""How one chat uses the cache. None of this changes a prompt's tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

# The group of `kvchat ask --each`. Its checkpoints belong to no chat, and give way to all others.
PILE_GROUP = "pile"


class Keep(Enum):
    """What a turn may leave behind. Every turn may start from the checkpoints that exist."""

    CHECKPOINTS = auto()
    # Checkpoints up to the end of its attachments. No later token may reach the disk.
    ATTACHMENTS = auto()
    # Its state stays in the engine's slot, but is not worth a checkpoint.
    SLOT = auto()
    # No token of it may reach the disk.
    NOTHING = auto()

    @property
    def hides_slot(self) -> bool:
        """Whether the slot's record, which is a file, must not hold the turn's tokens."""
        return self in (Keep.ATTACHMENTS, Keep.NOTHING)


@dataclass(frozen=True)
class CachePolicy:
    # Who keeps the checkpoints: a chat's id. Deleting the owner erases those that only it keeps.
    owner: str
    # Empty for the user's own chats. An owner in a named group is compared only with states of
    # that group, so the counts that it is shown tell nothing about the text of other states.
    group: str = ""
    # Set for states from a bundle, which may serve only the chat that came with them.
    scope: str | None = None
    exact: bool = False
    keep: Keep = Keep.CHECKPOINTS

    # These two serve only to say why a chat is read again.

    # The id of the summary that the history opens with, if there is one.
    summary: str = ""
    # What the last reply's state depended on. None if the chat has never been read.
    conditions: Mapping[str, str] | None = field(default=None, compare=False)

    @property
    def is_served(self) -> bool:
        """Whether another program sends the prompts, so that only the cache knows what is old."""
        return self.group not in ("", PILE_GROUP)
