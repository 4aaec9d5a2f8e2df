"""Where the user types."""

from collections.abc import Callable, Sequence

from rich.text import Text
from textual import events
from textual.message import Message
from textual.widgets import TextArea
from textual.widgets.text_area import Edit, EditResult, Location

from kvchat.tui.keys import EDITOR_KEYS
from kvchat.tui.printable import is_unseen_text
from kvchat.tui.terminal_input import BurstKey
from kvchat.tui.themes import style_for
from kvchat.tui.widgets.menu import Menu, Suggestion
from kvchat.tui.widgets.pastes import Pastes


class Editor(TextArea):
    """`send` and `suggest` are called, not posted, so that they keep their place among the keys."""

    BINDINGS = EDITOR_KEYS

    class MenuChanged(Message):
        pass

    def __init__(
        self, send: Callable[[], None], suggest: Callable[[str], Sequence[Suggestion]]
    ) -> None:
        self.pastes = Pastes()
        self.menu = Menu()
        super().__init__(compact=True, highlight_cursor_line=False)
        self.cursor_blink = False
        self.earlier: Callable[[], Sequence[str]] = tuple
        # Given a paste and the text before it, the mentions of the files that it names, if any.
        self.as_mentions: Callable[[str, str], str | None] = lambda pasted, before: None
        self._send = send
        self._suggest = suggest
        # Messages and commands entered here, the latest first.
        self._entered: list[str] = []
        # While stepping through history: what was being typed, then earlier messages.
        self._recalled: list[str] = []
        self._recall_index = 0
        # Whether the text opens with a ! from the keyboard, and not from a paste or a stored text.
        self.opens_with_own_bang = False
        self._is_bang_pressed = False
        # Whether the key being handled may be the end of a paste that the terminal did not mark.
        self.may_be_pasting = False
        self._commands: set[str] = set()

    @property
    def whole_text(self) -> str:
        return self.pastes.expand(self.text)

    def put(self, shown: str, *, undoable: bool = False) -> None:
        """Replace the text, leaving the cursor at its end and the menu closed."""
        if undoable:
            self.history.checkpoint()
            super().edit(Edit(shown, (0, 0), self.document.end, False))
        else:
            self.load_text(shown)
        self.move_cursor(self.document.end)
        self._recalled, self.opens_with_own_bang = [], False
        self.close_menu()

    def remember_command(self) -> None:
        """The text is being run as a shell command, so it is one again when Up recalls it."""
        self._commands.add(self.whole_text.strip())

    def undo(self) -> None:
        self._step_history(super().undo)

    def redo(self) -> None:
        self._step_history(super().redo)

    def close_menu(self) -> None:
        self._offer(())

    async def on_key(self, event: events.Key) -> None:
        # Textual runs bindings from the app's queue, where in a burst of input they fall out of
        # step with the letters around them. Here they run in the order typed.
        self._is_bang_pressed = event.character == "!"
        self.may_be_pasting = isinstance(event, BurstKey)
        if event.is_printable:
            return
        if is_unseen_text(event.character or ""):
            event.stop()
            self.type(event.character or "")
            return
        active = self.screen.active_bindings.get(event.key)
        if active and await self.app.run_action(active.binding.action, active.node):
            event.stop()
            event.prevent_default()

    def on_paste(self, event: events.Paste) -> None:
        event.stop()
        event.prevent_default()
        self.take_paste(event.text)

    def take_paste(self, text: str) -> None:
        """Dropped files become @mentions, in a step of their own that undo takes back."""
        start = min(self.selection)
        mentions = self.as_mentions(text, self.get_text_range((0, 0), start))
        self.type(self.pastes.take(text))
        if mentions:
            self.history.checkpoint()
            self.replace(mentions, start, self.cursor_location, maintain_selection_offset=False)
        self.close_menu()

    def type(self, text: str) -> None:
        self.replace(text, *self.selection, maintain_selection_offset=False)

    def edit(self, edit: Edit) -> EditResult:
        """A marker is edited as one piece: a damaged one would silently drop its paste."""
        top, bottom = edit.top, edit.bottom
        start = self._outside_marker(top, after=top == bottom)
        edit.from_location, edit.to_location = start, self._outside_marker(bottom, after=True)
        if start == (0, 0):
            self.opens_with_own_bang = self._is_bang_pressed and edit.text == "!"
        self._is_bang_pressed = False
        result = super().edit(edit)
        self._recalled = []
        self._offer(self._suggest(self.get_text_range((0, 0), self.cursor_location)))
        return result

    def watch_selection(self) -> None:
        self.close_menu()

    def get_line(self, line_index: int) -> Text:
        line = super().get_line(line_index)
        for start, end in self.pastes.markers(line.plain):
            line.stylize(style_for(self.app.theme, "literal code"), start, end)
        return line

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Leave to the screen the keys that the editor has no use for."""
        if action == "copy":
            return not self.selection.is_empty
        if action == "delete_right":
            return bool(self.text)
        return action not in ("cursor_page_up", "cursor_page_down")

    def action_send(self) -> None:
        if self.menu and (self.menu.moved or self.menu.chosen.eager):
            chosen = self.menu.chosen
            self._accept(chosen)
            if not chosen.final:
                return
        self.close_menu()
        shown, entered = self.text, self.whole_text.strip()
        self._send()
        if entered and self.text != shown:
            self._entered.insert(0, entered)

    def action_newline(self) -> None:
        self.type("\n")

    def action_complete(self) -> None:
        if not self.menu:
            self._offer(self._suggest(self.get_text_range((0, 0), self.cursor_location)))
        if self.menu:
            self._accept(self.menu.chosen)

    def action_step(self, step: int) -> None:
        location = self.cursor_location
        if self.menu:
            self.menu.move(step)
            self.post_message(self.MenuChanged())
        elif step < 0 and not self.navigator.is_first_wrapped_line(location):
            self.action_cursor_up()
        elif step > 0 and not self.navigator.is_last_wrapped_line(location):
            self.action_cursor_down()
        else:
            self._recall(-step)

    def action_unfold(self) -> None:
        self.put(self.pastes.unfold(self.text), undoable=True)

    def action_paste(self) -> None:
        self.type(self.pastes.take(self.app.clipboard))

    def _recall(self, step: int) -> None:
        recalled = self._recalled or [self.text, *dict.fromkeys([*self._entered, *self.earlier()])]
        index = (self._recall_index if self._recalled else 0) + step
        if 0 <= index < len(recalled):
            self.put(self.pastes.shorten(recalled[index]) if index else recalled[0])
            self._recalled, self._recall_index = recalled, index
            self.opens_with_own_bang = index > 0 and recalled[index] in self._commands

    def _step_history(self, step: Callable[[], None]) -> None:
        """Undo can bring back a pasted !, unseen by `edit`. Only taking back typing is safe."""
        before = self.text
        step()
        self.opens_with_own_bang &= bool(self.text) and before.startswith(self.text)

    def _accept(self, suggestion: Suggestion) -> None:
        row, column = self.cursor_location
        start = (row, column - suggestion.replaces)
        self.replace(suggestion.text, start, (row, column), maintain_selection_offset=False)

    def _offer(self, suggestions: Sequence[Suggestion]) -> None:
        if suggestions or self.menu:
            self.menu = Menu(suggestions)
            self.post_message(self.MenuChanged())

    def _outside_marker(self, location: Location, after: bool) -> Location:
        row, column = location
        line = self.document[row] if 0 <= row < self.document.line_count else ""
        for start, end in self.pastes.markers(line):
            if start < column < end:
                return row, end if after else start
        return location
