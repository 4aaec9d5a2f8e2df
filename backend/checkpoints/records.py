"""The things that the checkpoint index knows."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from kvchat.backend.errors import KvchatError
from kvchat.backend.tokens import Tokens, digest_of, token_digest

SHARED = "shared"
# Why a boundary has no checkpoint. These reach the user as they are.
EVICTED = "the checkpoint was evicted to stay within the cache budget"
THINNED = "the checkpoint was thinned out"
DAMAGED = "the checkpoint was damaged"
TOO_LARGE = "the state is larger than the cache budget"
PILE_AT_LIMIT = "the checkpoints of `ask --each` have reached half of the cache budget"
NO_ROOM_FOR_PILE = "the checkpoints of chats leave no room for those of `ask --each`"


class CacheError(KvchatError):
    """A state could not be stored or fetched. It costs time, and never ends a reply."""


@dataclass(frozen=True)
class CacheNamespace:
    """States that may stand in for each other: one fingerprint and one scope."""

    fingerprint: dict[str, str]
    scope: str = SHARED
    can_cut_back: bool = False
    # Ends each image that the engine's projector encoded. 0 if it has none.
    projector_token: int = 0

    @property
    def is_exact(self) -> bool:
        return "exact" in self.fingerprint

    @cached_property
    def key(self) -> str:
        return digest_of([self.fingerprint, self.scope])


@dataclass(frozen=True)
class Checkpoint:
    id: int
    length: int
    # How many of its tokens the prompt shares. Less than `length` means cutting it back.
    shared: int
    size: int
    remote_name: str | None = None


@dataclass(frozen=True)
class Match:
    """What the stored states offer for a prompt."""

    # The one that gives the longest usable prefix. Of equally good ones, the smallest.
    checkpoint: Checkpoint | None
    # The most leading tokens that the prompt shares with any state, usable or not.
    agreed: int


class BoundaryKind(Enum):
    """What a state is kept for. The index stores its name."""

    # Where the next user message begins.
    MESSAGE = auto()
    # Where a message's attachments end, so that any question about them starts there.
    ATTACHMENTS = auto()
    # All but the last token of a prompt, so that another reply reads one token.
    RETRY = auto()
    # As much of that prompt as later prompts keep, for templates that rewrite its end.
    RETRY_BASE = auto()
    # All but the last token of a reply that was stopped.
    CONTINUE = auto()
    # Where the results of a reply's tool calls begin. It serves that turn alone.
    STEP = auto()
    # Progress through a long text, so that a change near its end does not cost all of it.
    PROGRESS = auto()
    # The start of the file, piped input or line in which two prompts were seen to differ.
    DIVERGENCE = auto()


@dataclass(frozen=True)
class BoundaryId:
    """Where in whose chat a state belongs."""

    owner: str
    prompt_digest: str
    # The owner's name for the message that the state follows.
    message_tag: str
    kind: BoundaryKind = BoundaryKind.MESSAGE
    # Whether the owner will go on from here. Eviction takes such a state last.
    latest: bool = False
    # The owner's group, as in its `CachePolicy`.
    group: str = ""
    # Tells apart the many PROGRESS or DIVERGENCE states of one message. 0 for the other kinds.
    position: int = 0


@dataclass(frozen=True)
class BoundaryRecord:
    """A boundary as the index remembers it, whether or not its checkpoint is there."""

    length: int
    digest: str
    saved: bool = False
    # Why it has no checkpoint, in words for the user.
    unsaved_for: str | None = None

    def fits(self, tokens: Tokens) -> bool:
        return token_digest(tokens[: self.length]) == self.digest


@dataclass(frozen=True)
class EngineSpeed:
    """How fast this engine has read and saved."""

    tokens_per_second: float | None = None
    saved_tokens: int = 0
    saved_bytes: int = 0
    saved_seconds: float = 0.0

    def after_reading(self, tokens: int, seconds: float) -> "EngineSpeed":
        rate = tokens / max(seconds, 1e-6)
        return replace(self, tokens_per_second=(rate + (self.tokens_per_second or rate)) / 2)

    def after_saving(self, tokens: int, size: int, seconds: float) -> "EngineSpeed":
        return replace(self, saved_tokens=tokens, saved_bytes=size, saved_seconds=seconds)

    def read_seconds(self, tokens: int) -> float | None:
        return tokens / self.tokens_per_second if self.tokens_per_second else None

    def state_bytes(self, tokens: int, token_bytes: int | None) -> int:
        """An estimate from the last save and, if it is known, from what the header says."""
        if not self.saved_tokens:
            return tokens * (token_bytes or 0)
        measured = self.saved_bytes // self.saved_tokens
        growth = measured if token_bytes is None else min(token_bytes, measured)
        return self.saved_bytes + (tokens - self.saved_tokens) * growth

    def write_seconds(self, size: int) -> float:
        # The time of a small save is mostly the request, and says little about a large one.
        if self.saved_bytes < 16 * 2**20:
            return size / 1e9
        return self.saved_seconds * size / self.saved_bytes
