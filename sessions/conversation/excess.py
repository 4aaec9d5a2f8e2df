"""By how much a message with attachments is too long for the context."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvchat.backend.errors import ContextOverflow
from kvchat.sessions.chat.records import Attachment, Message
from kvchat.sessions.conversation.conversation import Conversation
from kvchat.sessions.conversation.histories import estimate_tokens, preamble, prompt_text

# A prompt that only just fits leaves no room for an answer.
_REPLY_TOKENS = 512
# Each count is a call to the engine, so beyond this many of the largest files it is estimated.
_MAX_COUNTED_FILES = 300


class Excess(NamedTuple):
    message: Message
    # The most tokens that its attachments could take in this chat. None if the server does not
    # tell the size of its context.
    room: int | None
    # Whether the message would fit once the turns before it were summarised or left out.
    shortening_can_help: bool


class FileSize(NamedTuple):
    name: str
    tokens: int
    is_estimate: bool


def excess_of(conversation: Conversation, overflow: ContextOverflow) -> Excess | None:
    """None unless the chat ends in a user's message with attachments. May ask the engine."""
    message, size = conversation.leaf, overflow.context_size
    if message is None or message.role != "user" or not message.attachments:
        return None
    attached = conversation.count_attached(message.attachments)[0]
    has_earlier_turns = len(conversation.context_path()) > 1
    if size is None:
        return Excess(message, None, has_earlier_turns)
    history = conversation.history(message.id)
    unavoidable = conversation.count_tokens(preamble(history) + message.text)[0]
    if overflow.prompt_tokens:
        other = max(overflow.prompt_tokens - attached, unavoidable)
    else:
        earlier = "".join(each.text for each in history.messages[:-1])
        other = unavoidable + conversation.count_tokens(earlier)[0]
    usable = size - min(_REPLY_TOKENS, size // 8)
    can_help = has_earlier_turns and attached + unavoidable < usable
    return Excess(message, max(usable - other, 0), can_help)


def file_sizes(conversation: Conversation, attachments: Sequence[Attachment]) -> list[FileSize]:
    """One for each name, so the tiles of a tall image count as one file. May ask the engine."""
    files: dict[str, list[Attachment]] = defaultdict(list)
    for each in attachments:
        files[each.name].append(each)
    guesses = {name: estimate_tokens(prompt_text("", parts)) for name, parts in files.items()}
    largest = set(sorted(guesses, key=guesses.__getitem__)[-_MAX_COUNTED_FILES:])
    images = {each.name for each in attachments if each.image}
    sizes = {
        name: FileSize(name, *conversation.count_attached(files[name])) for name in largest | images
    }
    if rest := [name for name in files if name not in sizes]:
        # One count of all the others is shared out among them by their lengths.
        total = conversation.count_attached([each for name in rest for each in files[name]])[0]
        scale = total / sum(guesses[name] for name in rest)
        sizes |= {name: FileSize(name, round(guesses[name] * scale), True) for name in rest}
    return [sizes[name] for name in files]
