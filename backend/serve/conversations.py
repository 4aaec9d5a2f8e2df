"""Which conversation a request belongs to. To the backend, each is an owner, as a chat is."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date

from kvchat.backend.cancel import Cancel
from kvchat.backend.events import ignore
from kvchat.backend.prompt.history import History
from kvchat.backend.serve.parsing import ClientHints, Errand
from kvchat.backend.serve.prompt_starts import PromptStarts
from kvchat.backend.serve.tags import anchor_of, anchors
from kvchat.backend.service import Backend
from kvchat.backend.tokens import digest_of

# The group of all served conversations, in their `CachePolicy`.
SERVED_GROUP = "served"
# In memory, and spared by eviction.
KEPT_CONVERSATIONS = 16
_ACTIVE_SECONDS = 600
# The cache's table of the owner of each session that a client has named, and how many it keeps.
_SESSIONS, _MAX_SESSIONS = "served sessions", 256
# The most characters of a side request, and of one that quotes the main conversation.
_SHORT, _SHORT_IF_QUOTING = 1_000, 8_000
# A request quotes a message if it has this many of its first characters.
_QUOTE = 40


@dataclass
class ServedConversation:
    """The requests of another program that go on from each other."""

    owner: str
    # Its last answered request, ending in the reply as it was generated.
    answered: History | None = None
    is_side: bool = False
    # Whether the hints of the request under way show that no later one will go on from it.
    is_errand: bool = False
    used_at: float = 0.0
    # How many messages of the request under way have been seen before, in any version.
    old_messages: int = 0
    # Requests that are under way, or wait for their turn.
    users: int = 0

    @property
    def day(self) -> date:
        """The day that it began. Telling a template today's would cause a miss at midnight."""
        return _day_of(self.owner)


class Conversations:
    """Owns the latest conversations. Older ones are found again through their checkpoints."""

    def __init__(self, backend: Backend, starts: PromptStarts) -> None:
        self._backend = backend
        self._starts = starts
        self._known: dict[str, ServedConversation] = {}
        self._guard = threading.Lock()
        # Those of earlier runs never pass through `drop_old`.
        backend.retire(SERVED_GROUP, KEPT_CONVERSATIONS)

    @contextmanager
    def turn(self, history: History, hints: ClientHints) -> Iterator[ServedConversation]:
        """The conversation of a tagged history, once its earlier requests have ended."""
        is_errand = self._is_errand(history, hints)
        if is_errand:
            owner, old_messages = _new_owner(history, _opening(history), "errand"), 0
        else:
            owner, old_messages = self._find(history)
            if hints.session:
                owner = self._session_owner(history, hints, owner if old_messages else None)
        with self._guard:
            conversation = self._known.setdefault(owner, ServedConversation(owner, is_side=True))
            conversation.users += 1
        with self._held(conversation):
            conversation.old_messages = old_messages
            conversation.is_errand = is_errand
            if is_errand or hints.session:
                conversation.is_side = is_errand
            else:
                conversation.is_side = conversation.is_side and self._is_side_request(history)
            try:
                yield conversation
            finally:
                conversation.used_at = time.monotonic()

    def drop_old(self) -> None:
        """Finish the saves of those beyond the limit, so that the backend lets go of them too."""
        with self._guard:
            by_age = sorted(self._known.values(), key=lambda each: each.used_at)
            # Side requests have a limit of their own, so that they push out no conversation.
            sides = [each for each in by_age if each.is_side]
            mains = [each for each in by_age if not each.is_side]
            beyond = sides[:-KEPT_CONVERSATIONS] + mains[:-KEPT_CONVERSATIONS]
            old = [each for each in beyond if not each.users]
            for conversation in old:
                conversation.users += 1
        for conversation in old:
            with self._held(conversation):
                self._backend.runner(conversation.owner).wait_for_save(ignore, Cancel())
                with self._guard:
                    if conversation.users == 1:
                        del self._known[conversation.owner]
        if not all(conversation.is_side for conversation in old):
            self._backend.retire(SERVED_GROUP, KEPT_CONVERSATIONS)

    @contextmanager
    def _held(self, conversation: ServedConversation) -> Iterator[None]:
        """The caller has counted itself among the users."""
        try:
            with self._backend.runner(conversation.owner).in_order():
                yield
        finally:
            with self._guard:
                conversation.users -= 1

    def _find(self, history: History) -> tuple[str, int]:
        """The owner of the latest reply that is known, and the number of messages up to it.

        A history with no such reply gets an owner that is named after its opening.
        """
        if wanted := anchors(history):
            # A reply reaches the index only when its state is saved.
            recent = list(self._known.values())
            owners = {
                each.answered.messages[-1].tag: each.owner for each in recent if each.answered
            }
            tags = [message.tag for message in reversed(history.messages)]
            if not any(tag in owners for tag in tags):
                stored = self._backend.owners_by_tag(SERVED_GROUP, wanted)
                owners = stored | owners
            owners |= {anchor_of(tag): owner for tag, owner in owners.items()}
            if known := next((name for name in (*tags, *wanted) if name in owners), None):
                counts = enumerate(history.messages, 1)
                found = [
                    count for count, each in counts if known in (each.tag, anchor_of(each.tag))
                ]
                # A text completion is one message, which holds the known reply somewhere.
                return owners[known], max(found, default=1)
        return _new_owner(history, _opening(history)), 0

    def _session_owner(self, history: History, hints: ClientHints, parent: str | None) -> str:
        """The owner of a session that the client has named. `parent` made one of its replies."""
        key = _session_key(hints)
        known: str | None = self._backend.recall(_SESSIONS, key)
        if known:
            return known
        # A fork must show the template the same day as its parent did, or it would be read again.
        owner = f"serve:{_day_of(parent) if parent else history.options.day}:{key}"
        if parent:
            self._starts.inherit(owner, parent)
        self._backend.remember(_SESSIONS, key, owner, _MAX_SESSIONS)
        return owner

    def _is_errand(self, history: History, hints: ClientHints) -> bool:
        """Whether the client's own hints show that no later request will go on from this one."""
        if hints.errand is Errand.TITLE:
            return True
        if not hints.session or history.tools or _has_replies(history):
            return False
        # An agent's session also sends single questions under other system prompts.
        owner = self._backend.recall(_SESSIONS, _session_key(hints))
        return owner is not None and self._starts.is_foreign(owner, history)

    def _is_side_request(self, history: History) -> bool:
        """Whether it is a short, single question that comes beside another conversation."""
        if history.tools or history.images or _has_replies(history):
            return False
        since = time.monotonic() - _ACTIVE_SECONDS
        active = [
            each
            for each in list(self._known.values())
            if not each.is_side and (each.users or each.used_at > since)
        ]
        others = [each.answered for each in active if each.answered]
        if not active or any(history.system and history.system == o.system for o in others):
            return False
        text = history.system + history.text
        if len(text) <= _SHORT or len(text) > _SHORT_IF_QUOTING:
            return len(text) <= _SHORT
        # A text completion that goes on from a reply contains that reply too.
        said = (m.text.strip() for other in others if not other.is_text for m in other.messages)
        return any(len(each) >= _QUOTE and each[:_QUOTE] in history.text for each in said)


def _new_owner(history: History, *distinctions: str) -> str:
    name = digest_of([history.system, history.tools, *distinctions])
    return f"serve:{history.options.day}:{name}"


def _opening(history: History) -> str:
    first = history.messages[next(iter(history.questions()), 0)]
    return first.text[:_SHORT] if history.is_text else first.tag


def _day_of(owner: str) -> date:
    return date.fromisoformat(owner.split(":")[1])


def _session_key(hints: ClientHints) -> str:
    return digest_of([hints.session, hints.subagent])


def _has_replies(history: History) -> bool:
    return any(message.role == "assistant" for message in history.messages)
