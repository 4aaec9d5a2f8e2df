"""Column charts made of block characters."""

import math
from collections.abc import Sequence

from textual.content import Content

_BLOCKS = " ▁▂▃▄▅▆▇█"
_WIDEST_COLUMN = 4


def column_of(index: int, count: int, width: int) -> int:
    """The cell at which one of `count` values starts, in a chart `width` cells wide."""
    return index * _column_width(count, width) if count <= width else index * width // count


def chart(
    values: Sequence[float | None], top: float, width: int, height: int, style: str
) -> list[Content]:
    """`height` lines, the upper first. None is drawn as ?, and zero as a dot.

    Values that must share a column show their largest, so that one slow turn is never hidden.
    """
    columns: dict[int, float | None] = {}
    for index, value in enumerate(values):
        cell = column_of(index, len(values), width)
        known = [each for each in (columns.get(cell), value) if each is not None]
        columns[cell] = max(known, default=None)
    step = _column_width(len(values), width)
    return [
        Content().join(_cell(value, top, height, level, step, style) for value in columns.values())
        for level in reversed(range(height))
    ]


def _column_width(count: int, width: int) -> int:
    return max(1, min(width // max(count, 1), _WIDEST_COLUMN))


def _cell(
    value: float | None, top: float, height: int, level: int, step: int, style: str
) -> Content:
    if value is None or value <= 0:
        sign = " " if level else "?" if value is None else "·"
        return Content.styled(sign.center(max(step - 1, 1)).ljust(step), "dim")
    eighths = math.ceil(value / top * height * 8) - level * 8
    block = _BLOCKS[max(0, min(eighths, 8))]
    return Content.styled((block * max(step - 1, 1)).ljust(step), style)
