"""Watches the files of the chat on screen, and words the lines that say what has changed."""

import math
import time
from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kvchat.backend.errors import KvchatError
from kvchat.sessions.chat.records import Attachment
from kvchat.tui.chat.view_model import ChatViewModel
from kvchat.tui.jobs import JobRunner
from kvchat.tui.printable import one_line
from kvchat.tui.render.rows import Span
from kvchat.tui.wording import counted, describe_tokens

if TYPE_CHECKING:
    from kvchat.sessions.attachments.changes import FileChanges

# A "look" is one search for changed files. To leave the CPU to the engine, the pause after a look
# is this many times as long as the look: 0.3 s after one of 10 ms.
_REST_FACTOR = 30
_NAMES_SHOWN = 20


class _Report(NamedTuple):
    changes: "FileChanges"
    outdated: list[Attachment]
    # The engine that counted the tokens below. Each count comes with whether it is an estimate.
    engine: object
    tokens: tuple[int, bool]
    outdated_tokens: tuple[int, bool]


class ChangedFiles:
    """Owns the result of the latest look. All looking and counting happens in the background."""

    def __init__(self, jobs: JobRunner) -> None:
        self._jobs = jobs
        self._report: _Report | None = None
        # What the report is about: a chat, the last message of a branch with files, and a draft.
        self._subject: Hashable = None
        self._next_look = 0.0
        # The draft's text when a look was last asked for.
        self._typed = ""

    @property
    def has_changes(self) -> bool:
        return bool(self._report and self._report.changes.attachments)

    @property
    def is_looking(self) -> bool:
        return self._next_look == math.inf

    def follow(self, chat: ChatViewModel, attached: Sequence[Attachment]) -> None:
        """Drop the report if it is about another branch or draft.

        `attached` already goes with the draft, so its files are not reported.
        """
        conversation = chat.conversation
        last = conversation.files.last_update(chat.draft.follows(conversation))
        edits_reply = chat.draft.editing and chat.draft.editing.role != "user"
        subject = (chat, last, tuple(attached)) if last and not edits_reply else None
        if subject != self._subject:
            self._subject, self._report, self._next_look = subject, None, 0.0

    def look(
        self, chat: ChatViewModel, attached: Sequence[Attachment], at_once: bool = False
    ) -> None:
        """Start a look, unless one is running. Without `at_once`, it waits until it is due.

        A look shares the interpreter with the editor, so none is due while the user is typing.
        """
        self.follow(chat, attached)
        is_typing = self._report is not None and chat.draft.shown != self._typed
        self._typed = chat.draft.shown
        is_due = not is_typing and time.monotonic() >= self._next_look
        if self._subject and not self.is_looking and (at_once or is_due):
            self._next_look = math.inf
            end = chat.draft.follows(chat.conversation)
            ended = partial(self._ended, self._subject)
            self._jobs.run(partial(self._find, chat, end, attached), ended, ended, group=self)

    def lines(self, chat: ChatViewModel, key: str) -> list[list[Span]]:
        """What to show above the editor. `key` names the key that leaves the changes out."""
        if (report := self._report) is None:
            return []
        from kvchat.sessions.conversation.attached_files import MAX_OUTDATED_SHARE

        lines: list[list[Span]] = []
        size = chat.meter.context_size
        # The tiles of a tall image share their file's name.
        if files := list(dict.fromkeys(each.name for each in report.changes.attachments)):
            title = f"{counted(len(files), 'file')} changed"
            names = one_line(", ".join(files[:_NAMES_SHOWN]))
            them = "it" if len(files) == 1 else "them"
            if chat.unsent_drafts[0].leaves_changes_out:
                facts = f" · left out of this message · {key} puts {them} back · {names}"
                lines.append([(title, "warning"), (facts, "muted")])
            else:
                cost: Span = (f" · {describe_tokens(*report.tokens)}", "muted")
                if size and report.tokens[0] > size - chat.meter.filled:
                    cost = (f"{cost[0]}, too long", "warning")
                facts = f" · {key} leaves {them} out · {names}"
                lines.append([(title, "primary"), cost, (facts, "muted")])
        if report.changes.held_back:
            held_back = one_line(report.changes.held_back_summary)
            lines.append(
                [("Not sent unless attached again", "warning"), (f" · {held_back}", "muted")]
            )
        if size and report.outdated_tokens[0] > size * MAX_OUTDATED_SHARE:
            share = f"Old versions take {report.outdated_tokens[0] / size:.0%} of the context"
            lines.append([(share, "accent"), (" · /afresh starts from current files", "muted")])
        return lines

    def _find(
        self, chat: ChatViewModel, end: str | None, attached: Sequence[Attachment]
    ) -> tuple[_Report, float]:
        """Runs in the background. Also returns the seconds of processor time that it took."""
        started, conversation = time.thread_time(), chat.conversation
        found = (conversation.files.changes(end, attached), conversation.files.outdated(end))
        report, engine = self._report, chat.engine
        if report is None or report[:3] != (*found, engine):
            counts = [
                conversation.count_attached(files) if files else (0, False)
                for files in (found[0].attachments, found[1])
            ]
            report = _Report(*found, engine, counts[0], counts[1])
        return report, time.thread_time() - started

    def _ended(self, subject: Hashable, result: tuple[_Report, float] | KvchatError) -> None:
        if subject != self._subject:
            return
        # Sending looks again, and shows the error if it happens then too.
        self._report, seconds = (None, 1.0) if isinstance(result, KvchatError) else result
        self._next_look = time.monotonic() + min(seconds * _REST_FACTOR, 5.0)
