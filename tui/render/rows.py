"""Rows of styled text. Styles are names, so a row outlives a change of theme."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size

from kvchat.tui.printable import printable

# Text, and the space-separated names of its styles.
Span = tuple[str, str]

_CJK = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"
_CLOSERS = "、。，．！？：；）」』】》\u3099\u309a"
# Chinese and Japanese have no spaces: a line may break after any character, but not before a stop.
_WORD_OR_CHARACTER = f"[{_CJK}][{_CLOSERS}]*|[^ {_CJK}]+"
# That pattern takes 10 ms to compile, so it waits for text that needs it.
_FIRST_CJK = "\u2e80"


class Row(NamedTuple):
    spans: tuple[Span, ...] = ()
    # Cells of border at the left, which a mouse selection leaves out.
    margin: int = 0
    # What joins it to the next row in copied text. None marks a row that is all decoration.
    joint: str | None = "\n"

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.spans)

    def behind(self, prefix: Span, border: bool = True) -> "Row":
        """This row with `prefix` in front. A border is left out of copied text."""
        margin = self.margin + cell_len(prefix[0]) if border or self.margin else 0
        return Row((prefix, *self.spans), margin, self.joint)


BLANK = Row()


def width_of(spans: Iterable[Span]) -> int:
    return sum(cell_len(text) for text, _ in spans)


def clip(spans: Iterable[Span], width: int) -> tuple[Span, ...]:
    """At most `width` cells, ending in an ellipsis if anything was cut."""
    spans = tuple(spans)
    if width_of(spans) <= width:
        return spans
    kept: list[Span] = []
    for text, style in spans if width > 0 else ():
        if cell_len(text) >= width:
            return (*kept, (set_cell_size(text, width - 1) + "…", style))
        kept.append((text, style))
        width -= cell_len(text)
    return ()


def spread(left: Sequence[Span], right: Sequence[Span], width: int) -> tuple[Span, ...]:
    """`left` and `right` at the two ends of a row. The left gives way first."""
    right = clip(right, width)
    left = clip(left, width - width_of(right) - (2 if right else 0))
    return (*left, (" " * (width - width_of(left) - width_of(right)), ""), *right)


def joined(parts: Iterable[Sequence[Span]], separator: Span = (" · ", "muted")) -> list[Span]:
    return [span for part in parts for span in (separator, *part)][1:]


def plain(text: str, width: int, style: str = "") -> list[Row]:
    """Untrusted text as it was typed, wrapped."""
    return wrap([(printable(text).expandtabs(4), style)], width)


def printable_line(spans: Iterable[Span]) -> list[Span]:
    """One line of untrusted text. A Unicode line separator becomes a sign, and breaks no row."""
    return [(printable(text).replace("\n", "␤").expandtabs(4), style) for text, style in spans]


def wrap(spans: Sequence[Span], width: int, *, words: bool = True) -> list[Row]:
    """Break printable text at newlines and at `width`, between words unless told otherwise."""
    rows, width = [], max(width, 2)
    for line in split_lines(spans):
        text = "".join(part for part, _ in line)
        cuts = list(_word_cuts(text, width) if words else _cell_cuts(text, 0, len(text), width))
        starts = [start for start, _ in cuts[1:]]
        joints = [text[end:start] for (_, end), start in zip(cuts, starts, strict=False)]
        for piece, joint in zip(_slices(line, cuts), [*joints, "\n"], strict=True):
            rows.append(Row(piece, 0, joint))
    return rows


def longest_word(spans: Iterable[Span]) -> int:
    """The least width at which `wrap` breaks no word."""
    text = "".join(part for part, _ in spans).replace("\n", " ")
    return max(map(cell_len, re.findall(_word_pattern(text), text)), default=0)


def _word_pattern(text: str) -> str:
    return "[^ ]+" if text.isascii() or max(text) < _FIRST_CJK else _WORD_OR_CHARACTER


def split_lines(spans: Iterable[Span]) -> list[list[Span]]:
    lines: list[list[Span]] = [[]]
    for text, style in spans:
        for number, part in enumerate(text.split("\n")):
            if number:
                lines.append([])
            if part:
                lines[-1].append((part, style))
    return lines


def _cell_cuts(text: str, start: int, end: int, width: int) -> Iterator[tuple[int, int]]:
    whole = text[start:end]
    for piece in [whole] if cell_len(whole) <= width else chop_cells(whole, width):
        yield start, start + len(piece)
        start += len(piece)


def _word_cuts(text: str, width: int) -> Iterator[tuple[int, int]]:
    """The start and end of each row. Spaces at a break belong to neither row."""
    measure = len if text.isascii() else cell_len
    start = end = used = 0
    for word in re.finditer(_word_pattern(text), text):
        size = measure(word[0])
        used += word.start() - end + size
        if used > width:
            if end > start:
                yield start, end
            start, used = word.start(), size
            if size > width:
                *full, (start, _) = _cell_cuts(text, start, word.end(), width)
                yield from full
                used = measure(text[start : word.end()])
        end = word.end()
    yield start, end


def _slices(line: list[Span], cuts: list[tuple[int, int]]) -> Iterator[tuple[Span, ...]]:
    index = offset = 0
    for start, end in cuts:
        piece = []
        while index < len(line) and offset < end:
            text, style = line[index]
            if part := text[max(start - offset, 0) : end - offset]:
                piece.append((part, style))
            if offset + len(text) > end:
                break
            index, offset = index + 1, offset + len(text)
        yield tuple(piece)
