"""How one chat uses the cache. None of this changes a prompt's tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class Keep(Enum):
    """What a turn may leave behind. Every turn may start from the checkpoints that exist."""

    CHECKPOINTS = auto()
    # Its state stays in the engine's slot, but is not worth a checkpoint.
    SLOT = auto()
    # No token of it may reach the disk.
    NOTHING = auto()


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
