"""Puts a message into a Markdown file so that other programs show what kvchat shows.

Nothing is escaped, so the file also reads as it was written. A block that CommonMark would read
differently, such as one with `<script>` or `2*3*4` in it, goes into a code fence.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.token import Token

from kvchat.sessions.exchange.exporters.text import LONGEST_PARSED
from kvchat.sessions.markup.fences import fenced
from kvchat.sessions.markup.parser import reply_parser

# The title and the speakers take the first two levels of heading.
_HEADINGS_TAKEN = 2
_NEXT_MESSAGE = "\n\n## next"


def contained(text: str) -> str:
    """`text`, such that it loses no character, has no live tag, and ends where it ends."""
    if len(text) > LONGEST_PARSED:
        return fenced(text)
    lines = re.split(r"\r\n?|\n", text.rstrip())
    pieces, done = [], 0
    for tokens in _top_blocks(reply_parser().parse("\n".join(lines) + "\n")):
        start, end = tokens[0].map or (0, 0)
        while end > start + 1 and not lines[end - 1].strip():
            end -= 1
        pieces += [*lines[done:start], _block(lines[start:end], tokens)]
        done = end
    result = "\n".join([*pieces, *lines[done:]])
    return result if _is_contained(result) else fenced(text)


@cache
def _other_parsers() -> tuple[MarkdownIt, MarkdownIt]:
    """With and without GitHub's tables, which change where a code span ends."""
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]), MarkdownIt("commonmark")


def _top_blocks(tokens: list[Token]) -> Iterator[list[Token]]:
    start = 0
    for index, token in enumerate(tokens):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start : index + 1]
            start = index + 1


def _block(lines: list[str], tokens: list[Token]) -> str:
    source = "\n".join(lines)
    theirs = _other_parsers()[0].parse(source + "\n")
    if _has_html(theirs) or _shown(theirs) != _shown(tokens):
        return fenced(source)
    if tokens[0].type == "heading_open":
        level = min(int(tokens[0].tag[1]) + _HEADINGS_TAKEN, 6)
        return f"{'#' * level} {' '.join(tokens[1].content.split())}"
    return source + _closing_fence(lines, tokens)


def _closing_fence(lines: list[str], tokens: list[Token]) -> str:
    """For a reply that was cut off in a code block, at that block's depth in lists and quotes."""
    last = next(token for token in reversed(tokens) if token.nesting >= 0)
    if last.type != "fence" or not last.map:
        return ""
    start, end = last.map
    if last.content.count("\n") < end - start - 1:
        return ""
    opening = lines[start - (tokens[0].map or [0])[0]]
    return "\n" + re.sub(r"[^>\s]", " ", opening.partition(last.markup)[0]) + last.markup


def _flattened(tokens: Iterable[Token]) -> Iterator[Token]:
    for token in tokens:
        yield from (
            _flattened(token.children) if token.type == "inline" and token.children else [token]
        )


def _has_html(tokens: list[Token]) -> bool:
    return any(token.type.startswith("html") for token in _flattened(tokens))


def _shown(tokens: list[Token]) -> str:
    return "".join("".join(token.content for token in _flattened(tokens)).split())


def _is_contained(text: str) -> bool:
    parsers = _other_parsers() if "<" in text else _other_parsers()[:1]
    for parser in parsers:
        definitions: dict[str, object] = {}
        tokens = parser.parse(text + _NEXT_MESSAGE, definitions)
        headings = [each for each in tokens if each.level == 0 and each.tag in ("h1", "h2")]
        if definitions or _has_html(tokens) or headings != [*tokens[-3::2]]:
            return False
    return True
