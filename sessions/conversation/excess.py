"""By how much a message with attachments is too long for the context."""

from typing import NamedTuple

from kvchat.backend.errors import ContextOverflow
from kvchat.sessions.chat.records import Message
from kvchat.sessions.conversation.conversation import Conversation
from kvchat.sessions.conversation.histories import preamble

# A prompt that only just fits leaves no room for an answer.
_REPLY_TOKENS = 512


class Excess(NamedTuple):
    message: Message
    # What all its attachments take, and the most that they could take in this chat.
    attached_tokens: int
    # None if the server does not tell the size of its context.
    room: int | None
    # Whether the message would fit once the turns before it were summarised or left out.
    shortening_can_help: bool


def excess_of(conversation: Conversation, overflow: ContextOverflow) -> Excess | None:
    """None unless the chat ends in a user's message with attachments. May ask the engine."""
    message, size = conversation.leaf, overflow.context_size
    if message is None or message.role != "user" or not message.attachments:
        return None
    attached = conversation.count_attached(message.attachments)[0]
    has_earlier_turns = len(conversation.context_path()) > 1
    if size is None:
        return Excess(message, attached, None, has_earlier_turns)
    history = conversation.history(message.id)
    unavoidable = conversation.count_tokens(preamble(history) + message.text)[0]
    if overflow.prompt_tokens:
        other = max(overflow.prompt_tokens - attached, unavoidable)
    else:
        earlier = "".join(each.text for each in history.messages[:-1])
        other = unavoidable + conversation.count_tokens(earlier)[0]
    usable = size - min(_REPLY_TOKENS, size // 8)
    can_help = has_earlier_turns and attached + unavoidable < usable
    return Excess(message, attached, max(usable - other, 0), can_help)
