"""Phrases that the command line and the app share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvchat.backend.units import format_seconds
from kvchat.sessions.chat.records import CHANGE_WORDS, Attachment, ImportSummary, Run, UndoneImport
from kvchat.sessions.exchange.exporters.text import local_time

if TYPE_CHECKING:
    from kvchat.sessions.attachments.material import Material
    from kvchat.sessions.conversation.toolbox import SetReport


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def describe_tokens(count: int, is_estimate: bool) -> str:
    return f"{'about ' if is_estimate else ''}{counted(count, 'token')}"


def material_facts(
    material: "Material", sent: Sequence[Attachment], tokens: int, is_estimate: bool
) -> list[str]:
    """What attaching `material` costs, and what it holds. `sent` may be only its changes."""
    from kvchat.sessions.attachments.changes import describe_sent

    in_part = describe_sent(material.attachments, sent)
    return [describe_tokens(tokens, is_estimate), *([in_part] if in_part else material.facts)]


def describe_speculation(run: Run) -> str | None:
    """None if no tokens were drafted, or the server did not say how many it accepted."""
    if not run.drafted_tokens or run.accepted_tokens is None:
        return None
    return f"{run.accepted_tokens / run.drafted_tokens:.0%} of drafts accepted"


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
    tokens = describe_tokens(report.tokens, report.is_estimate)
    changed = " · changed since" if report.has_changed else ""
    return f"{counted(len(report.tools), 'tool')} · {tokens}{changed}"


def is_file_name(attachment_name: str) -> bool:
    """False for the name of a fetched page or a command's output, whose slashes are no folders."""
    return not (attachment_name.startswith("$ ") or "://" in attachment_name)


def attachment_size(file: Attachment) -> str:
    if file.change == "deletion":
        return CHANGE_WORDS[file.change]
    image = file.image
    size = (
        f"{image.width} × {image.height} image" if image else counted(len(file.text), "character")
    )
    return f"{CHANGE_WORDS[file.change]} · {size}" if file.change else size
