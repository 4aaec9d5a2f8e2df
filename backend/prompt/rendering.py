"""A history's tokens and boundaries, by the engine's own template and tokeniser."""

import json
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from os.path import commonprefix
from typing import Any, TypeVar

from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.image_prompts import ImagePrompts
from kvchat.backend.engine.template_dates import date_arguments
from kvchat.backend.images import Image
from kvchat.backend.prompt.dates import with_new_dates
from kvchat.backend.prompt.history import History, HistoryMessage, Layout, PromptOptions
from kvchat.backend.prompt.image_parts import (
    with_image_parts,
    with_placeholders,
    without_marker,
)
from kvchat.backend.prompt.messages import build_messages, defused
from kvchat.backend.prompt.parts import Reasoning
from kvchat.backend.prompt.tool_messages import build_tool_messages, build_tools
from kvchat.backend.tokens import Tokens, as_tokens, common_length, ends_of

_NEXT = (HistoryMessage.of("user", "§"),)
# Some templates move the system prompt to the last user message, which only a later turn shows.
_FURTHER = (
    HistoryMessage.of("user", "¤"),
    HistoryMessage.of("assistant", "¤"),
    HistoryMessage.of("user", "¤"),
)
# Characters for private use, which no message holds in this order.
_MARK = "\ue0a7\uf3c1\ue52b"
_Sequence = TypeVar("_Sequence", str, list[int])


class PromptRenderer:
    """Asks one engine what a history looks like to it."""

    def __init__(self, engine: Engine, image_prompts: ImagePrompts | None = None) -> None:
        """Tokens that hold images can be read only through the `image_prompts` that made them."""
        self._engine = engine
        self._image_prompts = image_prompts or ImagePrompts(engine.api, engine.vision)
        self._images: dict[str, Image] = {}
        self._dated_prompts: dict[str, bool] = {}

    def messages(
        self, history: History, url: Callable[[Image], str] = Image.data_url
    ) -> list[dict[str, Any]]:
        messages = self._text_messages(history)
        if vision := self._engine.vision:
            messages = without_marker(messages, vision.marker)
        if not (images := history.images):
            return messages
        return [with_image_parts(each, images, url) for each in messages]

    def _text_messages(self, history: History) -> list[dict[str, Any]]:
        dialect = self._engine.dialect
        if (dated := with_new_dates(history)) is not history and self._prints_date(history):
            history = dated
        if dialect.keeps_reasoning_tags:
            history = history.with_reasoning_in_tags()
        if history.options.layout is Layout.AS_SENT and not dialect.takes_roles_in_any_order:
            history = history.with_options(layout=Layout.ALTERNATING)
        if history.tools:
            return build_tool_messages(history, self._controls, dialect.calls_tools_in_parallel)
        return build_messages(history, self._controls)

    def _prints_date(self, history: History) -> bool:
        """Whether the prompt holds the chat's first day. Some do only without a system prompt."""
        if not date_arguments(self._engine.template, history.options.day):
            return False
        if (key := history.prompt_digest) not in self._dated_prompts:
            start = history.first(0).then(*_NEXT)
            days = (date(2000, 1, 1), date(2001, 2, 2))
            first, second = (self._text(start.with_options(day=day)) for day in days)
            self._dated_prompts[key] = first != second
        return self._dated_prompts[key]

    def tools(self, history: History) -> list[dict[str, Any]]:
        """Those that the reply may call."""
        return build_tools(history.options.callable_tools or history.tools, self._controls)

    def tool_fields(self, history: History) -> dict[str, object]:
        """What a request needs beside the messages, if the history has tools."""
        options = dict(history.options.tool_options)
        return self._engine.dialect.tool_fields(self.tools(history), options)

    def arguments(self, history: History) -> dict[str, object]:
        dates = date_arguments(self._engine.template, history.options.day)
        arguments = {**dates, **self._engine.template_defaults}
        if history.options.thinks is not None:
            arguments["enable_thinking"] = history.options.thinks
        if history.options.template_effort:
            arguments["reasoning_effort"] = history.options.template_effort
        if chosen := history.options.template_arguments:
            arguments |= json.loads(defused(chosen, self._controls))
        if history.options.callable_tools and self._engine.dialect.renders_prompts:
            # The engine reads calls by the request's tools, but its template lists these instead.
            arguments["tools"] = build_tools(history.tools, self._controls)
        return arguments

    def tokens(self, history: History) -> Tokens:
        """The prompt that asks for a reply, or that continues a final one."""
        return self._tokenize(self._text(history))

    def text_and_token_ends(self, history: History) -> tuple[bytes, list[int]]:
        """The prompt in UTF-8, and the byte at which each of its tokens ends."""
        text = self._text(history)
        return text.encode(), self._image_prompts.token_ends(text, self._images)

    def boundary(self, history: History) -> Tokens:
        """The tokens that every later prompt starts with, whatever the user says next."""
        return self._settled(self._boundary_text(history))

    def step_boundary(self, history: History) -> Tokens:
        """The tokens that the next prompt starts with, whatever the last reply's calls return."""
        results = (HistoryMessage.of("tool", text) for text in ("a", '{"b": 0}'))
        texts = [self._text(history.then(result)) for result in results]
        # A result may open with punctuation, which can merge with a quote mark before it.
        return self._settled(commonprefix(texts))[:-1]  # noqa: RUF071

    def opening(self, history: History, message: HistoryMessage, length: int) -> Tokens:
        """The tokens of `history` and the first `length` characters of the next message."""
        drafts = (history.then(message.with_text(message.text[:length] + end)) for end in "§¤")
        return self._settled(commonprefix([self._text(draft) for draft in drafts]))  # noqa: RUF071

    def boundary_guesses(self, history: History, tokens: Tokens) -> dict[int, int]:
        """Where in `tokens` the user messages begin, by their count of earlier messages.

        It takes a fixed number of renderings, where `boundary` takes two for each message. The
        template's opening of a user message is found in the text and in the tokens, and the two
        are matched by order. Messages that get no such opening are left out.
        """
        opening, opening_tokens = self._between_turns(history)
        marked = (
            message.with_text(_MARK + message.text) if message.role == "user" else message
            for message in history.messages
        )
        *before, _ = self._text(replace(history, messages=tuple(marked))).split(_MARK)
        if not opening_tokens or len(before) != len(counts := history.questions()):
            return {}
        ends, guesses, seen = ends_of(opening_tokens, tokens), {}, 0
        for count, text in zip(counts, before, strict=True):
            seen += text.count(opening)
            if text.endswith(opening) and seen <= len(ends):
                guesses[count] = ends[seen - 1]
        return guesses

    def thinking_matters(self) -> bool:
        """Whether switching thinking changes how the messages so far are shown."""
        reply = HistoryMessage.of("assistant", "b", Reasoning("c"))
        turns = (HistoryMessage.of("user", "a"), reply, *_NEXT)
        sample = History(turns, PromptOptions(date(2000, 1, 1)), "d")
        texts = (self._text(sample.with_options(thinking=choice)) for choice in (None, True, False))
        return len({text.partition("§")[0] for text in texts}) > 1

    def user_marker(self, history: History) -> Tokens:
        """The tokens with which the template opens a user message, whatever came before it."""
        text, tokens = self._between_turns(history)
        # The first token ends the reply, and a system message or a tool result may end otherwise.
        pieces = self._engine.api.pieces(text, is_start=False)
        start = next((at for at, piece in enumerate(pieces) if at and piece.strip()), 0)
        return tokens[start:] or tokens

    def _between_turns(self, history: History) -> tuple[str, Tokens]:
        """What the template puts between a reply and the user's next words."""
        start = history.first(0)
        if start.is_text:
            start = start.with_options(layout=Layout.ALTERNATING)
        texts = [self._boundary_text(start.then(*_exchange(text))) for text in "ab"]
        tokens = _common_end(*(self._settled(text).tolist() for text in texts))
        return _common_end(*texts), as_tokens(tokens)

    def _boundary_text(self, history: History) -> str:
        if history.is_text:
            is_chat = ends_of(self.user_marker(history), self.tokens(history))
            return history.text + (self._between_turns(history)[0] if is_chat else "")
        texts = [self._text(history.then(*messages)) for messages in (_NEXT, _FURTHER)]
        return commonprefix(texts)  # noqa: RUF071

    def _settled(self, text: str) -> Tokens:
        # What follows can merge with the last token, as a newline does with a newline.
        first, second = (self._tokenize(text + rest) for rest in ("a", "\n\n0"))
        return first[: common_length(first, second)]

    def _text(self, history: History) -> str:
        """The prompt, with a placeholder for each image."""
        if history.is_text:
            return history.text
        sent: list[Image] = []

        def empty_url(image: Image) -> str:
            # Rendering never looks at an image, so its bytes need not travel.
            sent.append(image)
            return "data:image/png;base64,AAAA"

        messages, arguments = self.messages(history, empty_url), self.arguments(history)
        text = self._engine.api.render(messages, arguments, **self.tool_fields(history))
        self._images |= {image.sha256: image for image in sent}
        vision = self._engine.vision
        return with_placeholders(text, vision.marker, sent) if vision and sent else text

    def _tokenize(self, text: str) -> Tokens:
        return self._image_prompts.tokenize(text, self._images)

    @property
    def _controls(self) -> tuple[str, ...] | None:
        return self._engine.header.control_tokens if self._engine.header else None


def _exchange(text: str) -> tuple[HistoryMessage, HistoryMessage]:
    return HistoryMessage.of("user", text), HistoryMessage.of("assistant", text)


def _common_end(first: _Sequence, second: _Sequence) -> _Sequence:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    length = next((number for number, (one, other) in pairs if one != other), 0)
    return first[len(first) - length :]
