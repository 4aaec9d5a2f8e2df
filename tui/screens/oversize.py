"""The files of a message that cannot fit the context, from which the user takes some off."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content

from kvchat.tui.printable import one_line
from kvchat.tui.screens.kit.formatting import beside
from kvchat.tui.screens.kit.keys import CLOSE, MOVES, OVERSIZE
from kvchat.tui.screens.kit.lines import RowList
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip, Overlay
from kvchat.tui.wording import counted, is_file_name

if TYPE_CHECKING:
    from kvchat.sessions.conversation.excess import FileSize

_ADVICE = "For all of them, let the model search with /tools files, or use kvchat ask --each."


class _Row(NamedTuple):
    label: str
    depth: int
    # The file itself, or all the files below a folder.
    files: Sequence["FileSize"]


class OversizeScreen(Overlay[frozenset[str]]):
    """Returns the names of the files that are taken off. `room` is None if it is not known."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [*MOVES, *OVERSIZE, CLOSE]

    def __init__(self, files: Sequence["FileSize"], room: int | None) -> None:
        super().__init__()
        self._files = files
        self._room = room
        self._rows = list(_rows_below("", files, 0))
        self._taken_off: set[str] = set()
        self._heading = Heading("The files do not fit")
        self._list = RowList(self._draw_row)

    def compose(self) -> ComposeResult:
        yield self._heading
        yield self._list
        yield KeyStrip()

    def on_mount(self) -> None:
        self._list.show(len(self._rows))
        self._show_ticks()
        self.show_note(_ADVICE, "dim")

    def on_row_list_chosen(self) -> None:
        self.action_toggle_row()

    def action_toggle_row(self) -> None:
        self._toggle(self._rows[self._list.cursor].files)

    def action_toggle_all(self) -> None:
        self._toggle(self._files)

    def action_fit(self) -> None:
        if self._room is None:
            self.show_note("The server does not say how much fits.", "$error")
            return
        kept = sorted(self._kept(self._files), key=lambda each: each.tokens)
        excess = self._excess
        while kept and excess > 0:
            largest = kept.pop()
            self._taken_off.add(largest.name)
            excess -= largest.tokens
        self._show_ticks()

    def action_choose(self) -> None:
        if self._excess:
            self.show_note(f"Take off {counted(self._excess, 'more token')} first.", "$error")
        elif not self._taken_off:
            self.show_note("Take off a file first.", "$error")
        else:
            self.finish(frozenset(self._taken_off))

    @property
    def _excess(self) -> int:
        return 0 if self._room is None else max(_tokens(self._kept(self._files)) - self._room, 0)

    def _kept(self, files: Sequence["FileSize"]) -> list["FileSize"]:
        return [each for each in files if each.name not in self._taken_off]

    def _toggle(self, files: Sequence["FileSize"]) -> None:
        names = {each.name for each in files}
        if names <= self._taken_off:
            self._taken_off -= names
        else:
            self._taken_off |= names
        self._show_ticks()

    def _show_ticks(self) -> None:
        kept = self._kept(self._files)
        total = f"{counted(len(kept), 'file')} · {_size(kept)} tokens"
        if self._room is None:
            shown = Content.styled(total, "dim")
        else:
            style = "$warning" if self._excess else "$success"
            shown = Content.styled(f"{total} · room for {self._room:,}", style)
        self._heading.show(right=shown)
        self._list.redraw()

    def _draw_row(self, index: int, width: int) -> Content:
        label, depth, files = self._rows[index]
        kept = self._kept(files)
        if not kept:
            tick = ("[ ] ", "dim")
        else:
            tick = ("[x] " if len(kept) == len(files) else "[-] ", "bold $success")
        left = Content.assemble("  " * depth, tick, (one_line(label), "" if kept else "dim"))
        size = f"{_size(kept)} of {_size(files)}" if 0 < len(kept) < len(files) else _size(files)
        return beside(left, Content.styled(size, "" if kept else "dim strike"), width)


def _rows_below(folder: str, files: Sequence["FileSize"], depth: int) -> Iterator[_Row]:
    """Each folder above its files, the largest first. A lone file gets no row for its folder."""
    groups: dict[str, list[FileSize]] = defaultdict(list)
    for each in files:
        name = each.name.removeprefix(folder)
        groups["".join(name.partition("/")[:2]) if is_file_name(name) else name].append(each)
    for label, group in sorted(groups.items(), key=lambda item: -_tokens(item[1])):
        if len(group) == 1:
            yield _Row(group[0].name.removeprefix(folder), depth, group)
        else:
            yield _Row(label, depth, group)
            yield from _rows_below(folder + label, group, depth + 1)


def _tokens(files: Sequence["FileSize"]) -> int:
    return sum(each.tokens for each in files)


def _size(files: Sequence["FileSize"]) -> str:
    return f"{'~' if any(each.is_estimate for each in files) else ''}{_tokens(files):,}"
