"""Names for the points of a history, made from its content alone, since clients send no ids.

A tag is `ANCHOR.CHAIN`. The chain depends on all messages so far. The anchor depends only on the
last ones, so it still leads to the conversation after the client has edited or dropped older ones.
Neither depends on the system prompt, or on what clients lose when they send a reply back.
"""

import json
import re
from dataclasses import replace

from kvchat.backend.events import ToolCall
from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.prompt.tool_messages import parse_arguments
from kvchat.backend.tokens import digest_of

# Unrelated conversations could share a shorter text.
_DISTINCT_CHARACTERS = 32
_MOST_ANCHORS = 400
# In a text completion, these are what control tokens and lines end in.
_PHRASE = re.compile(r"[^\n<>\[\]]+")


def tagged(history: History) -> History:
    """The history with a tag on every message, and the arguments of calls spelt one way."""
    messages, chain, before = [], "", ""
    for message in history.messages:
        message = message.replacing(ToolCall, *map(_respelt, message.calls))
        said = message.text.strip() + "".join(each.name + each.arguments for each in message.calls)
        chain = _name([chain, message.role, said])
        anchor = _name([before, said]) if len(before + said) >= _DISTINCT_CHARACTERS else chain
        if history.is_text:
            anchor = _name(max(_phrases(message), key=len, default=chain))
        messages.append(replace(message, tag=f"{anchor}.{chain}"))
        before = said
    return replace(history, messages=tuple(messages))


def with_tagged_reply(answered: History, sent: History) -> History:
    """`answered` ends in a reply to `sent`, which gets the tag that it will have when sent back.

    The other messages of `answered` may differ from those that the client sent.
    """
    count = len(answered.messages) - 1
    reply = tagged(sent.first(count).then(answered.messages[-1])).messages[-1]
    return answered.first(count).then(reply)


def anchors(history: History) -> list[str]:
    """Those that a tagged history's earlier replies would have, the latest first."""
    if history.is_text:
        found = [_name(phrase) for phrase in _phrases(history.messages[0])[-_MOST_ANCHORS:]]
    else:
        found = [anchor_of(each.tag) for each in history.messages if each.role == "assistant"]
    return found[::-1][:_MOST_ANCHORS]


def anchor_of(tag: str) -> str:
    return tag.partition(".")[0]


def _phrases(message: HistoryMessage) -> list[str]:
    phrases = (phrase.strip() for phrase in _PHRASE.findall(message.text))
    return [phrase for phrase in phrases if len(phrase) >= _DISTINCT_CHARACTERS]


def _respelt(call: ToolCall) -> ToolCall:
    values = parse_arguments(call.arguments)
    return replace(call, arguments=json.dumps(values or {}, ensure_ascii=False))


def _name(value: object) -> str:
    return digest_of(value)[:16]
