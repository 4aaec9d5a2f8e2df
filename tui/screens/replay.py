"""/replay: ask every turn again, and show which replies come out the same."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.content import Content

from kvchat.backend.errors import Cancelled, KvchatError
from kvchat.backend.events import Delta, Notice
from kvchat.sessions.chat.events import Event, Replayed
from kvchat.sessions.chat.records import Message, Run
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.printable import one_line
from kvchat.tui.render.progress import describe
from kvchat.tui.screens.diff import diff_content
from kvchat.tui.screens.kit import message_text
from kvchat.tui.screens.kit.formatting import bar, beside, count_cell, wrap
from kvchat.tui.screens.kit.keys import CLOSE, MOVES, PREVIEW
from kvchat.tui.screens.kit.lines import Pager, RowList
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip, Overlay
from kvchat.tui.wording import counted

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation

_REDRAW_SECONDS = 0.2
_BAR_WIDTH = 20
_COLUMNS = (("reused", 8), ("reprocessed", 13), ("new", 9))


class ReplayScreen(Overlay[None]):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [*MOVES, *PREVIEW, CLOSE]
    NOTES_STAY = True

    def __init__(self, conversation: "Conversation", settings: ChatSettings | None = None) -> None:
        super().__init__()
        self._conversation = conversation
        self._settings = settings
        answered = ("user", "tool") if conversation.chat.tools.tools else ("user",)
        self._expected = sum(
            first.role in answered and second.role == "assistant"
            for first, second in pairwise(conversation.path())
        )
        # The replay's thread writes these, and a timer draws them.
        self._turns: list[Replayed] = []
        self._activity = "starting"
        self._stopping = False
        self._ending: str | None = None
        self._heading = Heading()
        self._progress = Pager(self._progress_lines, classes="progress")
        self._rows = RowList(self._draw_row)
        self._diff = Pager(classes="-preview")

    def compose(self) -> ComposeResult:
        yield self._heading
        yield self._progress
        yield self._rows
        yield Container(self._diff, classes="difference")
        yield KeyStrip()

    def on_mount(self) -> None:
        model = f" on {self._settings.model}" if self._settings and self._settings.model else ""
        title = one_line(self._conversation.chat.title)
        self._heading.show(Content.assemble((one_line(f"Replay{model}"), "bold"), "  ", title))
        self._timer = self.set_interval(_REDRAW_SECONDS, self._redraw)
        if self._expected:
            self.jobs.run(self._replay, self._ended, self._failed)
        else:
            self._ended("There is nothing to replay yet.")

    def on_unmount(self) -> None:
        self._stop()

    def hint_for(self, binding: Binding) -> str:
        if binding.id == CLOSE.id and self._ending is None and not self._stopping:
            return "stop"
        if binding in PREVIEW:
            return "scroll the reply"
        return binding.tooltip

    def action_close(self) -> None:
        if self._ending is None and not self._stopping:
            self._stop()
        else:
            self.finish(None)

    def on_row_list_moved(self) -> None:
        if self._rows.count:
            self._diff.show(partial(_turn_lines, self._turns[self._rows.cursor]))

    def _stop(self) -> None:
        if self._ending is None and not self._stopping:
            self._stopping = True
            self._conversation.stop()

    def _replay(self) -> str:
        try:
            self._conversation.replay(self._listen, self._settings)
        except Cancelled:
            return "Stopped."
        return "Stopped." if self._stopping else "Done."

    def _listen(self, event: Event) -> None:
        if self._stopping:
            # A stop that came before the replay had begun missed it, so repeat the stop.
            self._conversation.stop()
        if isinstance(event, Replayed):
            self._turns.append(event)
        elif isinstance(event, Notice):
            self.jobs.deliver(partial(self.show_note, event.text))
        elif isinstance(event, Delta):
            so_far = f", {counted(event.generated, 'token')}" if event.generated else ""
            self._activity = f"writing{so_far}"
        elif line := describe(event):
            self._activity = line

    def _ended(self, ending: str) -> None:
        self._ending = ending
        self._timer.stop()
        self._redraw()
        self.update_hints()

    def _failed(self, error: KvchatError) -> None:
        self._ended("Failed.")
        self.show_error(error)

    def _redraw(self) -> None:
        self._progress.redraw()
        done, rows = len(self._turns), self._rows
        if done != rows.count:
            following = rows.cursor >= rows.count - 1
            rows.show(done, done - 1 if following else rows.cursor)
            same = sum(turn.identical for turn in self._turns[:done])
            totals = f"{same:,} identical · {done - same:,} different"
            self._heading.show(right=Content.styled(totals, "dim"))

    def _progress_lines(self, width: int) -> Iterator[Content]:
        done = len(self._turns)
        total = max(self._expected, done)
        if self._ending is None:
            activity = "stopping" if self._stopping else one_line(self._activity)
            text = f"reply {min(done + 1, total):,} of {total:,}: {activity}"
        else:
            text = f"{self._ending} {self._verdict()}"
        yield Content.assemble(bar(done / max(total, 1), _BAR_WIDTH), "  ", text)
        yield Content()
        headings = "".join(name.rjust(size) for name, size in _COLUMNS)
        if done:
            left = Content.styled("        reply        in answer to", "bold")
            yield beside(left, Content.styled(headings, "bold"), width)

    def _verdict(self) -> str:
        if not self._turns:
            return ""
        if all(turn.identical for turn in self._turns):
            return "Every reply came out the same."
        return "Replies that differ are kept in /tree."

    def _draw_row(self, index: int, width: int) -> Content:
        turn = self._turns[index]
        counts = (turn.reply.run or Run()).counts
        figures = (counts.reused_tokens, counts.reprocessed_tokens, counts.new_tokens)
        cells = zip(figures, _COLUMNS, strict=True)
        right = "".join(count_cell(figure).rjust(size) for figure, (_, size) in cells)
        verdict = ("= identical", "$success") if turn.identical else ("≠ different", "$warning")
        question = message_text.gist(turn.question, width)
        left = Content.assemble((f"{index + 1:>4}  ", "dim"), verdict, "  ", question)
        return beside(left, Content(right), width)


def _turn_lines(turn: Replayed, width: int) -> Iterator[Content]:
    old, new = turn.original, turn.reply
    if turn.identical:
        yield Content.styled("The same both times:", "dim")
        yield from wrap(_with_calls(new), width)
        return
    yield Content.assemble(("before", "strike $error"), "  ", ("now", "underline $success"))
    yield from diff_content(_with_calls(old), _with_calls(new)).wrap(width)
    if old.reasoning != new.reasoning:
        yield from (Content(), Content.styled("Reasoning:", "dim"))
        yield from diff_content(old.reasoning, new.reasoning).wrap(width)


def _with_calls(reply: Message) -> str:
    calls = (f"Calls {call.name} {call.arguments}" for call in reply.tool_calls)
    return "\n".join(filter(None, [reply.text, *calls]))
