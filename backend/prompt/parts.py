"""The typed parts that a message is made of.

The model sees the texts of a message's content parts joined with nothing between them. An image
stands in such a text as its placeholder.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from kvchat.backend.events import ToolCall
from kvchat.backend.images import Image

THINK_TAG_NAMES = ("think", "thinking", "thought")
_THINK_TAGS = re.compile(rf"\s*<({'|'.join(THINK_TAG_NAMES)})>\s*\|(\s*</\1>\s*)?")


@dataclass(frozen=True, slots=True)
class Content:
    """A part that is shown to the model as the message's own text."""

    text: str
    # The images whose placeholders are in `text`.
    images: tuple[Image, ...] = ()


class Text(Content):
    """What the user typed, or the model wrote."""

    __slots__ = ()


class File(Content):
    """An attachment, with the label that names it."""

    __slots__ = ()


class PipedInput(Content):
    """What a script piped in after its instruction."""

    __slots__ = ()


class Picture(Content):
    """An image by itself, as other programs send one."""

    __slots__ = ()

    @classmethod
    def of(cls, image: Image) -> "Picture":
        return cls(image.placeholder, (image,))


class ThinkTags(NamedTuple):
    """The tags, with their white space, around reasoning that came inside a reply's text."""

    opening: str
    # Empty if the reply ended while it was still reasoning.
    closing: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str
    tags: ThinkTags | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    """Makes the message's content the result of this call."""

    call_id: str


@dataclass(frozen=True, slots=True)
class Day:
    """The date on which a user's message was sent, such as 2026-12-31. See `dates.py`."""

    text: str


Part: TypeAlias = Content | Reasoning | ToolCall | ToolResult | Day


def stored_think_tags(value: object) -> ThinkTags | None:
    """None unless `value` is a pair of tags: it may come from an imported file."""
    match value:
        case [str(opening), str(closing)] if _THINK_TAGS.fullmatch(f"{opening}|{closing}"):
            return ThinkTags(opening, closing)
    return None
