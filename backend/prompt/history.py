"""One branch of a chat, as the backend is given it: all that decides a prompt's tokens."""

from dataclasses import dataclass, field, replace
from datetime import date
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from kvchat.backend.events import ToolCall
from kvchat.backend.images import Image
from kvchat.backend.prompt.chat_defaults import ChatDefaults
from kvchat.backend.prompt.parts import Content, File, Part, Reasoning, Text, ThinkTags, ToolResult
from kvchat.backend.tokens import digest_of

ROOT_TAG = ""

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
_Kind = TypeVar("_Kind")


class ToolDefinition(NamedTuple):
    name: str
    description: str
    # A JSON schema, as text.
    parameters: str


@dataclass(frozen=True)
class HistoryMessage:
    role: Role
    parts: tuple[Part, ...]
    # The owner's name for the point after this message. The backend gives it no meaning.
    tag: str = ""
    interrupted: bool = False
    # Who spoke, if another program says so. The template decides whether the model sees it.
    name: str = ""

    @classmethod
    def of(cls, role: Role, text: str, *more: Part, tag: str = "") -> "HistoryMessage":
        """A message of plain text, and perhaps reasoning or calls."""
        return cls(role, (Text(text), *more), tag)

    @cached_property
    def text(self) -> str:
        return "".join(part.text for part in self.parts_of(Content))

    @cached_property
    def images(self) -> tuple[Image, ...]:
        return tuple(image for part in self.parts_of(Content) for image in part.images)

    @cached_property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(self.parts_of(ToolCall))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts_of(Reasoning))

    @property
    def think_tags(self) -> ThinkTags | None:
        return next((part.tags for part in self.parts_of(Reasoning)), None)

    @property
    def call_id(self) -> str | None:
        """The call that a tool result answers."""
        return next((part.call_id for part in self.parts_of(ToolResult)), None)

    @property
    def attachments_length(self) -> int:
        """How many characters of `text` lie before the end of the last attachment."""
        return max((end for part, _, end in self.spans() if isinstance(part, File)), default=0)

    def spans(self) -> list[tuple[Content, int, int]]:
        """Each content part, with the characters of `text` at which it starts and ends."""
        spans, start = [], 0
        for part in self.parts_of(Content):
            spans.append((part, start, start + len(part.text)))
            start += len(part.text)
        return spans

    def parts_of(self, kind: type[_Kind]) -> list[_Kind]:
        return [part for part in self.parts if isinstance(part, kind)]

    def replacing(self, kind: type, *parts: Part) -> "HistoryMessage":
        """The message with these parts in place of all its parts of one kind."""
        kept = (part for part in self.parts if not isinstance(part, kind))
        return replace(self, parts=(*kept, *parts))

    def with_text(self, text: str) -> "HistoryMessage":
        """The message with other content, which may hold the same images."""
        return self.replacing(Content, Text(text, self.images))


class Layout(Enum):
    """How the messages reach the chat template."""

    # Neighbours of one role are joined, so that any template accepts them.
    ALTERNATING = auto()
    # They keep their roles and order, if the template takes any order.
    AS_SENT = auto()
    # A text completion has no template: the messages' texts, joined, are the whole prompt.
    RAW_TEXT = auto()


@dataclass(frozen=True)
class PromptOptions:
    """What the chat template is told besides the messages."""

    day: date
    thinking: bool | None = None
    # The reasoning effort that the chat asks for.
    effort: str | None = None
    layout: Layout = Layout.ALTERNATING
    # Request fields that steer the calls, such as `tool_choice`. They may change the prompt.
    tool_options: tuple[tuple[str, str | bool], ...] = ()
    # The tools that the reply may call, where they differ from those that the prompt lists.
    callable_tools: tuple[ToolDefinition, ...] = ()
    # More variables for the template, which another program chose: a JSON object, as text.
    template_arguments: str = ""
    # Those of the chat's last reply, and once the model is known, those of the next.
    defaults: ChatDefaults = field(default=ChatDefaults(), compare=False)

    # These follow from the model, and are filled in once that is known.

    default_thinking: bool | None = field(default=None, compare=False)
    # The template's word for the effort. None if it is not told one.
    template_effort: str | None = field(default=None, compare=False)
    # False if the template shows old messages the same with and without thinking.
    thinking_matters: bool = field(default=True, compare=False)

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the template."""
        return self.default_thinking if self.thinking is None else self.thinking


@dataclass(frozen=True)
class History:
    messages: tuple[HistoryMessage, ...]
    options: PromptOptions
    system: str = ""
    # Without any, calls and results among the messages are shown to the model as text.
    tools: tuple[ToolDefinition, ...] = ()

    @cached_property
    def prompt_digest(self) -> str:
        """Names all that shapes the prompt besides the messages."""
        options = self.options
        thinking = options.thinks if options.thinking_matters else None
        # Absent when unset, so that other chats keep the digests that they are stored under.
        optional = filter(None, (options.template_effort, options.template_arguments))
        return digest_of([self.system, options.day, thinking, *self.tools, *optional])

    @property
    def is_text(self) -> bool:
        return self.options.layout is Layout.RAW_TEXT

    @property
    def last_step(self) -> int | None:
        """If it ends in tool results, or awaits them: the number of messages before them."""
        count = len(self.messages)
        while count and self.messages[count - 1].role == "tool":
            count -= 1
        return count if self.tools and count and self.messages[count - 1].calls else None

    @property
    def images(self) -> dict[str, Image]:
        """By hash."""
        return {image.sha256: image for message in self.messages for image in message.images}

    @property
    def text(self) -> str:
        """The prompt of a text completion."""
        return "".join(message.text for message in self.messages)

    @property
    def last_question(self) -> int:
        """The number of messages before the last user message."""
        questions = self.questions()
        return questions[-1] if questions else 0

    def questions(self) -> list[int]:
        """The number of messages before each user message: where the boundaries are."""
        return [count for count, message in enumerate(self.messages) if message.role == "user"]

    def with_options(self, **changes: Any) -> "History":
        return replace(self, options=replace(self.options, **changes))

    def with_reasoning_in_tags(self) -> "History":
        """Reasoning that came in tags goes back into its reply's text, as it was generated."""
        return replace(self, messages=tuple(map(_as_generated, self.messages)))

    def first(self, count: int) -> "History":
        return replace(self, messages=self.messages[:count])

    def then(self, *messages: HistoryMessage) -> "History":
        return replace(self, messages=self.messages + messages)

    def starts_with(self, other: "History") -> bool:
        """Whether this is `other`, or `other` with more messages, however their texts are split."""
        if (self.system, self.tools, self.options) != (other.system, other.tools, other.options):
            return False
        start = self.messages[: len(other.messages)]
        pairs = zip(start, other.messages, strict=False)
        is_same = all(
            mine is theirs or _as_seen(mine) == _as_seen(theirs) for mine, theirs in pairs
        )
        return is_same and len(start) == len(other.messages)

    def tag_after(self, count: int) -> str:
        """The owner's name for the point that follows `count` messages."""
        return self.messages[count - 1].tag if count else ROOT_TAG


def _as_seen(message: HistoryMessage) -> tuple[object, ...]:
    return message.role, message.tag, message.text, message.reasoning, message.calls, message.name


def _as_generated(message: HistoryMessage) -> HistoryMessage:
    if (tags := message.think_tags) is None:
        return message
    text = tags.opening + message.reasoning + tags.closing + message.text
    return message.with_text(text).replacing(Reasoning)
