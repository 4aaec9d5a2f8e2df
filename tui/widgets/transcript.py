"""The messages of the active branch."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from textual import events
from textual.message import Message as TextualMessage

from kvchat.sessions.chat.records import Message
from kvchat.tui.keys import MESSAGE_KEYS
from kvchat.tui.render.entries import Entry, MessageEntry, with_calls_at_results
from kvchat.tui.render.rows import Row, clip, width_of
from kvchat.tui.widgets.lines import Lines
from kvchat.tui.widgets.selection import Point, Selection
from kvchat.tui.widgets.viewport import RowAddress, Viewport

_WHEEL_LINES = 3


class Transcript(Lines, can_focus=True):
    """With the focus it has a cursor on one message. The mouse never takes the focus."""

    BINDINGS = MESSAGE_KEYS
    FOCUS_ON_CLICK = False

    @dataclass
    class Stepped(TextualMessage):
        """The user wants the previous or next sibling of a message."""

        message: Message
        step: int

    @dataclass
    class Selected(TextualMessage):
        text: str

    class Scrolled(TextualMessage):
        """The view left the end of the chat, or came back to it."""

    def __init__(self) -> None:
        super().__init__()
        self.following = True
        self._view = Viewport()
        self._cursor: str | None = None
        self._places: list[RowAddress] = []
        self._pressed: Point | None = None
        self._dragging_bar = False
        self._selection: Selection | None = None

    @property
    def current(self) -> Message | None:
        """The message under the cursor."""
        index = self._view.index_of(self._cursor)
        return None if index is None else self._message_at(index)

    def show(self, entries: Sequence[Entry]) -> None:
        if [each.id for each in entries] != [each.id for each in self._view.entries]:
            self._selection = self._pressed = None
        self._view.set_entries(with_calls_at_results(entries))
        if self._cursor and self.current is None:
            self.point_at(None)
        self._redraw()

    def update(self, entry: Entry) -> None:
        self._view.replace(entry)
        self._redraw()

    def point_at(self, message_id: str | None) -> None:
        """Put the cursor on a message, or on the last one, and bring it into view."""
        index = self._view.index_of(message_id)
        if index is None:
            index = self._next_message(len(self._view.entries), -1)
        if index is not None:
            self._cursor = self._view.entries[index].id
            self._view.reveal(index)
        self._redraw()

    def drop_cursor(self) -> None:
        self._cursor = None
        self._redraw()

    def scroll_lines(self, lines: int) -> None:
        self._view.scroll(lines)
        self._redraw()

    def hold(self) -> None:
        """Keep the view where it is through the next change of entries."""
        self._view.top = self._view.first()

    def follow(self) -> None:
        self._view.top = None
        self._redraw()

    def action_move(self, step: int) -> None:
        index = self._view.index_of(self._cursor)
        if index is not None and (target := self._next_message(index, step)) is not None:
            self.point_at(self._view.entries[target].id)
        else:
            self.scroll_lines(step * _WHEEL_LINES)

    def action_first(self) -> None:
        if (index := self._next_message(-1, 1)) is not None:
            self.point_at(self._view.entries[index].id)

    def action_last(self) -> None:
        self.point_at(None)
        self.follow()

    def action_fold(self) -> None:
        if (index := self._view.index_of(self._cursor)) is not None:
            self._view.toggle(index)
            self._view.reveal(index)
            self._redraw()

    def action_source(self) -> None:
        if (index := self._view.index_of(self._cursor)) is not None:
            self._selection = None
            self._view.toggle_source(index)
            self._view.reveal(index)
            self._redraw()

    def on_resize(self) -> None:
        self._selection = self._pressed = None
        self._redraw()

    def on_mouse_scroll_up(self) -> None:
        self.scroll_lines(-_WHEEL_LINES)

    def on_mouse_scroll_down(self) -> None:
        self.scroll_lines(_WHEEL_LINES)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.button != 1 or not self._places:
            return
        self.capture_mouse()
        self._selection, self._pressed = None, self._point(event)
        self._dragging_bar = event.x == self.size.width - 1 and not self.following
        self.on_mouse_move(event)

    def on_mouse_move(self, event: events.MouseEvent) -> None:
        if self._pressed is None:
            return
        if self._dragging_bar:
            self._view.seek(event.y / max(self.size.height - 1, 1))
        else:
            if not 0 <= event.y < self.size.height:
                self.scroll_lines(-1 if event.y < 0 else 1)
            if self._selection or self._point(event) != self._pressed:
                self._selection = Selection(self._pressed, self._point(event))
        self._redraw()

    def on_mouse_up(self, event: events.MouseUp) -> None:
        self.release_mouse()
        self.on_mouse_move(event)
        pressed, self._pressed = self._pressed, None
        if pressed is None or self._dragging_bar:
            return
        if self._selection is None:
            self._click(*pressed)
        elif text := self._selection.text(self._view.walk(self._selection.start[0])):
            self.post_message(self.Selected(text))

    def _click(self, place: RowAddress, x: int) -> None:
        index = place[0]
        rows, message = self._view.rows(index), self._message_at(index)
        names = _names_at(rows[min(place[1], len(rows) - 1)], x)
        if "fold" in names:
            self._view.toggle(index)
            self._redraw()
        elif message and ("previous" in names or "next" in names):
            self.post_message(self.Stepped(message, 1 if "next" in names else -1))
        elif message and self._cursor:
            self.point_at(message.id)

    def _point(self, event: events.MouseEvent) -> Point:
        below = event.y >= len(self._places)
        place = self._places[-1 if below else max(event.y, 0)]
        return place, self.size.width if below else event.x

    def _message_at(self, index: int) -> Message | None:
        entry = self._view.entries[index]
        return entry.message if isinstance(entry, MessageEntry) else None

    def _next_message(self, index: int, step: int) -> int | None:
        others = range(index + step, len(self._view.entries) if step > 0 else -1, step)
        return next((other for other in others if self._takes_cursor(other)), None)

    def _takes_cursor(self, index: int) -> bool:
        entry = self._view.entries[index]
        return isinstance(entry, MessageEntry) and not entry.is_bare_step

    def _redraw(self) -> None:
        if not self.size.area:
            return
        self._view.resize(*self.size)
        visible = self._view.visible()
        self._places = [place for place, _ in visible]
        cursor = self._view.index_of(self._cursor)
        rows = [self._marked(place, row, cursor) for place, row in visible]
        if self.following != (self._view.top is None):
            self.following = not self.following
            self.post_message(self.Scrolled())
        self.draw(rows if self.following else self._with_bar(rows))

    def _marked(self, place: RowAddress, row: Row, cursor: int | None) -> Row:
        if self._selection:
            row = self._selection.highlight(place, row)
        if place[0] == cursor and row.spans:
            (text, names), *rest = row.spans
            row = row._replace(spans=(("▌", "accent"), (text[1:], names), *rest))
        return row

    def _with_bar(self, rows: list[Row]) -> list[Row]:
        width, height = self.size
        start, share = self._view.progress()
        length = min(max(round(share * height), 1), height - 1)
        top = min(round(start * height), height - length)
        for y in range(top, min(top + length, len(rows))):
            spans = clip(rows[y].spans, width - 1)
            rows[y] = Row((*spans, (" " * (width - 1 - width_of(spans)), ""), ("▐", "muted")))
        return rows


def _names_at(row: Row, x: int) -> list[str]:
    for text, names in row.spans:
        if (x := x - cell_len(text)) < 0:
            return names.split()
    return []
