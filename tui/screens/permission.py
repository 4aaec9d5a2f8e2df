"""Asks whether a tool call may run, at the foot of the screen, below the transcript."""

import time
from collections.abc import Callable, Iterator
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content

from kvchat.sessions.chat.tools import Permission, PermissionRequest, Refusal
from kvchat.tui.printable import one_line
from kvchat.tui.render.tool_steps import argument_lines
from kvchat.tui.screens.kit.fields import LineField
from kvchat.tui.screens.kit.formatting import wrap_spans
from kvchat.tui.screens.kit.keys import CHOOSE, CLOSE, MOVES, PREVIEW
from kvchat.tui.screens.kit.lines import Move, Pager, RowList
from kvchat.tui.screens.kit.overlay import KeyStrip, Overlay

# The dialog opens by itself, perhaps while the user types. Keys count only after such a pause.
SETTLE_SECONDS = 0.6
_ROWS_FOR_TITLE_AND_KEYS = 2


class _Frame(Vertical):
    def __init__(self, on_height: Callable[[int], None]) -> None:
        super().__init__(classes="question")
        self._on_height = on_height

    def on_resize(self) -> None:
        self._on_height(self.outer_size.height)


class PermissionScreen(Overlay[Permission | Refusal]):
    """Returns the answer, or None to stop the turn.

    `cover_rows` is told how many rows the dialog takes, and `scroll_transcript` how far to scroll.
    """

    DEFAULT_CLASSES = "-below-transcript"
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [*MOVES, CHOOSE, *PREVIEW, CLOSE]

    def __init__(
        self,
        request: PermissionRequest,
        cover_rows: Callable[[int], None],
        scroll_transcript: Callable[[int], None],
    ) -> None:
        super().__init__()
        tool = request.tool
        self._request = request
        self._cover_rows = cover_rows
        self._scroll_transcript = scroll_transcript
        # None stands for a refusal whose message is still to be typed.
        self._options: list[tuple[Permission | None, str]] = [
            (Permission.ONCE, "Run it once"),
            (Permission.ALWAYS, f"Always run {tool.name} in this chat"),
            (Permission.NO, "No"),
            (None, "No, with a message to the model"),
            (Permission.ALWAYS_SET, f"Always run every tool of {tool.set_name} in this chat"),
        ]
        self._arguments = Pager(self._argument_lines, classes="-preview")
        self._rows = RowList(self._draw_option)
        self._message = LineField(placeholder="tell the model why not, or what to do instead")
        self._message.display = False
        self._has_more_arguments = False
        self._typed_at = time.monotonic()

    def compose(self) -> ComposeResult:
        tool = self._request.tool
        with _Frame(self._cover_rows) as frame:
            frame.border_title = Content(one_line(f"Run {tool.name}, from {tool.set_name}?"))
            yield from (self._arguments, self._rows, self._message, KeyStrip())

    def on_mount(self) -> None:
        self._typed_at = time.monotonic()
        self._rows.styles.height = len(self._options)
        self._rows.show(len(self._options))
        self.on_resize()

    def on_unmount(self) -> None:
        self._cover_rows(0)

    def on_resize(self) -> None:
        """The dialog takes at most half of the screen."""
        width, height = self.app.size
        room = max(height // 2 - len(self._options) - _ROWS_FOR_TITLE_AND_KEYS, 1)
        # Three columns go to the padding and the scroll bar.
        needed = len(list(zip(self._argument_lines(width - 3), range(room + 1), strict=False)))
        self._has_more_arguments = needed > room
        self._arguments.styles.height = min(needed, room)
        self.update_hints()

    async def on_key(self, event: events.Key) -> None:
        if self._message.display:
            # Letters that came in one burst with the choice arrive before the field has the focus.
            if event.is_printable:
                self._message.insert_text_at_cursor(event.character or "")
            return
        digits = [str(number + 1) for number in range(len(self._options))]
        active = self.active_bindings.get(event.key)
        is_answer = event.key in digits or bool(active and active.binding.id == CHOOSE.id)
        is_early = time.monotonic() - self._typed_at < SETTLE_SECONDS
        if (is_answer and is_early) or (event.is_printable and not is_answer):
            self._typed_at = time.monotonic()
            self.show_note("That key was ignored. Choose when you have read the call.")
            event.stop()
            event.prevent_default()
        elif event.key in digits:
            event.stop()
            self._rows.select(digits.index(event.key))
            self.action_choose()

    def on_row_list_chosen(self) -> None:
        self.action_choose()

    def on_mouse_scroll_up(self) -> None:
        self._scroll_transcript(-3)

    def on_mouse_scroll_down(self) -> None:
        self._scroll_transcript(3)

    def action_choose(self) -> None:
        if self._message.display:
            self.finish(Refusal(self._message.value))
        elif answer := self._options[self._rows.cursor][0]:
            self.finish(answer)
        else:
            self._show_message_field(True)

    def action_close(self) -> None:
        if self._message.display:
            self._show_message_field(False)
        else:
            self.finish(None)

    def action_move(self, move: Move) -> None:
        if move in ("page_up", "page_down"):
            page = max(self.size.height // 2 - 3, 1)
            self._scroll_transcript(-page if move == "page_up" else page)
        elif not self._message.display:
            self._rows.move(move)

    def hint_for(self, binding: Binding) -> str:
        if binding in PREVIEW:
            return "more arguments" if self._has_more_arguments else ""
        if binding.id in ("list.page_up", "list.page_down"):
            return "" if self._has_more_arguments else "scroll the chat"
        if self._message.display:
            return {CHOOSE.id: "refuse", CLOSE.id: "back"}.get(binding.id, "")
        return "stop the turn" if binding.id == CLOSE.id else binding.tooltip

    def _show_message_field(self, is_shown: bool) -> None:
        self._message.display = is_shown
        self._rows.display = not is_shown
        self.set_focus(self._message if is_shown else None)
        self.update_hints()

    def _argument_lines(self, width: int) -> Iterator[Content]:
        if not self._request.arguments:
            yield Content.styled("  It has no arguments.", "dim")
        for spans in argument_lines(self._request.arguments, quoted=True):
            yield from ("  " + line for line in wrap_spans(spans, width - 2))

    def _draw_option(self, index: int, width: int) -> Content:
        return Content.assemble((str(index + 1), "dim"), "  ", one_line(self._options[index][1]))
