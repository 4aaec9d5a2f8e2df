"""What a conversation reports: the backend's events, and changes to the tree."""

from collections.abc import Callable
from dataclasses import dataclass

from kvchat.backend import events
from kvchat.sessions.chat.records import Message


@dataclass(frozen=True, slots=True)
class MessageAdded:
    """A user's message, or a reply about to stream, was stored. It is the leaf unless an aside."""

    message: Message


@dataclass(frozen=True, slots=True)
class MessageFinished:
    """A reply or summary reached its final text, status and run."""

    message: Message


@dataclass(frozen=True, slots=True)
class Replayed:
    """One turn of a replay. A reply that differs is stored as a sibling of the original."""

    question: Message
    original: Message
    reply: Message
    identical: bool


@dataclass(frozen=True, slots=True)
class TurnIncomplete(events.Notice):
    """The turn falls short of a whole answer, for a cause that its last reply does not show."""

    # The cause in a few words, as `Message.warning` gives one.
    warning: str


Event = events.Event | MessageAdded | MessageFinished | Replayed
Listener = Callable[[Event], None]
