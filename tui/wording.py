"""Phrases that the command line and the app share."""

from typing import TYPE_CHECKING

from kvchat.backend.units import format_seconds
from kvchat.sessions.chat.records import CHANGE_WORDS, Attachment, ImportSummary, UndoneImport
from kvchat.sessions.exchange.exporters.text import local_time

if TYPE_CHECKING:
    from kvchat.sessions.conversation.toolbox import SetReport


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def describe_import(summary: ImportSummary) -> str:
    added = f"{counted(summary.chats, 'chat')} from {', '.join(summary.sources)}"
    return f"{local_time(summary.imported_at)}, {added if summary.chats else 'nothing to remove'}"


def describe_undone(undone: UndoneImport) -> str:
    sentences = (
        (undone.deleted, "Deleted {}."),
        (undone.reverted, "Took its messages out of {} that you had before."),
        (undone.kept, "Kept {} with changes made since."),
    )
    said = [text.format(counted(len(ids), "chat")) for ids, text in sentences if ids]
    return " ".join(said) or "That import had nothing to remove. Undo again for the one before."


def describe_shortening(tokens: int, seconds: float | None) -> str:
    """How long a way of making room takes or, with no speed measured yet, how much work it is."""
    if seconds is None:
        return f"about {round(tokens, 2 - len(str(tokens))):,} tokens of work"
    return f"about {format_seconds(seconds)}" if seconds >= 1 else "under a second"


def describe_tool_set(report: "SetReport") -> str:
    if not report.tools:
        return "no tools"
    tokens = f"{'about ' if report.is_estimate else ''}{report.tokens:,} tokens"
    changed = " · changed since" if report.has_changed else ""
    return f"{counted(len(report.tools), 'tool')} · {tokens}{changed}"


def attachment_size(file: Attachment) -> str:
    if file.change == "deletion":
        return CHANGE_WORDS[file.change]
    image = file.image
    size = (
        f"{image.width} × {image.height} image" if image else counted(len(file.text), "character")
    )
    return f"{CHANGE_WORDS[file.change]} · {size}" if file.change else size
