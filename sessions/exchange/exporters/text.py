"""Pieces that the export formats share."""

import json
import re
import time

from kvchat.sessions.chat.records import CHANGE_WORDS, UNDATED, Attachment, ChatRecord, Message
from kvchat.sessions.chat.tree import Tree

# Longer messages are shown as plain text: some Markdown takes more than linear time to parse.
LONGEST_PARSED = 200_000

_SURROGATES = re.compile("[\ud800-\udfff]")
# JSON allows these as they are, but UTF-8, terminals or readers of lines do not.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_SPEAKERS = {"user": "You", "tool": "Tool result", "summary": "Summary of earlier messages"}


def active_path(record: ChatRecord) -> list[Message]:
    return Tree(record.messages).path(record.chat.active_message_id)


def speaker(message: Message) -> str:
    return _SPEAKERS.get(message.role, message.role.capitalize())


def remarks(message: Message) -> list[str]:
    """What is worth saying beside the speaker: the model, an unfinished state, the label."""
    model = message.run.model if message.run else None
    status = message.warning or (None if message.status == "done" else message.status)
    return [remark for remark in (model, status, message.label) if remark]


def local_time(seconds: float) -> str:
    if seconds == UNDATED:
        return "undated"
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def encodable(text: str) -> str:
    return _SURROGATES.sub("\ufffd", text)


def json_text(value: object, indent: int | None = None) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def attachment_title(file: Attachment) -> str:
    return f"Attached: {file.name}" + (f" ({CHANGE_WORDS[file.change]})" if file.change else "")
