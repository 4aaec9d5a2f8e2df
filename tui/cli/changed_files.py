"""What `kvchat ask` says on stderr about files that have changed since the model saw them."""

from typing import TYPE_CHECKING

from kvchat.sessions.chat.records import Attachment
from kvchat.tui.cli.output import note

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation

_NAMES_SHOWN = 20


def name_changed_files(conversation: "Conversation", end: str | None) -> None:
    """Name the files of which the branch that ends at `end` holds an old version."""
    if not conversation.files.last_update(end):
        return
    changes = conversation.files.changes(end)
    if names := list(dict.fromkeys(map(_with_remark, changes.attachments))):
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        note(f"Changed since the model saw them: {', '.join(names[:_NAMES_SHOWN])}{more}.")
        note("To send the changes, name the same files or folder with --attach again.")
    if changes.held_back:
        note(f"Changed, and not sent unless attached by name: {changes.held_back_summary}.")


def offer_fresh_start(conversation: "Conversation", context_size: int | None) -> None:
    from kvchat.sessions.conversation.attached_files import MAX_OUTDATED_SHARE

    outdated = conversation.files.outdated(conversation.chat.active_message_id)
    if not (outdated and context_size):
        return
    if (share := conversation.count_attached(outdated)[0] / context_size) > MAX_OUTDATED_SHARE:
        note(
            f"Old versions and diffs take {share:.0%} of the context. "
            "To start afresh from the current files, attach them without -c or --chat."
        )


def _with_remark(file: Attachment) -> str:
    return f"{file.name} (deleted)" if file.change == "deletion" else file.name
