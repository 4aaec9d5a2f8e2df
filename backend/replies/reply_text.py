"""From a stream's raw pieces to answer and reasoning, wherever the server cut them."""

import re

from kvchat.backend.prompt.parts import THINK_TAG_NAMES, ThinkTags

_OPENINGS = [f"<{name}>" for name in THINK_TAG_NAMES]
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


class SurrogateJoiner:
    """Servers that count in UTF-16 can end one event in the middle of a character."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, piece: str, is_last: bool = False) -> str:
        text, self._held = _SURROGATE_PAIR.sub(_character, self._held + piece), ""
        if not is_last and "\ud800" <= text[-1:] <= "\udbff":
            text, self._held = text[:-1], text[-1]
        return text


def _character(pair: re.Match[str]) -> str:
    return pair[0].encode("utf-16", "surrogatepass").decode("utf-16")


class ThinkTagSplitter:
    """Takes a `<think>` block that opens a reply for its reasoning. Later tags are text.

    Nothing is lost: opening, reasoning, closing and answer add up to the text that was fed.
    """

    def __init__(
        self, tags: ThinkTags | None = None, has_reasoning: bool = False, has_answer: bool = False
    ) -> None:
        """The arguments describe the part of the reply that is already there."""
        self.tags = tags
        self._has_reasoning = has_reasoning
        self._has_answer = has_answer
        self._held = ""

    def feed(self, piece: str, is_last: bool = False) -> tuple[str, str]:
        """The answer and the reasoning that are now certain."""
        text, self._held, reasoning = self._held + piece, "", ""
        if self._has_answer:
            return text, ""
        if self.tags is None:
            text = self._open(text, is_last)
        if self.tags and not self.tags.closing:
            reasoning, text = self._reason(self.tags, text, is_last)
        if self.tags and self.tags.closing:
            space, text = _leading_space(text)
            self.tags = ThinkTags(self.tags.opening, self.tags.closing + space)
        self._has_answer = bool(text)
        return text, reasoning

    def _open(self, text: str, is_last: bool) -> str:
        space, start = _leading_space(text)
        for tag in _OPENINGS:
            if start.startswith(tag):
                self.tags = ThinkTags(space + tag, "")
                return start.removeprefix(tag)
        if not is_last and any(tag.startswith(start) for tag in _OPENINGS):
            self._held = text
            return ""
        return text

    def _reason(self, tags: ThinkTags, text: str, is_last: bool) -> tuple[str, str]:
        """The reasoning in `text`, and what follows the closing tag."""
        opening, closing = tags.opening, ""
        if not self._has_reasoning:
            space, text = _leading_space(text)
            opening += space
        inside, tag, rest = text.partition(end := opening.strip().replace("<", "</"))
        if tag:
            reasoning = inside.rstrip()
            closing = inside[len(reasoning) :] + tag
        elif is_last:
            reasoning = inside
        else:
            start_of_tag = next(end[:n] for n in range(len(end), -1, -1) if text.endswith(end[:n]))
            reasoning = text.removesuffix(start_of_tag).rstrip()
            self._held = text[len(reasoning) :]
        self.tags = ThinkTags(opening, closing)
        self._has_reasoning = self._has_reasoning or bool(reasoning)
        return reasoning, rest


def _leading_space(text: str) -> tuple[str, str]:
    rest = text.lstrip()
    return text[: len(text) - len(rest)], rest
