"""A chat's messages as a tree. Nothing recurses: a chat can be 100,000 messages deep."""

from collections.abc import Iterable, Iterator, Sequence

from kvchat.sessions.arguments import check_type
from kvchat.sessions.chat.records import Message
from kvchat.sessions.errors import NotFound

# The labels of the two kinds of aside: branches that are stored without becoming active.
SIDE_QUESTION = "btw"
PREPARED_SUMMARY = "prepared"


def is_prepared_summary(message: Message) -> bool:
    """Whether kvchat wrote it in the background, ahead of a full context."""
    return message.role == "summary" and message.label == PREPARED_SUMMARY


def last_summary_id(path: Sequence[Message]) -> str:
    """Empty if the path has no summary."""
    return next((each.id for each in reversed(path) if each.role == "summary"), "")


def last_finished_turn(path: Sequence[Message]) -> Message | None:
    """The last message that a user's message could follow: a whole reply, or a summary."""
    later: Message | None = None
    for message in reversed(path):
        is_reply = message.role == "assistant" and not message.tool_calls
        # A summary that was made in the middle of a tool turn has more steps below it.
        is_summary = message.role == "summary" and (later is None or later.role == "user")
        if (is_reply or is_summary) and message.status != "streaming":
            return message
        later = message
    return None


class Tree:
    """Owns the links between messages. As a parent's id, `None` stands above the roots."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._messages: dict[str, Message] = {}
        self._children: dict[str | None, list[str]] = {}
        for message in messages:
            self.put(message)

    def __len__(self) -> int:
        return len(self._messages)

    def __iter__(self) -> Iterator[Message]:
        """Every message, parents before their children."""
        return iter(list(self._messages.values()))

    def __contains__(self, message_id: object) -> bool:
        return message_id in self._messages

    def __getitem__(self, message_id: str) -> Message:
        return self._messages[message_id]

    def get(self, message_id: str) -> Message | None:
        return self._messages.get(message_id)

    def put(self, message: Message) -> None:
        """Add a message, or replace the one that has its id."""
        known = message.id in self._messages
        self._messages[message.id] = message
        if not known:
            self._children.setdefault(message.parent_id, []).append(message.id)

    def children(self, message_id: str | None) -> list[Message]:
        """Oldest first."""
        return [self._messages[child] for child in self._children.get(message_id, ())]

    def siblings(self, message_id: str) -> list[Message]:
        """The messages that share this one's parent, itself included."""
        return self.children(self._messages[message_id].parent_id)

    def has_reply(self, message_id: str) -> bool:
        return any(each.role == "assistant" for each in self.children(message_id))

    def is_aside(self, message: Message) -> bool:
        """Whether it is a side question or a prepared summary that nobody has gone on from."""
        below = self._children.get(message.id, ())
        if is_prepared_summary(message):
            return not below
        is_side_question = message.role == "user" and message.label == SIDE_QUESTION
        return is_side_question and not any(reply in self._children for reply in below)

    def branches(self, message_id: str) -> list[Message]:
        """The siblings that a user steps between. The only aside among them can be this message."""
        siblings = self.siblings(message_id)
        return [each for each in siblings if each.id == message_id or not self.is_aside(each)]

    def prepared_summary(self, message_id: str | None) -> Message | None:
        """The last summary that was prepared along the path to this message.

        None if there is none, or if the path has been shortened since.
        """
        for message in reversed(self.path(message_id)):
            for child in reversed(self.children(message.id)):
                if child.role == "summary" and self.is_aside(child):
                    return child
            if message.role == "summary":
                break
        return None

    def path(self, message_id: str | None) -> list[Message]:
        """From a root down to the message."""
        path = []
        while message_id is not None:
            path.append(self._messages[message_id])
            message_id = path[-1].parent_id
        return path[::-1]

    def subtree(self, message_id: str) -> list[Message]:
        """The message and all below it, parents first."""
        found = [self._messages[message_id]]
        for message in found:
            found.extend(self.children(message.id))
        return found

    def leaf_under(self, message_id: str) -> Message:
        """Where the newest branch through a message ends. Asides below the message are skipped."""
        while children := [each for each in self.children(message_id) if not self.is_aside(each)]:
            message_id = children[-1].id
        return self._messages[message_id]

    def leaf_without(self, message_id: str) -> str | None:
        """Where the active leaf goes when a message is deleted: a sibling's end, or the parent."""
        others = [each for each in self.branches(message_id) if each.id != message_id]
        return self.leaf_under(others[-1].id).id if others else self[message_id].parent_id

    def find(self, prefix: str) -> Message:
        """The one message whose id starts with `prefix`."""
        check_type("A message's id", prefix, str)
        if prefix in self._messages:
            return self._messages[prefix]
        matches = [message for message in self if prefix and message.id.startswith(prefix)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise NotFound(
                f"{len(matches)} messages start with {prefix!r}.", "Give more of the id."
            )
        raise NotFound(
            f"This chat has no message {prefix!r}.", "`kvchat show CHAT --all` lists ids."
        )
