"""What `kvchat ask` does when the chat outgrows the context."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import click

from kvchat.backend.errors import ContextOverflow, KvchatError
from kvchat.tui.cli.output import note
from kvchat.tui.cli.reply_printer import ReplyPrinter
from kvchat.tui.wording import describe_shortening

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.sessions.conversation.model_chat import Shortening

SHORTENINGS = {"compact": "summarise the older turns", "latest": "keep only the latest turns"}
_FOR_PILES = (
    "To ask about each file separately, use --each in place of --attach. "
    "To let the model search the files, use --tools files --allow files."
)


@dataclass
class OverflowChoice:
    """How to make room: as --overflow says, or as the user chooses the first time."""

    conversation: "Conversation"
    way: "Shortening | None"
    printer: ReplyPrinter

    def __call__(self, error: ContextOverflow) -> "Shortening | None":
        self.printer.clear()
        if _files_cannot_fit(self.conversation, error):
            return None
        self.way = self.way or _offer(self.conversation, error)
        if self.way:
            note("The chat outgrew the context.")
        return self.way


def _offer(conversation: "Conversation", error: ContextOverflow) -> "Shortening | None":
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    from kvchat.sessions.conversation.costs import suggested_way

    costs = conversation.shortening_costs(error.context_size, error.prompt_tokens)
    note(error.problem)
    for way, what in SHORTENINGS.items():
        note(f"  {way}: {what}, {describe_shortening(*costs[way])}")
    choices = click.Choice([*SHORTENINGS, "cancel"])
    default = suggested_way(costs) or "cancel"
    choice = click.prompt("Make room", default=default, type=choices, err=True)
    return None if choice == "cancel" else cast("Shortening", choice)


def _files_cannot_fit(conversation: "Conversation", error: ContextOverflow) -> bool:
    """Whether the last message has attachments, and would not fit even in an empty chat."""
    from kvchat.sessions.conversation.excess import excess_of

    excess = excess_of(conversation, error)
    return excess is not None and not excess.shortening_can_help


def with_advice_on_files(error: ContextOverflow, conversation: "Conversation") -> KvchatError:
    """If the last message has attachments, add the ways to ask about more files than fit."""
    if not (conversation.leaf and conversation.leaf.attachments):
        return error
    can_shorten = not _files_cannot_fit(conversation, error)
    other_way = "choose another model" if error.is_model_limit else "raise --ctx-size"
    first = error.next_step if can_shorten else f"Attach less, or {other_way}."
    return KvchatError(error.problem, f"{first}\n{_FOR_PILES}")
