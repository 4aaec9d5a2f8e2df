"""What the cache holds, and what it has saved."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class OwnerUsage:
    """The space that one chat, or one served conversation, takes."""

    owner: str
    group: str
    bytes: int
    checkpoints: int


@dataclass(frozen=True)
class CacheStats:
    path: Path
    bytes: int
    checkpoints: int
    budget: int
    # What the same checkpoints would take as whole files.
    state_bytes: int
    tokens_saved: int
    seconds_saved: float
    # How many of `checkpoints` each group of owners keeps. The user's own chats are the group "".
    checkpoints_by_group: dict[str, int]
    # The largest first.
    usage: tuple[OwnerUsage, ...]
