"""/write: shows what would change in a file, and asks whether to write it."""

from collections.abc import Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content

from kvchat.sessions.file_writes import FileWrite
from kvchat.tui.printable import one_line
from kvchat.tui.render.diffs import changed_lines
from kvchat.tui.screens.kit.formatting import wrap_spans
from kvchat.tui.screens.kit.keys import CHOOSE, CLOSE, MOVES
from kvchat.tui.screens.kit.lines import Pager
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip, Overlay

_HINTS = {CHOOSE.id: "write", CLOSE.id: "cancel", "list.up": "scroll", "list.down": "scroll"}


class WriteScreen(Overlay[bool]):
    """Returns True to write the file, which is shown to the user as `name`."""

    AUTO_FOCUS = ""
    NOTES_STAY = True
    BINDINGS: ClassVar[list[BindingType]] = [CHOOSE, CLOSE, *MOVES]

    def __init__(self, change: FileWrite, name: str, warning: str = "") -> None:
        super().__init__()
        self._change = change
        self._file_name = one_line(name)
        self._warning = warning
        self._lines = changed_lines(change.old_text, change.new_text)
        self._heading = Heading()

    def compose(self) -> ComposeResult:
        yield from (self._heading, Pager(self._wrapped_lines), KeyStrip())

    def on_mount(self) -> None:
        verb = "Create" if self._change.before is None else "Change"
        signs = [line[0] for line, _ in self._lines]
        facts = Content.assemble(
            (f"{self._change.encoding}  " if self._change.encoding else "", "dim"),
            (f"+{signs.count('+'):,}", "$success"),
            " ",
            (f"-{signs.count('-'):,}", "$error"),
            (" lines", "dim"),
        )
        # The end of a long path says most about it.
        room = max(self.app.size.width - facts.cell_length - 14, 8)
        name = self._file_name if len(self._file_name) <= room else "…" + self._file_name[-room:]
        self._heading.show(Content.styled(f"{verb} {name}?", "bold"), facts)
        self.show_note(self._warning, "$warning")

    def action_choose(self) -> None:
        self.finish(True)

    def hint_for(self, binding: Binding) -> str:
        return _HINTS.get(binding.id, "")

    def _wrapped_lines(self, width: int) -> Iterator[Content]:
        for line, style in self._lines:
            yield from wrap_spans([(line[0], style), (line[1:].expandtabs(4), style)], width)
