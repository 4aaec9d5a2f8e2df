"""A chat's active path as Markdown."""

import html
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from kvchat.sessions.chat.records import ChatRecord, Message
from kvchat.sessions.exchange.exporters.markdown_text import contained
from kvchat.sessions.exchange.exporters.text import (
    active_path,
    attachment_title,
    encodable,
    remarks,
    speaker,
)
from kvchat.sessions.markup.fences import fenced

_MARKUP = re.compile(r"[\\`*\[\]<>&~#$]|(?<![^\W_])_|_(?![^\W_])")


def write(records: Iterable[ChatRecord], out: TextIO) -> None:
    separator = ""
    for record in records:
        for block in _blocks(record):
            out.write(f"{separator}{encodable(block)}\n")
            separator = "\n"


def _blocks(record: ChatRecord) -> Iterator[str]:
    yield f"# {_inline(record.chat.title) or 'Untitled'}"
    if system := record.chat.settings.system:
        yield "## System"
        yield contained(system)
    for message in active_path(record):
        yield "## " + " · ".join(map(_inline, [speaker(message), *remarks(message)]))
        yield from _message_blocks(message)


def _message_blocks(message: Message) -> Iterator[str]:
    if message.reasoning:
        yield _folded("Reasoning", contained(message.reasoning))
    for file in message.attachments:
        if file.image:
            yield f"![{_inline(file.name)}]({file.image.data_url()})"
        else:
            yield _folded(attachment_title(file), fenced(file.text))
    if message.text:
        yield fenced(message.text) if message.role == "tool" else contained(message.text)
    for call in message.tool_calls:
        yield _folded(f"Tool call: {call.name}", fenced(call.arguments))


def _inline(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _folded(summary: str, body: str) -> str:
    summary = html.escape(" ".join(summary.split()), quote=False)
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"
