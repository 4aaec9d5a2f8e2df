"""Turns the characters of a PDF page, in reading order, into lines of text.

A PDF has no tables and no superscripts, only positions. Without them an amount under "Paid out"
reads like one under "Paid in", and ten cubed like 103.
"""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

# A gap of this many line heights is wider than a space in justified text.
_COLUMN_GAP = 1.2
# A superscript or subscript has between these shares of the height of the text before it.
_SCRIPT_HEIGHTS = (0.45, 0.87)
_MAX_COLUMN = 250


class Box(NamedTuple):
    """In points, with y growing upwards."""

    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2


@dataclass(slots=True)
class Word:
    text: str
    box: Box


class PageLayout:
    def __init__(self) -> None:
        self.lines: list[list[Word]] = []
        self._has_space = self._has_break = False
        # The baseline and height of the last character that was neither raised nor lowered.
        self._baseline = self._height = 0.0
        # "sup" or "sub", if the last character was one.
        self._script = ""

    def add_space(self) -> None:
        self._has_space = True

    def end_line(self) -> None:
        self._has_break = True

    def add_character(self, character: str, box: Box, baseline: float) -> None:
        last = self.lines[-1][-1] if self.lines else None
        is_adjacent = last is not None and abs(box.left - last.box.right) < 0.6 * self._height
        script = self._script_of(box, baseline) if is_adjacent else ""
        # PDFium often breaks a line at a superscript, or before a cell that has one character.
        is_level = abs(baseline - self._baseline) < 0.1 * self._height
        is_same_line = script or (last and is_level and box.left > last.box.left)
        self._has_space |= self._has_break and not (script or self._script)
        if script:
            character = f"<{script}>{character}</{script}>"
        else:
            self._baseline, self._height = baseline, box.height
        if last is None or (self._has_break and not is_same_line):
            self.lines.append([Word(character, box)])
        elif self._has_space or box.left - last.box.right > _COLUMN_GAP * box.height > 0:
            self.lines[-1].append(Word(character, box))
        else:
            last.text += character
            last.box = Box(last.box.left, last.box.bottom, box.right, last.box.top)
        self._script = script
        self._has_space = self._has_break = False

    def _script_of(self, box: Box, baseline: float) -> str:
        smallest, largest = _SCRIPT_HEIGHTS
        if not smallest * self._height < box.height < largest * self._height:
            return ""
        rise = (baseline - self._baseline) / self._height
        return "sup" if 0.15 < rise < 0.7 else "sub" if -0.45 < rise < -0.07 else ""

    def add_field(self, name: str, value: Word) -> None:
        """Put a form's value into the line beside it, or else below the line above it."""
        box = value.box
        # The value is as high as a line, however tall its field is.
        value.box = box._replace(bottom=max(box.bottom, box.top - (self._height or box.height)))
        beside = [line for line in self.lines if box.bottom <= line[0].box.middle <= box.top]
        if beside:
            line = min(beside, key=lambda words: min(_distance(each.box, box) for each in words))
            line.insert(sum(each.box.left < box.left for each in line), value)
            return
        value.text = f"{name}: {value.text}"
        above = [at for at, line in enumerate(self.lines) if line[0].box.middle > box.top]
        nearest = min(above, key=lambda at: self.lines[at][0].box.middle, default=-1)
        self.lines.insert(nearest + 1, [value])

    def text(self) -> str:
        """Words after a wide gap are padded to their place, so that columns line up."""
        has_gap = [any(_is_wide(*pair) for pair in pairwise(line)) for line in self.lines]
        rows = [line for line, is_row in zip(self.lines, has_gap, strict=True) if is_row]
        margin = min((line[0].box.left for line in rows), default=0)
        widths = [(w.box.right - w.box.left) / len(w.text) for line in rows for w in line]
        # Somewhat narrow, so that a cell's text seldom runs into the next column.
        character_width = max(0.85 * median(widths or [0]), 1)
        texts = []
        for at, line in enumerate(self.lines):
            # A row with only one cell has no gap of its own, but follows a row that has.
            is_row = any(has_gap[max(at - 1, 0) : at + 1])
            text = ""
            for before, word in zip([None, *line], line, strict=False):
                column = min(round((word.box.left - margin) / character_width), _MAX_COLUMN)
                if before is None:
                    text = " " * column if is_row else ""
                elif _is_wide(before, word):
                    text = f"{text}  ".ljust(column)
                else:
                    text += " "
                text += word.text
            texts.append(text)
        return "\n".join(texts).replace("</sup><sup>", "").replace("</sub><sub>", "")


def _is_wide(before: Word, after: Word) -> bool:
    return after.box.left - before.box.right > _COLUMN_GAP * before.box.height > 0


def _distance(word: Box, field: Box) -> float:
    return max(word.left - field.right, field.left - word.right, 0) + abs(word.top - field.top)
