"""The completions on offer above the editor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from kvchat.tui.printable import one_line
from kvchat.tui.render.rows import Row, clip, spread

_MOST_ROWS = 8


class Suggestion(NamedTuple):
    """`text` replaces the last `replaces` characters before the cursor."""

    text: str
    replaces: int
    label: str
    detail: str = ""
    # Enter takes it even if the user has not moved to it.
    eager: bool = False
    # Nothing more need be typed, so Enter also sends.
    final: bool = False


@dataclass
class Menu:
    suggestions: Sequence[Suggestion] = ()
    index: int = 0
    moved: bool = False

    def __bool__(self) -> bool:
        return bool(self.suggestions)

    @property
    def chosen(self) -> Suggestion:
        return self.suggestions[self.index]

    def move(self, step: int) -> None:
        self.index, self.moved = (self.index + step) % len(self.suggestions), True

    def rows(self, width: int) -> list[Row]:
        count = len(self.suggestions)
        first = max(min(self.index - _MOST_ROWS // 2, count - _MOST_ROWS), 0)
        labels = [one_line(each.label) for each in self.suggestions]
        column = min(max(map(cell_len, labels), default=0), width // 2)
        rows = []
        for index in range(first, min(first + _MOST_ROWS, count)):
            detail = one_line(self.suggestions[index].detail)
            label = clip([(labels[index], "")], column)[0][0] if detail else labels[index]
            chosen = index == self.index
            padded = "   " + set_cell_size(label, max(column, cell_len(label)))
            left = [(padded, "bold" if chosen else "primary")]
            place = [(f"{index + 1}/{count} ", "muted")] if chosen and count > _MOST_ROWS else []
            spans = spread([*left, (f"  {detail}", "" if chosen else "muted")], place, width)
            rows.append(Row(tuple((text, names + " chosen" * chosen) for text, names in spans)))
        return rows
